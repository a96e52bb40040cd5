package sample

import (
	"cmp"
	"slices"
)

// candidate is a token that may still be drawn. What weight measures depends on the step.
type candidate struct {
	logit  float32
	id     int32
	weight float64
}

// beats is a strict total order, the likelier first.
func (c candidate) beats(other candidate) bool {
	return c.logit > other.logit || c.logit == other.logit && c.id < other.id
}

// find looks for a token among candidates that are in order of id.
func find(candidates []candidate, token int32) (at int, found bool) {
	return slices.BinarySearchFunc(candidates, token, func(c candidate, id int32) int { return cmp.Compare(c.id, id) })
}

// list makes sure that the candidates are in kept.
func (s *Sampler) list() {
	if s.dense != nil {
		s.keepTopK(len(s.dense))
	}
}

// listNear is list without the candidates whose logits lie more than some distance under the highest.
func (s *Sampler) listNear(distance float64) {
	highest := Banned
	for _, logit := range s.dense {
		if logit > highest {
			highest = logit
		}
	}
	floor := float64(highest) - distance
	s.kept = s.kept[:0]
	for id, logit := range s.dense {
		if float64(logit) >= floor && logit != Banned {
			s.kept = append(s.kept, candidate{logit: logit, id: int32(id)})
		}
	}
	s.dense = nil
}

// keepTopK keeps the k likeliest candidates. While they are dense it cuts back to k each time that about
// twice as many have gathered, so most tokens cost one comparison.
func (s *Sampler) keepTopK(k int) {
	if s.dense != nil {
		room, bar := 2*min(k, len(s.dense))+32, Banned
		s.kept = s.kept[:0]
		for id, logit := range s.dense {
			if logit <= bar {
				continue
			}
			s.kept = append(s.kept, candidate{logit: logit, id: int32(id)})
			if len(s.kept) == room {
				bar = s.cutTo(k).logit
			}
		}
		s.dense = nil
	}
	if len(s.kept) > k {
		s.cutTo(k)
	}
}

// cutTo keeps so many candidates, and returns the least likely of them.
func (s *Sampler) cutTo(count int) candidate {
	last := s.ranked(count)
	s.kept = slices.DeleteFunc(s.kept, last.beats)
	return last
}

// ranked returns the candidate of some rank, from 1, or the last if there are fewer.
func (s *Sampler) ranked(rank int) candidate {
	s.scratch = append(s.scratch[:0], s.kept...)
	return lastOf(s.scratch, rank)
}

func (s *Sampler) highest() float32 {
	highest := Banned
	for _, c := range s.kept {
		if c.logit > highest {
			highest = c.logit
		}
	}
	return highest
}

// weigh gives each candidate its probability relative to the likeliest, and returns their sum.
func (s *Sampler) weigh() (total float64) {
	s.list()
	highest := float64(s.highest())
	for i, c := range s.kept {
		s.kept[i].weight = exp((float64(c.logit) - highest) / s.scale)
		total += s.kept[i].weight
	}
	return total
}

// normalize gives each candidate its probability.
func (s *Sampler) normalize() {
	share := 1 / s.weigh()
	for i := range s.kept {
		s.kept[i].weight = float64(s.kept[i].weight * share)
	}
}

// lastOf returns the least of the best count in a pool, which it spoils.
func lastOf(pool []candidate, count int) candidate {
	for i := range pool {
		pool[i].weight = 1
	}
	return lastNeeded(pool, float64(count))
}

// lastNeeded returns the candidate at which the weights, added from the likeliest
// down, reach need, which is above 0. It is a quickselect by weight: linear on
// average, and it reorders pool.
func lastNeeded(pool []candidate, need float64) candidate {
	var pivots splitMix // scattered, since logits often fall with the id
	for {
		end := len(pool) - 1
		at := pivots.next() % uint64(len(pool))
		pivot := pool[at]
		pool[at] = pool[end]
		better, weight := 0, 0.0
		for i, c := range pool[:end] {
			if c.beats(pivot) {
				pool[i], pool[better] = pool[better], c
				better++
				weight += c.weight
			}
		}
		switch {
		case weight >= need:
			pool = pool[:better]
		case weight+pivot.weight >= need || better == end:
			return pivot
		default:
			pool, need = pool[better:end], need-(weight+pivot.weight)
		}
	}
}
