package matmul

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// Indexer chooses the TopK rows that a token sees. A row's score is the sum over the Heads of a weight times the
// positive part of a query's product with the row's key. Of equal scores the earlier row wins.
type Indexer struct {
	// Queries are [tokens][Heads][width], and Weights [tokens][Heads].
	Queries, Weights []float32
	Heads, TopK      int
}

// maxScores bounds how many are held at once, unless a single token has more.
const maxScores = 1 << 20

// chooser is an Attender's buffers for an Indexer.
type chooser struct {
	Indexer
	attender *Attender
	// The tokens whose scores are held, and a task for each segment of their rows.
	tokens   []scoredToken
	segments []crewSegment
	scores   []float32
	chosen   []int32
}

type scoredToken struct{ token, scoresAt int }

// choose sets the choice of each sighting that has more rows than it may see.
func (c *chooser) choose(a *Attender, indexer Indexer) {
	c.Indexer, c.attender = indexer, a
	size := 0
	for _, v := range a.sightings {
		if v.rows > c.TopK {
			size += c.TopK
		}
	}
	c.chosen = grow(c.chosen, size)
	rest, held := c.chosen, 0
	for token := range a.sightings {
		v := &a.sightings[token]
		if v.rows <= c.TopK {
			continue
		}
		v.chosen, rest = rest[:c.TopK], rest[c.TopK:]
		segments := ceilDivide(v.rows, segmentPositions)
		for segment := range segments {
			c.segments = append(c.segments, crewSegment{len(c.tokens), segment})
		}
		c.tokens = append(c.tokens, scoredToken{token, held})
		held += segments * segmentPositions
		if held >= maxScores {
			c.finish(held)
			held = 0
		}
	}
	c.finish(held)
	c.Indexer = Indexer{}
}

// finish chooses for the tokens so far, which have some scores in all.
func (c *chooser) finish(scores int) {
	if cap(c.scores) < scores {
		c.scores = grow(c.scores, 2*scores)
	}
	c.attender.pool.Do(len(c.segments), (*scoring)(c))
	c.attender.pool.Do(len(c.tokens), (*ranking)(c))
	c.tokens, c.segments = c.tokens[:0], c.segments[:0]
}

// scoring is the round in which a task scores a segment of one token's rows.
type scoring chooser

func (c *scoring) Task(worker, index int) {
	w, scored, segment := &c.attender.workers[worker], c.tokens[c.segments[index].crew], c.segments[index].segment
	v, first := &c.attender.sightings[scored.token], segment*segmentPositions
	cache, count := v.Cache.index, min(segmentPositions, v.rows-first)
	w.beginGathering(cache, count)
	for place := range count {
		w.gatherRow(cache, place, first+place)
	}
	w.transposeKeys(cache, 0, 0, 0, count)

	totals := c.scores[scored.scoresAt+first:][:ceilDivide(count, panel.Rows)*panel.Rows]
	clear(totals)
	w.span = Span{Cache: cache, Position: count - 1, Tokens: 1}
	o := Attention{Queries: c.Queries, Heads: 1, Group: c.Heads}
	for t := (team{span: &w.span, token: scored.token}); t.first < c.Heads; t.first += t.count {
		t.keys, t.values = cache.tilesFor(c.Heads - t.first)
		t.count = min(t.keys.tokens, c.Heads-t.first)
		w.takeQueries(&o, &t)
		w.score(&t, 0, 0, len(totals)/panel.Rows)
		for block := range len(totals) / panel.Rows {
			for query, weight := range c.Weights[scored.token*c.Heads+t.first:][:t.count] {
				addPositive(totals[block*panel.Rows:], w.scores[(block*t.keys.tokens+query)*panel.Rows:], weight)
			}
		}
	}
	w.span = Span{}
}

// addPositive adds to a run of sums the positive parts of x, times a weight. It has no branch to guess wrong.
func addPositive(sums, x []float32, weight float32) {
	to := (*[panel.Rows]float32)(sums)
	for i, bits := range (*[panel.Rows]int32)(view[int32](x)) {
		to[i] += weight * math.Float32frombits(uint32(bits&^(bits>>31)))
	}
}

// ranking is the round in which a task finds one token's best rows.
type ranking chooser

// Task keeps the candidates that beat the worst of the best so far, and weeds them whenever they have doubled.
func (c *ranking) Task(worker, index int) {
	w, v := &c.attender.workers[worker], &c.attender.sightings[c.tokens[index].token]
	best, least := w.ranks[:0], uint64(0)
	for row, score := range c.scores[c.tokens[index].scoresAt:][:v.rows] {
		if rank := rankOf(score, row); rank > least {
			best = append(best, rank)
		}
		if len(best) == 2*c.TopK || row == v.rows-1 {
			slices.Sort(best)
			best = append(best[:0], best[len(best)-c.TopK:]...)
			least = best[0]
		}
	}
	for i, rank := range best {
		v.chosen[i] = int32(^uint32(rank))
	}
	slices.Sort(v.chosen)
	w.ranks = best
}

// rankOf returns a number that rises with the score, and among equal scores falls with the row.
func rankOf(score float32, row int) uint64 {
	bits := math.Float32bits(score)
	bits ^= uint32(int32(bits)>>31) | 1<<31
	return uint64(bits)<<32 | uint64(^uint32(row))
}
