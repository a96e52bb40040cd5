package grammar

import (
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

// state is a row of an automaton's table.
type state int32

const (
	// unknown is a transition that has not been worked out.
	unknown state = iota
	dead
	// unsure is where only the exact text can tell.
	unsure
	firstState
)

// stateWork is the price of a state, whose row takes 1 KB.
const stateWork = 100

// automaton keeps the derivatives of terms in a table, so that most bytes of a walk cost one lookup.
type automaton struct {
	table  *term.Table
	states map[*term.Term]state
	terms  []*term.Term
	rows   []*[256]state
	// plain has the result of afterPlain for the states that it was asked about.
	plain map[state][]state
}

func newAutomaton(table *term.Table) *automaton {
	return &automaton{
		table: table, states: map[*term.Term]state{term.Nothing: dead}, plain: map[state][]state{},
		terms: make([]*term.Term, firstState), rows: make([]*[256]state, firstState),
	}
}

func (a *automaton) state(e *term.Term) state {
	s, ok := a.states[e]
	if !ok {
		a.table.Meter.Spend(stateWork)
		s = state(len(a.terms))
		a.states[e], a.terms, a.rows = s, append(a.terms, e), append(a.rows, new([256]state))
	}
	return s
}

func (a *automaton) next(s state, c byte) state {
	if next := a.rows[s][c]; next != unknown {
		return next
	}
	return a.fill(s, c)
}

func (a *automaton) fill(s state, c byte) state {
	step, next := a.table.Step(a.terms[s], c), unsure
	if !step.Unsure {
		next = a.state(step.Next)
	}
	for c := step.Low; c <= step.High; c++ {
		a.rows[s][c] = next
	}
	return next
}
