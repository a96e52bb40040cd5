// Package bench measures prompt and decode speed as llama-bench does: alone, in turns
// with another program, or against saved figures, and as a gate.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/modelfile/inspect"
)

// Result has a row for each test.
type Result struct {
	Rows []Row
	// Verdict is the worst of the rows', or "" without a gate.
	Verdict string
}

// Row is one test. Its JSON has llama-bench's field names.
type Row struct {
	Model string `json:"model_filename"`
	// ModelType is the architecture and the mix.
	ModelType  string `json:"model_type"`
	ModelBytes int64  `json:"model_size"`
	Parameters int64  `json:"model_n_params"`
	Machine    string `json:"cpu_info"`
	// Device is "cpu", or the GPUs.
	Device string `json:"device"`
	// Engine is "zq" or "llama".
	Engine  string `json:"engine"`
	Threads int    `json:"n_threads"`
	Kernels string `json:"kernels"`
	Prompt  int    `json:"n_prompt"`
	Decode  int    `json:"n_gen"`
	Depth   int    `json:"n_depth"`
	// Streams is the number of sequences that decode together. The speed is that of all.
	Streams int `json:"n_streams"`
	// KeyType and ValueType are those of the KV cache.
	KeyType   string `json:"type_k"`
	ValueType string `json:"type_v"`
	Speed
	// Memory is the most bytes that the process had taken by the end of the test. The
	// mapped file does not count.
	Memory int64 `json:"peak_memory"`

	// Peer is the speed of the peer or the baseline, if there was one. Ratio is our speed
	// over that, as a geometric mean, and Interval is set where there are enough samples.
	Peer     *Speed    `json:"peer,omitempty"`
	Ratio    float64   `json:"ratio,omitempty"`
	Interval *Interval `json:"interval,omitempty"`
	// OtherMachine names the baseline's machine, if it is not this one.
	OtherMachine string `json:"other_machine,omitempty"`
	// Verdict is "pass", "fail" or "inconclusive", or "" without a gate.
	Verdict string `json:"verdict,omitempty"`

	path       string // of the model
	cache      *gguf.Type
	usualCache bool // it is the one that the model gets unasked
}

// tokens returns how many one repetition times.
func (r *Row) tokens() int { return r.Prompt + r.Decode*r.Streams }

// Run measures. Loading, tokenizing and sampling are not timed.
func Run(ctx context.Context, o Options) (Result, error) {
	s, err := o.settle()
	if err != nil {
		return Result{}, err
	}
	ctx, err = outputs.Declare(ctx, []string{o.Model, o.Peer, o.Baseline},
		outputs.Output{Flag: "--save-baseline", Path: o.SaveBaseline})
	if err != nil {
		return Result{}, err
	}
	// The saved model is read back, so the context does not keep it as an output.
	if _, err := outputs.Declare(ctx, nil, outputs.Output{Flag: "--save", Path: o.Save}); err != nil {
		return Result{}, err
	}
	here := local{settings: o.Settings, random: rand.New(rand.NewPCG(1, 1))}
	r := &runner{settled: s, paths: []string{o.Model}, here: here}
	defer r.here.close()
	if o.Shape != "" {
		folder := ""
		if o.Save == "" {
			folder, err = os.MkdirTemp("", "zq-bench")
			if err != nil {
				return Result{}, fmt.Errorf("there is no place for the random model: %w: name one with --save", err)
			}
			defer func() {
				r.here.close()
				_ = os.RemoveAll(folder) // it is scratch
			}()
		}
		r.paths = nil
		for i, m := range s.mixes {
			r.paths = append(r.paths, cmp.Or(o.Save, filepath.Join(folder, fmt.Sprintf("random-%d.gguf", i))))
			if err := s.shape.Write(ctx, r.paths[i], m, o.Progress); err != nil {
				return Result{}, err
			}
		}
	}
	if err := r.prepare(ctx); err != nil {
		return Result{}, err
	}
	if err := r.takeRounds(ctx); err != nil {
		return Result{}, err
	}
	return Result{r.rows, worst(r.rows)}, r.saveBaseline()
}

type runner struct {
	settled
	paths []string // of the models
	rows  []Row
	here  local
	// ours and theirs time one repetition of a test; theirs is nil without a peer.
	ours, theirs timer
}

// A timer runs one repetition of a test, and may set the row's Memory.
type timer func(ctx context.Context, row *Row) (nanoseconds int64, err error)

// prepare lists the rows, and finds whatever would stop the run, before any time is spent.
func (r *runner) prepare(ctx context.Context) error {
	for _, path := range r.paths {
		if err := r.here.open(ctx, path, r.tests[0].Threads); err != nil {
			return err
		}
		if _, err := outputs.Declare(ctx, r.here.model.Source.Inputs()); err != nil {
			return err
		}
		for _, row := range r.tests {
			if _, err := r.here.model.ChunkLength(row.Depth+row.Prompt+row.Decode, r.Progress); err != nil {
				return err
			}
			r.rows = append(r.rows, r.describe(row, path))
		}
	}
	r.ours = r.here.time
	if err := r.useBaseline(); err != nil {
		return err
	}
	return r.usePeer(ctx)
}

func (r *runner) describe(row Row, path string) Row {
	m := r.here.model
	row.Model, row.ModelType = cmp.Or(r.Model, r.Shape), m.Spec.Architecture+" "+inspect.FileType(m.Source)
	row.Machine, row.Kernels, row.path = machine(), simd.Current().String(), path
	row.Device = m.Device()
	if row.Device != "cpu" { // so that a baseline knows another machine
		row.Kernels += " and " + row.Device
	}
	row.Engine = m.Engine()
	if row.Engine == engine.Llama {
		row.Kernels = "ggml on " + row.Device
	}
	for _, t := range m.Source.Tensors {
		row.ModelBytes += t.Bytes()
		row.Parameters += t.Elements()
	}
	if row.cache == nil || *row.cache == m.CacheType {
		row.cache, row.usualCache = new(m.CacheType), true
	}
	row.KeyType = strings.ToLower(row.cache.String())
	row.ValueType = row.KeyType
	return row
}
