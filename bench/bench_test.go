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
	"strings"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// TestMain lets the test program stand in for llama-bench.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "version" {
		fmt.Println(os.Getenv("PEER_USAGE"))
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
	_, err := os.Stat(flags["-m"])
	if err != nil || flags["-r"] != "1" || flags["-o"] != "json" || flags["-t"] != "2" || flags["--act"] == "fail" {
		fmt.Fprintln(os.Stderr, "failed to load model")
		os.Exit(1)
	}
	if depth, decode, ok := strings.Cut(flags["-gp"], ","); ok {
		flags["-p"], flags["-n"] = depth, decode
		fmt.Print("[a line of its own]\n[\n")
	} else {
		fmt.Print("[")
	}
	switch flags["--act"] {
	case "q8_0":
		if flags["-ctk"] != "q8_0" || flags["-ctv"] != "q8_0" {
			return
		}
	case "table":
		fmt.Println("| model | t/s |")
		return
	case "shallow":
		flags["-d"] = "0"
	}
	fmt.Printf(`{"build_commit": "0", "n_prompt": %s, "n_gen": %s, "n_depth": %s, "samples_ns": [2000000000]}]`,
		flags["-p"], flags["-n"], flags["-d"])
}

func TestRowsHaveLlamaBenchNames(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	result, err := Run(t.Context(), Options{
		Settings: job.Settings{Threads: 1}, Model: model,
		Prompts: []int{8, 0}, Decodes: []int{3}, Depths: []int{0, 5}, Repetitions: 2,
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
		if len(samples) != 2 || math.Abs(row["avg_ts"].(float64)-(a+b)/2) > 1e-9*a ||
			math.Abs(row["stddev_ts"].(float64)-math.Abs(a-b)/math.Sqrt2) > 1e-9*a {
			t.Errorf("the rates %g and %g gave %v ± %v", a, b, row["avg_ts"], row["stddev_ts"])
		}
	}
	if want := []string{"8 0 0", "0 3 0", "8 0 5", "0 3 5"}; !slices.Equal(tests, want) {
		t.Errorf("the tests are %q, want %q", tests, want)
	}
}

func TestListsGiveARowForEachCombination(t *testing.T) {
	saved := filepath.Join(t.TempDir(), "baseline.json")
	o := Options{
		Model: testmodel.Write(t, testmodel.Options{}), Prompts: []int{8}, Decodes: []int{4}, Repetitions: 2,
		Streams: []int{1, 3}, KVTypes: []string{"auto", "q8_0"}, ThreadCounts: []int{1, 2}, SaveBaseline: saved,
	}
	result, err := Run(t.Context(), o)
	testenv.Must(t, err)
	seen := map[testKey]bool{}
	for _, row := range result.Rows {
		seen[row.key()] = true
		want := 1e9 * float64(row.Prompt+row.Decode*row.Streams)
		if row.Mean < want/float64(slices.Max(row.Nanoseconds)) ||
			row.Mean > want/float64(slices.Min(row.Nanoseconds)) {
			t.Errorf("the speed of %+v is not that of all its streams", row)
		}
	}
	if len(seen) != 12 {
		t.Errorf("there are %d different tests, want 12", len(seen))
	}
	o.SaveBaseline, o.Prompts, o.Streams, o.KVTypes, o.ThreadCounts = "", []int{0}, []int{3}, []string{"q8_0"}, []int{1}
	baselines := map[string][]int64{saved: result.Rows[5].Nanoseconds, "testdata/baseline-version2.json": {30, 31}}
	for path, want := range baselines {
		o.Baseline = path
		again, err := Run(t.Context(), o)
		testenv.Must(t, err)
		if got := again.Rows[0].Peer.Nanoseconds; !slices.Equal(got, want) {
			t.Errorf("%s gave the samples %v, want %v", path, got, want)
		}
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
	l := local{random: rand.New(rand.NewPCG(1, 1))}
	model := testmodel.Write(t, testmodel.Options{Width: 16, Heads: 1, Layers: 1, Context: 2048})
	testenv.Must(t, l.open(t.Context(), model, 0))
	defer l.close()
	_, err := l.model.NewSession(t.Context()) // which loads the blocks
	testenv.Must(t, err)
	for _, test := range []struct {
		row    Row
		passes int
	}{
		{Row{Prompt: 1025}, 3}, // in batches of 512, so one reused token would save a pass
		{Row{Prompt: 513, Depth: 600}, 2},
		{Row{Decode: 7}, 7},
		{Row{Decode: 7, Depth: 600}, 7},
		{Row{Decode: 7, Streams: 3}, 7}, // together
	} {
		counter := &passCounter{Context: t.Context()}
		var after []int
		test.row.path, test.row.Streams = l.path, max(1, test.row.Streams)
		for range 4 {
			_, err := l.time(counter, &test.row)
			testenv.Must(t, err)
			after, counter.passes = append(after, counter.passes), 0
		}
		for _, step := range l.steps {
			if got := len(step.Session.Tokens()); got != test.row.Depth+test.row.Prompt+test.row.Decode {
				t.Errorf("%+v left a stream with %d tokens", test.row, got)
			}
		}
		// The first count holds the warm-up too.
		if want := []int{test.passes, test.passes, test.passes}; !slices.Equal(after[1:], want) {
			t.Errorf("-p %d -n %d -d %d took %v passes, want %v",
				test.row.Prompt, test.row.Decode, test.row.Depth, after, want)
		}
	}
}

func TestPeerTakesTurns(t *testing.T) {
	self, err := os.Executable()
	testenv.Must(t, err)
	checkpoint, file := testmodel.Write(t, testmodel.Options{}), filepath.Join(t.TempDir(), "a model.gguf")
	_, err = convert.Run(t.Context(), convert.Options{Model: checkpoint, Output: file})
	testenv.Must(t, err)
	o := Options{
		Settings: job.Settings{Threads: 2}, Model: file,
		Prompts: []int{8}, Decodes: []int{4}, Depths: []int{3}, Repetitions: 2, Peer: self,
	}
	result, err := Run(t.Context(), o)
	testenv.Must(t, err)
	for i, speed := range []float64{4, 2} {
		row := result.Rows[i]
		want := 2e9 / math.Sqrt(float64(row.Nanoseconds[0])*float64(row.Nanoseconds[1]))
		if row.Peer.Mean != speed || len(row.Peer.Nanoseconds) != 2 || math.Abs(row.Ratio/want-1) > 1e-9 {
			t.Errorf("the peer has %+v and the ratio is %g, want %g tokens/s and %g", *row.Peer, row.Ratio, speed, want)
		}
	}
	complaints := map[string]string{
		"fail": "failed to load model", "table": "| model |", "shallow": "one llama-bench test",
	}
	for act, want := range complaints {
		o.PeerArguments = []string{"--act", act}
		_, err := Run(t.Context(), o)
		testenv.WantError(t, err, want)
	}
	o.PeerArguments, o.KVTypes, o.Prompts = []string{"--act", "q8_0"}, []string{"Q8_0"}, []int{0}
	t.Setenv("PEER_USAGE", "  -gp <pp,tg>")
	_, err = Run(t.Context(), o)
	testenv.Must(t, err)
	o.Streams = []int{2}
	_, err = Run(t.Context(), o)
	testenv.WantError(t, err, "several streams")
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
		{Prompts: []int{0}, Decodes: []int{0}}, {Depths: []int{-1}}, {Repetitions: -1},
		{Prompts: []int{math.MaxInt}, Depths: []int{1}},
		{Shape: "qwen3-4b"}, {Type: "Q4_0"}, {Save: "x"}, {Peer: "a", Baseline: "b"},
		{MaxRegression: new(0.05)}, {Peer: "a", MaxRegression: new(1.0)},
		{Peer: "a", MaxRegression: new(math.NaN())}, {TimeLimit: -1}, {Streams: []int{0}},
		{KVTypes: []string{"q4_0"}}, {SaveBaseline: "x", Repetitions: 1},
	} {
		o.Model = model
		if _, err := Run(t.Context(), o); !usageerr.Is(err) {
			t.Errorf("%+v gave %v", o, err)
		}
	}
	_, err := Run(t.Context(), Options{Model: model, Prompts: []int{30}, Depths: []int{3}})
	testenv.WantError(t, err, "32 positions", "33")
}
