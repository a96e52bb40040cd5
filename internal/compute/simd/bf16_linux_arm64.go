package simd

import "golang.org/x/sys/unix"

// hasBF16 is not among what x/sys/cpu reports.
var hasBF16 = func() bool {
	const hwcap2, bf16 = 26, 1 << 14
	entries, _ := unix.Auxv() // without them, the processor has no such instructions for zq
	for _, entry := range entries {
		if entry[0] == hwcap2 {
			return entry[1]&bf16 != 0
		}
	}
	return false
}()
