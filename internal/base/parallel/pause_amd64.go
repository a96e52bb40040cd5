package parallel

// pause idles for some tens of nanoseconds, and leaves the core to its other hardware thread.
func pause()
