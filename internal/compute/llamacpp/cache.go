package llamacpp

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
type room struct {
	cells, slots, batch int
	// watched says that it shows its products to the hooks.
	watched bool
}

// cache is a context that is made again, larger, whenever it is too small.
type cache struct {
	Setup
	room
	sizes            // zero until measured
	context   handle // or 0
	pending   pending
	sequences []*Sequence // by slot
}

// Configure forgets all keys and values, if the setup changes.
func (m *Model) Configure(s Setup) {
	if s.Cache != m.Cache || !slices.Equal(s.SteeringVectors, m.SteeringVectors) {
		m.drop()
		m.Setup, m.sizes = s, sizes{}
	}
}

// drop frees the context. The sequences keep their slots.
func (m *Model) drop() {
	if m.context != 0 {
		lib.FreeContext(m.context)
	}
	m.context, m.room = 0, room{}
	for _, s := range m.sequences {
		if s != nil {
			s.held = 0
		}
	}
}

func (m *Model) memory() handle { return lib.Memory(m.context) }

// claim gives a sequence a slot.
func (m *Model) claim(s *Sequence) error {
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

// Forget frees a sequence's part of the cache.
func (m *Model) Forget(s *Sequence) {
	if s.slot != 0 && m.weights != 0 {
		m.rewind(s, 0)
		m.sequences[s.slot], *s = nil, Sequence{}
	}
}

// rewind leaves a sequence some of its positions, or none if the cache cannot go back to them.
func (m *Model) rewind(s *Sequence, positions int) {
	if s.held <= positions {
		return
	}
	slot, window := int32(s.slot), int(lib.Window(m.weights))
	// Keys that have slid out of a window may have been written over.
	if !m.Rewinds() || window > 0 && int(lib.First(m.memory(), slot)) > max(0, positions-window) {
		positions = 0
	}
	lib.Remove(m.memory(), slot, int32(positions), -1)
	s.held = positions
}

func (m *Model) long() bool { return m.ShortContext > 0 && m.cells > m.ShortContext }

// reserve makes room for some more cells, and for passes of some length.
func (m *Model) reserve(needed room) error {
	for _, s := range m.sequences {
		if s != nil {
			needed.cells += s.held
		}
	}
	if needed.cells <= m.cells && len(m.sequences) <= m.slots && needed.batch <= m.batch &&
		(m.watched || !needed.watched) {
		return nil
	}
	power := func(n int) int { return 1 << bits.Len(uint(n-1)) }
	wanted := room{
		max(m.cells, 2048, power(needed.cells), power(needed.batch)),
		max(m.slots, 2, power(len(m.sequences))),
		max(m.batch, 512, power(needed.batch)),
		m.watched || needed.watched,
	}
	states, held, wasLong := make([][]byte, len(m.sequences)), make([]int, len(m.sequences)), m.long()
	for slot, s := range m.sequences {
		if s != nil && s.held > 0 {
			states[slot], held[slot] = make([]byte, m.stateBytes(slot, wholeState)), s.held
			m.getState(slot, states[slot], wholeState)
		}
	}
	m.drop()
	if err := m.create(wanted); err != nil {
		return err
	}
	for slot, state := range states {
		if state != nil && m.long() == wasLong && m.setState(slot, state, wholeState) {
			m.sequences[slot].held = held[slot]
		}
	}
	return nil
}

func (m *Model) create(r room) error {
	p, onGPU := lib.contextParameters(), m.GPUBlocks > 0
	for name, value := range map[string]int{
		"n_ctx": r.cells, "n_seq_max": r.slots, "n_batch": r.batch, "n_ubatch": r.batch,
		"n_threads": m.threads.count, "n_threads_batch": m.threads.count,
		"type_k": int(m.Cache), "type_v": int(m.Cache), "pooling_type": m.Pooling,
	} {
		p.setNumber(name, value)
	}
	for name, value := range map[string]bool{
		"embeddings": m.Pooling != 0, "kv_unified": true, "swa_full": true, "no_perf": true,
		"offload_kqv": onGPU, "op_offload": onGPU,
	} {
		p.setFlag(name, value)
	}
	if !m.wantsFlashAttention() {
		p.setNumber("flash_attn_type", 0)
	}
	if r.watched {
		*field[uintptr](p, "cb_eval"), *field[uintptr](p, "cb_eval_user_data") = watchCallback(), m.hooks.id
	}
	m.context = lib.NewContext(m.weights, p.parameters)
	if m.context == 0 {
		return failure(fmt.Sprintf("cannot make a cache of %d positions in %s, "+
			"so try a lower --ctx or another --kv-type", r.cells, m.Cache))
	}
	lib.AttachThreads(m.context, m.threads.pool, m.threads.pool)
	m.room = r
	vectors := m.SteeringVectors
	if vectors != nil &&
		lib.Steer(m.context, &vectors[0], uintptr(len(vectors)), lib.Width(m.weights), 1, lib.Layers(m.weights)) != 0 {
		m.drop()
		return failure("cannot steer it")
	}
	return nil
}

// wantsFlashAttention leaves the choice to llama.cpp if it is true. Its flash attention rounds to 16 bits.
// A quantized cache needs it, and so do split tensors.
func (m *Model) wantsFlashAttention() bool {
	switch {
	case m.Split == "tensor":
		return true
	case m.Cache == gguf.F16:
		return m.GPUBlocks > 0 || lib.tiledAttention
	}
	return m.Cache != gguf.F32
}

// part is a llama_state_seq_flags.
type part uint32

const (
	wholeState part = iota
	recurrentState
)

func (m *Model) stateBytes(slot int, p part) int {
	return int(lib.StateBytes(m.context, int32(slot), p))
}

func (m *Model) getState(slot int, state []byte, p part) bool {
	return lib.GetState(m.context, unsafe.SliceData(state), uintptr(len(state)), int32(slot), p) != 0
}

func (m *Model) setState(slot int, state []byte, p part) bool {
	return lib.SetState(m.context, unsafe.SliceData(state), uintptr(len(state)), int32(slot), p) != 0
}
