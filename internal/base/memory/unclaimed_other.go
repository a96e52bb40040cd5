//go:build !linux

package memory

import "math"

func unclaimed() int64 { return math.MaxInt64 }
