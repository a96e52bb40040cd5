package gputest

import (
	"errors"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// rig is the stand-in's switches, which do nothing on a real GPU.
var rig = struct {
	setMemory func(bytes int)
	skip      func(kernel string)
	count     func(name string) int
}{func(int) {}, func(string) {}, func(string) int { return 0 }}

var (
	onCPU = job.Settings{Threads: 2}
	onGPU = job.Settings{Threads: 2, Device: "cuda"}
)

func TestMain(m *testing.M) {
	if target == "card" {
		must(0, errors.Join(flag.Set("test.v", "true"), flag.Set("test.bench", "."), flag.Set("test.benchtime", "1x")))
	}
	os.Exit(m.Run())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var rigError = sync.OnceValue(loadRig)

// gpus returns the GPUs of the target, or skips the test.
func gpus(t testing.TB) []*cuda.GPU {
	t.Helper()
	if target == "rig" {
		if errors.Is(rigError(), errors.ErrUnsupported) {
			t.Skip(rigError())
		}
		testenv.Must(t, rigError())
	}
	driver, err := cuda.Load()
	testenv.Must(t, err)
	withoutSlabs.Do(func() {
		for _, g := range driver.GPUs {
			if target == "rig" { // so that it knows each allocation's bounds
				g.SlabBytes = 0
			}
		}
	})
	return driver.GPUs
}

var withoutSlabs sync.Once

func withSlabs(t *testing.T, bytes int) {
	g := gpus(t)[0]
	before := g.SlabBytes
	g.SlabBytes = bytes
	t.Cleanup(func() { g.SlabBytes = before })
}

func needRig(t *testing.T) {
	t.Helper()
	gpus(t)
	if target != "rig" {
		t.Skip("it breaks the GPU on purpose, which only the stand-in allows")
	}
}

func openQueue(t *testing.T) *gpu.Queue {
	q := must(gpu.Open(gpus(t)[0]))
	t.Cleanup(func() {
		testenv.Must(t, q.Err())
		q.Close()
	})
	return q
}

func open(t *testing.T, path string, s job.Settings) *engine.Model {
	t.Helper()
	gpus(t)
	m, err := engine.Open(t.Context(), path, s)
	testenv.Must(t, err)
	t.Cleanup(m.Close)
	return m
}

func agree(t *testing.T, what any, got, want []float32, share float64) {
	t.Helper()
	if err := gpu.Agree(got, want, share); err != nil || len(got) != len(want) || len(want) == 0 {
		t.Errorf("%v, of %d values: %v", what, len(got), err)
	}
}

func randomTokens(count int) []int32 {
	random, tokens := rand.New(rand.NewPCG(1, 1)), make([]int32, count)
	for i := range tokens {
		tokens[i] = random.Int32N(testmodel.Tokens)
	}
	return tokens
}

func rounded(t *testing.T, o testmodel.Options, mix string) string {
	path := filepath.Join(t.TempDir(), "model.gguf")
	must(quantize.Run(t.Context(), quantize.Options{
		Model: testmodel.Write(t, o), Output: path, Type: mix, NoCalibration: true, NoEval: true,
	}))
	return path
}
