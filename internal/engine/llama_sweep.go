package engine

import (
	"context"
	"fmt"

	"github.com/zenlm/zq/internal/compute/llamacpp"
)

// SharedInputs lists the tensors that llama.cpp multiplies, in its order, and together those that have the same input.
func (m *Model) SharedInputs(ctx context.Context) ([][]string, error) {
	l := m.llama()
	if l.inputs != nil {
		return l.inputs, nil
	}
	var names []string
	origins := map[string][]uintptr{}
	_, err := l.whole(ctx, make([]int32, min(4, m.Spec.Context)), &llamacpp.Watcher{
		Wants: func(name string) bool { return m.Source.Tensor(name) != nil },
		See: func(p llamacpp.Product) bool {
			origins[p.Weights] = append(origins[p.Weights], p.Origin)
			if len(origins[p.Weights]) == 1 {
				names = append(names, p.Weights)
			}
			return true
		},
	})
	if err != nil {
		return nil, err
	}
	places := map[string]int{}
	l.uses = map[string]int{}
	for _, name := range names {
		t := m.Source.Tensor(name)
		key := fmt.Sprint(origins[name], t.Shape[min(2, len(t.Shape)):])
		if _, seen := places[key]; !seen {
			places[key] = len(l.inputs)
			l.inputs = append(l.inputs, nil)
		}
		l.inputs[places[key]] = append(l.inputs[places[key]], name)
		l.uses[name] = len(origins[name])
	}
	return l.inputs, nil
}

// Watch runs a chunk in llama.cpp as far as it takes to show some of the SharedInputs.
func (m *Model) Watch(ctx context.Context, tokens []int32, sets [][]string, observe Observer) error {
	byFirst, left := map[string][]string{}, 0
	for _, names := range sets {
		byFirst[names[0]] = names
		left += m.llama().uses[names[0]]
	}
	var inputs []Input
	_, err := m.llama().whole(ctx, tokens, &llamacpp.Watcher{
		Wants: func(name string) bool { return byFirst[name] != nil },
		See: func(p llamacpp.Product) bool {
			inputs = inputs[:0]
			for group, x := range p.Inputs {
				inputs = append(inputs, Input{X: x, Group: group})
			}
			observe(byFirst[p.Weights], inputs)
			left--
			return left > 0
		},
	})
	return err
}

// sweep gives states only for a model that pools, and only without an observer.
func (l *llamaEngine) sweep(ctx context.Context, chunks [][]int32, o SweepOptions) ([][]float32, error) {
	m := l.model
	if o.Entering != nil || o.Observe == nil && m.HeadName() != "" {
		return nil, m.NeedsOwn("a look at the residual stream")
	}
	sets, err := m.SharedInputs(ctx)
	results := make([][]float32, len(chunks))
	for i, tokens := range chunks {
		if err == nil && o.Observe != nil {
			err = m.Watch(ctx, tokens, sets, o.Observe)
		} else if err == nil {
			results[i], err = l.whole(ctx, tokens, nil)
		}
		for layer := 0; err == nil && o.Step != nil && layer < m.Spec.Layers; layer++ {
			err = o.Step()
		}
	}
	return results, err
}
