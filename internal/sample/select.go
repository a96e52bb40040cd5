package sample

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

// keepBest cuts kept to the fewest likeliest candidates whose weights reach need, or
// to all if they never do, and returns the least of them. kept stays in order of id.
func (s *Sampler) keepBest(need float64) candidate {
	s.scratch = append(s.scratch[:0], s.kept...)
	last := lastNeeded(s.scratch, need)
	count := 0
	for _, c := range s.kept {
		if !last.beats(c) {
			s.kept[count] = c
			count++
		}
	}
	s.kept = s.kept[:count]
	return last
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
