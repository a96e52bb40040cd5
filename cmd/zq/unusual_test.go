package main

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/quantize"
)

type tensorMap = map[string]*testmodel.Tensor

func sameTensors(t *testing.T, a, b string, flags ...string) {
	t.Helper()
	d := result[inspect.Difference](zq(t, "info --json", append(flags, a, b)...))
	if len(d.Tensors) > 0 || d.Equal == 0 {
		t.Errorf("%d tensors are equal, and these differ: %+v", d.Equal, d.Tensors)
	}
}

func TestTheTextModelIsFoundInAVisionModel(t *testing.T) {
	o := testmodel.Options{Architecture: "gemma3_text", Heads: 8, KVHeads: 4, HeadWidth: 256, Tied: true}
	plain := testmodel.Write(t, o)
	o.Edit = func(tensors tensorMap) {
		for name, tensor := range maps.Clone(tensors) {
			delete(tensors, name)
			tensors["language_model."+name] = tensor
		}
		tensors["vision_tower.patch.weight"] = &testmodel.Tensor{DType: "F32", Shape: []int{1}, Values: []float32{1}}
	}
	inFolder(t, testmodel.Write(t, o))
	writeFile(t, "model/config.json", `{"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"],
		"text_config": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 320}}`)
	zq(t, "convert model").exits(0, "1 tensors", "vision_tower.patch.weight")
	sameTensors(t, plain, "model-F32.gguf")
}

func TestExpertsAreTheSameInEachLayout(t *testing.T) {
	stacked := func(layout map[string][]string) string {
		edit := func(tensors tensorMap) {
			for name, parts := range layout {
				stack := &testmodel.Tensor{DType: "F32"}
				for i := range testmodel.Experts * len(parts) {
					expert, part := i/len(parts), parts[i%len(parts)]
					single := fmt.Sprintf("model.layers.0.mlp.experts.%d.%s_proj.weight", expert, part)
					shape := tensors[single].Shape
					stack.Shape = []int{testmodel.Experts, len(parts) * shape[0], shape[1]}
					stack.Values = append(stack.Values, tensors[single].Values...)
					delete(tensors, single)
				}
				tensors["model.layers.0.mlp."+name] = stack
			}
		}
		return testmodel.Write(t, testmodel.Options{Architecture: "qwen3_moe", Layers: 1, Edit: edit})
	}
	sameTensors(t, stacked(nil), stacked(map[string][]string{
		"experts.gate_up_proj": {"gate", "up"}, "experts.down_proj": {"down"},
	}))
	sameTensors(t, stacked(nil), stacked(map[string][]string{
		"switch_mlp.gate_proj.weight": {"gate"}, "switch_mlp.up_proj.weight": {"up"},
		"switch_mlp.down_proj.weight": {"down"},
	}))
}

func TestAnExpertThatNoTokenReaches(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v3", Edit: func(tensors tensorMap) {
		tensors["model.layers.1.mlp.gate.e_score_correction_bias"].Values[10] = -9
	}}))
	const report = `expert 10 of "blk.1.ffn_down_exps.weight" saw 0`
	zq(t, "imatrix model --chunks 4 --ctx 128 -o seen.gguf").exits(0, report)
	m, err := imatrixfile.Read("seen.gguf")
	testenv.Must(t, err)
	var pairs float32
	counts := m.Entry("blk.1.ffn_up_exps.weight").Counts
	for _, count := range counts {
		pairs += count
	}
	if counts[10] != 0 || pairs != 4*128*3 {
		t.Errorf("the counts are %v", counts)
	}

	losses := map[string]float64{}
	for name, flags := range map[string]string{"rtn": "--method rtn", "best": "-t 3", "cramped": "-t 1 --memory 1"} {
		command := "quantize model --imatrix seen.gguf --type Q4_0 --json -o " + name + ".gguf " + flags
		r := result[quantize.Result](zq(t, command))
		losses[name] = r.Check.KLDMean
		if !strings.Contains(strings.Join(r.Notes, ""), report) {
			t.Errorf("%s notes %q", name, r.Notes)
		}
	}
	if !(losses["best"] < losses["rtn"] && losses["rtn"] < 0.2) {
		t.Errorf("the losses are %v", losses)
	}
	if !bytes.Equal(testenv.ReadFile(t, "best.gguf"), testenv.ReadFile(t, "cramped.gguf")) {
		t.Error("the bytes depend on the threads, or on how many experts are rounded together")
	}
}

func TestTheMixForExperts(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v3", Width: 256}))
	wanted := map[string]string{}
	for _, tensor := range result[quantize.Result](zq(t, "quantize model --type moe_iq2 --dry-run --json")).Tensors {
		wanted[tensor.Name] = tensor.FallbackFrom + ">" + tensor.Type
	}
	for name, want := range map[string]string{
		"blk.1.ffn_gate_exps":  ">IQ2_XXS",
		"blk.1.ffn_up_exps":    ">IQ2_XXS",
		"blk.1.ffn_down_exps":  "Q2_K>Q4_0",
		"blk.1.ffn_gate_inp":   ">F32",
		"blk.1.ffn_down_shexp": ">Q8_0",
		"blk.0.ffn_up":         ">Q8_0",
		"blk.0.attn_k_b":       ">Q8_0",
		"output":               ">Q8_0",
	} {
		if wanted[name+".weight"] != want {
			t.Errorf("%s is %s, want %s", name, wanted[name+".weight"], want)
		}
	}
	zq(t, "quantize --type MOE_IQ2 --dry-run", testmodel.Write(t, testmodel.Options{})).exits(exitError, "has none")
}

