package matmul

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func mappableTypes() []gguf.Type { return slices.DeleteFunc(allTypes(), quantblock.RunsAsBF16) }

// mapFile returns data at the end of a file's last page, where a kernel that reads past it may fault.
func mapFile(t testing.TB, data []byte) (rows Mapped, path string) {
	margin := -len(data) & (os.Getpagesize() - 1)
	path = testenv.WriteFile(t, "weights", string(make([]byte, margin))+string(data))
	file, err := mmap.Open(path)
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, file.Close()) })
	return Mapped{Data: file.Bytes()[margin:], File: file, Reader: &mmap.Reader{}}, path
}

func TestTransposersMakeTheReferencesPanelsOfAnyBytes(t *testing.T) {
	const rows, columns = 64, 768
	pool, random := parallel.NewPool(1), rand.NewChaCha8([32]byte{})
	for _, typ := range mappableTypes() {
		data := make([]byte, rows*typ.RowBytes(columns))
		_, _ = random.Read(data) // it cannot fail
		var want []byte
		t.Run(typ.String(), func(t *testing.T) {
			simdtest.EachLevel(t, func(t *testing.T) {
				_, got := pack(t, pool, typ, data, columns).Packed()
				if simd.Current() == simd.Go {
					want = got
				}
				if !slices.Equal(got, want) {
					t.Error("the panels differ")
				}
			})
		})
	}
}

func TestMappedMatricesGiveThePackedOnesBits(t *testing.T) {
	pool := parallel.NewPool(3)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random, m := rand.New(rand.NewPCG(9, 10)), NewMultiplier(pool)
		for _, typ := range mappableTypes() {
			for _, tokens := range []int{1, 2, 3, 9, 14, 37} {
				rows := []int{1 + random.IntN(170), 64}[tokens%2*random.IntN(2)]
				columns := typ.BlockSize() * (1 + random.IntN(3))
				if quantblock.IsFloat(typ) {
					columns = []int{1056, 64, 32}[tokens%3]
				}
				data, x := randomWeights(random, typ, rows, columns, tokens == 2), simdtest.Bell(random, tokens*columns)
				stored, _ := mapFile(t, data)
				stored.Paged = tokens == 1
				packed, mapped := pack(t, pool, typ, data, columns), Map(typ, columns, stored)
				want, got := multiply(t, m, packed, x), make([]float32, tokens*rows)
				beside := Product{Matrix: packed, Out: make([]float32, len(got))} // it may need other tiles
				m.Multiply(x, beside, Product{Matrix: mapped, Out: got})
				testenv.Must(t, Repack(pool, []*Matrix{Map(typ, columns, stored), mapped}))
				repacked := multiply(t, m, mapped, x)
				if mapped.Mapped() != nil || !slices.Equal(got, want) || !slices.Equal(repacked, want) {
					t.Fatalf("%s, %d × %d, %d tokens: the results differ", typ, rows, columns, tokens)
				}
			}
		}
	})
}

func TestAFileThatIsCutShortFailsTheProductAndTheRepacking(t *testing.T) {
	if runtime.GOOS == "windows" || runtime.GOARCH == "wasm" {
		t.Skip("a mapped file cannot be cut short here")
	}
	const rows, columns = 512, 512
	pool := parallel.NewPool(3)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random, m := rand.New(rand.NewPCG(11, 12)), NewMultiplier(pool)
		for _, typ := range []gguf.Type{gguf.F16, gguf.Q4_K, gguf.IQ2_XS, gguf.TQ1_0} {
			stored, path := mapFile(t, quantblock.Random(random, typ, rows, columns))
			mapped := Map(typ, columns, stored)
			testenv.Must(t, os.Truncate(path, 5000))
			for _, tokens := range []int{1, 5} {
				multiply(t, m, mapped, simdtest.Bell(random, tokens*columns))
			}
			for _, err := range []error{stored.Reader.Err(), Repack(pool, []*Matrix{mapped})} {
				if !errors.Is(err, filestamp.ErrChanged) || mapped.Mapped() == nil {
					t.Errorf("%s: got the error %v", typ, err)
				}
			}
		}
	})
}

// BenchmarkMapped compares the two ways on weights that no cache holds. Its rate is in weights, not bytes.
func BenchmarkMapped(b *testing.B) {
	const distinct, rows, columns = 256, 128 << 10, 2048
	pool, random := parallel.NewPool(0), rand.New(rand.NewPCG(1, 1))
	defer pool.Close()
	for _, typ := range mappableTypes() {
		b.Run(typ.String(), func(b *testing.B) {
			stored, _ := mapFile(b, slices.Repeat(quantblock.Random(random, typ, distinct, columns), rows/distinct))
			m, matrices := NewMultiplier(pool), []*Matrix{Map(typ, columns, stored), Map(typ, columns, stored)}
			testenv.Must(b, Repack(pool, matrices[1:]))
			for _, tokens := range []int{1, 2, 4, 8, 16, 128} {
				x, out := simdtest.Bell(random, tokens*columns), make([]float32, tokens*rows)
				for i, way := range []string{"mapped", "packed"} {
					b.Run(fmt.Sprintf("%d/%s", tokens, way), func(b *testing.B) {
						m.Multiply(x, Product{Matrix: matrices[i], Out: out})
						b.SetBytes(rows * columns)
						for b.Loop() {
							m.Multiply(x, Product{Matrix: matrices[i], Out: out})
						}
					})
				}
			}
		})
	}
}
