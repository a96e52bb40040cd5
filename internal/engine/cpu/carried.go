package cpu

import (
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
)

type keep struct{ node *graph.Node }

func (k keep) String() string { return lower.Describe("keep", k.node.Inputs[1]) }

func (k keep) run(r *Runner) {
	first := k.node.Op.(graph.Keep).First
	r.eachCarried(func(row int, carried []float32) { copy(carried[first:], r.rowOf(k.node.Inputs[1], row)) })
}

type recall struct{ node *graph.Node }

func (recall) String() string { return "recall" }

func (k recall) run(r *Runner) {
	first := k.node.Op.(graph.Recall).First
	r.eachCarried(func(row int, carried []float32) { copy(r.rowOf(k.node, row), carried[first:]) })
}

// eachCarried visits the carried floats of the tokens that the values have now.
func (r *Runner) eachCarried(visit func(row int, carried []float32)) {
	row, end := 0, 0
	for _, s := range r.pass.Spans {
		end += s.Tokens
		for token := end - r.wanted(s).Tokens; token < end; token++ {
			visit(row, r.pass.Carried[token*r.carriedWidth:][:r.carriedWidth])
			row++
		}
	}
}
