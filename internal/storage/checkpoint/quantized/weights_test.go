package quantized

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// fixtures names the files in testdata, which conformance/fixtures.py had each format's own library
// write, with the method and the type that each is read as.
var fixtures = map[string]struct {
	method string
	kept   gguf.Type
}{
	"nf4":                      {bitsAndBytes, gguf.F16},
	"nf4-odd-shape":            {bitsAndBytes, gguf.F16},
	"nf4-double-bf16":          {bitsAndBytes, gguf.BF16},
	"nf4-stored-as-bf16":       {bitsAndBytes, gguf.BF16},
	"fp4-f16":                  {bitsAndBytes, gguf.F16},
	"fp4-double-stored-as-f32": {bitsAndBytes, gguf.F16},
	"int8":                     {bitsAndBytes, gguf.Q8_0},
	"mlx-3":                    {mlx, gguf.Q4_1},
	"mlx-5":                    {mlx, gguf.Q5_1},
	"mlx-mxfp4":                {mlx, gguf.MXFP4},
	"mlx-nvfp4":                {mlx, gguf.BF16},
	"mlx-mxfp8":                {mlx, gguf.BF16},
	"gpt-oss":                  {mxfp4, gguf.MXFP4},
	"gptq-4":                   {gptq, gguf.Q4_1},
	"gptq-3-v2":                {gptq, gguf.Q4_0},
	"awq":                      {awq, gguf.Q4_1},
	"compressed-4":             {compressed, gguf.Q4_0},
	"compressed-4-zeros":       {compressed, gguf.Q4_1},
	"compressed-fp8-tiles":     {compressed, gguf.BF16},
}

type tensors = map[string]*checkpoint.Tensor

type fixture struct {
	tensors tensors
	config  string
	wanted  *checkpoint.Tensor
}

func load(t testing.TB, name string) fixture {
	t.Helper()
	file, err := checkpoint.Single("testdata", name+".safetensors").Open(t.Context(), nil)
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, file.Close()) })
	f := fixture{file.Tensors, string(file.Tensors["config"].Data), file.Tensors["wanted"]}
	delete(f.tensors, "config")
	delete(f.tensors, "wanted")
	return f
}

// read returns the weight of the module "layer", and its method.
func read(config string, stored tensors) (lazytensor.Matrix, string, error) {
	var values map[string]any
	if err := json.Unmarshal([]byte(config), &values); err != nil {
		return lazytensor.Matrix{}, "", err
	}
	scheme, err := Parse(values)
	if err != nil {
		return lazytensor.Matrix{}, "", err
	}
	weights, method, err := scheme.Weights(stored)
	if err != nil || weights["layer.weight"].Open == nil {
		return lazytensor.Matrix{}, "", err
	}
	m, err := weights["layer.weight"].Open()
	return m, method, err
}

// check compares values with the library's, to a share of the largest.
func (f fixture) check(t *testing.T, got []float32, tolerance float64) {
	t.Helper()
	wanted, err := valuesOf(f.wanted)
	testenv.Must(t, err)
	if len(got) != len(wanted) {
		t.Fatalf("got %d values, want %d", len(got), len(wanted))
	}
	for i, value := range wanted {
		if !(math.Abs(float64(got[i]-value)) <= tolerance*float64(slices.Max(wanted))) {
			t.Fatalf("value %d is %g, want %g", i, got[i], value)
		}
	}
}

func all(t testing.TB, m lazytensor.Matrix) []float32 {
	t.Helper()
	values, err := m.All()
	testenv.Must(t, err)
	return values
}

func TestValuesAreThoseOfEachFormatsOwnLibrary(t *testing.T) {
	for name, want := range fixtures {
		t.Run(name, func(t *testing.T) {
			f := load(t, name)
			m, method, err := read(f.config, f.tensors)
			testenv.Must(t, err)
			if method != want.method || m.Type != want.kept {
				t.Errorf("it is read as %s into %s, want %s into %s", method, m.Type, want.method, want.kept)
			}
			values := all(t, m)
			f.check(t, values, 2e-7)
			blocks, err := m.Read(0, m.Rows, nil)
			testenv.Must(t, err)
			testenv.Must(t, quantblock.Decode(m.Type, blocks, values))
			f.check(t, values, 1.0/256)
		})
	}
}

func TestAnyRunOfRowsIsAPartOfTheWhole(t *testing.T) {
	var matrices []lazytensor.Matrix
	for _, name := range slices.Sorted(maps.Keys(fixtures)) {
		f := load(t, name)
		m, _, err := read(f.config, f.tensors)
		testenv.Must(t, err)
		matrices = append(matrices, m)
	}
	rapid.Check(t, func(r *rapid.T) {
		m := matrices[rapid.IntRange(0, len(matrices)-1).Draw(r, "matrix")]
		first := rapid.IntRange(0, m.Rows).Draw(r, "first")
		count := rapid.IntRange(0, m.Rows-first).Draw(r, "count")
		if !slices.Equal(all(t, m.Slice(first, count)), all(t, m)[first*m.Columns:][:count*m.Columns]) {
			r.Fatal("the rows differ")
		}
	})
}

