package gpu

import (
	"math/bits"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

const (
	segmentPositions = 256
	attentionThreads = 128
)

// PageLayout must change with any change to what a page's bytes mean, or to the arithmetic that fills them.
const PageLayout = 1

// Cache is the shape of one block's KV cache. Group query heads share each head.
type Cache struct {
	Type                               gguf.Type // one of matmul.CacheTypes
	Heads, Group, KeyWidth, ValueWidth int
	// Latent says that a key begins with its value, which is not stored again.
	Latent bool
}

func (c Cache) units() int {
	return ceilDivide(c.KeyWidth, panel.Unit) + ceilDivide(c.ValueWidth, panel.Unit)
}

// PageBytes returns the block's share of a page, which must begin as zeros.
func (c Cache) PageBytes() int {
	if c.Latent {
		c.ValueWidth = 0
	}
	return c.DoubledBytes()
}

// DoubledBytes is PageBytes for the layout in which a latent cache had keys and values apart.
func (c Cache) DoubledBytes() int {
	return c.Heads * matmul.PagePositions * c.units() * c.Type.RowBytes(panel.Unit)
}

// FromDoubled fills a latent cache's share of a page from that layout.
func (c Cache) FromDoubled(share, doubled []byte) {
	runs := c.Heads * matmul.PagePositions / panel.Rows
	size, doubledSize := c.PageBytes()/runs, c.DoubledBytes()/runs
	for run := range runs {
		copy(share[run*size:][:size], doubled[run*doubledSize:])
	}
}

func (c Cache) sharedFloats() int { return tileSlots * (c.units()*panel.Unit + segmentPositions + 12) }

// Fits reports whether the heads are narrow enough for the kernel.
func (c Cache) Fits() bool { return c.sharedFloats() <= maxSharedFloats }

// Span is consecutive tokens of one sequence, whose pages have room for them.
type Span struct {
	Pages            []Memory
	Position, Tokens int
	Long             bool // it takes Heads.Stretched
}

// Batch is some spans on the GPU: their tokens' rows, and then tables that describe them.
type Batch struct {
	// Shape is all that the launches for it depend on.
	Shape BatchShape

	tokens, teams, pages []int32
	staged               []byte
	buffer               Buffer
	table                Memory
}

// Rows returns the tokens' rows, which kernels may change.
func (b *Batch) Rows() Memory { return b.buffer.Memory }

// BatchShape can be a key.
type BatchShape struct {
	Cache
	Tokens          int
	teams, segments int // segments is 0 unless each segment has a thread block of its own
}

// Set describes the spans, whose tokens are in order, and sends the tables with the tokens' rows in one copy.
func (q *Queue) Set(b *Batch, c Cache, spans []Span, rows []float32) {
	b.Shape, b.tokens, b.teams, b.pages = BatchShape{Cache: c}, b.tokens[:0], b.teams[:0], b.pages[:0]
	longest := 0
	for _, s := range spans {
		pagesAt, end := int32(len(b.pages)/2), s.Position+s.Tokens
		for _, page := range s.Pages[:ceilDivide(end, matmul.PagePositions)] {
			b.pages = append(b.pages, int32(page.at), int32(page.at>>32))
		}
		for position := s.Position; position < end; position++ {
			b.tokens = append(b.tokens, int32(position), pagesAt, flag(s.Long), 0)
		}
		for first := 0; first < s.Tokens*c.Group; first += tileSlots {
			slots := min(tileSlots, s.Tokens*c.Group-first)
			b.teams = append(b.teams, int32(b.Shape.Tokens), int32(s.Position), int32(s.Tokens), pagesAt,
				int32(first), int32(slots))
			b.Shape.teams++
		}
		b.Shape.Tokens, longest = b.Shape.Tokens+s.Tokens, max(longest, end)
	}
	// The count is a power of two, so that a graph lasts while a sequence grows.
	const maxPartials = 1 << 14
	blocks, segments := b.Shape.teams*c.Heads, 1<<bits.Len(uint(max(0, longest-1)/segmentPositions))
	if segments > 1 && blocks < 4*q.GPU.Processors && blocks*segments <= maxPartials {
		b.Shape.segments = segments
	}
	b.tokens = append(append(b.tokens, b.teams...), b.pages...)
	const tableAlignment = 16 // bytes, for the kernels' widest load
	b.staged = append(b.staged[:0], bytesOf(rows)...)
	b.staged = append(b.staged, make([]byte, -len(b.staged)&(tableAlignment-1))...)
	tableAt := len(b.staged) / 4
	b.staged = append(b.staged, bytesOf(b.tokens)...)
	Upload(q, q.Grow(&b.buffer, len(b.staged)/4), b.staged)
	b.table = b.buffer.Plus(tableAt)
}

// Rope is the rotary position embedding (RoPE). It turns pairs of values by their position times a frequency.
type Rope struct {
	Frequencies Memory
	Magnitude   float32
	Pairs       int32
}

// Heads is one block's attention. Queries, Keys and Values are [tokens][heads][KeyWidth], and the
// first two are changed. A latent cache takes no Values.
type Heads struct {
	Layer                      int // the block's place in the pages
	Queries, Keys, Values, Out Memory
	QueryNorm, KeyNorm         Norm // QK-norm
	Usual, Stretched           Rope
	RopeAt                     int
	Adjacent                   bool // a pair is neighbours, and not one value from each half
	// Growth and Period are those of the queries' graph.Temperature.
	Growth float32
	Period int
	// These are as in matmul.Attention.
	Sinks         Memory
	Scale         float32
	Window        int
	Bidirectional bool
}

type cacheArgument struct {
	pages                                               cuda.Address
	firstHead, kind, heads, group, keyWidth, valueWidth int32
	latent, unused                                      int32
}

type ropeArgument struct {
	frequencies cuda.Address
	magnitude   float32
	pairs       int32
}

func (r Rope) argument() ropeArgument { return ropeArgument{r.Frequencies.at, r.Magnitude, r.Pairs} }

var attendKernels = map[gguf.Type]string{gguf.F32: "attend_f32", gguf.F16: "attend_f16", gguf.Q8_0: "attend_q8_0"}

// Attend stores a batch's keys and values, and fills h.Out.
func (q *Queue) Attend(b *Batch, h Heads) {
	s, partials := b.Shape, Memory{}
	if s.segments > 0 {
		partials = q.Grow(&q.partials, s.teams*s.Heads*s.segments*tileSlots*(s.ValueWidth+2))
	}
	teams := b.table.Plus(4 * s.Tokens)
	cache := cacheArgument{
		teams.Plus(len(b.teams)).at, int32(h.Layer * s.Heads), int32(slices.Index(matmul.CacheTypes, s.Type)),
		int32(s.Heads), int32(s.Group), int32(s.KeyWidth), int32(s.ValueWidth), flag(s.Latent), 0,
	}
	launch(q, kernel{"attention", "place"}, grid(s.Tokens, s.Heads*(s.Group+1), 1, lanes, reductionFloats), struct {
		cache                         cacheArgument
		tokens, queries, keys, values cuda.Address
		queryNorm, keyNorm            normArgument
		usual, stretched              ropeArgument
		ropeAt, adjacent              int32
		growth                        float32
		period                        int32
	}{
		cache, b.table.at, h.Queries.at, h.Keys.at, h.Values.at, h.QueryNorm.argument(), h.KeyNorm.argument(),
		h.Usual.argument(), h.Stretched.argument(), int32(h.RopeAt), flag(h.Adjacent), h.Growth, int32(h.Period),
	})
	a := struct {
		cache                                cacheArgument
		teams, queries, out, partials, sinks cuda.Address
		segments, window, whole              int32
		scale                                float32
	}{
		cache, teams.at, h.Queries.at, h.Out.at, partials.at, h.Sinks.at,
		int32(s.segments), int32(h.Window), flag(h.Bidirectional), h.Scale,
	}
	shape := grid(s.teams, s.Heads, max(1, s.segments), attentionThreads, s.sharedFloats())
	launch(q, kernel{"attention", attendKernels[s.Type]}, shape, a)
	if s.segments > 0 {
		merging := grid(s.teams, s.Heads, min(tileSlots, s.Tokens*s.Group), attentionThreads, 0)
		launch(q, kernel{"attention", "merge"}, merging, a)
	}
}
