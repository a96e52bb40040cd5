package engine

import (
	"slices"
	"unsafe"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/recurrent"
)

const (
	// recordedTokens is the longest step that can be taken back to any of its tokens: a token and a draft.
	recordedTokens = 65
	// promptMargin is how many last tokens of a prompt the next may lack, as when a template opens the reasoning.
	promptMargin = 16
	// RecentSnapshots is how many of a sequence's latest snapshots are worth keeping, besides its SnapshotPoints.
	RecentSnapshots = 2
)

// recurrence is a session's recurrent state: that of each layer, an MTP head's too, and last the state that it reads.
// A step writes to the spare buffer, which takes the other's place only if the step succeeds.
type recurrence struct {
	state, spare []float32
	memories     []recurrent.Memory // by layer, and then an MTP head's
	// before is the number of tokens that spare has seen, or -1.
	before int
	// recorded says that the step from there can be replayed.
	recorded bool
	// finals are the final states of a recorded step, while an MTP head is in use.
	finals []float32
	// marked and recent are copies of earlier states, in the order of their tokens.
	marked, recent []snapshot
}

type snapshot struct {
	tokens int
	state  []float32
}

// SnapshotPoints are the lengths at which a sequence's state is worth keeping for later ones. Each is whole pages.
type SnapshotPoints [3]int

// PointsOf returns those for a prompt, which has some first tokens in common with an earlier one: the place
// where the two part, and the prompt's end with and without its last few tokens.
func PointsOf(prompt, common int) SnapshotPoints {
	points := SnapshotPoints{common, prompt - promptMargin, prompt - 1}
	for i, point := range points {
		points[i] = max(point, 0) / matmul.PagePositions * matmul.PagePositions
	}
	return points
}

// Cut returns where a step from start must end to pass no point, or else end.
func (p SnapshotPoints) Cut(start, end int) int {
	for _, point := range p {
		if point > start {
			end = min(end, point)
		}
	}
	return end
}

// Has reports whether a length is one of the points.
func (p SnapshotPoints) Has(tokens int) bool { return tokens > 0 && slices.Contains(p[:], tokens) }

// StateBytes returns the size of a session's recurrent state, or 0 if its pages are all that it has.
// A session holds two states, besides its snapshots.
func (m *Model) StateBytes() int { return m.backend.stateBytes() }

func (n *Native) stateBytes() int { return 4 * n.stateSize() }

// TakesBackSteps is false if a session that is truncated must start again, which makes drafts useless.
func (m *Model) TakesBackSteps() bool { return m.llama() == nil || m.llama().Rewinds() }

func (n *Native) stateSize() (size int) {
	for _, b := range n.Spec.Graph.Layers {
		size += b.StateSize()
	}
	if n.draft != nil {
		size += n.draft.Layer.StateSize() + n.streamWidth()
	}
	return size
}

// takeState returns a buffer of any contents. States are large, so the collector is left none.
func (n *Native) takeState() []float32 {
	last := len(n.freeStates) - 1
	if last < 0 {
		return matmul.Grow(nil, n.stateSize())
	}
	state := n.freeStates[last]
	n.freeStates = slices.Delete(n.freeStates, last, last+1)
	return state
}

func (n *Native) cleared(s *Session) {
	if r := s.recurrence; r != nil && r.state != nil {
		n.freeStates = append(n.freeStates, r.state, r.spare)
		r.state, r.spare = nil, nil
	}
}

func (s *Session) needState() {
	if r := s.recurrence; r.state == nil {
		r.state, r.spare = s.model.Native().takeState(), s.model.Native().takeState()
	}
}

// State returns the recurrent state after the session's tokens, until the session next changes. To go on from
// another's, copy that here and call Assume.
func (s *Session) State() []byte { return s.model.backend.state(s) }

func (*Native) state(s *Session) []byte {
	s.needState()
	state := s.recurrence.state
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(state))), 4*len(state))
}

// beginStep points each layer's memory at its part of the two buffers.
func (s *Session) beginStep(step Step) {
	r := s.recurrence
	if r == nil || len(step.Tokens) == 0 {
		return
	}
	s.needState()
	r.before = -1
	r.recorded = step.Wanted == len(step.Tokens) && step.Wanted > 1 && step.Wanted <= recordedTokens
	offset, layers := 0, s.model.Spec.Graph.Layers
	for index := range r.memories {
		m := &r.memories[index]
		m.State, m.Next, m.Records = r.state[offset:], r.spare[offset:], r.recorded
		if index < len(layers) {
			offset += layers[index].StateSize()
		}
	}
}

// endStep comes before the step's tokens are added.
func (s *Session) endStep(step Step) {
	if r := s.recurrence; r != nil && len(step.Tokens) > 0 {
		r.state, r.spare, r.before = r.spare, r.state, len(s.tokens)
	}
}

// rewind takes the state back to the latest that it can reach of at most some tokens, and returns their number.
func (s *Session) rewind(tokens int) int {
	r, n := s.recurrence, s.model.Native()
	isLater := func(old snapshot) bool { return old.tokens > tokens }
	for _, old := range slices.Concat(r.marked, r.recent) {
		if isLater(old) {
			n.freeStates = append(n.freeStates, old.state)
		}
	}
	r.marked, r.recent = slices.DeleteFunc(r.marked, isLater), slices.DeleteFunc(r.recent, isLater)

	before := r.before
	if before >= 0 && before < tokens && r.recorded {
		n.replay(r, tokens-before)
		return tokens
	}
	r.before = -1
	var latest snapshot
	for _, old := range slices.Concat(r.marked, r.recent) {
		if old.tokens > latest.tokens {
			latest = old
		}
	}
	if before >= latest.tokens && before <= tokens {
		r.state, r.spare = r.spare, r.state
		return before
	}
	copy(r.state, latest.state)
	return latest.tokens
}

func (n *Native) replay(r *recurrence, tokens int) {
	for i := range r.memories {
		n.replayer.Replay(&r.memories[i], tokens)
	}
	n.replayer.Run(n.Pool())
	if n.draft != nil {
		copy(n.lastFinal(r.state), r.finals[(tokens-1)*n.streamWidth():])
	}
}

// Mark keeps the recurrent state, if there is one, so that Truncate can come back to it. The last three marks are kept.
func (s *Session) Mark() {
	if s.recurrence != nil {
		s.keep(&s.recurrence.marked, len(SnapshotPoints{}))
	}
}

// keep adds the state to some snapshots, in the place of the oldest if they are at their limit.
func (s *Session) keep(snapshots *[]snapshot, limit int) {
	all := *snapshots
	if len(s.tokens) == 0 || len(all) > 0 && all[len(all)-1].tokens == len(s.tokens) {
		return
	}
	var state []float32
	if len(all) == limit {
		state = all[0].state
		all = slices.Delete(all, 0, 1)
	} else {
		state = s.model.Native().takeState()
	}
	copy(state, s.recurrence.state)
	*snapshots = append(all, snapshot{len(s.tokens), state})
}
