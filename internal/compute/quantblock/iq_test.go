package quantblock

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

// ggmlErrors is the relative error of ggml_quantize_chunk on normal values of equal importance.
var ggmlErrors = map[gguf.Type]float64{
	gguf.IQ3_XXS: 0.0332,
	gguf.IQ3_S:   0.0189,
	gguf.IQ2_XXS: 0.119,
	gguf.IQ2_XS:  0.0906,
	gguf.IQ2_S:   0.0622,
	gguf.IQ1_S:   0.237,
	gguf.IQ1_M:   0.206,
	gguf.MXFP4:   0.0132,
}

// The digests are of what gguf.dequantize, in Python, makes of the same bytes, and for the last four
// types of what ggml does. They are enough blocks to use every entry of every codebook.
func TestDecodersEqualThoseOfTheGGUFPackage(t *testing.T) {
	const blocks = 1024
	var data []byte
	for i := uint32(0); len(data) < blocks*MaxSize; i++ {
		sum := sha256.Sum256(binary.LittleEndian.AppendUint32(nil, i))
		data = append(data, sum[:]...)
	}
	for typ, want := range map[gguf.Type]string{
		gguf.IQ4_NL:  "1917a299a9e07bab",
		gguf.IQ4_XS:  "538e728f6f44dcb6",
		gguf.IQ3_XXS: "7799efa5f4610dfb",
		gguf.IQ3_S:   "f8777d98c6015e49",
		gguf.IQ2_XXS: "8a29e7606b388e0d",
		gguf.IQ2_XS:  "4cf5200dd136e4a7",
		gguf.IQ2_S:   "9f3f6add378e775e",
		gguf.IQ1_S:   "f1a6449f06cd946b",
		gguf.IQ1_M:   "72890e67608a1994",
		gguf.MXFP4:   "ac8852e865d29597",
		gguf.TQ1_0:   "161be1f34aa94200",
		gguf.TQ2_0:   "b5a523c611a91fae",
		gguf.Q1_0:    "f1721ef67f7ad097",
		gguf.Q2_0:    "f82986a7f28e1a8b",
		gguf.NVFP4:   "c5148fb83a08c04a",
		gguf.F8_E4M3: "7eea450e440f9403",
	} {
		values := make([]float32, blocks*typ.BlockSize())
		if err := Decode(typ, data[:blocks*typ.BlockBytes()], values); err != nil {
			t.Fatal(err)
		}
		for i, v := range values {
			if math.IsNaN(float64(v)) { // whose bits depend on the processor
				values[i] = 0
			}
		}
		raw := make([]byte, 4*len(values))
		encodeSingles(raw, values)
		if got := fmt.Sprintf("%x", sha256.Sum256(raw))[:len(want)]; got != want {
			t.Errorf("%s: digest %s, want %s", typ, got, want)
		}
	}
}

// Columns of huge importance must come out well, and must not cost the others their
// values. They may spoil their own groups, whose scales they set.
func TestHugeImportanceSparesOtherColumns(t *testing.T) {
	const columns = 512
	x, importance := simdtest.Bell(rand.New(rand.NewPCG(6, 6)), 32*columns), slices.Repeat([]float32{1}, columns)
	huge, others := make([]float32, columns), slices.Clone(importance)
	for _, column := range []int{5, 200, 300} {
		importance[column], huge[column], others[column] = 1e6, 1, 0
	}
	for _, f := range formats {
		if f.Levels == nil || f == mxfp4 { // MXFP4's scale is too coarse to suit one column
			continue
		}
		_, plain := roundTrip(t, f.Type, x, columns, nil)
		_, weighted := roundTrip(t, f.Type, x, columns, importance)
		usual := relativeError(x, plain, nil)
		if got := relativeError(x, weighted, huge); !(got < usual/10) {
			t.Errorf("%s: the important columns' error is %g, and the usual one %g", f.Type, got, usual)
		}
		if got := relativeError(x, weighted, others); !(got < 2*usual+0.02) {
			t.Errorf("%s: the other columns' error is %g, and the usual one %g", f.Type, got, usual)
		}
	}
}
