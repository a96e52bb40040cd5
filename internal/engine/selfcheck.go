package engine

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/cuda"
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/source"
)

// selfCheck compares a card with the CPU: on a small random block, and on the products of some tensors' types.
func selfCheck(device *cuda.Card, tensors []*source.Tensor) error {
	m := &Model{CacheType: gguf.F16, Spec: &model.Spec{
		Layers: 1, Width: 64, Heads: 2, KVHeads: 1, HeadWidth: 32, Epsilon: 1e-5, Rope: model.Rope{Kind: model.RopeHalves, Width: 32, Base: 100},
	}}
	m.rotaries[0] = newRotary(m.Spec, m.Spec.Rope, nil)
	c, err := m.openCard(device)
	if err != nil {
		return err
	}
	defer c.Close()
	err = gpu.Once(device, "block", func() error { return m.checkBlock(c) })
	for _, t := range tensors {
		if err == nil && len(t.Shape) > 1 {
			err = c.Check(t.Type)
		}
	}
	return err
}

func (m *Model) checkBlock(c *card) error {
	const tokens = 5
	m.startThreads(1)
	defer m.pool.Close()
	want := gpu.ExactInputs(rand.New(rand.NewPCG(1, 1)), tokens*m.Spec.Width)
	got := slices.Clone(want)
	m.forward(m.randomBlock(nil), pass{hidden: want, spans: m.alone(m.newCache(m.CacheType, 1), 0, tokens, tokens)})
	c.spans = append(c.spans, gpu.Span{Pages: []gpu.Memory{c.Zeros(m.cardCache().PageBytes())}, Tokens: tokens})
	c.run(m, []*layer{m.randomBlock(c)}, got, 0, false)
	if err := cmp.Or(c.Err(), gpu.Agree(got, want, 1e-2)); err != nil {
		return fmt.Errorf("%s fails its self-check: %w", c.Card, err)
	}
	return nil
}

// randomBlock returns the same weights each time, on a card or for nil on the CPU.
func (m *Model) randomBlock(c *card) *layer {
	random, width := rand.New(rand.NewPCG(2, 2)), m.Spec.Width
	randomMap := func(rows int) *linear {
		stored, rowBytes := block.Random(random, gguf.F32, rows, width), gguf.F32.RowBytes(width)
		packed, _ := matrix.Pack(m.pool, gguf.F32, rows, width, func(first, _ int, _ *[]byte) ([]byte, error) { return stored[first*rowBytes:], nil }) // the reader cannot fail
		c.take(packed)
		return &linear{matrix: packed}
	}
	n := &norm{weight: slices.Repeat([]float32{0.25}, width), epsilon: m.Spec.Epsilon}
	n.cardWeight = c.constant(n.weight)
	return &layer{
		attentionNorm: n, query: randomMap(width), key: randomMap(m.Spec.HeadWidth), value: randomMap(m.Spec.HeadWidth), output: randomMap(width),
		feedForwardNorm: n, gate: randomMap(width), up: randomMap(width), down: randomMap(width),
	}
}
