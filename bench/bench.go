// Package bench measures prompt and decode speed as llama-bench does, alone or in
// turns with it. It imports job and the internal packages.
package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/zenlm/zq/internal/describe"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// Options says what to measure. Each prompt length and each decode length is a
// test at each depth; a length of 0 is skipped.
type Options struct {
	job.Settings
	// Model is a GGUF file, a checkpoint folder or a hub id.
	Model string
	// Prompts are numbers of tokens to take in at once; nil means 512.
	Prompts []int
	// Decodes are numbers of tokens to generate one by one; nil means 128.
	Decodes []int
	// Depths are numbers of tokens already in the context; nil means 0.
	Depths []int
	// Repetitions of each test; 0 means 5.
	Repetitions int
	// Peer is a llama-bench program, to be run after each repetition of ours on the
	// same GGUF file. PeerArguments are added to its command line.
	Peer          string
	PeerArguments []string
}

// Result has a row for each test.
type Result struct {
	Rows []Row
}

// Row is one test. Its JSON has llama-bench's field names.
type Row struct {
	Model string `json:"model_filename"`
	// ModelType is the architecture and the mix.
	ModelType  string `json:"model_type"`
	ModelBytes int64  `json:"model_size"`
	Parameters int64  `json:"model_n_params"`
	Threads    int    `json:"n_threads"`
	Kernels    string `json:"kernels"`
	Prompt     int    `json:"n_prompt"`
	Decode     int    `json:"n_gen"`
	Depth      int    `json:"n_depth"`
	Speed
	// Peer and Ratio are set if there was a peer. Ratio is our speed over its, as the
	// geometric mean over the turns.
	Peer  *Speed  `json:"peer,omitempty"`
	Ratio float64 `json:"ratio,omitempty"`
}

// Run measures. Loading, tokenizing and sampling are not timed.
func Run(ctx context.Context, o Options) (Result, error) {
	rows, err := o.tests()
	if err = cmp.Or(err, o.checkPeer()); err != nil {
		return Result{}, err
	}
	m, err := engine.Open(ctx, o.Model, o.Settings)
	if err != nil {
		return Result{}, err
	}
	defer m.Close()
	r := &runner{Options: o, model: m, random: rand.New(rand.NewPCG(1, 1))}
	r.Repetitions = cmp.Or(o.Repetitions, 5)
	r.steps = int64(len(rows) * r.Repetitions)
	for _, row := range rows {
		if _, err := m.ChunkLength(row.Depth+row.Prompt+row.Decode, o.Progress); err != nil {
			return Result{}, err
		}
	}
	if o.Peer != "" && m.Source.Version == 0 {
		return Result{}, fmt.Errorf("llama-bench reads only GGUF files, and %s is a checkpoint: make one with \"zq convert\" first", o.Model)
	}
	if r.session, err = m.NewSession(ctx); err != nil {
		return Result{}, err
	}
	o.Progress.Steps("measuring", 0, r.steps)
	for i := range rows {
		r.describe(&rows[i])
		if err := r.measure(ctx, &rows[i]); err != nil {
			return Result{}, err
		}
	}
	return Result{rows}, nil
}

func (o Options) tests() ([]Row, error) {
	or := func(values []int, usual int) []int {
		if len(values) == 0 {
			return []int{usual}
		}
		return values
	}
	err := cmp.Or(usage.NotNegative("-p", o.Prompts...), usage.NotNegative("-n", o.Decodes...),
		usage.NotNegative("-d", o.Depths...), usage.NotNegative("-r", o.Repetitions))
	if longest := slices.Max(slices.Concat(o.Prompts, o.Decodes, o.Depths, []int{0})); longest > engine.MaxTokens {
		err = usage.Errorf("-p, -n and -d can be at most %d, not %d", engine.MaxTokens, longest)
	}
	var rows []Row
	for _, depth := range or(o.Depths, 0) {
		for _, tokens := range or(o.Prompts, 512) {
			rows = append(rows, Row{Prompt: tokens, Depth: depth})
		}
		for _, tokens := range or(o.Decodes, 128) {
			rows = append(rows, Row{Decode: tokens, Depth: depth})
		}
	}
	rows = slices.DeleteFunc(rows, func(r Row) bool { return r.Prompt+r.Decode == 0 })
	if err == nil && len(rows) == 0 {
		err = usage.Errorf("there is nothing to measure: make -p or -n more than 0")
	}
	return rows, err
}

type runner struct {
	Options
	model       *engine.Model
	session     *engine.Session
	random      *rand.Rand
	done, steps int64
}

func (r *runner) describe(row *Row) {
	src := r.model.Source
	row.Model, row.ModelType = r.Model, r.model.Spec.Architecture+" "+describe.FileType(src)
	row.Threads, row.Kernels = r.model.Pool().Threads(), simd.Current().String()
	for _, t := range src.Tensors {
		row.ModelBytes += t.Bytes()
		row.Parameters += t.Elements()
	}
}

func (r *runner) measure(ctx context.Context, row *Row) error {
	sequence := make([]int32, row.Depth+row.Prompt+row.Decode)
	for i := range sequence {
		sequence[i] = r.random.Int32N(int32(r.model.Spec.Vocabulary))
	}
	// This fills the context up to the depth, and brings buffers to their size.
	if _, err := r.session.Next(ctx, sequence); err != nil {
		return err
	}
	var ours, theirs []int64
	for range r.Repetitions {
		// With another first token the session can reuse nothing past the depth.
		sequence[row.Depth] = (sequence[row.Depth] + 1) % int32(r.model.Spec.Vocabulary)
		start := time.Now()
		for end := row.Depth + max(row.Prompt, 1); end <= len(sequence); end++ {
			if _, err := r.session.Next(ctx, sequence[:end]); err != nil {
				return err
			}
		}
		ours = append(ours, max(1, time.Since(start).Nanoseconds()))
		if r.Peer != "" {
			sample, err := r.runPeer(ctx, row)
			if err != nil {
				return err
			}
			theirs = append(theirs, sample)
		}
		r.done++
		r.Progress.Steps("measuring", r.done, r.steps)
	}
	row.Speed = speedOf(row.Prompt+row.Decode, ours)
	if r.Peer != "" {
		row.Peer, row.Ratio = new(speedOf(row.Prompt+row.Decode, theirs)), ratio(ours, theirs)
	}
	return nil
}
