package cpu

import (
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/model/graph"
)

// attendCompressed is a CompressedAttention, which is the last of its block's Recurrent nodes.
type attendCompressed struct{ recur }

func (attendCompressed) String() string { return "attend to the window and compressed rows" }

func (k attendCompressed) run(r *Runner) {
	n := k.block.Recurrent[k.index]
	op, token := n.Op.(graph.CompressedAttention), 0
	input := func(index, first int) []float32 {
		if index >= len(n.Inputs) {
			return nil
		}
		return r.Value(n.Inputs[index])[first*n.Inputs[index].Width:]
	}
	spans := r.scratch.compressed[:0]
	for _, span := range r.pass.Spans {
		if span.Tokens == 0 { // it may have no state yet
			continue
		}
		s := matmul.Compressed{
			Span: span.Span, Unwanted: span.Unwanted, Vectors: input(graph.AttendedVectors, token),
			Rows: input(graph.AttendedRows, token), Keys: input(graph.IndexerKeys, token),
		}
		s.Recent, s.Newest = recurrent.Window(op, r.memoryOf(span, k.block).State[recurrent.Offset(k.block, k.index):])
		spans = append(spans, s)
		token += span.Tokens
	}
	r.attender.AttendCompressed(matmul.CompressedAttention{
		Queries: input(graph.AttendedQueries, 0), Out: r.Value(n), Spans: spans,
		Heads: op.Heads, Scale: op.Scale, Window: op.Window, Sinks: r.pass.Weights.Of(n).Vectors[0],
		Indexer: matmul.Indexer{
			Queries: input(graph.IndexerQueries, 0), Weights: input(graph.IndexerWeights, 0),
			Heads: op.Indexer.Heads, TopK: op.Indexer.TopK,
		},
	})
	clear(spans) // so that the pages can be freed
	r.scratch.compressed = spans
	k.recur.run(r)
}

// Chosen returns the compressed rows that a token of the last pass saw, in order, or nil if it saw all.
func (r *Runner) Chosen(token int) []int32 { return r.attender.Chosen(token) }
