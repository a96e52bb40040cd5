package llamacpp

import (
	"context"
	"encoding/binary"
)

// A page has two 32-bit numbers, its positions and whether the cache was long, and then llama.cpp's state of them.
// That leaves out any recurrent state. A snapshot has only that, after the same two numbers.
const pageHeader = 8

// sizes are those of a sequence's states.
type sizes struct {
	// A page's state of n positions has fixedBytes + n*positionBytes.
	fixedBytes, positionBytes int
	// recurrentBytes is 0 if the model has no such state, or if llama.cpp does not show it apart.
	recurrentBytes int
	// noRecurrence is that state of an empty sequence.
	noRecurrence []byte
}

// measure finds the sizes from the states of one position and of two.
func (m *Model) measure() error {
	if m.fixedBytes > 0 {
		return nil
	}
	var s Sequence
	var whole, recurrent [2]int
	defer m.Forget(&s)
	for i := range whole {
		if _, err := m.Decode(context.Background(), []Step{{&s, make([]int32, i+1), i, 1}}, nil); err != nil {
			return err
		}
		whole[i], recurrent[i] = m.stateBytes(s.slot, wholeState), m.stateBytes(s.slot, recurrentState)
	}
	m.sizes = sizes{fixedBytes: 2*whole[0] - whole[1], positionBytes: whole[1] - whole[0]}
	// Beside a sliding window, llama.cpp counts the window's keys among the recurrent state.
	if !m.Rewinds() && recurrent[0] == recurrent[1] && lib.Window(m.weights) == 0 {
		m.recurrentBytes, m.noRecurrence = recurrent[0], make([]byte, m.stateBytes(scratch, recurrentState))
		m.getState(scratch, m.noRecurrence, recurrentState)
		m.fixedBytes -= m.recurrentBytes - len(m.noRecurrence)
	}
	return nil
}

// Paged reports whether pages, and a snapshot after them, hold all that a sequence knows.
func (m *Model) Paged() bool { return m.Rewinds() || m.SnapshotBytes() > 0 }

// SnapshotBytes returns the size of a recurrent state, or 0. The next Decode says why it could not be measured.
func (m *Model) SnapshotBytes() int {
	if m.Rewinds() || m.measure() != nil || m.recurrentBytes == 0 {
		return 0
	}
	return pageHeader + m.recurrentBytes
}

// PageBytes returns the room that some positions take.
func (m *Model) PageBytes(positions int) (int, error) {
	if err := m.measure(); err != nil || !m.Paged() {
		return pageHeader + positions*m.positionBytes, err
	}
	return pageHeader + m.fixedBytes + positions*m.positionBytes, nil
}

func (m *Model) writeHeader(page []byte, positions int) {
	binary.LittleEndian.PutUint32(page, uint32(positions))
	binary.LittleEndian.PutUint32(page[4:], uint32(cBool(m.long())))
}

// readHeader returns a page's positions, or 0 if this cache cannot take them.
func (m *Model) readHeader(page []byte) int {
	if binary.LittleEndian.Uint32(page[4:]) != uint32(cBool(m.long())) {
		return 0
	}
	return int(binary.LittleEndian.Uint32(page))
}

// Save fills a page with positions from first to end, or marks it as empty.
func (m *Model) Save(s *Sequence, first, end int, page []byte) {
	clear(page[:pageHeader])
	if s.held < end || !m.Paged() {
		return
	}
	lib.Copy(m.memory(), int32(s.slot), scratch, int32(first), int32(end))
	defer lib.Remove(m.memory(), scratch, -1, -1)
	if m.recurrentBytes > 0 {
		m.setState(scratch, m.noRecurrence, recurrentState)
	}
	// A smaller state has lost keys to a sliding window.
	size := m.stateBytes(scratch, wholeState)
	if size == m.fixedBytes+(end-first)*m.positionBytes && m.getState(scratch, page[pageHeader:][:size], wholeState) {
		m.writeHeader(page, end-first)
	}
}

// Snapshot writes the recurrent state after some positions, or marks it as empty.
func (m *Model) Snapshot(s *Sequence, positions int, snapshot []byte) {
	clear(snapshot[:pageHeader])
	if s.held == positions && m.getState(s.slot, snapshot[pageHeader:], recurrentState) {
		m.writeHeader(snapshot, positions)
	}
}

// Load gives a sequence what it can of some pages of a size, from position 0 on. A model with a recurrent state
// takes all of them and the snapshot after them, or nothing.
func (m *Model) Load(s *Sequence, pages [][]byte, size int, snapshot []byte) {
	if len(pages) == 0 || m.fixedBytes == 0 || m.claim(s) != nil {
		return
	}
	m.rewind(s, 0)
	if m.reserve(room{cells: len(pages) * size}) != nil { // the next Decode says why
		return
	}
	m.loadPages(s, pages, size)
	if m.Rewinds() {
		return
	}
	if len(snapshot) == 0 || m.readHeader(snapshot) != s.held ||
		!m.setState(s.slot, snapshot[pageHeader:], recurrentState) {
		m.rewind(s, 0)
	}
}

func (m *Model) loadPages(s *Sequence, pages [][]byte, size int) {
	defer lib.Remove(m.memory(), scratch, -1, -1)
	for _, page := range pages {
		positions := m.readHeader(page)
		if positions == 0 || positions > size ||
			!m.setState(scratch, page[pageHeader:][:m.fixedBytes+positions*m.positionBytes], wholeState) {
			return
		}
		lib.Copy(m.memory(), scratch, int32(s.slot), -1, -1)
		s.held += positions
		if positions < size {
			return
		}
	}
}
