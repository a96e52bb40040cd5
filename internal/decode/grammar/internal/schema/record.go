package schema

import (
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

// record is the machine that writes the objects of a shape.
type record struct {
	punctuation
	size    counts
	ordered bool
	named   []namedMember
	// further are the members that have no name in the schema. They come once no required one is left.
	further     []furtherMember
	mostFurther int
}

type namedMember struct {
	term     *term.Term
	required bool
}

type furtherMember struct{ key, value *term.Term }

// recordState is a record between two members.
type recordState struct {
	record *record
	// closed has a bit for each named member that has been written or passed over.
	closed         string
	count, further int
	seen           *term.Seen
}

// remainder counts the named members that are not closed.
type remainder struct{ required, all int }

func (s recordState) isClosed(i int) bool { return s.closed[i/8]>>(i%8)&1 != 0 }

func (s recordState) left() (left remainder) {
	for i, m := range s.record.named {
		if !s.isClosed(i) {
			left.all++
			if m.required {
				left.required++
			}
		}
	}
	return left
}

func (s recordState) canEnd(left remainder) bool {
	return left.required == 0 && s.count >= s.record.size.least
}

func (s recordState) canFinish(t *term.Table, left remainder) bool {
	r := s.record
	lacking := r.size.least - s.count - left.all
	return s.count+left.required <= r.size.most && !r.size.empty() && (lacking <= 0 || s.hasKeys(t, lacking))
}

// hasKeys reports whether so many more further members can be written.
func (s recordState) hasKeys(t *term.Table, more int) bool {
	return s.further+more <= s.record.mostFurther &&
		slices.ContainsFunc(s.record.further, func(m furtherMember) bool { return t.AtLeast(m.key, s.further+more) })
}

func (s recordState) term(t *term.Table, left remainder) *term.Term {
	t.Meter.Spend(len(s.closed) / 8)
	return t.Lazy(s, s.record.end.Nullable() && s.canEnd(left))
}

func (s recordState) Expand(t *term.Table) *term.Term {
	t.Meter.Spend(len(s.record.named))
	left := s.left()
	choices := s.namedChoices(t, left)
	if left.required == 0 && s.count < s.record.size.most && s.hasKeys(t, 1) {
		choices = append(choices, s.furtherChoices(t)...)
	}
	more := t.Cat(s.record.before(s.count), t.Or(choices...))
	if s.canEnd(left) {
		return t.Or(more, s.record.end)
	}
	return more
}

func (s recordState) namedChoices(t *term.Table, left remainder) []*term.Term {
	r := s.record
	var choices []*term.Term
	closed := []byte(s.closed)
	for i, m := range r.named {
		if s.isClosed(i) {
			continue
		}
		closed[i/8] |= 1 << (i % 8)
		next, after := s, remainder{left.required, left.all - 1}
		next.closed = string(closed)
		// A count that no longer matters stops growing, so that states recur.
		if r.size != anyCount || s.count == 0 {
			next.count++
		}
		if m.required {
			after.required--
		}
		if next.canFinish(t, after) {
			choices = append(choices, t.Cat(m.term, next.term(t, after)))
		}
		switch {
		case !r.ordered:
			closed[i/8] = s.closed[i/8]
		case m.required:
			return choices
		default:
			left = after
		}
	}
	return choices
}

func (s recordState) furtherChoices(t *term.Table) []*term.Term {
	next := s
	next.count, next.further, next.seen = s.count+1, s.further+1, nil
	var choices []*term.Term
	for _, m := range s.record.further {
		if t.AtLeast(m.key, next.further) {
			choices = append(choices, t.Distinct(m.key, s.seen, furtherValue{next, m.value}))
		}
	}
	return choices
}

// furtherValue is what follows a further member's key.
type furtherValue struct {
	next  recordState
	value *term.Term
}

func (f furtherValue) After(t *term.Table, seen *term.Seen) *term.Term {
	f.next.seen = seen
	return t.Cat(f.value, t.Lazy(f.next, false))
}
