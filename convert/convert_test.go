package convert_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

const upMatrix = "blk.1.ffn_up.weight"

func run(t *testing.T, o convert.Options) convert.Result {
	t.Helper()
	o.Output = filepath.Join(t.TempDir(), "out.gguf")
	result, err := convert.Run(t.Context(), o)
	testenv.Must(t, err)
	return result
}

func converted(t *testing.T, model string) []byte {
	t.Helper()
	return testenv.ReadFile(t, run(t, convert.Options{Model: model}).Output)
}

func open(t *testing.T, path string) *source.Model {
	t.Helper()
	m, err := source.Open(t.Context(), path, source.Options{})
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, m.Close()) })
	return m
}

// refused checks the error, and that an older output is all that the folder holds afterwards.
func refused(ctx context.Context, t *testing.T, o convert.Options, parts ...string) error {
	t.Helper()
	dir := t.TempDir()
	o.Output = filepath.Join(dir, "out.gguf")
	testenv.Must(t, os.WriteFile(o.Output, []byte("older"), 0o644))
	_, err := convert.Run(ctx, o)
	testenv.WantError(t, err, parts...)
	if left, _ := os.ReadDir(dir); len(left) != 1 || string(testenv.ReadFile(t, o.Output)) != "older" {
		t.Errorf("the older output changed, or the folder holds more: %v", left)
	}
	return err
}

// withWeight is a BF16 model with one value of upMatrix replaced.
func withWeight(t *testing.T, value float32) string {
	return testmodel.Write(t, testmodel.Options{DType: "BF16", Edit: func(tensors map[string]*testmodel.Tensor) {
		tensors["model.layers.1.mlp.up_proj.weight"].Values[77] = value
	}})
}

func TestWritesEachType(t *testing.T) {
	tiny := testmodel.Options{DType: "BF16", FeedForward: 80}
	dir, want := testmodel.Write(t, tiny), testmodel.Weights(tiny)["model.layers.1.mlp.up_proj.weight"].Values
	for name, c := range map[string]struct {
		up, down  gguf.Type
		fileType  int
		tolerance float64
	}{
		"Auto": {gguf.BF16, gguf.BF16, 32, 0},
		"f32":  {gguf.F32, gguf.F32, 0, 0},
		"F16":  {gguf.F16, gguf.F16, 1, 0x1p-25},
		"bf16": {gguf.BF16, gguf.BF16, 32, 0},
		"q8_0": {gguf.Q8_0, gguf.F16, 7, 0.002}, // rows of 80 are no whole blocks
	} {
		result := run(t, convert.Options{Model: dir, Type: name})
		m := open(t, result.Output)
		fileType, _ := m.Meta.Int("general.file_type")
		if m.Tensor(upMatrix).Type != c.up || m.Tensor("blk.1.ffn_down.weight").Type != c.down ||
			m.Tensor("output_norm.weight").Type != gguf.F32 || fileType != c.fileType {
			t.Errorf("%s: file type %d with %v", name, fileType, m.Infos())
		}
		if result.Type != c.up.String() || result.Architecture != "llama" || result.Tensors != 21 ||
			result.Parameters != 96576 || result.Bytes != int64(len(testenv.ReadFile(t, result.Output))) {
			t.Errorf("%s: %+v", name, result)
		}
		got := make([]float32, len(want))
		testenv.Must(t, m.Tensor(upMatrix).Floats(0, 80, got, nil))
		for i := range got {
			if math.Abs(float64(got[i]-want[i])) > c.tolerance {
				t.Fatalf("%s: value %d is %v, want %v", name, i, got[i], want[i])
			}
		}
	}
	_ = refused(t.Context(), t, convert.Options{Model: dir, Type: "q4_k_m"}, "q4_k_m", "quantize")
}

