package matmul

import (
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// Span is consecutive tokens of one sequence, whose keys and values its cache has.
type Span struct {
	Cache            *Cache
	Position, Tokens int // the position is the first token's
	// Together lets each token see to the span's end, whatever its window.
	Together bool
}

// Attention asks for attention in one block of a model.
type Attention struct {
	// Queries and Out are [tokens][Heads][Group][width of a key or a value], with the spans' tokens in order.
	Queries, Out []float32
	Spans        []Span
	// Group query heads share each of the caches' Heads.
	Heads, Group int
	// Scale multiplies the scores.
	Scale float32
	// A token sees itself and those before it: no more than Window, unless that is 0.
	// With Bidirectional it sees as far into the rest of its span.
	Window        int
	Bidirectional bool
	// Sinks, if not nil, has a further score for each query head. It is not scaled, and has no value.
	Sinks []float32

	// In compressed attention each token is a span, whose positions are those of its sighting.
	sightings []sighting
	ring      int
}

// Attender computes attention on a pool, a segment of positions at a time, so its
// buffers do not grow with the context. Only one goroutine at a time may use it.
type Attender struct {
	pool    *parallel.Pool
	workers []segmenter

	// The current call.
	Attention
	teams []team
	crews [][]team // those that share the transposed keys of a latent cache, and else each on its own
	// With too few crews for the threads, each of their segments is a task.
	segments []crewSegment
	partials []float32

	// These are for compressed attention.
	sightings     []sighting
	gatheredSpans []Span
	chooser       chooser
}

// team is the queries that go through one head's keys and values together. A span's
// queries for a head are numbered as [token][member of the group].
type team struct {
	span         *Span
	token        int // the span's first, among all
	head         int
	first, count int // of the queries
	keys, values tile
	partialsAt   int // in Attender.partials, for its first segment
}

type crewSegment struct{ crew, segment int }

// crewQueries is the most in a crew. With so many, transposing the keys is a small part of the work.
const crewQueries = 128

// NewAttender returns an Attender that runs on pool.
func NewAttender(pool *parallel.Pool) *Attender {
	return &Attender{pool: pool, workers: make([]segmenter, pool.Threads())}
}

// Attend fills o.Out. The spans' caches must be of one type and width.
func (a *Attender) Attend(o Attention) {
	a.Attention = o
	a.formTeams()
	a.formCrews()
	if threads := a.pool.Threads(); threads > 1 && len(a.crews) < 4*threads && a.split() {
		a.pool.Do(len(a.segments), (*segmenting)(a))
		a.pool.Do(len(a.teams), (*merging)(a))
	} else {
		a.pool.Do(len(a.crews), (*attending)(a))
	}
	a.Attention = Attention{}
}

func (a *Attender) formTeams() {
	a.teams = a.teams[:0]
	token := 0
	for i := range a.Spans {
		span := &a.Spans[i]
		queries := span.Tokens * a.Group
		for head := range a.Heads {
			for first := 0; first < queries; {
				t := team{span: span, token: token, head: head, first: first}
				t.keys, t.values = span.Cache.tilesFor(queries - first)
				t.count = min(t.keys.tokens, queries-first)
				a.teams, first = append(a.teams, t), first+t.count
			}
		}
		token += span.Tokens
	}
}

// formCrews keeps them small enough to give each thread a segment.
func (a *Attender) formCrews() {
	a.crews = a.crews[:0]
	work := 0
	for i := range a.teams {
		first, end := a.segmentsOf(&a.teams[i])
		work += a.teams[i].count * (end - first)
	}
	most := min(crewQueries, work/a.pool.Threads())
	for rest := a.teams; len(rest) > 0; {
		first, size := &rest[0], 1
		for first.span.Cache.latent && size < len(rest) && rest[size].first-first.first < most &&
			rest[size].span == first.span && rest[size].head == first.head {
			size++
		}
		a.crews, rest = append(a.crews, rest[:size]), rest[size:]
	}
}

// tilesFor returns the smallest tiles, of one size, that hold the queries, or else the largest.
func (c *Cache) tilesFor(queries int) (keys, values tile) {
	for _, k := range c.keys.kernels().tiles {
		for _, v := range c.values.kernels().tiles {
			if k.tokens == v.tokens && keys.tokens < queries {
				keys, values = k, v
			}
		}
	}
	return keys, values
}

// split lists the crews' segments, and reports whether there are more than crews.
func (a *Attender) split() bool {
	a.segments = a.segments[:0]
	for i, crew := range a.crews {
		for segment, end := a.segmentsOfAll(crew); segment < end; segment++ {
			a.segments = append(a.segments, crewSegment{i, segment})
		}
	}
	if len(a.segments) == len(a.crews) {
		return false
	}
	floats := 0
	for i := range a.teams {
		t := &a.teams[i]
		first, end := a.segmentsOf(t)
		t.partialsAt = floats
		floats += (end - first) * t.partialFloats()
	}
	if cap(a.partials) < floats {
		a.partials = grow(a.partials, 2*floats)
	}
	return true
}

// sight returns the first position that a team's query sees, and the one after the last.
func (o *Attention) sight(t *team, query int) (first, end int) {
	position := t.span.Position + (t.first+query)/o.Group
	first, end = Sight(position, t.span.Position+t.span.Tokens, o.Window, o.Bidirectional)
	if t.span.Together {
		end = t.span.Position + t.span.Tokens
	}
	return first, end
}

// Sight returns the first of some positions that one of them sees, and the one after the last.
func Sight(position, positions, window int, bidirectional bool) (first, end int) {
	end = min(position+1, positions)
	if window > 0 {
		first = max(0, end-window)
	}
	switch {
	case bidirectional && window > 0:
		end = min(position+window, positions)
	case bidirectional:
		end = positions
	}
	return first, end
}

// segmentsOf returns the range of segments that some query of a team sees.
func (o *Attention) segmentsOf(t *team) (first, end int) {
	first, _ = o.sight(t, 0)
	_, end = o.sight(t, t.count-1)
	return first / segmentPositions, ceilDivide(end, segmentPositions)
}

// segmentsOfAll is segmentsOf for a crew.
func (o *Attention) segmentsOfAll(crew []team) (first, end int) {
	first, _ = o.segmentsOf(&crew[0])
	_, end = o.segmentsOf(&crew[len(crew)-1])
	return first, end
}

// vector returns the part of Queries or Out that belongs to a team's query.
func (o *Attention) vector(all []float32, v vector, t *team, query int) []float32 {
	token, member := t.token+(t.first+query)/o.Group, (t.first+query)%o.Group
	return all[((token*o.Heads+t.head)*o.Group+member)*v.width:][:v.width]
}

func (t *team) partialFloats() int { return t.values.tokens * t.partialStride() }

func (t *team) partialStride() int { return t.span.Cache.value.units*panel.Unit + partialTail }

func (a *Attender) stored(t *team, segment int) partials {
	first, _ := a.segmentsOf(t)
	return partials{a.partials[t.partialsAt+(segment-first)*t.partialFloats():][:t.partialFloats()], t.partialStride()}
}

// takeKeys comes before a crew attends to a segment.
func (w *segmenter) takeKeys(o *Attention, crew []team, segment int) {
	t, last := &crew[0], &crew[len(crew)-1]
	if t.span.Cache.gathered {
		w.gatherSegment(&o.sightings[t.token], segment, o.ring)
	}
	if t.span.Cache.latent {
		first, _ := o.sight(t, 0)
		_, end := o.sight(last, last.count-1)
		w.transposeKeys(t.span.Cache, t.head, segment, first, end)
	}
}

// sumsOf returns the running total of a crew's team. After the last is room for one segment's share.
func (w *segmenter) sumsOf(crew []team, index int) partials {
	size := crew[0].partialFloats() // the largest
	return partials{w.sums[index*size:][:size], crew[0].partialStride()}
}

// attending is the round in which a task is all of a crew's work.
type attending Attender

func (a *attending) Task(worker, index int) {
	w, crew := &a.workers[worker], a.crews[index]
	w.sums = grow(w.sums, (len(crew)+1)*crew[0].partialFloats())
	next := w.sumsOf(crew, len(crew))
	for segment, last := a.segmentsOfAll(crew); segment < last; segment++ {
		w.takeKeys(&a.Attention, crew, segment)
		for i := range crew {
			t, total := &crew[i], w.sumsOf(crew, i)
			switch first, end := a.segmentsOf(t); {
			case segment == first:
				w.takeQueries(&a.Attention, t)
				w.attend(&a.Attention, t, segment, total)
			case segment > first && segment < end:
				if len(crew) > 1 {
					w.takeQueries(&a.Attention, t)
				}
				w.attend(&a.Attention, t, segment, next)
				total.merge(next, t.count, a.Scale)
			}
		}
	}
	for i := range crew {
		w.sumsOf(crew, i).finish(&a.Attention, &crew[i])
	}
}

// segmenting and merging are the same steps, in two rounds.
type (
	segmenting Attender
	merging    Attender
)

func (a *segmenting) Task(worker, index int) {
	w, crew, segment := &a.workers[worker], a.crews[a.segments[index].crew], a.segments[index].segment
	w.takeKeys(&a.Attention, crew, segment)
	for i := range crew {
		t := &crew[i]
		if first, end := a.segmentsOf(t); segment >= first && segment < end {
			w.takeQueries(&a.Attention, t)
			w.attend(&a.Attention, t, segment, (*Attender)(a).stored(t, segment))
		}
	}
}

func (a *merging) Task(_, index int) {
	t := &a.teams[index]
	first, end := a.segmentsOf(t)
	total := (*Attender)(a).stored(t, first)
	for segment := first + 1; segment < end; segment++ {
		total.merge((*Attender)(a).stored(t, segment), t.count, a.Scale)
	}
	total.finish(&a.Attention, t)
}
