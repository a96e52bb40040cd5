package mix

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
)

type shape struct {
	architecture                                        string
	layers, width, heads, kvHeads, feedForward, experts int
	tied, fused                                         bool
}

var shapes = map[string]shape{
	"smollm2-135m": {"llama", 30, 576, 9, 3, 1536, 0, true, false},
	"smollm2-1.7b": {"llama", 24, 2048, 32, 32, 8192, 0, true, false},
	"gpt2":         {"gpt2", 12, 768, 12, 12, 3072, 0, true, true},
	"qwen3-4b":     {"qwen3", 36, 2560, 32, 8, 9728, 0, true, false},
	"llama-65b":    {"llama", 80, 8192, 64, 64, 22016, 0, false, false},
	"llama-70b":    {"llama", 80, 8192, 64, 8, 28672, 0, false, false},
	"mixtral":      {"llama", 32, 4096, 32, 8, 14336, 8, false, false},
	"qwen2-moe":    {"qwen2moe", 24, 2048, 16, 16, 1408, 60, false, false},
	"falcon-40b":   {"falcon", 60, 8192, 128, 8, 32768, 0, false, true},
}

// build gives every matrix 64 rows, as only the length of a row matters.
func (s shape) build() (*gguf.Metadata, []gguf.TensorInfo) {
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", s.architecture)
	meta.Set(s.architecture+".block_count", uint32(s.layers))
	meta.Set(s.architecture+".expert_count", uint32(s.experts))
	meta.Set(s.architecture+".attention.head_count", uint32(s.heads))
	meta.Set(s.architecture+".attention.head_count_kv", slices.Repeat([]int32{int32(s.kvHeads)}, s.layers))
	tensors := []gguf.TensorInfo{{Name: "output_norm.weight", Type: gguf.F32, Shape: []int{s.width}}}
	prefix := ""
	add := func(wanted bool, columns int, kinds ...string) {
		for _, kind := range kinds {
			if wanted {
				tensors = append(tensors, gguf.TensorInfo{
					Name: prefix + kind + ".weight", Type: gguf.F16, Shape: []int{columns, 64},
				})
			}
		}
	}
	add(true, s.width, "token_embd")
	add(!s.tied, s.width, "output")
	add(s.architecture == "gpt2", s.width, "position_embd")
	for layer := range s.layers {
		prefix = fmt.Sprintf("blk.%d.", layer)
		add(s.fused, s.width, "attn_qkv")
		add(!s.fused, s.width, "attn_q", "attn_k", "attn_v")
		add(true, s.width, "attn_output")
		add(s.experts == 0, s.width, "ffn_up")
		add(s.experts == 0 && !s.fused, s.width, "ffn_gate")
		add(s.experts == 0, s.feedForward, "ffn_down")
		add(s.experts > 0, s.width, "ffn_gate_inp")
		add(s.experts > 0, s.feedForward, "ffn_down_exps")
		add(s.architecture == "qwen2moe", 2*s.feedForward, "ffn_down_shexp")
	}
	return meta, tensors
}

type fataler interface {
	Helper()
	Fatal(...any)
}

func plan(
	t fataler, name string, meta *gguf.Metadata, tensors []gguf.TensorInfo, o Options, overrides ...string,
) map[string]Choice {
	t.Helper()
	m, err := Parse(name)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range overrides {
		override, err := ParseOverride(text)
		if err != nil {
			t.Fatal(err)
		}
		o.Overrides = append(o.Overrides, override)
	}
	choices, err := m.Plan(meta, tensors, o)
	if err != nil {
		t.Fatal(err)
	}
	byName := map[string]Choice{}
	for i, tensor := range tensors {
		byName[tensor.Name] = choices[i]
	}
	return byName
}

// stockNames are those of llama.cpp's mixes that suit any model.
func stockNames() []string {
	return slices.DeleteFunc(Names(), func(name string) bool {
		return name == expertsMix.Name || name == microscaledMix.Name
	})
}

