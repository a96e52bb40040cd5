package llamacpp

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync/atomic"
	"unsafe"
)

const (
	// A pass of more tokens than this can be stopped half-way.
	uninterrupted = 16
	rankPooling   = 4
)

// Decode appends the wanted logits to out.
func (m *Model) Decode(ctx context.Context, steps []Step, out []float32) ([]float32, error) {
	more := 0
	for _, s := range steps {
		if err := m.claim(s.Sequence); err != nil {
			return nil, err
		}
		m.rewind(s.Sequence, s.Known)
		more += len(s.Tokens) - s.Sequence.held
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := m.reserve(room{cells: more}); err != nil {
		return nil, err
	}
	var err error
	for _, s := range steps {
		for q := s.Sequence; q.held < len(s.Tokens) && err == nil; q.held++ {
			m.pending.add(q.slot, q.held, s.Tokens[q.held], q.held >= len(s.Tokens)-s.Wanted)
			if len(m.pending.tokens) == m.batch {
				out, err = m.flush(ctx, out)
			}
		}
	}
	if err == nil && len(m.pending.tokens) > 0 {
		out, err = m.flush(ctx, out)
	}
	if err == nil {
		return out, nil
	}
	for _, s := range steps {
		m.rewind(s.Sequence, s.Known)
		// The pass that failed may have held positions that were being computed again.
		if int(lib.Last(m.memory(), int32(s.Sequence.slot)))+1 != s.Sequence.held {
			m.rewind(s.Sequence, 0)
		}
	}
	return nil, cmp.Or(ctx.Err(), err)
}

// pending has the tokens of the next pass.
type pending struct {
	tokens, positions, slots, ones []int32
	wanted                         []bool
	slotLists                      []*int32
}

func (p *pending) add(slot, position int, token int32, wanted bool) {
	p.tokens, p.positions = append(p.tokens, token), append(p.positions, int32(position))
	p.slots, p.ones, p.wanted = append(p.slots, int32(slot)), append(p.ones, 1), append(p.wanted, wanted)
}

// take returns the tokens as a batch, which is valid until the next add.
func (p *pending) take() (b batch, wanted []bool) {
	p.slotLists = p.slotLists[:0]
	for i := range p.slots {
		p.slotLists = append(p.slotLists, &p.slots[i])
	}
	b = batch{
		count: int32(len(p.tokens)), tokens: &p.tokens[0], positions: &p.positions[0], owners: &p.ones[0],
		slots: &p.slotLists[0], wanted: &p.wanted[0],
	}
	wanted = p.wanted
	p.tokens, p.positions, p.slots = p.tokens[:0], p.positions[:0], p.slots[:0]
	p.ones, p.wanted = p.ones[:0], wanted[:0]
	return b, wanted
}

// run computes the tokens that were added, and returns which were wanted.
func (m *Model) run(ctx context.Context) (wanted []bool, err error) {
	b, wanted := m.pending.take()
	if len(wanted) > uninterrupted && ctx.Done() != nil {
		defer m.abortWith(ctx)()
	}
	m.threads.lead(func() {
		if lib.Decode(m.context, b) != 0 {
			err = failure("failed in a pass")
		}
		lib.Synchronize(m.context)
	})
	return wanted, err
}

// abortWith makes passes stop when a context ends, until the function that it returns is called.
// llama.cpp asks after each node of its graph. A call into Go there would wake Go's scheduler and slow the pass,
// so it asks ggml whether a tensor is empty, and the context's end empties that.
func (m *Model) abortWith(ctx context.Context) (release func()) {
	signal := &tensor{shape: [4]int64{1, 1, 1, 1}}
	var pinner runtime.Pinner
	pinner.Pin(signal)
	stop := context.AfterFunc(ctx, func() { atomic.StoreInt64(&signal.shape[0], 0) })
	lib.SetAbort(m.context, lib.IsEmpty, signal)
	return func() {
		lib.SetAbort(m.context, 0, nil)
		stop()
		pinner.Unpin()
	}
}

// flush is run, with the logits appended to out.
func (m *Model) flush(ctx context.Context, out []float32) ([]float32, error) {
	wanted, err := m.run(ctx)
	for i := 0; err == nil && i < len(wanted); i++ {
		if !wanted[i] {
			continue
		}
		row := lib.Logits(m.context, int32(i))
		if row == nil {
			return nil, failure("gives no logits")
		}
		out = append(out, unsafe.Slice(row, m.vocabulary)...)
	}
	return out, err
}

// Whole runs one text in one pass, and returns the result of a model that pools. w may be nil.
func (m *Model) Whole(ctx context.Context, tokens []int32, w *Watcher) ([]float32, error) {
	var s Sequence
	defer m.Forget(&s)
	if err := m.claim(&s); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := m.reserve(room{cells: len(tokens), batch: len(tokens), watched: w != nil}); err != nil {
		return nil, err
	}
	for ; s.held < len(tokens); s.held++ {
		m.pending.add(s.slot, s.held, tokens[s.held], true) // or the last block would see only some
	}
	if w != nil {
		m.hooks.watching = &watching{Watcher: w}
		defer func() { m.hooks.watching = nil }()
	}
	if _, err := m.run(ctx); err != nil || m.Pooling == 0 {
		return nil, cmp.Or(ctx.Err(), err)
	}
	result, size := lib.Embedding(m.context, int32(s.slot)), int(lib.Width(m.weights))
	if result == nil {
		return nil, failure("gives no embedding")
	}
	if m.Pooling == rankPooling {
		size = int(lib.Classes(m.weights))
	}
	return slices.Clone(unsafe.Slice(result, size)), nil
}
