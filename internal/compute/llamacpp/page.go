//go:build llama

package llamacpp

// #include "bridge.h"
import "C"

import (
	"context"
	"encoding/binary"
)

// A page has two 32-bit numbers, its positions and whether the cache was long, and then llama.cpp's state of them.
const pageHeader = 8

// measure finds the size of a state from those of one position and of two.
func (m *model) measure() error {
	if m.fixedBytes > 0 {
		return nil
	}
	var s Sequence
	var sizes [2]int
	defer m.Forget(&s)
	for i := range sizes {
		if _, err := m.Decode(context.Background(), []Step{{&s, make([]int32, i+1), i, 1}}, nil); err != nil {
			return err
		}
		sizes[i] = m.stateBytes(s.slot)
	}
	m.fixedBytes, m.positionBytes = 2*sizes[0]-sizes[1], sizes[1]-sizes[0]
	return nil
}

func (m *model) PageBytes(positions int) (int, error) {
	if err := m.measure(); err != nil || !m.Rewinds() {
		return pageHeader + positions*m.positionBytes, err
	}
	return pageHeader + m.fixedBytes + positions*m.positionBytes, nil
}

func (m *model) longFlag() uint32 {
	if m.long() {
		return 1
	}
	return 0
}

func (m *model) Save(s *Sequence, first, end int, page []byte) {
	clear(page[:pageHeader])
	if s.held < end || !m.Rewinds() {
		return
	}
	C.llama_memory_seq_cp(m.memory(), C.llama_seq_id(s.slot), scratch, C.llama_pos(first), C.llama_pos(end))
	defer C.llama_memory_seq_rm(m.memory(), scratch, -1, -1)
	// A smaller state has lost keys to a sliding window.
	size := m.stateBytes(scratch)
	if size == m.fixedBytes+(end-first)*m.positionBytes && m.getState(scratch, page[pageHeader:][:size]) {
		binary.LittleEndian.PutUint32(page, uint32(end-first))
		binary.LittleEndian.PutUint32(page[4:], m.longFlag())
	}
}

func (m *model) Load(s *Sequence, pages [][]byte) {
	if len(pages) == 0 || m.positionBytes == 0 || m.claim(s) != nil {
		return
	}
	m.rewind(s, 0)
	whole := (len(pages[0]) - pageHeader - m.fixedBytes) / m.positionBytes
	if m.reserve(len(pages)*whole, 0) != nil { // the next Decode says why
		return
	}
	defer C.llama_memory_seq_rm(m.memory(), scratch, -1, -1)
	for _, page := range pages {
		positions := int(binary.LittleEndian.Uint32(page))
		if positions == 0 || positions > whole || binary.LittleEndian.Uint32(page[4:]) != m.longFlag() ||
			!m.setState(scratch, page[pageHeader:][:m.fixedBytes+positions*m.positionBytes]) {
			return
		}
		C.llama_memory_seq_cp(m.memory(), scratch, C.llama_seq_id(s.slot), -1, -1)
		s.held += positions
		if positions < whole {
			return
		}
	}
}
