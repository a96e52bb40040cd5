package recurrent

import "github.com/zenlm/zq/internal/model/graph"

// Window takes apart the state of a CompressedAttention. recent has the vectors of its window, each at its position
// modulo the window's length, and newest is the last compressed row.
func Window(op graph.CompressedAttention, state []float32) (recent, newest []float32) {
	return state[:op.Window*op.Width], state[op.Window*op.Width:][:op.Width]
}

// slide takes that state past the span's tokens. It follows the attention, since it may write over the old one.
func (s *Span) slide(op graph.CompressedAttention) {
	next := s.next[:s.Node.StateSize()]
	if s.Position == 0 {
		clear(next)
	} else if &next[0] != &s.state[0] {
		copy(next, s.state)
	}
	recent, newest := Window(op, next)
	for token := max(0, s.Tokens-op.Window); token < s.Tokens; token++ {
		copy(recent[(s.Position+token)%op.Window*op.Width:][:op.Width], s.Inputs[0][token*op.Width:])
	}
	if op.Ratio == 0 {
		return
	}
	if last := s.Tokens - 1 - (s.Position+s.Tokens)%op.Ratio; last >= 0 {
		copy(newest, s.Inputs[1][last*op.Width:])
	}
}
