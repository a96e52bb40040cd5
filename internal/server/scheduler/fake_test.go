package scheduler

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/zenlm/zq/internal/server/kvdisk"
)

const (
	fakeVocabulary = 4
	// A sequence of more tokens than this has another root.
	fakeShort = 150
	// A step that has the poison token fails.
	poison = 99
)

var errPoison = errors.New("the step failed")

// The state of a position is a hash of the root and of the tokens so far.
func mix(state uint64, token int32) uint64 {
	state = (state ^ uint64(token+1)) * 0x9e3779b97f4a7c15
	return state ^ state>>29
}

func seedOf(salt uint64, tokens int) uint64 {
	if tokens > fakeShort {
		return salt + 1000
	}
	return salt
}

// rowOf has the token that follows a state, and a mark of the state. Tokens repeat often enough for drafts to hit.
func rowOf(state uint64) []float32 {
	return []float32{float32(state >> 8 % 8 / 6), float32(state >> 40), 0, 0}
}

// plainRows is the reference: the logits after each of some tokens, with no pages, steps or sessions.
func plainRows(salt uint64, tokens []int32) (rows [][]float32) {
	state := seedOf(salt, len(tokens))
	for _, token := range tokens {
		state = mix(state, token)
		rows = append(rows, rowOf(state))
	}
	return rows
}

// ledger is what a fake's variants share. It notes each breach of the contract.
type ledger struct {
	options              *Options
	paged                bool
	pages, live, windows int
	computed             atomic.Int64
	mutex                sync.Mutex
	breaches             []string
	beforeEachStep       func()
}

func (l *ledger) require(holds bool, format string, args ...any) {
	if !holds {
		l.mutex.Lock()
		defer l.mutex.Unlock()
		l.breaches = append(l.breaches, fmt.Sprintf(format, args...))
	}
}

// fake is an Engine that reads every earlier position from its pages, so that any wrong page changes its logits.
type fake struct {
	*ledger
	salt uint64
}

type fakePage struct {
	*ledger
	states [PageTokens]uint64
	// window has the same states, for the sliding layers. It is nil once it is shed.
	window *[PageTokens]uint64
}

type fakeSession struct {
	fake
	seed   uint64
	tokens []int32
	pages  []*fakePage
	sealed int
	// recurrent is the whole state of a model that is not paged.
	recurrent uint64
	// state is a hybrid's, which must be that of its last position. lastStep is where it can go back to.
	state    [8]byte
	lastStep int
}

func (f fake) Vocabulary() int            { return fakeVocabulary }
func (f fake) Root(tokens int) kvdisk.Key { return kvdisk.Root(seedOf(f.salt, tokens)) }
func (f fake) TakesBackSteps() bool       { return f.paged }
func (f fake) Paged() bool                { return f.paged }

// StateBytes makes a hybrid of a model whose scheduler has snapshots.
func (f fake) StateBytes() int { return 8 * min(f.options.Snapshots, 1) }

func (f fake) NewPage() Page {
	f.pages++
	f.require(f.pages <= f.options.Pages, "%d pages were made", f.pages)
	f.windows++
	return &fakePage{ledger: f.ledger, window: new([PageTokens]uint64)}
}

func (f fake) NewSession(tokens int) Session {
	f.live++
	f.require(f.live <= f.options.Concurrent, "%d sessions are open", f.live)
	return &fakeSession{fake: f, seed: seedOf(f.salt, tokens), recurrent: seedOf(f.salt, tokens)}
}

func (f fake) Each(count int, task func(int)) {
	for i := count - 1; i >= 0; i-- {
		task(i)
	}
}