func TestFoldingKeepsTheFunctionOfUnusualBlocks(t *testing.T) {
	for _, architecture := range testmodel.Unusual {
		inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: architecture}))
		zq(t, "quantize model --method awq --type Q5_1 --chunks 1 --no-eval -o folded.gguf").exits(0)
		if r := result[eval.Result](zq(t, "eval folded.gguf --base model --chunks 1 --json")); *r.KLDMean > 0.06 {
			t.Errorf("%s loses %g", architecture, *r.KLDMean)
		}
	}
}

func TestAnEmbedderThroughEachCommand(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: "bert", Context: 64}))
	lines := shell{stdin: "one text\r\n\nanother\n"}.run(t, "run model").exits(0).stdout
	got := result[reply.Embedded](zq(t, "run model --json -p another")).Embedding
	if len(got) != 64 || !strings.HasSuffix(lines, fmt.Sprintln(got[63])) || strings.Count(lines, "\n") != 2 {
		t.Errorf("got %v, and the lines %q", got, lines)
	}
	zq(t, "run model -p", strings.Repeat("long ", 70)).exits(exitError, "length is 64 tokens", "--truncate")
	zq(t, "run model --truncate -p", strings.Repeat("long ", 70)).exits(0)
	zq(t, "run model -p a --document b").exits(exitUsage, "not a ranking model")
	zq(t, "eval model").exits(exitUsage, "--base")
	zq(t, "eval model --base model --chunks 4 --min-cosine 1 --min-rank-correlation 1").
		exits(0).prints("1.000000", "pass")
	zq(t, "eval model --base model --chunks 1 --max-kld 1").exits(exitUsage, "no mean KL divergence")
	zq(t, "quantize model --type Q4_0 --chunks 16 -o small.gguf").exits(0).prints("cosine")
	zq(t, "eval small.gguf --base model --chunks 8 --min-cosine 0.99999 --min-rank-correlation 0.5").
		exits(exitGate, "mean cosine of small.gguf")
}

func TestAnAdapterIsMergedWithItsScale(t *testing.T) {
	const module = "model.layers.0.self_attn.q_proj"
	shifted := func(by float32) string {
		edit := func(tensors tensorMap) { tensors[module+".weight"].Values[9*64+2] += by }
		return testmodel.Write(t, testmodel.Options{Edit: edit})
	}
	unit := func(place int, shape ...int) *testmodel.Tensor {
		return &testmodel.Tensor{DType: "F32", Shape: shape, Values: slices.Insert(make([]float32, 63), place, 1)}
	}
	inFolder(t, shifted(0))
	testenv.Must(t, os.Mkdir("tuned", 0o755))
	writeFile(t, "tuned/adapter_config.json", `{"peft_type": "LORA", "r": 1, "lora_alpha": 4}`)
	writeFile(t, "tuned/adapter_model.safetensors", string(testmodel.Safetensors(t, tensorMap{
		"base_model.model." + module + ".lora_A.weight": unit(2, 1, 64),
		"base_model.model." + module + ".lora_B.weight": unit(9, 64, 1),
	})))
	sameTensors(t, "model", shifted(2), "--lora", "tuned:0.5")
	zq(t, "convert tuned --base model -o tuned.gguf").exits(0)
	sameTensors(t, "model", shifted(4), "--lora", "tuned.gguf")
	zq(t, "info model --lora tuned:much").exits(exitUsage, "scale")
	zq(t, "quantize model --method awq --type Q4_0 --chunks 1 --no-eval -o folded.gguf").exits(0)
	zq(t, "run folded.gguf --lora tuned -p a").exits(exitError, "folded scales")
}

func TestADeltaIsCreatedDescribedAndApplied(t *testing.T) {
	fine := testmodel.Tuned(t, testmodel.Options{}, 1)
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	zq(t, "delta create model --lossless -o exact.delta", fine).exits(0).prints("a lossless delta")
	sameTensors(t, "model", fine, "--delta", "exact.delta")
	zq(t, "delta create model --chunks 1 -o signs.delta", fine).exits(0).prints("KLD from the fine-tune")
	zq(t, "info signs.delta").exits(0).prints("a 1-bit delta", "base: model")
	zq(t, "delta apply model signs.delta --type Q4_0 --method rtn --chunks 1 --no-eval -o out.gguf").exits(0)
	zq(t, "delta apply out.gguf signs.delta -o wrong.gguf").exits(exitError, "other weights")
	zq(t, "bench model --delta signs.delta -p 4 -n 2 -r 1").exits(0)
	zq(t, "serve model --delta a=signs.delta --delta a=exact.delta").exits(exitUsage, "two fine-tunes")
}
