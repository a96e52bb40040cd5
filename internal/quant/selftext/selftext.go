// Package selftext lets a model write text to calibrate itself on. Such a text is as long as wanted, has the
// model's own chat template and manner of reasoning, and reaches what the model knows and a fixed text does not.
package selftext

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// mostSequences are written side by side. With as many, the products are no longer bound by memory.
const mostSequences = 64

// Options says what to write.
type Options struct {
	job.Settings
	// Seeds are chunks of a text, from which openings and topics are taken. The written chunks have their length.
	Seeds  [][]int32
	Chunks int
	// Memory bounds the KV cache. The text does not depend on it.
	Memory int64
	Room   engine.Room
}

// writer is the model at Q8_0, which writes several times as fast as in floats, and fits half the memory.
func writer(src *source.Model) *source.Model {
	view := src.Overlay()
	architecture, _ := src.Meta.String("general.architecture")
	for _, t := range view.Tensors {
		fits := quantblock.IsFloat(t.Type) && t.Columns()%gguf.Q8_0.BlockSize() == 0
		if fits && mix.Quantizable(architecture, t.TensorInfo) {
			t.RoundTo(gguf.Q8_0)
		}
	}
	return view
}

// Bytes returns the memory that a model's weights take while it writes.
// Unlike calibration, that needs them all at once.
func Bytes(src *source.Model) (bytes int64) {
	for _, t := range writer(src).Tensors {
		bytes += t.Bytes()
	}
	return bytes
}

// Write returns the chunks. They are the same at any thread count.
func Write(ctx context.Context, src *source.Model, o Options) ([][]int32, error) {
	lang, err := prompt.Load(src.Meta)
	if err != nil {
		return nil, err
	}
	settings := o.Settings
	settings.Progress = nil // the device has been announced
	m, err := engine.New(ctx, writer(src), settings)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	m.Within(o.Room)
	// Rare words are what the text is for, so only the tail that is mostly noise is cut.
	sampling := sample.Settings{MinP: new(0.002), Seed: new(int64(1))}
	chain, err := sample.NewChain(sampling, lang.Tokenizer, m.Spec.Vocabulary)
	if err != nil {
		return nil, err
	}
	w := &work{Options: o, model: m, chain: chain, openings: newOpenings(lang, o.Seeds), length: len(o.Seeds[0])}
	pages := (w.length + matmul.PagePositions - 1) / matmul.PagePositions
	together := int(min(mostSequences, max(1, o.Memory/int64(max(1, pages*m.PageBytes())))))
	rounds := (o.Chunks + together - 1) / together
	for round := range rounds {
		if err := w.write(ctx, (round+1)*o.Chunks/rounds-len(w.chunks)); err != nil {
			return nil, fmt.Errorf("the model cannot write its calibration text: %w: give --effort quick", err)
		}
	}
	return w.chunks, nil
}

type work struct {
	Options
	model    *engine.Model
	chain    *sample.Chain
	openings *openings
	length   int
	chunks   [][]int32
}

// sequence is one chunk being written. Its tokens may run ahead of its session, by an opening.
type sequence struct {
	session *engine.Session
	sampler *sample.Sampler
	opener  *opener
	tokens  []int32
}

// write adds some chunks.
func (w *work) write(ctx context.Context, count int) error {
	var all []*sequence
	for number := len(w.chunks); number < len(w.chunks)+count; number++ {
		session, err := w.model.NewSession(ctx)
		if err != nil {
			return err
		}
		defer session.Clear()
		s := &sequence{session: session, sampler: w.chain.NewSampler(number), opener: w.openings.forChunk(number)}
		s.tokens = s.opener.next(nil)
		all = append(all, s)
	}
	var logits []float32
	for {
		var steps []engine.Step
		var active []*sequence
		done := len(w.chunks) * w.length
		for _, s := range all {
			done += min(len(s.tokens), w.length)
			if len(s.tokens) < w.length {
				unseen := s.tokens[len(s.session.Tokens()):]
				steps = append(steps, engine.Step{Session: s.session, Tokens: unseen, Wanted: 1})
				active = append(active, s)
			}
		}
		w.Progress.Steps("writing calibration text", int64(done), int64(w.Chunks*w.length))
		if active == nil {
			break
		}
		logits = matmul.Grow(logits, len(active)*w.model.Spec.Vocabulary)
		if err := w.model.Predict(ctx, steps, logits); err != nil {
			return err
		}
		if err := w.draw(active, logits); err != nil {
			return err
		}
	}
	for _, s := range all {
		w.chunks = append(w.chunks, s.tokens[:w.length])
	}
	return nil
}

// draw adds a token to each sequence. One that ends, or goes round in a loop, gets a new opening.
func (w *work) draw(active []*sequence, logits []float32) error {
	size, failures := w.model.Spec.Vocabulary, make([]error, len(active))
	w.model.Pool().Run(len(active), func(_, i int) {
		var token int32
		token, failures[i] = active[i].sampler.Draw(logits[i*size:][:size], active[i].tokens)
		active[i].tokens = append(active[i].tokens, token)
	})
	for _, s := range active {
		if w.openings.words.IsStop(s.tokens[len(s.tokens)-1]) || loops(s.tokens) {
			s.tokens = s.opener.next(s.tokens)
		}
	}
	return cmp.Or(failures...)
}

// loops reports whether some tokens end with a run that they already have twice.
func loops(tokens []int32) bool {
	const run = 12
	if len(tokens) < run {
		return false
	}
	last, found := tokens[len(tokens)-run:], 0
	for first := range len(tokens) - run {
		if slices.Equal(tokens[first:][:run], last) {
			found++
		}
	}
	return found >= 2
}
