package scheduler

import (
	"context"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/server/kvdisk"
)

// Model is the Engine of an engine.Model.
type Model struct {
	model, base *engine.Model
	short, long kvdisk.Key
	spare       []*engine.Page
	steps       []engine.Step
}

// Load reads a model's weights for a pool of so many pages. identity is a fingerprint of the weights.
func Load(ctx context.Context, m *engine.Model, identity string, pages int) (*Model, error) {
	session, err := m.NewSession(ctx)
	if err != nil {
		return nil, err
	}
	defer session.Clear()
	// One token loads the head, and shows that the model runs.
	if _, err := session.Next(ctx, []int32{0}); err != nil {
		return nil, err
	}
	loaded := newModel(m, m, identity)
	// A GPU gets all its pages at once, so that it runs out of memory now or never.
	window, _ := m.Window() // pages with a window part lie on no GPU
	for m.Queue() != nil && window == 0 && len(loaded.spare) < pages {
		loaded.spare = append(loaded.spare, m.NewPage())
		if err := m.Err(); err != nil {
			return nil, err
		}
	}
	return loaded, nil
}

// Variant returns the Engine of one of the model's engine.Model.Variant.
func (m *Model) Variant(variant *engine.Model, identity string) *Model {
	return newModel(variant, m.base, identity)
}

func newModel(m, base *engine.Model, identity string) *Model {
	// Blocks on disk are named by these values, in this order.
	root := func(long bool) kvdisk.Key {
		values := []any{identity, base.CacheType.String(), base.Arithmetic(), matmul.PageLayout, long}
		if base.StateBytes() > 0 {
			values = append(values, recurrent.Layout, base.Drafts())
		}
		return kvdisk.Root(values...)
	}
	return &Model{model: m, base: base, short: root(false), long: root(true)}
}

// Vocabulary implements Engine.
func (m *Model) Vocabulary() int { return m.model.Spec.Vocabulary }

// Root implements Engine. A model with LongRoPE has two.
func (m *Model) Root(tokens int) kvdisk.Key {
	if m.base.IsLong(tokens) {
		return m.long
	}
	return m.short
}

// Paged implements Engine.
func (m *Model) Paged() bool { return m.base.Paged() }

// TakesBackSteps implements Engine.
func (m *Model) TakesBackSteps() bool { return m.base.TakesBackSteps() }

// StateBytes implements Engine.
func (m *Model) StateBytes() int { return m.base.StateBytes() }

// NewPage implements Engine.
func (m *Model) NewPage() Page {
	if len(m.spare) == 0 {
		return modelPage{m.base.NewPage()}
	}
	p := m.spare[0]
	m.spare = m.spare[1:]
	return modelPage{p}
}

// NewSession implements Engine.
func (m *Model) NewSession(tokens int) Session {
	s, _ := m.model.NewSession(context.Background()) // the weights are loaded, so it cannot fail
	s.Expect(tokens)
	return modelSession{s}
}

// Step implements Engine.
func (m *Model) Step(ctx context.Context, steps []Step, logits []float32) error {
	m.steps = m.steps[:0]
	for _, s := range steps {
		session := s.Session.(modelSession).Session
		m.steps = append(m.steps, engine.Step{Session: session, Tokens: s.Tokens, Wanted: s.Wanted})
	}
	defer clear(m.steps)
	return m.base.Predict(ctx, m.steps, logits)
}

// Each implements Engine.
func (m *Model) Each(count int, task func(index int)) {
	m.base.Pool().Run(count, func(_, index int) { task(index) })
}

type modelSession struct{ *engine.Session }

func (s modelSession) Add(p Page)                { s.Session.Add(p.(modelPage).Page) }
func (s modelSession) Replace(depth int, p Page) { s.Session.Replace(depth, p.(modelPage).Page) }

type modelPage struct{ *engine.Page }

func (p modelPage) TakeWindow(from Page) { p.Page.TakeWindow(from.(modelPage).Page) }

func (p modelPage) Set(from Page) {
	source, _ := from.(modelPage) // nil gives nil
	p.Page.Set(source.Page)
}
