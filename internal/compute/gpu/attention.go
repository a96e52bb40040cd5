package gpu

import (
	"cmp"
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

// Caches are the shapes among some blocks. Gemma 4 has two. The zero value is for blocks without attention.
type Caches [2]Cache

// Add reports whether there was room for a shape. The zero Cache needs none.
func (all *Caches) Add(c Cache) bool {
	for i, own := range all {
		if own == c || own == (Cache{}) || c == (Cache{}) {
			all[i] = cmp.Or(own, c)
			return true
		}
	}
	return false
}

// Rope is the rotary position embedding (RoPE). It turns pairs of values by their position times a frequency.
type Rope struct {
	Frequencies Memory
	// Axes is none but under M-RoPE. It has a float for each pair, which indexes Images.Place.
	Axes      Memory
	Magnitude float32
	Pairs     int32
}

// Turning is how RoPE applies to each head.
type Turning struct {
	Usual, Stretched Rope
	At               int
	Adjacent         bool // a pair is neighbours, and not one value from each half
	// Growth and Period are those of the queries' graph.Temperature.
	Growth float32
	Period int
}

// Heads is one block's attention. Queries, Keys and Values are [tokens][heads][KeyWidth], and the
// first are changed. A latent cache takes no Values.
type Heads struct {
	Cache
	PageAt                     int // the byte at which the block's share of a page begins
	Queries, Keys, Values, Out Memory
	QueryNorm, KeyNorm         Norm // QK-norm
	Turning                    Turning
	// KeysAreTurned keeps the Turning to the queries.
	KeysAreTurned bool
	// These are as in matmul.Attention.
	Sinks         Memory
	Scale         float32
	Window        int
	Bidirectional bool
	// WholeImages lets a token see as far as Images.SightEnd.
	WholeImages bool
}

type cacheArgument struct {
	pages                                        cuda.Address
	at, kind, heads, group, keyWidth, valueWidth int32
	latent, unused                               int32
}

type ropeArgument struct {
	frequencies, axes cuda.Address
	magnitude         float32
	pairs             int32
}

func (r Rope) argument() ropeArgument {
	return ropeArgument{r.Frequencies.at, r.Axes.at, r.Magnitude, r.Pairs}
}

var attendKernels = map[gguf.Type]string{gguf.F32: "attend_f32", gguf.F16: "attend_f16", gguf.Q8_0: "attend_q8_0"}

func (h *Heads) argument(b *Batch) cacheArgument {
	return cacheArgument{
		b.pages.at, int32(h.PageAt), int32(slices.Index(matmul.CacheTypes, h.Type)),
		int32(h.Heads), int32(h.Group), int32(h.KeyWidth), int32(h.ValueWidth), flag(h.Latent), 0,
	}
}

// place gives the first of a token's heads their norms and positions. Those after the queries are keys,
// which it stores with their values.
func (q *Queue) place(b *Batch, h *Heads, heads int) {
	t := h.Turning
	const sharedRows = 5 // the head, its value, its angles, and the norm's weights and biases
	shape := grid(b.Shape.Tokens, heads, 1, lanes, reductionFloats+sharedRows*h.KeyWidth)
	launch(q, kernel{"attention", "place"}, shape, struct {
		cache                         cacheArgument
		tokens, queries, keys, values cuda.Address
		queryNorm, keyNorm            normArgument
		usual, stretched              ropeArgument
		ropeAt, adjacent              int32
		growth                        float32
		period, turnsKeys, unused     int32
	}{
		h.argument(b), b.tokens.at, h.Queries.at, h.Keys.at, h.Values.at, h.QueryNorm.argument(), h.KeyNorm.argument(),
		t.Usual.argument(), t.Stretched.argument(), int32(t.At), flag(t.Adjacent), t.Growth, int32(t.Period),
		flag(!h.KeysAreTurned), 0,
	})
}

// Rotate applies RoPE to x, which is [tokens][heads][width].
func (q *Queue) Rotate(b *Batch, x Memory, heads, width int, t Turning) {
	q.place(b, &Heads{Cache: Cache{Heads: heads, Group: 1, KeyWidth: width}, Queries: x, Turning: t}, heads)
}

// Attend stores a batch's keys and values, and fills h.Out.
func (q *Queue) Attend(b *Batch, h Heads) {
	kind := slices.Index(b.Shape.caches[:], h.Cache)
	teams, segments := b.Shape.teams[kind], b.Shape.segments[kind]
	var partials, images Memory
	if segments > 0 {
		partials = q.Grow(&q.partials, teams*h.Heads*segments*tileSlots*(h.ValueWidth+2))
	}
	if h.WholeImages {
		images = b.tokens
	}
	q.place(b, &h, h.Heads*(h.Group+1))
	a := struct {
		cache                                        cacheArgument
		teams, queries, out, partials, sinks, images cuda.Address
		segments, window, whole                      int32
		scale                                        float32
	}{
		h.argument(b), b.teams[kind].at, h.Queries.at, h.Out.at, partials.at, h.Sinks.at, images.at,
		int32(segments), int32(h.Window), flag(h.Bidirectional), h.Scale,
	}
	shape := grid(teams, h.Heads, max(1, segments), attentionThreads, h.sharedFloats())
	if teams*h.Heads < 4*q.GPU.Processors { // more warps shorten the wait for a block
		shape.Threads *= 2
	}
	name := attendKernels[h.Type]
	if h.Type == gguf.F16 && b.Shape.few[kind] {
		name = "attend_few_f16"
	}
	launch(q, kernel{"attention", name}, shape, a)
	if segments > 0 {
		merging := grid(teams, h.Heads, min(tileSlots, b.Shape.Tokens*h.Group), attentionThreads, 0)
		launch(q, kernel{"attention", "merge"}, merging, a)
	}
}
