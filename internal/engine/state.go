package engine

import (
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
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
	state, spare stateBuffer
	memories     []recurrent.Memory // by layer, and then an MTP head's
	// before is the number of tokens that spare has seen, or -1.
	before int
	// recorded says that the step from there can be replayed.
	recorded bool
	// records has each GPU's record of that step of recordLength tokens, with room for recordRoom.
	records                  []gpu.Memory
	recordLength, recordRoom int
	// lost says that a GPU failed between two steps, while it changed the state.
	lost bool
	// finals are the final states of a recorded step, while an MTP head is in use.
	finals []float32
	// marked and recent are copies of earlier states, in the order of their tokens.
	marked, recent []snapshot
}

type snapshot struct {
	tokens int
	state  stateBuffer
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

func (n *Native) stateSize() int {
	size := n.stateSizeOf(0, n.Spec.Layers)
	if n.draft != nil {
		size += n.draft.Layer.StateSize() + n.streamWidth()
	}
	return size
}

// takeState returns a buffer of any contents. States are large, so the collector is left none.
func (n *Native) takeState() (state stateBuffer) {
	if last := len(n.freeStates) - 1; last >= 0 {
		state = n.freeStates[last]
		n.freeStates = slices.Delete(n.freeStates, last, last+1)
	} else {
		state.host = matmul.Grow(nil, n.stateSize())
	}
	n.equip(&state)
	return state
}

func (n *Native) cleared(s *Session) {
	if r := s.recurrence; r != nil && r.state.host != nil {
		n.freeStates = append(n.freeStates, r.state, r.spare)
		r.state, r.spare = stateBuffer{}, stateBuffer{}
	}
}

func (s *Session) needState() {
	r, n := s.recurrence, s.model.Native()
	if r.state.host == nil {
		r.state, r.spare = n.takeState(), n.takeState()
	}
	n.equip(&r.state) // which a GPU's failure may have kept from takeState
	n.equip(&r.spare)
}

// State returns the recurrent state after the session's tokens, until the session next changes. To go on from
// another's, copy that here and call Assume. It returns nil if a GPU has failed.
func (s *Session) State() []byte { return s.model.backend.state(s) }

func (n *Native) state(s *Session) []byte {
	s.needState()
	r := s.recurrence
	if len(s.tokens) > 0 && (r.lost || !n.downloadState(r.state)) {
		return nil
	}
	return simd.AsBytes(r.state.host)
}

func (n *Native) assumed(s *Session) {
	if r := s.recurrence; r != nil && len(s.tokens) > 0 {
		r.lost = !n.uploadState(r.state)
	}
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
	if r.recorded {
		s.model.makeRecords(r, len(step.Tokens))
	}
	offset, layers := 0, s.model.Spec.Graph.Layers
	for index := range r.memories {
		m := &r.memories[index]
		m.State, m.Next, m.Records = r.state.host[offset:], r.spare.host[offset:], r.recorded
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

	if r.lost {
		r.before, r.lost = -1, false
	}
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
	r.lost = latest.tokens > 0 && !n.copyState(r.state, latest.state)
	return latest.tokens
}

func (n *Native) replay(r *recurrence, tokens int) {
	for i := range r.memories {
		n.replayer.Replay(&r.memories[i], tokens)
	}
	n.replayer.Run(n.Pool())
	n.replayOnGPUs(r, tokens)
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
	if len(s.tokens) == 0 || s.recurrence.lost || len(all) > 0 && all[len(all)-1].tokens == len(s.tokens) {
		return
	}
	var state stateBuffer
	if len(all) == limit {
		state = all[0].state
		all = slices.Delete(all, 0, 1)
	} else {
		state = s.model.Native().takeState()
	}
	if s.model.copyState(state, s.recurrence.state) {
		all = append(all, snapshot{len(s.tokens), state})
	}
	*snapshots = all
}