func TestPlansEqualThoseOfLlamaQuantize(t *testing.T) {
	types := map[byte]gguf.Type{
		'2': gguf.Q2_K, '3': gguf.Q3_K, '4': gguf.Q4_K, '5': gguf.Q5_K, '6': gguf.Q6_K, '8': gguf.Q8_0,
		'a': gguf.Q4_0, 'b': gguf.Q4_1, 'c': gguf.Q5_0, 'd': gguf.Q5_1, 'h': gguf.F16, 'B': gguf.BF16, 'f': gguf.F32,
		'i': gguf.IQ1_S, 'j': gguf.IQ1_M, 'k': gguf.IQ2_XXS, 'l': gguf.IQ2_XS, 'm': gguf.IQ2_S,
		'n': gguf.IQ3_XXS, 'o': gguf.IQ3_S, 'p': gguf.IQ4_XS, 'q': gguf.IQ4_NL,
	}
	data, err := os.ReadFile("testdata/llama-quantize.txt")
	if err != nil {
		t.Fatal(err)
	}
	untested := stockNames()
	for line := range strings.Lines(string(data)) {
		fields := strings.Fields(line)
		if fields[0] == "#" {
			continue
		}
		untested = slices.DeleteFunc(untested, func(name string) bool { return name == fields[1] })
		meta, tensors := shapes[fields[0]].build()
		choices := plan(t, fields[1], meta, tensors, Options{Importance: fields[2] == "yes"})
		letters := map[string]string{"output_norm": "f"}
		for _, field := range fields[3:] {
			kind, sequence, _ := strings.Cut(field, "=")
			letters[kind] = sequence
		}
		letters["ffn_gate"] = letters["ffn_up"]
		for name, choice := range choices {
			parts := strings.Split(name, ".")
			sequence := letters[parts[len(parts)-2]]
			if want := types[sequence[max(layerOf(name), 0)%len(sequence)]]; choice.Type != want {
				t.Errorf("%v: %s is %s, want %s", fields[:3], name, choice.Type, want)
			}
		}
	}
	if len(untested) > 0 {
		t.Errorf("no expectation for %v", untested)
	}
}

func TestParse(t *testing.T) {
	for name, want := range map[string]uint32{
		"f32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q2_K": 10,
		"Q3_K_S": 11, "q3_k": 12, "Q3_K_L": 13, "Q4_K_S": 14, "Q4_K": 15, " q4_K_m": 15,
		"Q5_K_S": 16, "Q5_K": 17, "Q6_K": 18, "Q2_K_S": 21, "bf16": 32,
		"IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XS": 22, "IQ3_XXS": 23, "IQ1_S": 24, "IQ4_NL": 25,
		"IQ3_S": 26, "IQ3_M": 27, "IQ2_S": 28, "IQ2_M": 29, "iq4_xs": 30, "IQ1_M": 31, "mxfp4_moe": 38,
	} {
		if m, err := Parse(name); err != nil || m.FileType != want {
			t.Errorf("%q: file type %d (%v), want %d", name, m.FileType, err, want)
		}
	}
	for name, want := range map[string]string{
		"tq1_0": "TQ1_0 is not supported by this release", "Q4": `unknown type "Q4"`, "": "Q4_K_M",
	} {
		if _, err := Parse(name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: error %v, want %q", name, err, want)
		}
	}
}

func TestOddRowsFallBack(t *testing.T) {
	fallbacks := map[string]gguf.Type{"Q2_K": gguf.Q4_0, "Q3_K_S": gguf.Q4_0, "Q4_K_M": gguf.Q5_0, "Q5_K_M": gguf.Q5_1,
		"Q6_K": gguf.Q8_0, "Q4_0": gguf.Q4_0, "Q8_0": gguf.Q8_0, "IQ2_XXS": gguf.IQ4_NL, "IQ4_XS": gguf.IQ4_NL}
	for _, columns := range []int{288, 896, 14} {
		meta, tensors := shape{"llama", 2, columns, 1, 1, 256, 0, true, false}.build()
		for name, want := range fallbacks {
			if columns == 14 {
				want = gguf.F16
			}
			m, _ := Parse(name)
			for _, pure := range []bool{false, true} {
				got := plan(t, name, meta, tensors, Options{Pure: pure})["blk.0.attn_q.weight"]
				if got != (Choice{want, m.Base, true, false}) {
					t.Errorf("%s, rows of %d, pure %v: %v, want %s", name, columns, pure, got, want)
				}
			}
		}
	}
}

func TestOverridesWin(t *testing.T) {
	meta, tensors := shapes["smollm2-135m"].build()
	for _, name := range []string{"Q4_K_M", "F16"} {
		for _, pure := range []bool{false, true} {
			want := plan(t, name, meta, tensors, Options{Pure: pure})
			want["blk.1.ffn_down.weight"] = Choice{gguf.Q2_K, gguf.Q2_K, true, false}
			want["blk.2.ffn_down.weight"] = Choice{gguf.BF16, gguf.BF16, true, false}
			want["blk.0.attn_v.weight"] = Choice{gguf.Q5_1, gguf.Q5_K, true, false}
			got := plan(t, name, meta, tensors, Options{Pure: pure},
				`\.1\.ffn_down=q2_k`, `\.[12]\.ffn_down=bf16`, `^blk\.0\.attn_(v|norm)=Q5_K`)
			for tensor := range want {
				if got[tensor] != want[tensor] {
					t.Errorf("%s, pure %v: %s is %v, want %v", name, pure, tensor, got[tensor], want[tensor])
				}
			}
		}
	}
}

