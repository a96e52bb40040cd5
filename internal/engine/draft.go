package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// draftHead is a model's MTP head in memory. Its layer sees each token together with the final state of the one
// before, or zeros. So its keys and values depend only on the tokens up to their position, and lie in the same pages
// as the other layers'.
type draftHead struct {
	*graph.Draft
	file         *source.Model // nil if it lies in the model's
	join         *weights.Block
	joining      *cpu.Program
	layer, final *layer

	// These are reused from step to step.
	joined, stream, logits []float32
	// memory is the layer's recurrent state while it guesses.
	memory recurrent.Memory
}

// UseDraft loads the model's MTP head, for Session.Guess. It must come before the first session, since
// pages and states then have a share for the head.
func (m *Model) UseDraft() error {
	if err := m.canLoadDraft(); err != nil || m.Drafts() {
		return err
	}
	switch {
	case m.Spec.HasDraftFile() && m.Source.Folder != "":
		return m.UseDraftFile(context.Background(), m.Source.Folder, job.Settings{})
	case m.Spec.HasDraftFile():
		return fmt.Errorf("the MTP head of %s is a file of its own: write that with "+
			`"zq convert CHECKPOINT --only-mtp", and give it to --draft`, m.Source.Name)
	case m.Spec.Graph.Draft == nil:
		return fmt.Errorf("%s has no MTP head (blk.N.nextn.*): convert it from a checkpoint that has one",
			m.Source.Name)
	}
	return m.Native().loadDraft(m.Spec.Graph.Draft, nil)
}

// UseDraftFile is UseDraft for a head that lies in a GGUF of its own, or in a checkpoint.
func (m *Model) UseDraftFile(ctx context.Context, ref string, s job.Settings) error {
	if err := m.canLoadDraft(); err != nil || m.Drafts() {
		return err
	}
	s.Adapters, s.NoMTP, s.OnlyMTP = nil, false, true
	file, err := source.Open(ctx, ref, source.Options{Settings: s})
	if err != nil {
		return err
	}
	g, err := m.Spec.ReadDraft(file.Meta, file.Infos())
	if err == nil {
		err = m.Native().loadDraft(g, file)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("%s cannot draft for %s: %w", ref, m.Source.Name, err), file.Close())
	}
	return nil
}

func (m *Model) canLoadDraft() error {
	if err := m.NeedsOwn("drafting with an MTP head"); err != nil {
		return err
	}
	if n := m.Native(); n.draft == nil && n.resident != nil {
		return errors.New("the MTP head must be loaded before the model first runs")
	}
	return nil
}

// Drafts reports whether UseDraft has been called.
func (m *Model) Drafts() bool { return m.Native() != nil && m.Native().draft != nil }

// DraftFile returns the file of the MTP head in use, or nil if that has none of its own.
func (m *Model) DraftFile() *source.Model {
	if !m.Drafts() {
		return nil
	}
	return m.Native().draft.file
}

// loadDraft reads a head from its own file, or for nil from the model's.
func (n *Native) loadDraft(g *graph.Draft, file *source.Model) error {
	l := n.loader(nil)
	l.Source = cmp.Or(file, l.Source)
	d, err := n.loadDraftEnds(g, l)
	if err != nil {
		return err
	}
	block, err := l.Block(g.Layer)
	if err != nil {
		return err
	}
	d.layer, d.file = n.newLayer(block), file
	n.draft, n.wholeBlocks = d, false
	return nil
}

func (n *Native) loadDraftEnds(g *graph.Draft, l weights.Loader) (*draftHead, error) {
	join, err := l.Block(g.Join)
	if err != nil {
		return nil, err
	}
	final, err := l.Block(g.Final)
	joining := cpu.Compile(joinPart(join), cpu.Options{})
	return &draftHead{Draft: g, join: join, joining: joining, final: n.newLayer(final)}, err
}

