//go:build !unix

package forecast

import "time"

// processorTime is not known here.
func processorTime() time.Duration { return 0 }
