//go:build llama

package llamacpp

// #include "bridge.h"
import "C"

import (
	"fmt"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/zenlm/zq/gguf"
)

const (
	// scratch is the slot that positions pass through on their way to and from a page.
	scratch = 0
	// maxSlots is llama.cpp's limit.
	maxSlots = 256
)

// Sequence is a claim on the cache. The zero value has nothing there.
type Sequence struct {
	slot int // 0 is none
	held int // positions
}

// room is the size of a context, which llama.cpp fixes when it makes one.
type room struct{ cells, slots, batch int }

// cache is a context that is made again, larger, whenever it is too small.
type cache struct {
	Setup
	room
	context   *C.struct_llama_context // or nil
	tokens    C.struct_llama_batch
	sequences []*Sequence // by slot
	// A state of n positions has fixedBytes + n*positionBytes, once measured.
	fixedBytes, positionBytes int
}

func (m *model) Configure(s Setup) {
	if s.Cache != m.Cache || !slices.Equal(s.SteeringVectors, m.SteeringVectors) {
		m.drop()
		m.Setup, m.fixedBytes = s, 0
	}
}

// drop frees the context. The sequences keep their slots.
func (m *model) drop() {
	if m.context != nil {
		C.llama_free(m.context)
		C.llama_batch_free(m.tokens)
	}
	m.context, m.room = nil, room{}
	for _, s := range m.sequences {
		if s != nil {
			s.held = 0
		}
	}
}

func (m *model) memory() C.llama_memory_t { return C.llama_get_memory(m.context) }

// claim gives a sequence a slot.
func (m *model) claim(s *Sequence) error {
	if m.sequences == nil {
		m.sequences = []*Sequence{scratch: {}}
	}
	if s.slot != 0 {
		return nil
	}
	slot := slices.Index(m.sequences, nil)
	if slot < 0 && len(m.sequences) == maxSlots {
		return fmt.Errorf("llama.cpp runs at most %d sequences at once: ask for fewer", maxSlots-1)
	} else if slot < 0 {
		slot, m.sequences = len(m.sequences), append(m.sequences, nil)
	}
	s.slot, m.sequences[slot] = slot, s
	return nil
}

func (m *model) Forget(s *Sequence) {
	if s.slot != 0 && m.weights != nil {
		m.rewind(s, 0)
		m.sequences[s.slot], *s = nil, Sequence{}
	}
}

// rewind leaves a sequence some of its positions, or none if the cache cannot go back to them.
func (m *model) rewind(s *Sequence, positions int) {
	if s.held <= positions {
		return
	}
	slot, window := C.llama_seq_id(s.slot), int(C.llama_model_n_swa(m.weights))
	// Keys that have slid out of a window may have been written over.
	if !m.Rewinds() || window > 0 && int(C.llama_memory_seq_pos_min(m.memory(), slot)) > max(0, positions-window) {
		positions = 0
	}
	C.llama_memory_seq_rm(m.memory(), slot, C.llama_pos(positions), -1)
	s.held = positions
}

func (m *model) long() bool { return m.ShortContext > 0 && m.cells > m.ShortContext }

// reserve makes room for more positions, and for passes of some length.
func (m *model) reserve(more, batch int) error {
	for _, s := range m.sequences {
		if s != nil {
			more += s.held
		}
	}
	if more <= m.cells && len(m.sequences) <= m.slots && batch <= m.batch {
		return nil
	}
	power := func(n int) int { return 1 << bits.Len(uint(n-1)) }
	wanted := room{
		max(m.cells, 2048, power(more), power(batch)),
		max(m.slots, 2, power(len(m.sequences))),
		max(m.batch, 512, power(batch)),
	}
	states, held, wasLong := make([][]byte, len(m.sequences)), make([]int, len(m.sequences)), m.long()
	for slot, s := range m.sequences {
		if s != nil && s.held > 0 {
			states[slot], held[slot] = make([]byte, m.stateBytes(slot)), s.held
			m.getState(slot, states[slot])
		}
	}
	m.drop()
	if err := m.create(wanted); err != nil {
		return err
	}
	for slot, state := range states {
		if state != nil && m.long() == wasLong && m.setState(slot, state) {
			m.sequences[slot].held = held[slot]
		}
	}
	return nil
}

func (m *model) create(r room) error {
	p := C.llama_context_default_params()
	p.n_ctx, p.n_seq_max = C.uint32_t(r.cells), C.uint32_t(r.slots)
	p.n_batch, p.n_ubatch = C.uint32_t(r.batch), C.uint32_t(r.batch)
	p.n_threads, p.n_threads_batch = C.int32_t(m.Threads), C.int32_t(m.Threads)
	p.type_k, p.type_v = C.enum_ggml_type(m.Cache), C.enum_ggml_type(m.Cache)
	p.embeddings, p.pooling_type = m.Pooling != 0, C.enum_llama_pooling_type(m.Pooling)
	p.kv_unified, p.swa_full, p.no_perf = true, true, true
	p.offload_kqv, p.op_offload = m.MetalBlocks > 0, m.MetalBlocks > 0
	// Its flash attention rounds to 16 bits, and on a CPU is the slower way. A quantized cache needs it.
	if m.Cache == gguf.F32 || m.Cache == gguf.F16 && m.MetalBlocks == 0 {
		p.flash_attn_type = C.LLAMA_FLASH_ATTN_TYPE_DISABLED
	}
	C.zq_hook(&p, m.hooks)
	m.context = C.llama_init_from_model(m.weights, p)
	if m.context == nil {
		return failure(fmt.Sprintf("cannot make a cache of %d positions in %s, "+
			"so try a lower --ctx or another --kv-type", r.cells, m.Cache))
	}
	C.llama_attach_threadpool(m.context, m.threads, m.threads)
	m.room, m.tokens = r, C.llama_batch_init(C.int32_t(r.batch), 0, 1)
	if m.SteeringVectors != nil && C.llama_apply_adapter_cvec(m.context,
		(*C.float)(&m.SteeringVectors[0]), C.size_t(len(m.SteeringVectors)),
		C.llama_model_n_embd(m.weights), 1, C.llama_model_n_layer(m.weights)) != 0 {
		m.drop()
		return failure("cannot steer it")
	}
	return nil
}

func (m *model) stateBytes(slot int) int {
	return int(C.llama_state_seq_get_size(m.context, C.llama_seq_id(slot)))
}

func (m *model) getState(slot int, state []byte) bool {
	return C.llama_state_seq_get_data(m.context, (*C.uint8_t)(unsafe.SliceData(state)), C.size_t(len(state)),
		C.llama_seq_id(slot)) != 0
}

func (m *model) setState(slot int, state []byte) bool {
	return C.llama_state_seq_set_data(m.context, (*C.uint8_t)(unsafe.SliceData(state)), C.size_t(len(state)),
		C.llama_seq_id(slot)) != 0
}
