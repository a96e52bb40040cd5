//go:build unix

package forecast

import (
	"syscall"
	"time"
)

// processorTime returns how long all the process's threads have run.
func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // a failure leaves 0, which says that it is not known
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
