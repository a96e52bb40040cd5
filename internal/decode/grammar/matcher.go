package grammar

import (
	"context"
	"sync"

	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

const (
	// stepBudget is the work that one token, or one mask, may take.
	stepBudget = 1 << 21
	// cacheBudget is the work after which a grammar forgets its states and masks, since work is what takes memory.
	cacheBudget = 1 << 22
)

// Grammar is safe for concurrent use. Its matchers share what any of them has worked out.
type Grammar struct {
	vocabulary *Vocabulary
	start      position

	mutex     sync.Mutex
	table     *term.Table
	automaton *automaton
	masks     map[*term.Term]Mask
	// cached is the work since the caches were last emptied.
	cached int
}

func newGrammar(table *term.Table, vocabulary *Vocabulary) *Grammar {
	return &Grammar{vocabulary: vocabulary, table: table, automaton: newAutomaton(table), masks: map[*term.Term]Mask{}}
}

// step does one bounded piece of work with the grammar's tables.
func (g *Grammar) step(ctx context.Context, work func()) error {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	meter := g.table.Meter
	meter.Begin(ctx, stepBudget)
	err := meter.Guard(work)
	g.cached += meter.Spent()
	if g.cached > cacheBudget {
		g.forget()
	}
	return err
}

func (g *Grammar) forget() {
	g.table.Forget()
	g.automaton, g.masks, g.cached = newAutomaton(g.table), map[*term.Term]Mask{}, 0
}

// position is a point of a text.
type position struct {
	rest *term.Term
	over bool
}

func (g *Grammar) position(rest *term.Term) position {
	return position{rest, rest.Nullable() && !g.table.Continues(rest)}
}

// Matcher follows one text. It is not safe for concurrent use.
type Matcher struct {
	grammar *Grammar
	position
}

// Start returns a matcher at the beginning of a text.
func (g *Grammar) Start() *Matcher { return &Matcher{g, g.start} }

// Accept goes on with a token if it is allowed. If it is not, nothing changes.
func (m *Matcher) Accept(ctx context.Context, token int32) (ok bool, err error) {
	g := m.grammar
	if token < 0 || int(token) >= g.vocabulary.Size() {
		return false, nil
	}
	err = g.step(ctx, func() {
		rest := g.table.AfterToken(m.rest, token)
		if piece := g.vocabulary.pieces[token]; piece != "" {
			rest = g.table.Or(rest, g.table.After(m.rest, piece))
		}
		if rest != term.Nothing {
			m.position = g.position(rest)
			ok = true
		}
	})
	return ok, err
}

// Mask returns the tokens that Accept would take now. It is shared, and must not be changed.
func (m *Matcher) Mask(ctx context.Context) (mask Mask, err error) {
	g := m.grammar
	err = g.step(ctx, func() {
		if g.masks[m.rest] == nil {
			g.masks[m.rest] = g.mask(m.rest)
		}
		mask = g.masks[m.rest]
	})
	return mask, err
}

// AcceptText is Accept for a text of any length.
func (m *Matcher) AcceptText(ctx context.Context, text string) (ok bool, err error) {
	// Each piece has a budget of its own, as a token has.
	const pieceBytes = 64
	g, p := m.grammar, m.position
	for ; text != "" && p.rest != term.Nothing; text = text[min(pieceBytes, len(text)):] {
		piece := text[:min(pieceBytes, len(text))]
		if err := g.step(ctx, func() { p = g.position(g.table.After(p.rest, piece)) }); err != nil {
			return false, err
		}
	}
	if p.rest == term.Nothing {
		return false, nil
	}
	m.position = p
	return true, nil
}

// Allows reports whether the text may go on with some more, at a cost within the budget.
func (m *Matcher) Allows(text string) bool {
	after := *m
	ok, _ := after.AcceptText(context.Background(), text) // ok is false after an error.
	return ok
}

// Take goes on with some text. After one that it does not allow, it allows nothing.
func (m *Matcher) Take(text string) {
	ok, _ := m.AcceptText(context.Background(), text) // ok is false after an error.
	if !ok {
		m.position = position{rest: term.Nothing}
	}
}

// Complete reports whether the text may end here.
func (m *Matcher) Complete() bool { return m.rest.Nullable() }

// Over reports whether it must.
func (m *Matcher) Over() bool { return m.over }
