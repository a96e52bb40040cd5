package gputest

import (
	"path/filepath"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// mended rounds only the embedding coarsely, so the matrices that a pattern matches change mostly to make up
// for its errors. The rest stay as they are.
func mended(t *testing.T, model, pattern string, s job.Settings, chunks int) string {
	return must(quantize.Run(t.Context(), quantize.Options{
		Settings: s, Model: model, Output: filepath.Join(t.TempDir(), "q.gguf"), Method: "gptq", NoEval: true,
		Type: "Q4_0", TensorTypes: []string{"token_embd=Q4_0", pattern + "=Q8_0", ".=BF16"}, Chunks: chunks,
	})).Output
}

func valuesOf(t *testing.T, path string) map[string][]float32 {
	m := must(source.Open(t.Context(), path, source.Options{}))
	defer func() { testenv.Must(t, m.Close()) }()
	all := map[string][]float32{}
	for _, tensor := range m.Tensors {
		if len(tensor.Shape) > 1 && tensor.Type != gguf.Q4_0 {
			all[tensor.Name] = make([]float32, tensor.Elements())
			testenv.Must(t, tensor.Floats(0, tensor.Rows(), all[tensor.Name], nil))
		}
	}
	return all
}

func TestCalibrationOnTheCardMovesMatricesAsTheCPUDoes(t *testing.T) {
	gpus(t)
	for _, c := range [][2]string{
		{"gpt2", `0\.attn_output|1\.ffn_up`}, {"granitemoe", "_exps"}, {"deepseek_v3", `0\.attn_k_b`},
		{"qwen3_next", `0\.(ssm_out|ffn_down)`},
	} {
		t.Run(c[0], func(t *testing.T) {
			model := testmodel.Write(t, testmodel.Options{Architecture: c[0], Context: 32, DType: "BF16"})
			moves := rig.count("move_rows")
			got, want := valuesOf(t, mended(t, model, c[1], onGPU, 12)), valuesOf(t, mended(t, model, c[1], onCPU, 12))
			if target == "rig" && rig.count("move_rows") < moves+5 {
				t.Error("the text does not stay on the GPU")
			}
			compared := 0
			for name, original := range valuesOf(t, model) {
				if want[name] == nil {
					continue
				}
				simd.Affine(original, original, 0, -1)
				a, b := got[name], want[name]
				simd.Add(a, original)
				simd.Add(b, original)
				if simd.Dot(b, b) < 4e-4*simd.Dot(original, original) { // rounding to Q8_0 is much of so small a change
					continue
				}
				compared++
				if along := simd.Dot(a, b) / max(simd.Dot(a, a), simd.Dot(b, b)); !(along > 0.85) {
					t.Errorf("%s moves only %.2f of the way that it does on the CPU", name, along)
				}
			}
			if compared == 0 {
				t.Error("no matrix has moved")
			}
		})
	}
}

func TestABlocksCalibrationMakesAsManyCopiesForAnyText(t *testing.T) {
	needRig(t)
	for _, architecture := range []string{"llama", "qwen3_moe"} {
		// Both texts hold fewer tokens out than a search of the dampings needs, whose length depends on the data.
		blockCopies := func(chunks int) (copies int) {
			for _, layers := range []int{1, 2} {
				o := testmodel.Options{Architecture: architecture, Layers: layers, Context: 8}
				o.Config = map[string]any{"num_experts_per_tok": 11} // an idle expert would spare some
				model, before := testmodel.Write(t, o), rig.count("copy")
				mended(t, model, "blk", onGPU, chunks)
				copies = rig.count("copy") - before - copies
			}
			return copies
		}
		blockCopies(2) // the self-check comes with the first
		if short, long := blockCopies(6), blockCopies(23); short != long || short == 0 {
			t.Errorf("a block of %s makes %d copies for 6 chunks, and %d for 23", architecture, short, long)
		}
	}
}
