package engine

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// countMapped returns how many of the blocks' matrices of a type are still in the file, and how many there are.
func countMapped(m *Model, typ gguf.Type) (mapped, all int) {
	for _, l := range m.Native().resident {
		for _, n := range l.Nodes {
			for _, w := range n.Matrices {
				if t, _ := w.Matrix.Packed(); t != typ {
					continue
				}
				all++
				if w.Matrix.Mapped() != nil {
					mapped++
				}
			}
		}
	}
	return mapped, all
}

func TestLogitsKeepTheirBitsWhereverTheWeightsLie(t *testing.T) {
	const prompt = 5
	tokens := randomTokens(prompt + 18) // past the first repacking
	dense := testmodel.Write(t, testmodel.Options{
		Layers: 1, Width: 256, Heads: 4, KVHeads: 1, FeedForward: 256, Tied: true,
	})
	experts := testmodel.Write(t, testmodel.Options{Architecture: "qwen3_moe", Width: 64, Heads: 2, KVHeads: 1})
	for typ, dir := range map[gguf.Type]string{gguf.Q4_K: dense, gguf.IQ2_XXS: dense, gguf.F16: experts} {
		path := quantized(t, dir, typ)
		simdtest.EachLevel(t, func(t *testing.T) {
			want, ways := sweepLogits(t, open(t, path, 1), tokens, 0), matmul.WaysOf(typ, 0)
			// The memory that is available when the model is loaded, that from then on, and the user's choice.
			const ample, lean, never = 1 << 40, int64(weights.RepackLean), int64(weights.RepackNever)
			cases := [][3]int64{{0, 0}, {ample, ample}, {ample, 0}, {ample, ample, lean}, {ample, ample, never}}
			if simd.Current() == simd.Go { // which is slow, and decides in the same way
				cases = cases[:1]
			}
			for _, room := range cases {
				m, now := open(t, path, 2), room[0]
				m.Repack = weights.Repack(room[2])
				stays := ways.Stays || room[2] == never || room[2] == lean && typ == gguf.IQ2_XXS
				m.available = func() int64 { return now }
				session := must(m.NewSession(t.Context()))
				now = room[1]
				startsMapped := ways.Reads || room[0] == 0 || stays
				for end := prompt; end <= len(tokens); end++ {
					if !slices.Equal(must(session.Next(t.Context(), tokens[:end])), want[end-1]) {
						t.Fatalf("%s with %d bytes: the logits after %d tokens differ", typ, room, end)
					}
					if mapped, all := countMapped(m, typ); end == prompt && startsMapped && mapped < all {
						t.Errorf("%s with %d bytes: a matrix was packed before the first token", typ, room)
					}
				}
				staysMapped := startsMapped && (stays || room[1] == 0)
				if mapped, all := countMapped(m, typ); (mapped == all) != staysMapped && dir == dense {
					t.Errorf("%s with %d bytes: %d of %d matrices are mapped", typ, room, mapped, all)
				}
				testenv.Must(t, m.Settle())
				if mapped, all := countMapped(m, typ); staysMapped && mapped < all || !staysMapped && mapped > 0 {
					t.Errorf("%s with %d bytes: %d of %d matrices are mapped in the end", typ, room, mapped, all)
				}
			}
		})
	}
}

func TestADraftModelIsRepackedAfterItsTarget(t *testing.T) {
	if !matmul.WaysOf(gguf.Q8_0, 0).Reads {
		t.Skip("these kernels pack every matrix at load")
	}
	path := quantized(t, testmodel.Write(t, testmodel.Options{Width: 64, Heads: 2, KVHeads: 1}), gguf.Q8_0)
	target, draft := open(t, path, 1), open(t, path, 1)
	for _, m := range []*Model{target, draft} {
		m.available = func() int64 { return 1 << 40 }
		must(m.NewSession(t.Context()))
	}
	for repacked := true; repacked; repacked = must(RepackNext(target, draft)) {
		waiting, _ := countMapped(target, gguf.Q8_0)
		if mapped, all := countMapped(draft, gguf.Q8_0); waiting > 0 && mapped < all {
			t.Fatalf("the draft was repacked while %d of the target's matrices waited", waiting)
		}
	}
	if mapped, all := countMapped(draft, gguf.Q8_0); mapped > 0 || all == 0 {
		t.Errorf("%d of the draft's %d matrices are still mapped", mapped, all)
	}
}

func TestAFileThatChangesUnderItsMatricesFailsTheStep(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a mapped file cannot be cut short here")
	}
	path := quantized(t, testmodel.Write(t, testmodel.Options{Width: 64, Heads: 2, KVHeads: 1}), gguf.Q8_0)
	m := open(t, path, 2)
	m.available = func() int64 { return 0 }
	session := must(m.NewSession(t.Context()))
	states := must(m.Advance(t.Context(), Step{session, randomTokens(3), 1}))
	logits := make([]float32, m.Spec.Vocabulary)
	testenv.Must(t, m.Logits(states, logits))
	testenv.Must(t, os.Truncate(path, 100))
	if err := m.Logits(states, logits); !errors.Is(err, filestamp.ErrChanged) {
		t.Errorf("got the error %v", err)
	}
}
