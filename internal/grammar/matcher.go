package grammar

import (
	"cmp"
	"encoding/binary"
	"slices"
)

const (
	// maxPaths bounds the paths followed at once. Dropping some allows less, but nothing wrong.
	maxPaths = 2048
	// maxStates bounds what a matcher remembers, at 1 KB each.
	maxStates = 1 << 14

	unknown, dead = 0, -1
)

// path is a place, and the stack of places to return to.
type path struct {
	Place Place
	Stack int32 // in Matcher.stacks, where 0 is empty
}

type state struct {
	paths    []path // each at a node that takes a byte
	complete bool
	next     [256]int32
}

// Matcher follows one text.
type Matcher struct {
	*Grammar
	stacks   []path
	stackIDs map[path]int32
	states   []*state // from 1
	stateIDs map[string]int32
	current  int32
}

// Start returns a matcher at the beginning of a text.
func (g *Grammar) Start() *Matcher {
	m := &Matcher{Grammar: g, stacks: []path{{}}, stackIDs: map[path]int32{}, states: []*state{nil}, stateIDs: map[string]int32{}}
	m.current = m.expand([]path{{Place: g.start}})
	return m
}

// expand returns the state of all that some paths reach without a byte.
func (m *Matcher) expand(open []path) int32 {
	s, seen := &state{}, map[path]bool{}
	for len(open) > 0 && len(s.paths) < maxPaths && len(seen) < 16*maxPaths {
		p := open[len(open)-1]
		if open = open[:len(open)-1]; seen[p] {
			continue
		}
		switch n := &m.nodes[p.Place]; {
		case n.takes:
			s.paths = append(s.paths, p)
		case p == path{}:
			s.complete = true
		case p.Place == End:
			open = append(open, m.stacks[p.Stack])
		case n.call != End:
			open = append(open, path{n.call, m.push(path{n.next, p.Stack})})
		default:
			for _, choice := range slices.Backward(n.choices) {
				open = append(open, path{choice, p.Stack})
			}
		}
		seen[p] = true
	}
	if len(s.paths) == 0 && !s.complete {
		return dead
	}
	return m.remember(s)
}

func (m *Matcher) remember(s *state) int32 {
	slices.SortFunc(s.paths, func(a, b path) int { return cmp.Or(int(a.Place-b.Place), int(a.Stack-b.Stack)) })
	key, _ := binary.Append(nil, binary.LittleEndian, s.paths) // they have a fixed size
	if s.complete {
		key = append(key, 0)
	}
	id, ok := m.stateIDs[string(key)]
	if !ok {
		id = int32(len(m.states))
		m.states, m.stateIDs[string(key)] = append(m.states, s), id
	}
	return id
}

func (m *Matcher) push(top path) int32 {
	id, ok := m.stackIDs[top]
	if !ok {
		id = int32(len(m.stacks))
		m.stacks, m.stackIDs[top] = append(m.stacks, top), id
	}
	return id
}

func (m *Matcher) after(text string) int32 {
	id := m.current
	for i := 0; i < len(text) && id != dead; i++ {
		s, c := m.states[id], text[i]
		if s.next[c] == unknown {
			var open []path
			for _, p := range s.paths {
				if n := &m.nodes[p.Place]; n.low <= c && c <= n.high {
					open = append(open, path{n.next, p.Stack})
				}
			}
			s.next[c] = m.expand(open)
		}
		id = s.next[c]
	}
	return id
}

// Allows reports whether the text may go on with some more.
func (m *Matcher) Allows(text string) bool { return m.after(text) != dead }

// Take goes on with text that it Allows.
func (m *Matcher) Take(text string) {
	if m.current = m.after(text); len(m.states) > maxStates && m.current != dead {
		s := m.states[m.current]
		m.states, m.stateIDs = []*state{nil}, map[string]int32{}
		m.current = m.remember(&state{paths: s.paths, complete: s.complete})
	}
}

// Complete reports whether the text may end here.
func (m *Matcher) Complete() bool { return m.current != dead && m.states[m.current].complete }

// Over reports whether it must.
func (m *Matcher) Over() bool { return m.Complete() && len(m.states[m.current].paths) == 0 }
