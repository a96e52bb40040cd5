package simd

// Ladder is sixteen unevenly spaced integers, which a Trial can round to in place
// of a range. The assembly relies on the order of the first two fields.
type Ladder struct {
	rungs, bounds [16]float32 // a value above bounds[i] is nearer to rungs[i] than to the one before
	byHalves      [512]uint8  // the rung for values up to (index - 256) / 2
}

// NewLadder takes the integers in rising order.
func NewLadder(rungs []int8) *Ladder {
	l := new(Ladder)
	for i := range l.rungs {
		l.rungs[i] = float32(rungs[i])
		if i > 0 {
			twice := int(rungs[i-1]) + int(rungs[i])
			l.bounds[i] = float32(twice) / 2
			for above := 257 + twice; above < len(l.byHalves); above++ {
				l.byHalves[above] = uint8(i)
			}
		}
	}
	return l
}

// Nearest returns the integer nearest to v and its index. A tie goes down.
func (l *Ladder) Nearest(v float32) (rung float32, index uint8) {
	if !(v > -128) {
		v = -128
	}
	if v > 127 {
		v = 127
	}
	halves := int32(2 * v)
	if float32(halves) < 2*v {
		halves++
	}
	index = l.byHalves[(halves+256)&511]
	return l.rungs[index&15], index
}
