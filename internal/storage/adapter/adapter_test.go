package adapter

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

type tensors = map[string]*checkpoint.Tensor

// fixture is a folder of testdata, which conformance/fixtures.py had PEFT write: an adapter, and the
// tensors that it changes, before and after PEFT's merge.
type fixture struct {
	config             []byte
	own, before, after tensors
	transposed         bool
}

func fixtureNames(t testing.TB) (names []string) {
	configs, err := filepath.Glob(filepath.Join("testdata", "*", ConfigName))
	testenv.Must(t, err)
	for _, path := range configs {
		names = append(names, filepath.Base(filepath.Dir(path)))
	}
	return names
}

func load(t testing.TB, name string) fixture {
	t.Helper()
	dir := filepath.Join("testdata", name)
	open := func(file string) tensors {
		stored, err := checkpoint.Single(dir, file+".safetensors").Open(t.Context(), nil)
		testenv.Must(t, err)
		t.Cleanup(func() { testenv.Must(t, stored.Close()) })
		return stored.Tensors
	}
	config, err := os.ReadFile(filepath.Join(dir, ConfigName))
	testenv.Must(t, err)
	return fixture{config, open("adapter_model"), open("before"), open("after"), name == "transposed"}
}

// with returns the fixture with some settings laid over its config.
func (f fixture) with(t testing.TB, settings string) fixture {
	var config map[string]json.RawMessage
	testenv.Must(t, json.Unmarshal(f.config, &config))
	testenv.Must(t, json.Unmarshal([]byte("{"+settings+"}"), &config))
	var err error
	f.config, err = json.Marshal(config)
	testenv.Must(t, err)
	return f
}

// upright returns a stored tensor with a row for each output.
func (f fixture) upright(t *checkpoint.Tensor) (m lazytensor.Matrix, shape []int, transposed bool) {
	m, _ = t.Matrix() // the fixtures are F32
	if f.transposed && len(t.Shape) == 2 {
		return m.Transposed(), []int{t.Shape[1], t.Shape[0]}, true
	}
	return m, t.Shape, false
}

// merge returns the values of each tensor that both the adapter and the fixture change.
func (f fixture) merge() (map[string][]float32, error) {
	config, err := Parse(f.config)
	if err != nil {
		return nil, err
	}
	a, err := New(config, f.own)
	if err != nil {
		return nil, err
	}
	merged := map[string][]float32{}
	for name, t := range f.before {
		if a.Changes[name] == nil {
			continue
		}
		m, err := a.Changes[name].Apply(f.upright(t))
		if err == nil {
			merged[name], err = m.All()
		}
		if err != nil {
			return nil, err
		}
	}
	return merged, nil
}

func (f fixture) check(t *testing.T) {
	t.Helper()
	merged, err := f.merge()
	testenv.Must(t, err)
	if len(f.after) == 0 {
		t.Fatal("the fixture changes nothing")
	}
	for name, tensor := range f.after {
		m, _, _ := f.upright(tensor)
		want, err := m.All()
		testenv.Must(t, err)
		if !slices.EqualFunc(merged[name], want, func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-5 }) {
			t.Errorf("%s is %v, want %v", name, merged[name], want)
		}
	}
}

func TestEachKindMergesAsInPEFT(t *testing.T) {
	names := fixtureNames(t)
	if len(names) < 16 {
		t.Fatalf("there are only the fixtures %q", names)
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) { load(t, name).check(t) })
	}
}

func TestAStateDictHasTheAdaptersNameInItsOwn(t *testing.T) {
	for _, adapterName := range []string{"default", "tides"} {
		f := load(t, "biases")
		named := strings.NewReplacer("lora_A.", "lora_A."+adapterName+".", "lora_B.", "lora_B."+adapterName+".")
		var err error
		f.own, err = checkpoint.Rename(f.own, named.Replace)
		testenv.Must(t, err)
		f.check(t)
	}
}

func TestSettingsThatAreOffOrOnlyForTrainingAreAccepted(t *testing.T) {
	load(t, "rslora").with(t, `"newer_config": null, "use_newer": false, "newer_modules": [], "lora_dropout": 0.5,
		"init_lora_weights": "eva", "use_qalora": true, "megatron_config": {"a": 1}`).check(t)
}

