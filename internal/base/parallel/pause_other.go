//go:build !amd64

package parallel

// pause idles for some tens of nanoseconds.
func pause() {
	for i := 0; i < 64; i++ {
		continue
	}
}
