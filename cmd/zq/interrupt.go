package main

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
)

// interruptKey is a context's key for a pointer to what the next Ctrl-C calls, in place of ending the program.
type interruptKey struct{}

// withSignals returns a context that Ctrl-C or SIGTERM cancels. A second such signal kills at once.
func withSignals() context.Context {
	var diverted atomic.Pointer[func()]
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), interruptKey{}, &diverted))
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		defer cancel()
		defer signal.Stop(signals)
		for received := range signals {
			stop := diverted.Swap(nil)
			if stop == nil || received != os.Interrupt {
				return
			}
			(*stop)()
		}
	}()
	return ctx
}

// divertInterrupt has one Ctrl-C call stop, until undo is called.
func divertInterrupt(ctx context.Context, stop func()) (undo func()) {
	diverted, ok := ctx.Value(interruptKey{}).(*atomic.Pointer[func()])
	if !ok {
		return func() {}
	}
	diverted.Store(&stop)
	return func() { diverted.Store(nil) }
}
