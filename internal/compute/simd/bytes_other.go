//go:build !amd64 && !arm64

package simd

const noBytes = "simd: this processor has no kernels for sums of bytes"

func toBytes(_, _ *float32, _, _ int)        { panic(noBytes) }
func addByteProduct(_, _, _ *float32, _ int) { panic(noBytes) }
