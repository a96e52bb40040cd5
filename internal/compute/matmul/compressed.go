package matmul

// CompressedAttention asks for DeepSeek V4's attention in one block. A token sees some compressed rows, and then the
// vectors of its window. Those are gathered a segment at a time, and attended to as if they were a latent cache.
type CompressedAttention struct {
	// Queries and Out are [tokens][Heads][width], with the spans' tokens in order.
	Queries, Out []float32
	Spans        []Compressed
	Heads        int
	// These are as in Attention, and every token has a Window.
	Scale  float32
	Window int
	Sinks  []float32
	// Indexer is for caches that have one.
	Indexer Indexer
}

// sighting is what one token sees.
type sighting struct {
	*Compressed
	position int
	// There are rows so far, of which it sees the chosen ones, or all if that is nil.
	rows   int
	chosen []int32
	// vectors is how many its window has.
	vectors int
}

func (v *sighting) seenRows() int {
	if v.chosen != nil {
		return len(v.chosen)
	}
	return v.rows
}

// AttendCompressed stores the spans' rows, and fills o.Out.
func (a *Attender) AttendCompressed(o CompressedAttention) {
	a.sightings, a.gatheredSpans = a.sightings[:0], a.gatheredSpans[:0]
	for i := range o.Spans {
		s := &o.Spans[i]
		s.Cache.Reserve(s.Position + s.Tokens)
		s.Cache.lendToIndex()
		a.workers[0].storeRows(s)
		for token := range s.Tokens {
			a.sightings = append(a.sightings, s.sightingOf(token, o.Window))
		}
	}
	if o.Indexer.TopK > 0 {
		a.chooser.choose(a, o.Indexer)
	}
	for _, v := range a.sightings {
		last := Span{Cache: v.Cache, Position: v.seenRows() + v.vectors - 1, Tokens: 1}
		a.gatheredSpans = append(a.gatheredSpans, last)
	}
	a.Attend(Attention{
		Queries: o.Queries, Out: o.Out, Spans: a.gatheredSpans, Heads: 1, Group: o.Heads,
		Scale: o.Scale, Sinks: o.Sinks, sightings: a.sightings, ring: o.Window,
	})
	clear(a.gatheredSpans) // so that the pages can be freed
	for i := range a.sightings {
		a.sightings[i].Compressed = nil
	}
}

func (s *Compressed) sightingOf(token, window int) sighting {
	v := sighting{Compressed: s, position: s.Position + token, vectors: 1}
	if token < s.Unwanted {
		return v
	}
	v.vectors = min(window, v.position+1)
	if s.Cache.ratio > 0 {
		v.rows = (v.position + 1) / s.Cache.ratio
	}
	return v
}

// Chosen returns the rows that a token of the last AttendCompressed saw, in order, or nil if it saw all.
func (a *Attender) Chosen(token int) []int32 { return a.sightings[token].chosen }

// gatherSegment gives the worker one segment of what a token sees. ring is the length of the window.
func (w *segmenter) gatherSegment(v *sighting, segment, ring int) {
	c, rows, first := v.Cache, v.seenRows(), segment*segmentPositions
	count := min(segmentPositions, rows+v.vectors-first)
	w.beginGathering(c, count)
	for place := range count {
		switch i := first + place; {
		case i >= rows:
			w.gatherVector(c, place, v.vectorAt(v.position+1-v.vectors+i-rows, ring))
		case v.chosen != nil:
			w.gatherRow(c, place, int(v.chosen[i]))
		case i == rows-1 && c.ratio > PagePositions: // the pages do not have all of it yet
			w.gatherVector(c, place, v.freshRow(i))
		default:
			w.gatherRow(c, place, i)
		}
	}
}
