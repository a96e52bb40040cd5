package engine_test

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

var update = flag.Bool("update", false, "record this processor's results in testdata/bits")

// recordedModels reach every operation and every way of fusing them.
var recordedModels = map[string]testmodel.Options{
	"llama":       {Biases: true},
	"qwen2":       {Architecture: "qwen2", Tied: true, DType: "BF16"},
	"qwen3":       {Architecture: "qwen3", HeadWidth: 32},
	"qwen3_moe":   {Architecture: "qwen3_moe"},
	"gemma3":      {Architecture: "gemma3_text", Tied: true},
	"phi3":        {Architecture: "phi3"},
	"deepseek_v3": {Architecture: "deepseek_v3"},
	"gpt2":        {Architecture: "gpt2", Tied: true},
	"bert":        {Architecture: "bert"},
}

// A change that is meant to keep every bit, such as a new fusion, is held to that here. A change
// to the arithmetic or to a method records the digests again, with -update.
func TestResultsHaveTheRecordedBits(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		path := filepath.Join("testdata", "bits", runtime.GOARCH+"-"+simd.Arithmetic()+".json")
		recorded := map[string]digests{}
		data, err := os.ReadFile(path)
		switch {
		case *update:
		case err != nil:
			t.Skipf("no digests are recorded for these kernels: %v", err)
		default:
			testenv.Must(t, json.Unmarshal(data, &recorded))
		}
		for name, o := range recordedModels {
			o.Context = 64
			got := digestsOf(t, testmodel.Write(t, o))
			if *update {
				recorded[name] = got
			}
			for result, digest := range got {
				if digest != recorded[name][result] {
					t.Errorf("%s: the bits of %q changed", name, result)
				}
			}
		}
		if *update {
			data, err := json.MarshalIndent(recorded, "", "\t")
			testenv.Must(t, err)
			testenv.Must(t, os.WriteFile(path, append(data, '\n'), 0o644))
		}
	})
}

// digests has one for each kind of result.
type digests map[string]string

func (d digests) add(result string, values []float32) {
	sum := sha256.New()
	sum.Write([]byte(d[result]))
	_ = binary.Write(sum, binary.LittleEndian, values) // a hash cannot fail
	d[result] = fmt.Sprintf("%.8x", sum.Sum(nil))
}

func (d digests) addAll(result string, named map[string][]float32) {
	for _, name := range slices.Sorted(maps.Keys(named)) {
		d.add(result, named[name])
	}
}

func (d digests) addModel(t *testing.T, result, path string) {
	src, err := source.Open(t.Context(), path, source.Options{})
	testenv.Must(t, err)
	fingerprint, err := src.Fingerprint(t.Context(), 1)
	testenv.Must(t, err)
	testenv.Must(t, src.Close())
	d[result] = strings.TrimPrefix(fingerprint, "sha256:")[:16]
}

func digestsOf(t *testing.T, dir string) digests {
	random := rand.New(rand.NewPCG(1, 1))
	tokens := make([]int32, 40)
	for i := range tokens {
		tokens[i] = random.Int32N(testmodel.Tokens)
	}
	var text strings.Builder
	for range 60 {
		fmt.Fprintf(&text, "the %x ", random.Uint32())
	}
	calibration := testenv.WriteFile(t, "text.txt", text.String())

	d := digests{}
	d.addModel(t, "convert", dir)
	d.addOutputs(t, "outputs", dir, tokens, engine.Steering{})
	directions := slices.Repeat([][]float32{simdtest.Bell(random, 64)}, 2)
	for _, s := range []engine.Steering{{}, {Remove: true}, {Remove: true, Attention: true}} {
		s.Directions, s.Scale = directions, 0.01
		d.addOutputs(t, "steered outputs", dir, tokens, s)
	}
	d.addGradients(t, dir, tokens)
	for result, o := range map[string]quantize.Options{
		"rtn": {Method: "rtn"}, "awq": {Method: "awq"}, "gptq": {Method: "gptq"}, "best": {Method: "best"},
	} {
		o.Model, o.Type, o.Calibration, o.Chunks, o.NoEval = dir, "Q4_0", calibration, 4, true
		o.Output = filepath.Join(t.TempDir(), "model.gguf")
		_, err := quantize.Run(t.Context(), o)
		testenv.Must(t, err)
		d.addModel(t, result, o.Output)
		if result == "rtn" {
			d.addOutputs(t, "outputs of rtn", o.Output, tokens, engine.Steering{})
		}
	}
	return d
}

func (d digests) addOutputs(t *testing.T, result, path string, tokens []int32, steering engine.Steering) {
	m, err := engine.Open(t.Context(), path, job.Settings{Threads: 2, Device: "cpu"})
	testenv.Must(t, err)
	defer m.Close()
	m.Steering = steering
	session, err := m.NewSession(t.Context())
	testenv.Must(t, err)
	run := session.Next
	if m.HeadName() == "" {
		run = session.Summarize
	}
	for _, end := range []int{len(tokens) - 1, len(tokens)} {
		outputs, err := run(t.Context(), tokens[:end])
		testenv.Must(t, err)
		d.add(result, outputs)
	}
}

func (d digests) addGradients(t *testing.T, path string, tokens []int32) {
	m, err := engine.Open(t.Context(), path, job.Settings{Threads: 2, Device: "cpu"})
	testenv.Must(t, err)
	defer m.Close()
	for _, fast := range []bool{false, true} {
		gradients := map[string][]float32{}
		results, err := m.Native().Backward(t.Context(), [][]int32{tokens}, engine.BackwardOptions{
			Fast:     fast,
			Gradient: func(_ int, name string, g []float32) { gradients[name] = slices.Clone(g) },
		})
		testenv.Must(t, err)
		d.addAll("gradients", gradients)
		d.addAll("squared gradients", results[0].Outputs)
	}
}