// joinPart is not in place, since the block's output is narrower than its input.
func joinPart(join *weights.Block) lower.Part {
	part := lower.Whole(join.Graph)
	part.InPlace = false
	return part
}

// lastFinal returns the part of a recurrent state that is the last token's state for the head.
func (n *Native) lastFinal(state stateBuffer) []float32 {
	return state.host[len(state.host)-n.streamWidth():]
}

// pair adds to the head's input some tokens, each with the state before it: that of before, and then those in finals.
// Each residual stream makes a pair of its own.
func (n *Native) pair(d *draftHead, tokens []int32, before, finals []float32) error {
	width, all := n.Spec.Width, n.streamWidth()
	d.stream = matmul.Grow(d.stream, len(tokens)*n.HiddenWidth())
	// The head only guesses, so it can take an image's tokens for padding.
	stream, carried := n.Split(d.stream)
	if err := n.embed(context.Background(), tokens, n.alone(nil, 0, len(tokens), 0, nil), stream, carried); err != nil {
		return err
	}
	for i := range tokens {
		if i > 0 {
			before = finals[(i-1)*all:]
		}
		for first := 0; first < all; first += width {
			d.joined = append(d.joined, d.stream[i*all+first:][:width]...)
			d.joined = append(d.joined, before[first:][:width]...)
		}
	}
	return nil
}

// joinPairs makes the layer's stream of the input so far.
func (n *Native) joinPairs(d *draftHead) {
	d.stream = append(d.stream[:0], n.runner.Run(d.joining, cpu.Pass{Weights: d.join, Rows: d.joined})...)
}

// follow gives the head the keys and values of the steps' tokens, all of whose final states are in the stream.
func (n *Native) follow(steps []Step) error {
	d, width, rest := n.draft, n.streamWidth(), n.stream
	d.joined = d.joined[:0]
	for i, s := range steps {
		n.spans[i].Cache, n.spans[i].Weights, n.spans[i].Unwanted = s.Session.caches[n.Spec.Layers], nil, len(s.Tokens)
		if len(s.Tokens) == 0 {
			continue
		}
		r, finals := s.Session.recurrence, rest[:len(s.Tokens)*width]
		rest, n.spans[i].Memory = rest[len(finals):], &r.memories[n.Spec.Layers]
		if len(s.Session.tokens) == 0 {
			clear(n.lastFinal(r.state))
		}
		if err := n.pair(d, s.Tokens, n.lastFinal(r.state), finals); err != nil {
			return err
		}
		copy(n.lastFinal(r.spare), finals[len(finals)-width:])
		if r.recorded {
			r.finals = append(r.finals[:0], finals...)
		}
	}
	n.joinPairs(d)
	n.runner.Run(d.layer.program(false), cpu.Pass{Weights: d.layer.Block, Rows: d.stream, Spans: n.spans})
	return n.Err()
}

// Guess appends to tokens, whose last is the one that the session takes next, the MTP head's guesses at some
// more. It guesses fewer where the session's pages end.
func (s *Session) Guess(tokens []int32, count int) ([]int32, error) {
	n, first := s.model.Native(), len(s.tokens)
	if first == 0 {
		return tokens, nil
	}
	d, before := n.draft, n.lastFinal(s.recurrence.state)
	d.logits = matmul.Grow(d.logits, n.Spec.Vocabulary)
	end := len(s.recurrence.state.host) - len(before)
	d.memory.State = append(d.memory.State[:0], s.recurrence.state.host[end-d.Layer.StateSize():end]...)
	d.memory.Next = d.memory.State
	for position := first; position < min(first+count, len(s.pages)*matmul.PagePositions); position++ {
		d.joined = d.joined[:0]
		if err := n.pair(d, tokens[len(tokens)-1:], before, nil); err != nil {
			return tokens, err
		}
		n.joinPairs(d)
		span := cpu.Span{Span: matmul.Span{Cache: s.caches[n.Spec.Layers], Position: position, Tokens: 1}, Long: s.long}
		span.Layout = s.images
		span.Memory = &d.memory
		n.spans = append(n.spans[:0], span)
		n.runner.Run(d.layer.program(false), cpu.Pass{Weights: d.layer.Block, Rows: d.stream, Spans: n.spans})
		n.lastGuessed = append(n.lastGuessed[:0], d.stream...)
		final := n.runner.Run(d.final.program(false), cpu.Pass{Weights: d.final.Block, Rows: d.stream})
		if !d.ReadsStreams {
			copy(n.lastGuessed, final)
		}
		if err := n.Logits(final, d.logits); err != nil {
			return tokens, err
		}
		tokens = append(tokens, int32(max(0, slices.Index(d.logits, slices.Max(d.logits)))))
		before = n.lastGuessed
	}
	return tokens, nil
}