func TestBytesDependOnlyOnTheModel(t *testing.T) {
	tiny := testmodel.Options{Architecture: "gpt2", DType: "F16", Vocabulary: 9000}
	dir := testmodel.Write(t, tiny)
	direct := run(t, convert.Options{Model: dir, Type: "q8_0", Settings: job.Settings{Threads: 1}})
	tiny.Shards = 3
	for name, model := range map[string]string{
		"more threads": dir, "shards": testmodel.Write(t, tiny), "its own output": direct.Output,
		"by way of F32": run(t, convert.Options{Model: dir, Type: "f32"}).Output,
	} {
		again := run(t, convert.Options{Model: model, Type: "q8_0", Settings: job.Settings{Threads: 7}})
		if !bytes.Equal(testenv.ReadFile(t, again.Output), testenv.ReadFile(t, direct.Output)) {
			t.Errorf("%s: other bytes", name)
		}
	}
}

func TestDefaultOutputAndJSON(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{})
	t.Chdir(t.TempDir())
	result, err := convert.Run(t.Context(), convert.Options{Model: dir + "/"})
	testenv.Must(t, err)
	data, err := json.Marshal(result)
	testenv.Must(t, err)
	want := fmt.Sprintf(`{"output":"tiny-llama-F32.gguf","type":"F32","architecture":"llama","bytes":%d,`+
		`"tensors":21,"parameters":115008,"shards":1,"moved":0}`, len(testenv.ReadFile(t, "tiny-llama-F32.gguf")))
	if string(data) != want {
		t.Errorf("got %s, want %s", data, want)
	}
}

func TestEqualSpellingsGiveEqualFiles(t *testing.T) {
	for _, kind := range []string{"default", "linear", "llama3", "yarn"} {
		scaling := func(typeKey string) map[string]any {
			return map[string]any{typeKey: kind, "factor": 4, "original_max_position_embeddings": 256}
		}
		modern := scaling("rope_type")
		modern["rope_theta"] = 500
		var files [][]byte
		for _, config := range []map[string]any{
			{"rope_theta": 500, "rope_scaling": scaling("rope_type")},
			{"rope_theta": 500, "rope_scaling": scaling("type"), "head_dim": nil},
			{"rope_theta": nil, "rope_parameters": modern},
		} {
			result := run(t, convert.Options{Model: testmodel.Write(t, testmodel.Options{Config: config})})
			m := open(t, result.Output)
			files = append(files, testenv.ReadFile(t, result.Output))
			base, _ := m.Meta.Float("llama.rope.freq_base")
			hasFactors := m.Tensor("rope_freqs.weight") != nil
			if base != 500 || hasFactors != (kind == "llama3") || !bytes.Equal(files[0], files[len(files)-1]) {
				t.Errorf("%v gives base %v, or other tensors or bytes", config, base)
			}
		}
	}
	dynamic := map[string]any{"rope_scaling": map[string]any{"type": "dynamic", "factor": 2}}
	unknown := testmodel.Write(t, testmodel.Options{Config: dynamic})
	_ = refused(t.Context(), t, convert.Options{Model: unknown}, "config.json", `"dynamic"`)
}

func TestDamagedShardWritesNothing(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Shards: 2})
	shard := filepath.Join(dir, "model-00002-of-00002.safetensors")
	testenv.Must(t, os.Truncate(shard, int64(len(testenv.ReadFile(t, shard))-1)))
	_ = refused(t.Context(), t, convert.Options{Model: dir}, shard, "cut short")
}

func TestNeverWritesAnInfinity(t *testing.T) {
	large := withWeight(t, 70000)
	_ = refused(t.Context(), t, convert.Options{Model: large, Type: "f16"}, upMatrix, "F16")
	if result := run(t, convert.Options{Model: large}); result.Type != "BF16" {
		t.Errorf("auto gives %s", result.Type)
	}
	for _, value := range []float64{math.NaN(), math.Inf(-1)} {
		for _, kind := range []string{"auto", "f32", "q8_0"} {
			damaged := withWeight(t, float32(value))
			_ = refused(t.Context(), t, convert.Options{Model: damaged, Type: kind}, upMatrix, "damaged")
		}
	}
	var messages string
	settings := job.Settings{Progress: func(e job.Event) { messages += e.Message }}
	run(t, convert.Options{Model: withWeight(t, 1e30), Type: "q8_0", Settings: settings})
	if !strings.Contains(messages, upMatrix) || !strings.Contains(messages, "clipped") {
		t.Errorf("a value beyond Q8_0 gives the messages %q", messages)
	}
}

