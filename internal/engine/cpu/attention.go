package cpu

import (
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// NewCache returns an empty KV cache for a block, or nil if it needs none.
func NewCache(b *graph.Block, t gguf.Type) *matmul.Cache {
	if n := b.Compressed(); n != nil {
		op := n.Op.(graph.CompressedAttention)
		return matmul.NewCompressedCache(t, op.Width, op.Indexer.Width, op.Ratio)
	}
	if b.Attention == nil {
		return nil
	}
	shape := b.Attention.Op.(graph.Attention).HeadShape
	if shape.Latent {
		return matmul.NewLatentCache(t, shape.KVHeads, shape.KeyWidth, shape.ValueWidth)
	}
	return matmul.NewCache(t, shape.KVHeads, shape.KeyWidth, shape.ValueWidth)
}

// Caches are for blocks that run one at a time on whole chunks. Those of one shape share a cache.
type Caches map[cacheKey]*matmul.Cache

type cacheKey struct {
	gguf.Type
	heads      graph.HeadShape
	compressed graph.CompressedAttention
}

// For is NewCache, unless there is such a cache already.
func (c Caches) For(b *graph.Block, t gguf.Type) *matmul.Cache {
	key := cacheKey{Type: t}
	if n := b.Compressed(); n != nil {
		key.compressed = n.Op.(graph.CompressedAttention)
		key.compressed.Sinks = ""
	} else if b.Attention != nil {
		key.heads = b.Attention.Op.(graph.Attention).HeadShape
	}
	if c[key] == nil {
		c[key] = NewCache(b, t)
	}
	return c[key]
}

// store normalizes and rotates an Attention's queries and keys, and writes keys and values to the KV cache.
type store struct {
	node          *graph.Node
	queries, keys lower.Placed
}

func (k *store) String() string {
	return lower.Describe("write KV", k.queries.Norm, k.queries.RoPE, k.keys.Norm, k.keys.RoPE)
}

// piece is the part of a span that lies in one page, and that begins at a token of the pass.
type piece struct {
	matmul.Span
	token   int
	long    bool
	layout  softtoken.Layout
	weights *weights.Block
}

// storeRound has a task for each piece and each head of keys.
type storeRound struct {
	*store
	runner *Runner
	shape  graph.HeadShape
}

func (k *store) run(r *Runner) {
	s := &r.scratch
	r.cutPieces(k.queries.RoPE, k.keys.RoPE)
	for _, span := range r.pass.Spans {
		span.Cache.Reserve(span.Position + span.Tokens)
	}
	s.store = storeRound{k, r, k.node.Op.(graph.Attention).HeadShape}
	r.Pool.Do(len(s.pieces)*s.store.shape.KVHeads, &s.store)
	clear(s.pieces) // so that the block can be freed
}

// cutPieces also extends the tables of some RoPE nodes, which may be nil.
func (r *Runner) cutPieces(ropes ...*graph.Node) {
	pieces, token := r.scratch.pieces[:0], 0
	for _, span := range r.pass.Spans {
		w, rest := r.weightsOf(span), r.wanted(span)
		for _, n := range ropes {
			if n != nil {
				w.Of(n).RopeFor(span.Long).Reserve(rest.Position + rest.Tokens)
			}
		}
		for rest.Tokens > 0 {
			next := piece{rest, token, span.Long, span.Layout, w}
			next.Tokens = min(rest.Tokens, matmul.PagePositions-rest.Position%matmul.PagePositions)
			pieces = append(pieces, next)
			rest.Position += next.Tokens
			rest.Tokens -= next.Tokens
			token += next.Tokens
		}
	}
	r.scratch.pieces = pieces
}

func (t *storeRound) Task(thread, index int) {
	r, shape := t.runner, t.shape
	p, head := &r.scratch.pieces[index/shape.KVHeads], index%shape.KVHeads
	queries, keys := r.Value(t.node.Inputs[0]), r.Value(t.node.Inputs[1])
	values, valueStride := keys, shape.KeyWidth
	if len(t.node.Inputs) > 2 {
		values, valueStride = r.Value(t.node.Inputs[2]), shape.ValueWidth
	}
	query, key, group := p.placer(t.queries), p.placer(t.keys), shape.Group()
	for i := range p.Tokens {
		at := (p.token+i)*shape.KVHeads + head
		for member := range group {
			query.place(queries[(at*group+member)*shape.KeyWidth:], p.Position+i)
		}
		key.place(keys[at*shape.KeyWidth:], p.Position+i)
		r.workers[thread].writer.Store(p.Cache, head, p.Position+i, keys[at*shape.KeyWidth:], values[at*valueStride:])
	}
}

// placer gives a head its norm and its position. Either may be nil.
type placer struct {
	norm *weights.Norm
	rope *weights.RopeTable
	op   graph.RoPE

	layout softtoken.Layout
}

func (p *piece) placer(placed lower.Placed) placer {
	found := placer{layout: p.layout}
	if placed.Norm != nil {
		found.norm = p.weights.Of(placed.Norm).Norm
	}
	if placed.RoPE != nil {
		found.rope = p.weights.Of(placed.RoPE).RopeFor(p.long)
		found.op = placed.RoPE.Op.(graph.RoPE)
	}
	return found
}

func (p *placer) place(head []float32, position int) {
	if p.norm != nil {
		x := head[:len(p.norm.Weight)]
		p.norm.Normalize(x, x)
	}
	if p.rope != nil {
		Rotate(p.rope, &p.op, head, position, p.layout)
	}
}

// Rotate applies a RoPE to one head of a token of a sequence, which may have images.
func Rotate(table *weights.RopeTable, op *graph.RoPE, head []float32, token int, layout softtoken.Layout) {
	x := head[op.Offset:][:op.Width]
	if op.Axes != "" && len(layout) > 0 {
		place := layout.Place(token)
		if token = place[0]; place != [3]int{token, token, token} {
			table.RotateByAxes(x, place)
			return
		}
	}
	if op.Inverse { // to turn a pair's mirror image turns the pair the other way
		mirror(x)
		defer mirror(x)
	}
	table.Rotate(x, op.Position(token))
}

func mirror(pairs []float32) {
	for i := 1; i < len(pairs); i += 2 {
		pairs[i] = -pairs[i]
	}
}

// rotate is a RoPE whose value is needed on its own.
type rotate struct{ node *graph.Node }

func (k rotate) String() string { return lower.Describe("rotate", k.node.Inputs...) }

func (k rotate) run(r *Runner) {
	r.cutPieces(k.node)
	r.scratch.rotation = rotateRound{k.node, r}
	r.Pool.Do(len(r.scratch.pieces), &r.scratch.rotation)
	clear(r.scratch.pieces)
}

// rotateRound has a task for each piece.
type rotateRound struct {
	node   *graph.Node
	runner *Runner
}

func (t *rotateRound) Task(_, index int) {
	p, width := &t.runner.scratch.pieces[index], t.node.Width/t.node.Op.(graph.RoPE).Heads
	placer := p.placer(lower.Placed{RoPE: t.node})
	for i := range p.Tokens {
		for head := range slices.Chunk(t.runner.rowOf(t.node, p.token+i), width) {
			placer.place(head, p.Position+i)
		}
	}
}

// trim drops the unwanted tokens from all the values that are still needed.
type trim struct{ live []*graph.Node }

func (*trim) String() string { return "trim" }

func (k *trim) run(r *Runner) {
	r.trimmed = true
	if !slices.ContainsFunc(r.pass.Spans, func(s Span) bool { return s.Unwanted > 0 }) {
		return
	}
	for _, n := range k.live {
		r.values[n.ID] = GatherWanted(r.Value(n), n.Width, r.pass.Spans)
	}
	for _, s := range r.pass.Spans {
		r.tokens -= s.Unwanted
	}
	r.findRuns()
}

// GatherWanted moves the wanted tokens' rows of x to its end, and returns them.
func GatherWanted(x []float32, width int, spans []Span) []float32 {
	from, to := len(x), len(x)
	for _, s := range slices.Backward(spans) {
		wanted := (s.Tokens - s.Unwanted) * width
		if from != to {
			copy(x[to-wanted:], x[from-wanted:from])
		}
		from, to = from-s.Tokens*width, to-wanted
	}
	return x[to:]
}

// appendByImage cuts a span so that each image whose tokens see each other is a span of its own.
func appendByImage(spans []matmul.Span, s matmul.Span, layout softtoken.Layout) []matmul.Span {
	end := s.Position + s.Tokens
	upTo := func(position int, together bool) {
		if position > s.Position {
			s.Tokens, s.Together = position-s.Position, together
			spans = append(spans, s)
			s.Position = position
		}
	}
	for _, p := range layout.Within(s.Position, end) {
		upTo(p.First, false)
		upTo(min(p.End(), end), p.Image.Together)
	}
	upTo(end, false)
	return spans
}

type attend struct{ node *graph.Node }

func (attend) String() string { return "attend" }

func (k attend) run(r *Runner) {
	op, spans := k.node.Op.(graph.Attention), r.scratch.spans[:0]
	for _, s := range r.pass.Spans {
		if op.WholeImages {
			spans = appendByImage(spans, r.wanted(s), s.Layout)
		} else {
			spans = append(spans, r.wanted(s))
		}
	}
	r.scratch.spans = spans
	r.attender.Attend(matmul.Attention{
		Queries: r.Value(k.node.Inputs[0]), Out: r.Value(k.node), Spans: spans,
		Heads: op.KVHeads, Group: op.Group(), Scale: op.Scale, Window: op.Window, Bidirectional: op.Bidirectional,
		Sinks: r.pass.Weights.Of(k.node).Sinks,
	})
}
