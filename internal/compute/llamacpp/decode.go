//go:build llama

package llamacpp

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"runtime/cgo"
	"slices"
	"unsafe"
)

func (m *model) Decode(ctx context.Context, steps []Step, out []float32) ([]float32, error) {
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
	if err := m.reserve(more, 0); err != nil {
		return nil, err
	}
	defer m.cancelWith(ctx)()
	var err error
	for _, s := range steps {
		for q := s.Sequence; q.held < len(s.Tokens) && err == nil; q.held++ {
			m.add(q.slot, q.held, s.Tokens[q.held], q.held >= len(s.Tokens)-s.Wanted)
			if int(m.tokens.n_tokens) == m.batch {
				out, err = m.flush(out)
			}
		}
	}
	if err == nil && m.tokens.n_tokens > 0 {
		out, err = m.flush(out)
	}
	if err == nil {
		return out, nil
	}
	for _, s := range steps {
		m.rewind(s.Sequence, s.Known)
		// The pass that failed may have held positions that were being computed again.
		if int(C.llama_memory_seq_pos_max(m.memory(), C.llama_seq_id(s.Sequence.slot)))+1 != s.Sequence.held {
			m.rewind(s.Sequence, 0)
		}
	}
	return nil, cmp.Or(ctx.Err(), err)
}

// cancelWith lets ctx stop a pass, until the function that it returns is called.
func (m *model) cancelWith(ctx context.Context) func() {
	done := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		C.zq_cancel(m.hooks, 1)
		close(done)
	})
	return func() {
		if !stop() {
			<-done
			C.zq_cancel(m.hooks, 0)
		}
	}
}

func (m *model) add(slot, position int, token int32, wanted bool) {
	b, i := &m.tokens, m.tokens.n_tokens
	unsafe.Slice(b.token, m.batch)[i], unsafe.Slice(b.pos, m.batch)[i] = C.llama_token(token), C.llama_pos(position)
	unsafe.Slice(b.n_seq_id, m.batch)[i], *unsafe.Slice(b.seq_id, m.batch)[i] = 1, C.llama_seq_id(slot)
	b.n_tokens++
	unsafe.Slice(b.logits, m.batch)[i] = 0
	if wanted {
		unsafe.Slice(b.logits, m.batch)[i] = 1
	}
}

// run computes the tokens that were added, and returns which were wanted.
func (m *model) run() (wanted []C.int8_t, err error) {
	wanted = unsafe.Slice(m.tokens.logits, m.tokens.n_tokens)
	if C.zq_decode(m.context, m.tokens) != 0 {
		err = failure("failed in a pass")
	}
	m.tokens.n_tokens = 0
	return wanted, err
}

// flush is run, with the logits appended to out.
func (m *model) flush(out []float32) ([]float32, error) {
	wanted, err := m.run()
	for i := 0; err == nil && i < len(wanted); i++ {
		if wanted[i] == 0 {
			continue
		}
		row := C.llama_get_logits_ith(m.context, C.int32_t(i))
		if row == nil {
			return nil, failure("gives no logits")
		}
		out = append(out, unsafe.Slice((*float32)(row), m.vocabulary)...)
	}
	return out, err
}

func (m *model) Whole(ctx context.Context, tokens []int32, w *Watcher) ([]float32, error) {
	var s Sequence
	defer m.Forget(&s)
	if err := m.claim(&s); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := m.reserve(len(tokens), len(tokens)); err != nil {
		return nil, err
	}
	for ; s.held < len(tokens); s.held++ {
		m.add(s.slot, s.held, tokens[s.held], true) // or the last block would see only some
	}
	if w != nil {
		handle := cgo.NewHandle(&watching{Watcher: w})
		m.hooks.watcher = C.uintptr_t(handle)
		defer func() {
			m.hooks.watcher = 0
			handle.Delete()
		}()
	}
	defer m.cancelWith(ctx)()
	if _, err := m.run(); err != nil || m.Pooling == 0 {
		return nil, cmp.Or(ctx.Err(), err)
	}
	result, size := C.llama_get_embeddings_seq(m.context, C.llama_seq_id(s.slot)), int(C.llama_model_n_embd(m.weights))
	if result == nil {
		return nil, failure("gives no embedding")
	}
	if m.Pooling == C.LLAMA_POOLING_TYPE_RANK {
		size = int(C.llama_model_n_cls_out(m.weights))
	}
	return slices.Clone(unsafe.Slice((*float32)(result), size)), nil
}
