package quantblock

import (
	"math/rand/v2"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// Random returns a matrix of a type that Decode takes. Its blocks use every code and
// scale, and its values are of moderate size.
func Random(random *rand.Rand, t gguf.Type, rows, columns int) []byte {
	data, f := make([]byte, rows*t.RowBytes(columns)), Lookup(t)
	if RunsAsBF16(t) {
		for i := range data {
			data[i] = byte(random.Uint32())
			if t == gguf.F8_E4M3 || i%t.BlockBytes() < 4 { // an 8-bit float, which this keeps below 2
				data[i] &^= 0x40
			}
		}
		return data
	}
	if f == nil {
		values := make([]float32, rows*columns)
		for i := range values {
			values[i] = float32(random.NormFloat64())
		}
		_ = Encode(t, values, columns, nil, data) // they are finite and small
		return data
	}
	var b Block
	moderate := func(v float32) bool { return v*v > 1e-4 && v*v < 1 }
	for one := range slices.Chunk(data, t.BlockBytes()) {
		for usable := false; !usable; usable = moderate(f.Step(b.D)) && (!f.HasMin || moderate(simd.FromHalf(b.DMin))) {
			for i := range one {
				one[i] = byte(random.Uint32())
			}
			f.Unpack(one, &b)
		}
	}
	return data
}