// staleConfigs are of methods that zq reads, of their layouts that it does not, and of others.
var staleConfigs = []string{
	`{"quantization": {"bits": 4, "group_size": 64}}`,
	`{"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": true}}`,
	`{"quantization_config": {"load_in_8bit": true}}`,
	`{"quantization_config": {"quant_method": "gptq"}}`,
	`{"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}`,
	`{"quantization_config": {"quant_method": "awq", "version": "gemv"}}`,
	`{"quantization_config": {"quant_method": "compressed-tensors"}}`,
	`{"quantization_config": {"quant_method": "hqq"}}`,
	`{"text_config": {"quantization_config": {"quant_method": "fp8"}}}`,
}

func TestFloatsAreReadWhateverTheConfigSays(t *testing.T) {
	f := load(t, "nf4")
	for _, config := range staleConfigs {
		m, method, err := read(config, tensors{"layer.weight": f.wanted})
		if err != nil || method != "" {
			t.Fatalf("%s gives the method %q and the error %v", config, method, err)
		}
		f.check(t, all(t, m), 0)
	}
}

func TestTensorsThatNeedNoSettingsAreReadWithoutThem(t *testing.T) {
	others := []string{`{}`, staleConfigs[0], staleConfigs[1], staleConfigs[3]}
	for name, configs := range map[string][]string{
		"nf4-double-bf16": staleConfigs, "int8": staleConfigs,
		"awq": others, "compressed-4-zeros": others, "compressed-fp8-tiles": others,
	} {
		f := load(t, name)
		for _, config := range configs {
			m, _, err := read(config, f.tensors)
			testenv.Must(t, err)
			f.check(t, all(t, m), 2e-7)
		}
	}
}

func TestWhatCannotBeToldFromTheTensorsIsRefusedByName(t *testing.T) {
	floats := tensors{"layer.weight": load(t, "nf4").wanted}
	stateless := tensors{"layer.weight": load(t, "nf4").tensors["layer.weight"]}
	tiled := load(t, "int8").tensors
	tiled["layer.weight_format"] = holding(tiled["layer.weight_format"], nil, []byte{3})
	partial := load(t, "nf4-double-bf16").tensors
	delete(partial, "layer.weight.nested_absmax")
	const transforms = `{"quantization_config": {"quant_method": "compressed-tensors",
		"transform_config": {"config_groups": {"R1": {}}}}}`
	for _, c := range []struct {
		config string
		stored tensors
		want   string
	}{
		{`{}`, load(t, "gptq-4").tensors, "quantized by gptq, but the config has no settings"},
		{staleConfigs[1], load(t, "mlx-3").tensors, "quantized by mlx, but the config has no settings"},
		{staleConfigs[4], load(t, "gptq-4").tensors, `"gptq marlin" is not supported`},
		{staleConfigs[7], stateless, `"hqq" is not supported`},
		{staleConfigs[1], stateless, "its scales were not saved"},
		{staleConfigs[1], tiled, "weight_format"},
		{staleConfigs[1], partial, "are incomplete"},
		{transforms, floats, "with transforms"},
		{`{"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}`, floats, "bitnet"},
	} {
		_, _, err := read(c.config, c.stored)
		testenv.WantError(t, err, c.want)
	}
}

func TestHeadersAloneGiveTheShapeAndTheType(t *testing.T) {
	f := load(t, "nf4-double-bf16")
	for _, tensor := range f.tensors {
		tensor.Data = nil
	}
	m, _, err := read(f.config, f.tensors)
	testenv.Must(t, err)
	if m.Rows != 65 || m.Columns != 128 || m.Type != gguf.BF16 {
		t.Errorf("got %d x %d in %s", m.Rows, m.Columns, m.Type)
	}
	_, err = m.All()
	testenv.WantError(t, err, checkpoint.ErrRemote.Error())
}

// holding returns a tensor like t, with another shape and other bytes.
func holding(t *checkpoint.Tensor, shape []int, data []byte) *checkpoint.Tensor {
	section := io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
	return &checkpoint.Tensor{Name: t.Name, DType: t.DType, Shape: shape, Data: data, Section: section}
}

// FuzzWeights gives a fixture another config, and one of its tensors other contents.
func FuzzWeights(f *testing.F) {
	var loaded []fixture
	for i, name := range slices.Sorted(maps.Keys(fixtures)) {
		loaded = append(loaded, load(f, name))
		for j, part := range slices.Sorted(maps.Keys(loaded[i].tensors)) {
			if t := loaded[i].tensors[part]; len(t.Data) < 256 {
				height, _ := t.Size()
				f.Add(uint8(i), uint8(j), uint8(height), loaded[i].config, bytes.Clone(t.Data))
			}
		}
	}
	f.Fuzz(func(t *testing.T, file, part, height uint8, config string, data []byte) {
		stored := maps.Clone(loaded[int(file)%len(loaded)].tensors)
		name := slices.Sorted(maps.Keys(stored))[int(part)%len(stored)]
		old := stored[name]
		shape := []int{len(data) / old.ValueBytes()}
		if len(old.Shape) > 1 && height > 0 {
			shape = []int{int(height), shape[0] / int(height)}
		}
		stored[name] = holding(old, shape, data[:count(&checkpoint.Tensor{Shape: shape})*old.ValueBytes()])
		m, _, err := read(config, stored)
		if err != nil {
			return
		}
		if _, err := m.All(); err != nil && !errors.Is(err, errBeyondType) {
			t.Errorf("a weight that opened has no values: %v", err)
		}
		_, _ = m.Read(0, m.Rows, nil) // a scale may be too large for its block, but must not crash
	})
}