func TestASettingThatIsNotSupportedIsRefusedByName(t *testing.T) {
	for settings, want := range map[string]string{
		`"use_newer": true`:                      `"use_newer"`,
		`"newer_scale": 0`:                       `"newer_scale"`,
		`"feedforward_modules": ["a"]`:           `"feedforward_modules"`,
		`"alora_invocation_tokens": [1]`:         "alora_invocation_tokens",
		`"arrow_config": {}`:                     "arrow_config",
		`"kasa_config": {}`:                      "kasa_config",
		`"init_lora_weights": "pissa_niter_4"`:   "path_initial_model_for_weight_conversion",
		`"init_lora_weights": "newer"`:           `"newer"`,
		`"peft_type": "BOFT"`:                    "merge_and_unload",
		`"peft_type": "PREFIX_TUNING"`:           "no fixed change",
		`"r": 4`:                                 "have rank 2",
		`"lora_alpha": null`:                     "lacks lora_alpha",
		`"use_dora": true`:                       "lack lora_magnitude_vector",
		`"alpha_pattern": {"(?!q)_proj": 1}`:     "list the modules by name",
		`"layer_replication": [[0, 1000000000]]`: "limit of 4096",
		`"layer_replication": [[2, 1]]`:          "not a list of ranges",
		`"trainable_token_indices": "all"`:       "token indices",
		`"use_bdlora": {"target_modules_bd_a": ["q_proj"], "nblocks": 7}`: "use_bdlora",
	} {
		_, err := load(t, "rslora").with(t, settings).merge()
		testenv.WantError(t, err, want)
	}
	_, err := load(t, "oft").with(t, `"peft_version": null`).merge()
	testenv.WantError(t, err, "use_cayley_neumann")
	_, err = load(t, "saved").with(t, `"trainable_token_indices": [7, 9]`).merge()
	testenv.WantError(t, err, "outside its 9 rows")
}

func floats(shape []int, values ...float32) *checkpoint.Tensor {
	data, _ := binary.Append(nil, binary.LittleEndian, values) // floats have a fixed size
	section := io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
	return &checkpoint.Tensor{Name: "made", DType: "F32", Shape: shape, Data: data, Section: section}
}

func TestDamagedTensorsAreRefused(t *testing.T) {
	const module = "base_model.model.model.layers.0.self_attn.q_proj."
	notFinite := floats([]int{2, 8}, slices.Repeat([]float32{float32(math.NaN())}, 16)...)
	for want, edit := range map[string]func(tensors){
		"lack lora_B":       func(s tensors) { delete(s, module+"lora_B.weight") },
		"without gathering": func(s tensors) { s[module+"lora_A.weight"] = floats([]int{0}) },
		"not finite":        func(s tensors) { s[module+"lora_A.weight"] = notFinite },
		"shape [8 1]":       func(s tensors) { s[module+"lora_A.weight"] = floats([]int{2, 1}, 1, 2) },
		"two adapters":      func(s tensors) { s[module+"lora_A.other.weight"] = s[module+"lora_A.weight"] },
		"does not know":     func(s tensors) { s[module+"lora_newer"] = floats([]int{1}, 1) },
		"no tensors":        func(s tensors) { clear(s) },
	} {
		f := load(t, "rslora")
		edit(f.own)
		_, err := f.merge()
		testenv.WantError(t, err, want)
	}
}

func TestExpertsFromBeforePEFTSwappedTheirFactors(t *testing.T) {
	// Two experts of rank 1. A is [expert][2], and B is [2][expert].
	own := tensors{
		"m.experts.lora_A.weight": floats([]int{2, 2}, 1, 2, 3, 4),
		"m.experts.lora_B.weight": floats([]int{2, 2}, 1, 10, 100, 1000),
	}
	before := tensors{"m.experts.down_proj": floats([]int{2, 2, 2}, make([]float32, 8)...)}
	for version, want := range map[string][]float32{
		"0.18.1": {1, 100, 2, 200, 30, 3000, 40, 4000},
		"0.19.0": {1, 2, 100, 200, 30, 40, 3000, 4000},
	} {
		config := `{"peft_version": "` + version + `", "lora_alpha": 1, "target_parameters": ["down_proj"]}`
		merged, err := fixture{config: []byte(config), own: own, before: before}.merge()
		testenv.Must(t, err)
		if got := merged["m.experts.down_proj"]; !slices.Equal(got, want) {
			t.Errorf("PEFT %s: got %v, want %v", version, got, want)
		}
	}
}

// FuzzAdapter gives a fixture another config, and one of its tensors another name and shape.
func FuzzAdapter(f *testing.F) {
	var loaded []fixture
	for i, name := range fixtureNames(f) {
		loaded = append(loaded, load(f, name))
		var settings map[string]any
		testenv.Must(f, json.Unmarshal(loaded[i].config, &settings))
		maps.DeleteFunc(settings, func(_ string, value any) bool { return value == nil || value == false })
		short, err := json.Marshal(settings)
		testenv.Must(f, err)
		f.Add(uint8(i), uint8(0), short, "", []byte{})
		f.Add(uint8(i), uint8(1), []byte{}, "", []byte{2, 8})
	}
	f.Fuzz(func(_ *testing.T, file, part uint8, config []byte, name string, lengths []byte) {
		x := loaded[int(file)%len(loaded)]
		x.own = maps.Clone(x.own)
		if len(config) > 0 {
			x.config = config
		}
		old := slices.Sorted(maps.Keys(x.own))[int(part)%len(x.own)]
		if len(lengths) > 0 {
			shape, size := []int{}, 1
			for _, length := range lengths[:min(len(lengths), 3)] {
				shape, size = append(shape, int(length%25)), size*int(length%25)
			}
			x.own[old] = floats(shape, slices.Repeat([]float32{1}, size)...)
		}
		if name != "" {
			x.own[name] = x.own[old]
		}
		_, _ = x.merge() // it may refuse, but must not crash
	})
}
