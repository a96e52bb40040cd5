// Package bench measures prompt and decode speed as llama-bench does: alone, in turns
// with another program, or against saved figures, and as a gate. It imports job and
// the internal packages.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/metrics"
	"time"

	"github.com/zenlm/zq/internal/describe"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/simd"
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
	Threads    int    `json:"n_threads"`
	Kernels    string `json:"kernels"`
	Prompt     int    `json:"n_prompt"`
	Decode     int    `json:"n_gen"`
	Depth      int    `json:"n_depth"`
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
}

// Run measures. Loading, tokenizing and sampling are not timed.
func Run(ctx context.Context, o Options) (Result, error) {
	s, err := o.settle()
	if err != nil {
		return Result{}, err
	}
	r := &runner{settled: s, path: o.Model, random: rand.New(rand.NewPCG(1, 1))}
	if o.Shape != "" {
		if r.path = o.Save; o.Save == "" {
			folder, err := os.MkdirTemp("", "zq-bench")
			if err != nil {
				return Result{}, fmt.Errorf("there is no place for the random model: %w: name one with --save", err)
			}
			defer func() { _ = os.RemoveAll(folder) }() // it is scratch
			r.path = filepath.Join(folder, "random.gguf")
		}
		if err := s.shape.Write(ctx, r.path, s.mix, o.Progress); err != nil {
			return Result{}, err
		}
	}
	if r.model, err = engine.Open(ctx, r.path, o.Settings); err != nil {
		return Result{}, err
	}
	defer r.model.Close()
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
	path    string // of the model
	model   *engine.Model
	session *engine.Session // nil until this process runs a test
	random  *rand.Rand
	// ours and theirs time one repetition of a test; theirs is nil without a peer.
	ours, theirs timer
	sequence     []int32 // of the test that the session is warm for
	warm         *Row
}

// A timer runs one repetition of a test, and may set the row's Memory.
type timer func(ctx context.Context, row *Row) (nanoseconds int64, err error)

// prepare finds whatever would stop the run, before any time is spent.
func (r *runner) prepare(ctx context.Context) error {
	for i := range r.rows {
		row := &r.rows[i]
		if _, err := r.model.ChunkLength(row.Depth+row.Prompt+row.Decode, r.Progress); err != nil {
			return err
		}
		r.describe(row)
	}
	r.ours = r.timeHere
	return cmp.Or(r.checkBaselineOutput(), r.useBaseline(), r.usePeer(ctx))
}

func (r *runner) describe(row *Row) {
	src := r.model.Source
	row.Model, row.ModelType = cmp.Or(r.Model, r.Shape), r.model.Spec.Architecture+" "+describe.FileType(src)
	row.Machine, row.Threads, row.Kernels = machine(), r.model.Pool().Threads(), simd.Current().String()
	for _, t := range src.Tensors {
		row.ModelBytes += t.Bytes()
		row.Parameters += t.Elements()
	}
}

// timeHere runs a test in this process.
func (r *runner) timeHere(ctx context.Context, row *Row) (nanoseconds int64, err error) {
	if r.warm != row {
		if err := r.warmUp(ctx, row); err != nil {
			return 0, err
		}
	}
	// With another first token the session can reuse nothing past the depth.
	r.sequence[row.Depth] = (r.sequence[row.Depth] + 1) % int32(r.model.Spec.Vocabulary)
	start := time.Now()
	for end := row.Depth + max(row.Prompt, 1); end <= len(r.sequence); end++ {
		if _, err := r.session.Next(ctx, r.sequence[:end]); err != nil {
			return 0, err
		}
	}
	nanoseconds = max(1, time.Since(start).Nanoseconds())
	taken := []metrics.Sample{{Name: "/memory/classes/total:bytes"}} // it counts what was given back, so it is a peak
	metrics.Read(taken)
	row.Memory = int64(taken[0].Value.Uint64())
	return nanoseconds, nil
}

// warmUp fills the context up to the depth, and brings buffers to their size.
func (r *runner) warmUp(ctx context.Context, row *Row) (err error) {
	if r.session == nil {
		if r.session, err = r.model.NewSession(ctx); err != nil {
			return err
		}
	}
	r.warm, r.sequence = row, make([]int32, row.Depth+row.Prompt+row.Decode)
	for i := range r.sequence {
		r.sequence[i] = r.random.Int32N(int32(r.model.Spec.Vocabulary))
	}
	_, err = r.session.Next(ctx, r.sequence)
	return err
}
