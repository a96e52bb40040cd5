package memory

import (
	"math"

	"github.com/prometheus/procfs"
)

// unclaimed returns the bytes that no process on the machine holds.
func unclaimed() int64 {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return math.MaxInt64
	}
	info, err := proc.Meminfo()
	if err != nil || info.MemAvailableBytes == nil {
		return math.MaxInt64
	}
	return int64(*info.MemAvailableBytes)
}