func TestUselessOverrideIsAnError(t *testing.T) {
	meta, tensors := shapes["gpt2"].build()
	m, _ := Parse("Q4_K_M")
	for text, want := range map[string]string{
		"attn_z=Q8_0": "matches no tensor", "norm|position=Q8_0": "never quantized",
		"attn": "REGEX=TYPE", "=Q8_0": "REGEX=TYPE",
		"(=Q8_0": "missing closing )", "attn=Q4_K_M": "write Q4_K", "attn=Q9": `unknown type "Q9"`,
		"attn=nvfp4": "not supported by this release",
	} {
		override, err := ParseOverride(text)
		if err == nil {
			_, err = m.Plan(meta, tensors, Options{Pure: true, Overrides: []Override{override}})
		}
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "--tensor-type") {
			t.Errorf("%q: error %v, want %q", text, err, want)
		}
	}
}

func TestSmallAndIntegerTensorsAreCopied(t *testing.T) {
	tensors := []gguf.TensorInfo{
		{Name: "table.weight", Type: gguf.I32, Shape: []int{256, 4}},
		{Name: "one_row.weight", Type: gguf.BF16, Shape: []int{256, 1}},
	}
	for _, name := range []string{"blk.0.ssm_a", "blk.0.x.bias", "blk.0.attn_q_norm.weight", "blk.0.ssm_conv1d.weight",
		"blk.0.time_mix_w1.weight", "token_types.weight", "v.patch_embd.weight"} {
		tensors = append(tensors, gguf.TensorInfo{Name: name, Type: gguf.F32, Shape: []int{256, 4}})
	}
	choices := plan(t, "Q4_K_M", nil, tensors, Options{})
	for _, tensor := range tensors {
		if got := choices[tensor.Name]; got != (Choice{tensor.Type, tensor.Type, false, false}) {
			t.Errorf("%s: %v", tensor.Name, got)
		}
	}
}

func TestMalformedCountIsNamed(t *testing.T) {
	meta, tensors := shapes["gpt2"].build()
	meta.Set("gpt2.block_count", "12")
	m, _ := Parse("Q4_K_M")
	if _, err := m.Plan(meta, tensors, Options{}); err == nil || !strings.Contains(err.Error(), "gpt2.block_count") {
		t.Errorf("error %v", err)
	}
}

func TestChoicesFitTheirRowsInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		width := rapid.SampledFrom([]int{14, 32, 288, 512})
		meta, tensors := shape{
			rapid.SampledFrom([]string{"llama", "falcon", "novel"}).Draw(t, "architecture"),
			rapid.IntRange(1, 20).Draw(t, "layers"),
			width.Draw(t, "width"), 8, rapid.IntRange(0, 8).Draw(t, "kvHeads"),
			width.Draw(t, "feedForward"), rapid.IntRange(0, 9).Draw(t, "experts"),
			rapid.Bool().Draw(t, "tied"), rapid.Bool().Draw(t, "fused"),
		}.build()
		name := rapid.SampledFrom(stockNames()).Draw(t, "mix")
		want := plan(t, name, meta, tensors, Options{})
		got := plan(t, name, meta, rapid.Permutation(tensors).Draw(t, "order"), Options{})
		for _, tensor := range tensors {
			choice := got[tensor.Name]
			if choice != want[tensor.Name] || tensor.Columns()%choice.Type.BlockSize() != 0 {
				t.Fatalf("%v is %v, and %v in order", tensor, choice, want[tensor.Name])
			}
		}
	})
}

func FuzzParseOverride(f *testing.F) {
	f.Add(`blk\.[0-3]\.ffn_(up|down)=q5_k`)
	f.Add("a=b=F16")
	f.Fuzz(func(t *testing.T, text string) {
		first, err := ParseOverride(text)
		if err != nil {
			return
		}
		if again, err := ParseOverride(first.String()); err != nil || again.String() != first.String() {
			t.Errorf("%q reads back as %v (%v)", first, again, err)
		}
	})
}
