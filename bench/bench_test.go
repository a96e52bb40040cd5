package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/testenv"
	"github.com/zenlm/zq/internal/testmodel"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// TestMain lets the test program stand in for llama-bench.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "version" {
		os.Exit(1)
	}
	if len(os.Args) < 2 || os.Args[1] != "-m" {
		m.Run()
		return
	}
	flags := map[string]string{"-d": "0"}
	for pair := range slices.Chunk(os.Args[1:], 2) {
		flags[pair[0]] = pair[1]
	}
	if _, err := os.Stat(flags["-m"]); err != nil || flags["-r"] != "1" || flags["-o"] != "json" || flags["-t"] != "2" || flags["--act"] == "fail" {
		fmt.Fprintln(os.Stderr, "failed to load model")
		os.Exit(1)
	}
	switch flags["--act"] {
	case "table":
		fmt.Println("| model | t/s |")
		return
	case "shallow":
		flags["-d"] = "0"
	}
	fmt.Printf(`[{"build_commit": "0", "n_prompt": %s, "n_gen": %s, "n_depth": %s, "samples_ns": [2000000000]}]`, flags["-p"], flags["-n"], flags["-d"])
}

func TestRowsHaveLlamaBenchNames(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	result, err := Run(t.Context(), Options{
		Settings: job.Settings{Threads: 1}, Model: model, Prompts: []int{8, 0}, Decodes: []int{3}, Depths: []int{0, 5}, Repetitions: 2,
	})
	testenv.Must(t, err)
	data, err := json.Marshal(result.Rows)
	testenv.Must(t, err)
	var rows []map[string]any
	testenv.Must(t, json.Unmarshal(data, &rows))
	parameters := 0
	for _, tensor := range testmodel.Weights(testmodel.Options{}) {
		parameters += len(tensor.Values)
	}
	var tests []string
	for _, row := range rows {
		tests = append(tests, fmt.Sprint(row["n_prompt"], row["n_gen"], row["n_depth"]))
		for key, want := range map[string]any{
			"model_filename": model, "model_type": "llama F32", "n_threads": 1.0, "peer": nil,
			"model_n_params": float64(parameters), "model_size": float64(4 * parameters),
		} {
			if row[key] != want {
				t.Errorf("%s is %v, want %v", key, row[key], want)
			}
		}
		tokens, samples := row["n_prompt"].(float64)+row["n_gen"].(float64), row["samples_ns"].([]any)
		a, b := 1e9*tokens/samples[0].(float64), 1e9*tokens/samples[1].(float64)
		if len(samples) != 2 || math.Abs(row["avg_ts"].(float64)-(a+b)/2) > 1e-9*a || math.Abs(row["stddev_ts"].(float64)-math.Abs(a-b)/math.Sqrt2) > 1e-9*a {
			t.Errorf("the rates %g and %g gave %v ± %v", a, b, row["avg_ts"], row["stddev_ts"])
		}
	}
	if want := []string{"8 0 0", "0 3 0", "8 0 5", "0 3 5"}; !slices.Equal(tests, want) {
		t.Errorf("the tests are %q, want %q", tests, want)
	}
}

// passCounter counts passes through a block, before each of which the engine
// looks for a cancellation. That measures work without a clock.
type passCounter struct {
	context.Context
	passes int
}

func (c *passCounter) Err() error {
	c.passes++
	return nil
}

func TestEveryRepetitionRecomputes(t *testing.T) {
	m, err := engine.Open(t.Context(), testmodel.Write(t, testmodel.Options{Width: 16, Heads: 1, Layers: 1, Context: 2048}), job.Settings{})
	testenv.Must(t, err)
	defer m.Close()
	_, err = m.NewSession(t.Context()) // which loads the blocks
	testenv.Must(t, err)
	for _, test := range []struct {
		row    Row
		passes int
	}{
		{Row{Prompt: 1025}, 3}, // in batches of 512, so one reused token would save a pass
		{Row{Prompt: 513, Depth: 600}, 2},
		{Row{Decode: 7}, 7},
		{Row{Decode: 7, Depth: 600}, 7},
	} {
		counter := &passCounter{Context: t.Context()}
		var after []int
		r := &runner{model: m, random: rand.New(rand.NewPCG(1, 1))}
		for range 4 {
			_, err := r.timeHere(counter, &test.row)
			testenv.Must(t, err)
			after, counter.passes = append(after, counter.passes), 0
		}
		// The first count holds the warm-up too.
		warmUp := (test.row.Depth + test.row.Prompt + test.row.Decode + 511) / 512
		if want := []int{warmUp + test.passes, test.passes, test.passes, test.passes}; !slices.Equal(after, want) {
			t.Errorf("-p %d -n %d -d %d took %v passes, want %v", test.row.Prompt, test.row.Decode, test.row.Depth, after, want)
		}
	}
}

func TestPeerTakesTurns(t *testing.T) {
	self, err := os.Executable()
	testenv.Must(t, err)
	checkpoint, file := testmodel.Write(t, testmodel.Options{}), filepath.Join(t.TempDir(), "a model.gguf")
	_, err = convert.Run(t.Context(), convert.Options{Model: checkpoint, Output: file})
	testenv.Must(t, err)
	o := Options{Settings: job.Settings{Threads: 2}, Model: file, Prompts: []int{8}, Decodes: []int{4}, Depths: []int{3}, Repetitions: 2, Peer: self}
	result, err := Run(t.Context(), o)
	testenv.Must(t, err)
	for i, speed := range []float64{4, 2} {
		row := result.Rows[i]
		want := 2e9 / math.Sqrt(float64(row.Nanoseconds[0])*float64(row.Nanoseconds[1]))
		if row.Peer.Mean != speed || len(row.Peer.Nanoseconds) != 2 || math.Abs(row.Ratio/want-1) > 1e-9 {
			t.Errorf("the peer has %+v and the ratio is %g, want %g tokens/s and %g", *row.Peer, row.Ratio, speed, want)
		}
	}
	for act, want := range map[string]string{"fail": "failed to load model", "table": "| model |", "shallow": "one llama-bench test"} {
		o.PeerArguments = []string{"--act", act}
		_, err := Run(t.Context(), o)
		testenv.WantError(t, err, want)
	}
	o.Model = checkpoint
	_, err = Run(t.Context(), o)
	testenv.WantError(t, err, "zq convert")
	o.Model, o.Peer = "absent.gguf", filepath.Join(checkpoint, "absent")
	_, err = Run(t.Context(), o)
	testenv.WantError(t, err, "--peer")
}

func TestImpossibleTestsAreRefused(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{Architecture: "gpt2", Context: 32})
	for _, o := range []Options{
		{Prompts: []int{0}, Decodes: []int{0}}, {Depths: []int{-1}}, {Repetitions: -1}, {Prompts: []int{math.MaxInt}, Depths: []int{1}},
		{Shape: "qwen3-4b"}, {Type: "Q4_0"}, {Save: "x"}, {Peer: "a", Baseline: "b"}, {MaxRegression: new(0.05)}, {Peer: "a", MaxRegression: new(1.0)},
		{Peer: "a", MaxRegression: new(math.NaN())}, {TimeLimit: -1}, {SaveBaseline: "x", Repetitions: 1},
	} {
		o.Model = model
		if _, err := Run(t.Context(), o); !usage.Is(err) {
			t.Errorf("%+v gave %v", o, err)
		}
	}
	_, err := Run(t.Context(), Options{Model: model, Prompts: []int{30}, Depths: []int{3}})
	testenv.WantError(t, err, "32 positions", "33")
}
