package offload

import (
	"errors"
	"testing"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// The engine leaves such a block to the CPU.
func TestABlockThatTheKernelsLackIsRefused(t *testing.T) {
	shape := graph.HeadShape{Heads: 2, KVHeads: 1, KeyWidth: 16, ValueWidth: 16}
	heads := nn.Heads{Attention: graph.Attention{HeadShape: shape}}
	wider := heads
	wider.ValueWidth = 24
	for want, branch := range map[string]func(b nn.Scope, x nn.Value) nn.Value{
		"for attention": func(b nn.Scope, x nn.Value) nn.Value { return nn.Attention(b, x, wider) },
		"for add":       func(b nn.Scope, x nn.Value) nn.Value { return nn.Attention(b, x, heads).Scale(2).Add(x) },
		"for clamp": func(b nn.Scope, x nn.Value) nn.Value {
			return nn.Attention(b, x.Apply(graph.Clamp{High: 1}, x.Width()), heads)
		},
	} {
		m := nn.New(nn.Options{Layers: 1, Width: 32})
		h := m.Embed("")
		for b := range m.Blocks("") {
			h = h.Add(branch(b, h))
		}
		m.States(h)
		_, err := Compile(m.Graph().Layers[0])
		testenv.WantError(t, err, want)
	}
}

func TestABlockThatRunsWholeRunsInParts(t *testing.T) {
	compiled := 0
	for _, o := range testmodel.EachArchitecture() {
		m, err := source.Open(t.Context(), testmodel.Write(t, o), source.Options{})
		testenv.Must(t, err)
		spec, err := arch.Read(m.Meta, m.Infos())
		testenv.Must(t, errors.Join(err, m.Close()))
		for _, b := range spec.Graph.Layers {
			if _, err := Compile(b); err != nil {
				continue
			}
			compiled++
			for _, sublayer := range b.Sublayers() {
				_, err := compileSublayer(b, sublayer)
				for i := 0; err == nil && i < len(sublayer.Sites); i++ {
					_, err = compileInput(b, sublayer.Sites[i])
				}
				if err != nil {
					t.Errorf("%s: %v", o.Architecture, err)
				}
			}
		}
	}
	if compiled < 20 {
		t.Errorf("only %d blocks run whole", compiled)
	}
}