func (f fake) Step(ctx context.Context, steps []Step, logits []float32) error {
	if f.beforeEachStep != nil {
		f.beforeEachStep()
	}
	tokens := 0
	for _, step := range steps {
		tokens += len(step.Tokens)
		if slices.Contains(step.Tokens, poison) {
			return errPoison
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	o := f.options
	f.require(tokens <= o.BatchTokens+len(steps)*(1+o.DraftTokens), "a step has %d tokens", tokens)
	f.require(o.Windows == 0 || f.windows <= o.Windows, "%d pages have their window part", f.windows)
	f.computed.Add(int64(tokens))
	for _, step := range steps {
		session := step.Session.(*fakeSession)
		session.lastStep = len(session.tokens) + len(step.Tokens) - step.Wanted
		for i, token := range step.Tokens {
			state := session.add(token)
			if i >= len(step.Tokens)-step.Wanted {
				logits = logits[copy(logits, rowOf(state)):]
			}
		}
	}
	f.require(len(logits) == 0, "%d logits are left over", len(logits))
	return nil
}

func (s *fakeSession) slot(position int) *uint64 {
	return &s.pages[position/PageTokens].states[position%PageTokens]
}

func (s *fakeSession) add(token int32) uint64 {
	position := len(s.tokens)
	s.tokens = append(s.tokens, token)
	s.require(position/PageTokens >= s.sealed, "position %d is in a sealed page", position)
	if !s.paged {
		s.recurrent = mix(s.recurrent, token)
		return s.recurrent
	}
	state := s.seed
	for earlier := range position {
		state = mix(state, s.tokens[earlier])
		window := s.pages[earlier/PageTokens].window
		seen := s.options.Windows == 0 || position-earlier < s.options.Window
		if *s.slot(earlier) != state || seen && (window == nil || window[earlier%PageTokens] != state) {
			s.require(false, "position %d has another's state", earlier)
			break
		}
	}
	carried := binary.LittleEndian.Uint64(s.state[:])
	s.require(s.StateBytes() == 0 || position == 0 || carried == state, "position %d has a wrong snapshot", position)
	*s.slot(position) = mix(state, token)
	s.pages[position/PageTokens].window[position%PageTokens] = *s.slot(position)
	binary.LittleEndian.PutUint64(s.state[:], *s.slot(position))
	return *s.slot(position)
}

func (s *fakeSession) Tokens() []int32           { return s.tokens }
func (s *fakeSession) Add(p Page)                { s.pages = append(s.pages, p.(*fakePage)) }
func (s *fakeSession) Replace(depth int, p Page) { s.pages[depth] = p.(*fakePage) }
func (s *fakeSession) Clear()                    { s.live-- }

func (s *fakeSession) State() []byte { return s.state[:] }

func (s *fakeSession) Guess(tokens []int32, count int) ([]int32, error) {
	return append(tokens, make([]int32, count)...), nil
}

func (s *fakeSession) Seal(depth int) {
	s.require(s.paged, "a page of a recurrent model is shared")
	s.sealed = depth + 1
}

func (s *fakeSession) Assume(tokens []int32) {
	s.require(s.tokens == nil && (s.paged || len(tokens) == 0), "%d tokens are assumed", len(tokens))
	s.tokens = slices.Clone(tokens)
}

func (s *fakeSession) Truncate(tokens int) {
	s.require(s.paged && tokens >= s.sealed*PageTokens, "a session is taken back to %d tokens", tokens)
	s.require(tokens > s.lastStep, "a session is taken back past its last step")
	s.tokens = s.tokens[:tokens]
	binary.LittleEndian.PutUint64(s.state[:], *s.slot(tokens - 1))
}

func (p *fakePage) Set(from Page) {
	if from == nil {
		from = &fakePage{window: new([PageTokens]uint64)}
	}
	p.states = from.(*fakePage).states
	if p.window != nil {
		*p.window = *from.(*fakePage).window
	}
}

func (p *fakePage) Shed() {
	p.window = nil
	p.windows--
}

func (p *fakePage) Equip() {
	p.require(p.window == nil, "a page gets a second window part")
	p.window = new([PageTokens]uint64)
	p.windows++
}

func (p *fakePage) TakeWindow(from Page) {
	p.window, from.(*fakePage).window = from.(*fakePage).window, nil
}

func (p *fakePage) Save(write func([]byte) error) error {
	data, _ := binary.Append(nil, binary.LittleEndian, p.window)
	return write(data)
}

func (p *fakePage) Load(read func([]byte) error) error {
	data := make([]byte, 8*PageTokens)
	err := read(data)
	_, _ = binary.Decode(data, binary.LittleEndian, &p.states)
	if p.window != nil {
		*p.window = p.states
	}
	return err
}

// fakeDrafter guesses the token 0, which is right three times in four.
type fakeDrafter struct{}

func (fakeDrafter) Next(context.Context, []int32) ([]float32, error) {
	return []float32{1, 0, 0, 0}, nil
}
func (fakeDrafter) Clear() {}
