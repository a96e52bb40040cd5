package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/pyjson"
)

// Version 2 adds streams and the KV type. A file that needs neither is written as
// version 1, which an older zq reads too.
const baselineVersion = 2

// baseline is a stored format: see testdata/baseline-version*.json.
type baseline struct {
	Version int            `json:"zq_baseline_version"`
	Machine string         `json:"cpu_info"`
	Kernels string         `json:"kernels"`
	Tests   []baselineTest `json:"tests"`
}

type baselineTest struct {
	testKey
	Nanoseconds []int64 `json:"samples_ns"`
}

// testKey is what two tests must share to be compared. A model's name and weights do not count.
type testKey struct {
	ModelType  string `json:"model_type"`
	Parameters int64  `json:"model_n_params"`
	Threads    int    `json:"n_threads"`
	Prompt     int    `json:"n_prompt"`
	Decode     int    `json:"n_gen"`
	Depth      int    `json:"n_depth"`
	// These are left out for one stream, and for the model's usual cache.
	Streams int    `json:"n_streams,omitempty"`
	KVType  string `json:"kv_type,omitempty"`
}

func (r Row) key() testKey {
	key := testKey{
		ModelType: r.ModelType, Parameters: r.Parameters,
		Threads: r.Threads, Prompt: r.Prompt, Decode: r.Decode, Depth: r.Depth,
	}
	if r.Streams > 1 {
		key.Streams = r.Streams
	}
	if !r.usualCache {
		key.KVType = r.KeyType
	}
	return key
}

// machine names the processor where the system tells it, the platform, and how many processors there are.
func machine() string {
	name := "unknown processor"
	info, _ := os.ReadFile("/proc/cpuinfo") // only Linux has it
	facts := map[string]string{}
	for line := range strings.Lines(string(info)) {
		key, value, _ := strings.Cut(line, ":")
		facts[strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	// A virtual machine may give several generations one name.
	if facts["model name"] != "" && facts["cpu family"] != "" {
		name = fmt.Sprintf("%s (family %s, model %s)", facts["model name"], facts["cpu family"], facts["model"])
	} else if facts["CPU part"] != "" {
		name = fmt.Sprintf("implementer %s, part %s", facts["CPU implementer"], facts["CPU part"])
	}
	return fmt.Sprintf("%s, %s/%s, %d processors", name, runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
}

func readBaseline(path string) (*baseline, error) {
	var b baseline
	switch err := pyjson.ReadFile(path, &b); {
	case err != nil:
		return nil, fmt.Errorf("--baseline needs a file from --save-baseline: %w", err)
	case b.Version < 1:
		return nil, fmt.Errorf("%s is not a baseline: make one with --save-baseline", path)
	case b.Version > baselineVersion:
		return nil, fmt.Errorf("%s is a baseline of version %d, from a later zq: upgrade", path, b.Version)
	}
	for i, test := range b.Tests {
		if len(test.Nanoseconds) < 2 || slices.Min(test.Nanoseconds) <= 0 {
			return nil, fmt.Errorf("test %d of %s does not have two or more positive samples: "+
				"make it again with --save-baseline", i+1, path)
		}
	}
	return &b, nil
}

// useBaseline gives each row its saved speed.
func (r *runner) useBaseline() error {
	if r.saved == nil {
		return nil
	}
	for i := range r.rows {
		row := &r.rows[i]
		index := slices.IndexFunc(r.saved.Tests, func(test baselineTest) bool { return test.testKey == row.key() })
		if index < 0 {
			return fmt.Errorf("%s has no test of -p %d -n %d -d %d -t %d --streams %d --kv-type %s "+
				"on a %s model of %d parameters: run the tests that it has, "+
				"or make it again with --save-baseline",
				r.Baseline, row.Prompt, row.Decode, row.Depth, row.Threads, row.Streams, row.KeyType,
				row.ModelType, row.Parameters)
		}
		row.Peer = new(speedOf(row.tokens(), r.saved.Tests[index].Nanoseconds))
		if r.saved.Machine != row.Machine || r.saved.Kernels != row.Kernels {
			row.OtherMachine = fmt.Sprintf("%s, %s kernels", r.saved.Machine, r.saved.Kernels)
		}
	}
	if first := r.rows[0]; first.OtherMachine != "" {
		r.Progress.Warnf("%s is from another machine (%s; this is %s, %s kernels), "+
			"so the ratio compares the machines too",
			r.Baseline, first.OtherMachine, first.Machine, first.Kernels)
	}
	return nil
}

func (r *runner) saveBaseline() error {
	if r.SaveBaseline == "" {
		return nil
	}
	b := baseline{Version: 1, Machine: r.rows[0].Machine, Kernels: r.rows[0].Kernels}
	for _, row := range r.rows {
		b.Tests = append(b.Tests, baselineTest{row.key(), row.Nanoseconds})
		if row.Streams > 1 || !row.usualCache {
			b.Version = baselineVersion
		}
	}
	text, err := json.MarshalIndent(b, "", " ")
	if err != nil {
		return err
	}
	return atomicfile.Write(r.SaveBaseline, append(text, '\n'))
}
