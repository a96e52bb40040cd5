package gpu

import (
	"math/bits"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/matmul"
)

// Span is consecutive tokens of one sequence, whose pages have room for them.
type Span struct {
	Pages            []Memory
	State            State
	Position, Tokens int
	Long             bool   // it takes Heads.Stretched
	Images           Images // nil for a text
}

// Images is where the tokens of a sequence with images stand.
type Images interface {
	// Place returns a token's time, row and column under M-RoPE.
	Place(position int) [3]int
	// SightEnd returns the position after a token, or after its image if the tokens of that see each other.
	SightEnd(position int) int
}

// Batch is some spans on the GPU: their tokens' rows, and then tables that describe them.
type Batch struct {
	// Shape is all that the launches for it depend on.
	Shape BatchShape

	host                          tables
	staged                        []byte
	buffer                        Buffer
	carried, tokens, spans, pages Memory
	teams                         [len(Caches{})]Memory
}

// Rows returns the tokens' rows, which kernels may change.
func (b *Batch) Rows() Memory { return b.buffer.Memory }

// Carried returns the floats that the tokens carry beside their rows, which kernels may change too.
func (b *Batch) Carried() Memory { return b.carried }

// CacheType returns that of its Caches.
func (b *Batch) CacheType() gguf.Type { return b.Shape.caches[0].Type }

// BatchShape can be a key.
type BatchShape struct {
	Tokens, spans int
	records       bool
	caches        Caches
	// These are for each of the caches. segments is 0 unless each segment has a thread block of its own.
	teams, segments [len(Caches{})]int
	// few says that each thread block of attention has a processor to itself.
	few [len(Caches{})]bool
}

// The entries of the tables have the fields of their structs in C.
type (
	tokenEntry struct {
		position, pagesAt, isLong, span int32
		place                           [3]int32
		sightEnd                        int32
	}
	spanEntry struct {
		before, after, record      cuda.Address
		first, position, tokens, _ int32
	}
	teamEntry struct{ token, position, tokens, pagesAt, first, count int32 }
)

type tables struct {
	tokens []tokenEntry
	spans  []spanEntry
	teams  [len(Caches{})][]teamEntry
	pages  []cuda.Address
}

func (t *tables) add(s Span, caches Caches) {
	first, pagesAt, end := int32(len(t.tokens)), int32(len(t.pages)), s.Position+s.Tokens
	for position := s.Position; position < end; position++ {
		place, sightEnd := [3]int{position, position, position}, position+1
		if s.Images != nil {
			place, sightEnd = s.Images.Place(position), min(end, s.Images.SightEnd(position))
		}
		t.tokens = append(t.tokens, tokenEntry{
			position: int32(position), pagesAt: pagesAt, isLong: flag(s.Long), span: int32(len(t.spans)),
			place: [3]int32{int32(place[0]), int32(place[1]), int32(place[2])}, sightEnd: int32(sightEnd),
		})
	}
	t.spans = append(t.spans, spanEntry{
		before: s.State.Before.at, after: s.State.After.at, record: s.State.Record.at,
		first: first, position: int32(s.Position), tokens: int32(s.Tokens),
	})
	if caches == (Caches{}) {
		return
	}
	for _, page := range s.Pages[:ceilDivide(end, matmul.PagePositions)] {
		t.pages = append(t.pages, page.at)
	}
	for i, c := range caches {
		for query := 0; query < s.Tokens*c.Group; query += tileSlots {
			t.teams[i] = append(t.teams[i], teamEntry{
				token: first, position: int32(s.Position), tokens: int32(s.Tokens), pagesAt: pagesAt,
				first: int32(query), count: int32(min(tileSlots, s.Tokens*c.Group-query)),
			})
		}
	}
}

// Set describes the spans, whose tokens are in order. It sends the tables, the tokens' rows and
// what those carry in one copy.
func (q *Queue) Set(b *Batch, caches Caches, spans []Span, rows, carried []float32) {
	t := &b.host
	t.tokens, t.spans, t.pages = t.tokens[:0], t.spans[:0], t.pages[:0]
	for i := range t.teams {
		t.teams[i] = t.teams[i][:0]
	}
	longest, records := 0, false
	for _, s := range spans {
		t.add(s, caches)
		longest, records = max(longest, s.Position+s.Tokens), records || s.State.Record.Exists()
	}
	b.Shape = BatchShape{Tokens: len(t.tokens), spans: len(t.spans), records: records, caches: caches}
	b.staged = append(b.staged[:0], bytesOf(rows)...)
	carriedAt, tokensAt, spansAt := b.stage(bytesOf(carried)), b.stage(bytesOf(t.tokens)), b.stage(bytesOf(t.spans))
	var teamsAt [len(caches)]int
	for i, teams := range t.teams {
		b.Shape.teams[i], b.Shape.segments[i] = len(teams), q.segmentsFor(len(teams)*caches[i].Heads, longest)
		b.Shape.few[i] = len(teams)*caches[i].Heads*max(1, b.Shape.segments[i]) <= q.GPU.Processors
		teamsAt[i] = b.stage(bytesOf(teams))
	}
	pagesAt := b.stage(bytesOf(t.pages)) // last, since their number is no part of the shape

	all := q.Grow(&b.buffer, len(b.staged)/4)
	Upload(q, all, b.staged)
	b.carried, b.tokens = all.Plus(carriedAt), all.Plus(tokensAt)
	b.spans, b.pages = all.Plus(spansAt), all.Plus(pagesAt)
	for i, at := range teamsAt {
		b.teams[i] = all.Plus(at)
	}
}

// segmentsFor returns 0 if some thread blocks of attention fill the GPU without one for each segment.
// Any other count is a power of two, so that a graph lasts while a sequence grows.
func (q *Queue) segmentsFor(blocks, positions int) int {
	const maxPartials = 1 << 14
	segments := 1 << bits.Len(uint(max(0, positions-1)/segmentPositions))
	if segments > 1 && blocks > 0 && blocks < 4*q.GPU.Processors && blocks*segments <= maxPartials {
		return segments
	}
	return 0
}

// stage appends a table, and returns the float at which it begins.
func (b *Batch) stage(table []byte) int {
	const tableAlignment = 16 // bytes, for the kernels' widest load
	b.staged = append(b.staged, make([]byte, -len(b.staged)&(tableAlignment-1))...)
	at := len(b.staged) / 4
	b.staged = append(b.staged, table...)
	return at
}