func TestEditedJSONAndLinksGiveTheSameFile(t *testing.T) {
	tiny := testmodel.Options{Shards: 2}
	clean := testmodel.Write(t, tiny)
	want := converted(t, clean)

	edited := testmodel.Write(t, tiny)
	entries, err := os.ReadDir(edited)
	testenv.Must(t, err)
	for _, entry := range entries {
		if path := filepath.Join(edited, entry.Name()); filepath.Ext(path) == ".json" {
			text := string(testenv.ReadFile(t, path))
			if entry.Name() == "config.json" {
				const odd = `"head_dim": null, "rope_scaling": null, "quantization_config": null, ` +
					`"limit": [NaN, Infinity, -Infinity]`
				text = strings.Replace(text, `"head_dim": 16`, odd, 1)
			}
			testenv.Must(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")), 0o644))
		}
	}
	config := testenv.ReadFile(t, filepath.Join(edited, "config.json"))
	if !bytes.Contains(config, []byte("NaN")) || !bytes.Equal(converted(t, edited), want) {
		t.Error("edited JSON gives other bytes")
	}

	linked := filepath.Join(t.TempDir(), filepath.Base(clean))
	testenv.Must(t, os.Mkdir(linked, 0o755))
	for _, entry := range entries {
		if err := os.Symlink(filepath.Join(clean, entry.Name()), filepath.Join(linked, entry.Name())); err != nil {
			t.Skipf("links cannot be made here: %v", err)
		}
	}
	if !bytes.Equal(converted(t, linked), want) {
		t.Error("a folder of links gives other bytes")
	}
}

func TestStoppedRunLeavesTheOlderOutput(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	o := convert.Options{Model: testmodel.Write(t, testmodel.Options{})}
	o.Progress = func(e job.Event) {
		if e.Done > e.Total/2 {
			cancel()
		}
	}
	if err := refused(ctx, t, o); !errors.Is(err, context.Canceled) {
		t.Errorf("got error %v", err)
	}
}

func TestChecksTheOutputBeforeTheModel(t *testing.T) {
	dir := t.TempDir()
	_, err := convert.Run(t.Context(), convert.Options{
		Model: filepath.Join(dir, "absent"), Output: filepath.Join(dir, "nowhere", "out.gguf"),
	})
	testenv.WantError(t, err, "nowhere does not exist")
}

func TestRefusesToOverwriteAnInput(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Shards: 2})
	file := run(t, convert.Options{Model: dir}).Output
	link := filepath.Join(t.TempDir(), "link.gguf")
	testenv.Must(t, os.Link(file, link))
	outputs := map[string]string{file: file, link: file}
	entries, err := os.ReadDir(dir)
	testenv.Must(t, err)
	for _, entry := range entries {
		outputs[filepath.Join(dir, entry.Name())] = dir
	}
	for output, model := range outputs {
		before := testenv.ReadFile(t, output)
		_, err := convert.Run(t.Context(), convert.Options{Model: model, Output: output, Type: "f16"})
		testenv.WantError(t, err, "same file")
		if !bytes.Equal(testenv.ReadFile(t, output), before) {
			t.Errorf("%s changed", output)
		}
	}
}

func TestQuantizedSourceIsCopiedOrWidenedButNotRoundedAgain(t *testing.T) {
	path := filepath.Join(t.TempDir(), "in.gguf")
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", "unheard")
	meta.Set("split.count", uint16(1))
	w, err := gguf.Create(path, meta, []gguf.TensorInfo{{Name: upMatrix, Type: gguf.Q4_0, Shape: []int{32, 2}}})
	testenv.Must(t, err)
	_, err = w.Write(make([]byte, 36))
	testenv.Must(t, errors.Join(err, w.Commit()))
	for kind, want := range map[string]gguf.Type{"auto": gguf.Q4_0, "f16": gguf.F16} {
		output := run(t, convert.Options{Model: path, Type: kind}).Output
		got := open(t, output).Tensor(upMatrix).Type
		if got != want || bytes.Contains(testenv.ReadFile(t, output), []byte("split.")) {
			t.Errorf("%s gives %v, or keeps the split keys", kind, got)
		}
	}
	_ = refused(t.Context(), t, convert.Options{Model: path, Type: "q8_0"}, upMatrix, "--allow-requantize")
}
