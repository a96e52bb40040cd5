package mix

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

const families = "smollm3|granite|granitemoe|granitehybrid|qwen35|qwen35moe|qwen3next|gemma4|gpt-oss|glm4moe|" +
	"deepseek2|nemotron_h|nemotron_h_moe|lfm2|lfm2moe|mistral3"

// rareMatrices are those of the families that test-llama-archs leaves out.
var rareMatrices = []string{
	"per_layer_token_embd", "per_layer_model_proj", "dense_2", "dense_3", "position_embd", "token_types",
	"blk.3.inp_gate", "blk.3.proj", "blk.3.ffn_latent_down", "blk.3.ffn_latent_up",
	"blk.15.nextn.eh_proj", "blk.15.nextn.embed_tokens", "blk.15.nextn.shared_head_head",
}

// deepen repeats the layers of a tiny model, since many rules go by depth. Its matrices get four rows, and
// wide ones whole blocks of 256, so that no fallback hides a rule.
func deepen(file *gguf.File, times int) (*gguf.Metadata, []gguf.TensorInfo) {
	meta := file.Metadata()
	architecture, _ := meta.String("general.architecture")
	layers, _ := meta.Int(architecture + ".block_count")
	for _, key := range meta.Keys() {
		value, _ := meta.Get(key)
		if list := reflect.ValueOf(value); list.Kind() == reflect.Slice && list.Len() == layers {
			repeated := reflect.Zero(list.Type())
			for range times {
				repeated = reflect.AppendSlice(repeated, list)
			}
			meta.Set(key, repeated.Interface())
		}
	}
	meta.Set(architecture+".block_count", uint32(layers*times))
	var tensors []gguf.TensorInfo
	for _, t := range file.Tensors() {
		if len(t.Shape) > 1 && t.Shape[1] > 4 {
			t.Shape = slices.Concat([]int{t.Shape[0], 4}, t.Shape[2:])
		}
		if t.Shape[0] > 128 {
			t.Shape = slices.Concat([]int{256}, t.Shape[1:])
		}
		layer := layerOf(t.Name)
		if layer < 0 {
			tensors = append(tensors, t)
			continue
		}
		role := strings.SplitN(t.Name, ".", 3)[2]
		for i := range times {
			t.Name = fmt.Sprintf("blk.%d.%s", i*layers+layer, role)
			tensors = append(tensors, t)
		}
	}
	for _, name := range rareMatrices {
		rare := gguf.TensorInfo{Name: name + ".weight", Type: gguf.F32, Shape: []int{256, 4}}
		if !slices.ContainsFunc(tensors, func(t gguf.TensorInfo) bool { return t.Name == rare.Name }) {
			tensors = append(tensors, rare)
		}
	}
	return meta, tensors
}

func writeZeros(t *testing.T, meta *gguf.Metadata, tensors []gguf.TensorInfo) string {
	path := filepath.Join(t.TempDir(), "model.gguf")
	w, err := gguf.Create(path, meta, tensors)
	testenv.Must(t, err)
	for _, tensor := range tensors {
		_, err := w.Write(make([]byte, tensor.Bytes()))
		testenv.Must(t, err)
	}
	testenv.Must(t, w.Commit())
	return path
}

// dryRunLine matches a tensor's name, its stored type, and its new type if it has one.
var dryRunLine = regexp.MustCompile(`(?m)^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),[^(\n]*(?:\((\w+)\))?$`)

func TestPlansEqualThoseOfTodaysLlamaQuantizeForEachFamily(t *testing.T) {
	programs := os.Getenv("ZQ_TEST_LLAMA_NATIVE")
	if programs == "" {
		t.Skip("set ZQ_TEST_LLAMA_NATIVE to a folder with llama-quantize and test-llama-archs of llama.cpp 1.0")
	}
	run := func(t *testing.T, program string, arguments ...string) string {
		output, err := exec.CommandContext(t.Context(), filepath.Join(programs, program), arguments...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s %v: %v\n%s", program, arguments, err, output[max(0, len(output)-500):])
		}
		return string(output)
	}
	folder := t.TempDir()
	run(t, "test-llama-archs", "--arch", "^("+families+")$", "--out", folder)
	paths, err := filepath.Glob(filepath.Join(folder, "*.gguf"))
	if err != nil || len(paths) <= strings.Count(families, "|") {
		t.Fatalf("test-llama-archs saved only %v (%v)", paths, err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			file, err := gguf.Open(path)
			testenv.Must(t, err)
			meta, tensors := deepen(file, 8)
			testenv.Must(t, file.Close())
			deep, names := writeZeros(t, meta, tensors), stockNames()
			if model, _ := readTraits(meta, tensors); model.experts > 1 {
				names = append(names, microscaledMix.Name)
			}
			for _, name := range names {
				choices := plan(t, name, meta, tensors, Options{})
				lines := dryRunLine.FindAllStringSubmatch(run(t, "llama-quantize", "--dry-run", deep, name), -1)
				if len(lines) != len(tensors) {
					t.Fatalf("%s: llama-quantize lists %d of %d tensors", name, len(lines), len(tensors))
				}
				for _, line := range lines {
					got, want := choices[line[1]].Type.String(), line[2]
					if line[3] != "" {
						want = line[3]
					}
					// zq leaves a classifier's few rows in floats on purpose.
					if !strings.EqualFold(got, want) && line[1] != "cls.output.weight" {
						t.Errorf("%s: %s is %s, want %s", name, line[1], got, want)
					}
				}
			}
		})
	}
}
