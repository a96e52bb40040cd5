package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
)

// draftHead is a model's MTP head in memory. Its layer sees each token together with the final state of the one
// before, or zeros. So its keys and values depend only on the tokens up to their position, and lie in the same pages
// as the other layers'.
type draftHead struct {
	join         *weights.Block
	joining      *cpu.Program
	layer, final *layer

	// These are reused from step to step.
	joined, stream, logits []float32
}

// UseDraft loads the model's MTP head, for Session.Guess. It must come before the first session, since
// pages and states then have a share for the head.
func (m *Model) UseDraft() error {
	if err := m.NeedsOwn("drafting with an MTP head"); err != nil {
		return err
	}
	n := m.Native()
	switch {
	case m.Spec.Graph.Draft == nil:
		return fmt.Errorf("%s has no MTP head (blk.N.nextn.*): convert it from a checkpoint that has one",
			m.Source.Name)
	case n.draft != nil:
		return nil
	case n.resident != nil:
		return errors.New("the MTP head must be loaded before the model first runs")
	}
	d, err := n.loadDraftEnds()
	if err == nil {
		d.layer, err = n.load(n.loader(nil), m.Spec.Layers, nil)
	}
	if err == nil {
		n.draft, m.wholeBlocks = d, false
	}
	return err
}

// Drafts reports whether UseDraft has been called.
func (m *Model) Drafts() bool { return m.Native() != nil && m.Native().draft != nil }

func (n *Native) loadDraftEnds() (*draftHead, error) {
	g := n.Spec.Graph.Draft
	join, err := n.loader(nil).Block(g.Join)
	if err != nil {
		return nil, err
	}
	final, err := n.loader(nil).Block(g.Final)
	return &draftHead{join: join, joining: cpu.Compile(joinPart(join), cpu.Options{}), final: n.newLayer(final)}, err
}

// joinPart is not in place, since the block's output is narrower than its input.
func joinPart(join *weights.Block) lower.Part {
	part := lower.Whole(join.Graph)
	part.InPlace = false
	return part
}

// lastFinal returns the part of a recurrent state that is the final state of the last token.
func (n *Native) lastFinal(state []float32) []float32 { return state[len(state)-n.Spec.Width:] }

// pair adds to the head's input some tokens, each with the state before it: that of before, and then those in finals.
func (n *Native) pair(d *draftHead, tokens []int32, before, finals []float32) error {
	width := n.Spec.Width
	d.stream = matmul.Grow(d.stream, len(tokens)*width)
	if err := n.Embed(tokens, d.stream); err != nil {
		return err
	}
	for i := range tokens {
		if i > 0 {
			before = finals[(i-1)*width:][:width]
		}
		d.joined = append(d.joined, d.stream[i*width:][:width]...)
		d.joined = append(d.joined, before...)
	}
	return nil
}

// joinPairs makes the layer's stream of the input so far.
func (n *Native) joinPairs(d *draftHead) {
	d.stream = append(d.stream[:0], n.runner.Run(d.joining, cpu.Pass{Weights: d.join, Rows: d.joined})...)
}

// follow gives the head the keys and values of the steps' tokens, all of whose final states are in the stream.
func (n *Native) follow(steps []Step) error {
	d, width, rest := n.draft, n.Spec.Width, n.stream
	d.joined = d.joined[:0]
	for i, s := range steps {
		n.spans[i].Cache, n.spans[i].Weights, n.spans[i].Unwanted = s.Session.caches[n.Spec.Layers], nil, len(s.Tokens)
		if len(s.Tokens) == 0 {
			continue
		}
		r, finals := s.Session.recurrence, rest[:len(s.Tokens)*width]
		rest = rest[len(finals):]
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
	for position := first; position < min(first+count, len(s.pages)*matmul.PagePositions); position++ {
		d.joined = d.joined[:0]
		if err := n.pair(d, tokens[len(tokens)-1:], before, nil); err != nil {
			return tokens, err
		}
		n.joinPairs(d)
		span := cpu.Span{Span: matmul.Span{Cache: s.caches[n.Spec.Layers], Position: position, Tokens: 1}, Long: s.long}
		n.spans = append(n.spans[:0], span)
		n.runner.Run(d.layer.program(false), cpu.Pass{Weights: d.layer.Block, Rows: d.stream, Spans: n.spans})
		n.runner.Run(d.final.program(false), cpu.Pass{Weights: d.final.Block, Rows: d.stream})
		if err := n.Logits(d.stream, d.logits); err != nil {
			return tokens, err
		}
		tokens = append(tokens, int32(max(0, slices.Index(d.logits, slices.Max(d.logits)))))
		n.lastGuessed = append(n.lastGuessed[:0], d.stream...)
		before = n.lastGuessed
	}
	return tokens, nil
}

// DraftStreams returns, for calibration, each chunk's stream before the MTP head's layer. That layer has the index
// Spec.Layers in LoadBlock. finals are the chunks' final states, as Sweep returns them from position 0.
// observe, if not nil, sees the input of nextn.eh_proj.
func (n *Native) DraftStreams(chunks [][]int32, finals [][]float32, observe Observer) ([][]float32, error) {
	d, err := n.loadDraftEnds()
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