// DraftStreams returns, for calibration, each chunk's stream before the MTP head's layer. That layer has the index
// Spec.Layers in LoadBlock. finals are the chunks' final states, as Sweep returns them from position 0.
// observe, if not nil, sees the input of nextn.eh_proj.
func (n *Native) DraftStreams(chunks [][]int32, finals [][]float32, observe Observer) ([][]float32, error) {
	d, err := n.loadDraftEnds(n.Spec.Graph.Draft, n.loader(nil))
	if err != nil {
		return nil, err
	}
	pass := cpu.Pass{Weights: d.join}
	if observe != nil {
		d.joining = cpu.Compile(joinPart(d.join), cpu.Options{Observed: d.join.Graph.Sites()})
		pass.Observe = n.observing(observe)
	}
	streams := make([][]float32, len(chunks))
	for i, tokens := range chunks {
		d.joined = d.joined[:0]
		if err := n.pair(d, tokens, make([]float32, n.Spec.Width), finals[i]); err != nil {
			return nil, err
		}
		pass.Rows = d.joined
		streams[i] = slices.Clone(n.runner.Run(d.joining, pass))
	}
	return streams, n.Err()
}

// Speculation is a session that has the MTP head guess some tokens, and checks them together with each one that it
// is asked for. Its logits are those of the session alone.
type Speculation struct {
	Session *Session
	// Tokens is how many to guess at a time.
	Tokens int
	// Drafted counts the guesses, and Accepted those that were right.
	Drafted, Accepted int

	// ahead has the logits after each of the session's tokens from first on, for as long as they are wanted in turn.
	ahead []float32
	first int
	step  [1]Step
}

// Next is Session.Next.
func (p *Speculation) Next(ctx context.Context, sequence []int32) ([]float32, error) {
	s, last := p.Session, len(sequence)-1
	size := s.model.Spec.Vocabulary
	common := commonPrefix(s.tokens, sequence)
	if last == p.first && common > last && len(p.ahead) > 0 {
		p.Accepted++
		return p.take(size), nil
	}
	p.ahead = nil
	// A step ends with its page, so that the state there can be kept.
	count := min(p.Tokens, recordedTokens-1, matmul.PagePositions-1-max(last, 0)%matmul.PagePositions)
	if last < 1 || common != last || count == 0 || s.model.IsLong(last+1+count) != s.long {
		return s.Next(ctx, sequence)
	}
	s.Truncate(last)
	if len(s.tokens) < last {
		return s.Next(ctx, sequence)
	}
	tokens, err := s.Guess(append(p.step[0].Tokens[:0], sequence[last]), count)
	if err != nil {
		return nil, err
	}
	p.step[0] = Step{Session: s, Tokens: tokens, Wanted: len(tokens)}
	p.Drafted += len(tokens) - 1
	logits, err := s.finish(ctx, p.step[:])
	if err != nil {
		return nil, err
	}
	p.ahead, p.first = logits, last
	return p.take(size), nil
}

func (p *Speculation) take(size int) []float32 {
	row := p.ahead[:size]
	p.ahead, p.first = p.ahead[size:], p.first+1
	return row
}
