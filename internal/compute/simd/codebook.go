package simd

import "math"

// Like Trial.Run, the kernels here give the same bits at every level and on every
// processor.

// Cell is the number of columns that share a parity of signs.
const Cell = 8

// Codebook is a set of vectors, laid out for Search. A vector is a digit for each
// column: eight digits below 3, or four below 8.
//
// The loss is a sum over columns, so a search tabulates it for every first half
// and every second half of a vector. An entry then costs one comparison.
type Codebook struct {
	columns, base int
	// A run is the entries that share a second half: a number of fours, that half,
	// and so many fours of first halves. A half is a byte offset in its table.
	runs  []uint16
	count int // of runs
}

const (
	lanesBytes = 4 * Width
	// A first half's number takes the place of the last bits of its loss.
	halfMask = 127
)

// NewCodebook takes each entry as a number whose lowest digit is the first
// column's, in rising order from 0.
func NewCodebook(columns int, entries []int) *Codebook {
	c, halves := &Codebook{columns: columns, base: 3}, 81
	if columns == 4 {
		c.base, halves = 8, 64
	}
	for len(entries) > 0 {
		second, length := entries[0]/halves, 0
		for length < len(entries) && entries[length]/halves == second {
			length++
		}
		fours := (length + 3) / 4
		c.runs = append(c.runs, uint16(fours), uint16(second*lanesBytes))
		for i := range 4 * fours {
			c.runs = append(c.runs, uint16(entries[min(i, length-1)]%halves*lanesBytes))
		}
		entries = entries[length:]
		c.count++
	}
	return c
}

// Search is one thread's working memory. The assembly relies on its layout.
type Search struct {
	quarters [4][9]Lanes
	halves   [2][81]Lanes
}

// Target is a cell to be rounded to Step × Signs × Levels[digit].
type Target struct {
	X, Weights, Signs *[Cell]Lanes
	Step              *Lanes
	Levels            *[8]float32
}

// Nearest finds the entries of least weighted error. It sets q to their signed
// levels, and adds Trial's Loss, RQ and QQ to sums.
func (s *Search) Nearest(c *Codebook, t *Target, q *[Cell]Lanes, sums *[3]Lanes) {
	for at := 0; at < Cell; at += c.columns {
		x, weights, signs := &t.X[at][0], &t.Weights[at][0], &t.Signs[at][0]
		switch {
		case !isNative():
			s.tabulate(c, t, at)
			first, second := s.scan(c)
			c.expand(t, at, &first, q, sums)
			c.expand(t, at+c.columns/2, &second, q, sums)
		case c.columns == 8:
			nearestOfEightVector(x, weights, signs, &t.Step[0], &t.Levels[0], &c.runs[0], c.count,
				&s.quarters[0][0][0], &q[at][0], &sums[0][0])
		default:
			nearestOfFourVector(x, weights, signs, &t.Step[0], &t.Levels[0], &c.runs[0], c.count,
				&s.quarters[0][0][0], &q[at][0], &sums[0][0])
		}
	}
}

// losses gives one column's loss at each level, less the least of them. Without
// that, a column of huge weight would leave no bits for the others.
func (t *Target) losses(column int, dst []Lanes) {
	for lane := range Width {
		step, least := float32(t.Step[lane]*t.Signs[column][lane]), float32(math.MaxFloat32)
		for digit := range dst {
			r := t.X[column][lane] - float32(step*t.Levels[digit])
			loss := float32(float32(r*r) * t.Weights[column][lane])
			dst[digit][lane], least = loss, min(least, loss)
		}
		for digit := range dst {
			dst[digit][lane] -= least
		}
	}
}

func outerSum(dst, low, high []Lanes) {
	for i := range high {
		for j := range low {
			sum, a, b := &dst[i*len(low)+j], &low[j], &high[i]
			for lane := range Width {
				sum[lane] = a[lane] + b[lane]
			}
		}
	}
}

func (s *Search) tabulate(c *Codebook, t *Target, at int) {
	size := 8
	for i := range s.quarters {
		if c.columns == 4 {
			t.losses(at+i, s.quarters[i][:size])
			continue
		}
		var low, high [3]Lanes
		t.losses(at+2*i, low[:])
		t.losses(at+2*i+1, high[:])
		outerSum(s.quarters[i][:], low[:], high[:])
		size = 9
	}
	for i := range s.halves {
		outerSum(s.halves[i][:], s.quarters[2*i][:size], s.quarters[2*i+1][:size])
	}
	for number := range size * size {
		for lane, loss := range &s.halves[0][number] {
			s.halves[0][number][lane] = math.Float32frombits(math.Float32bits(loss)&^halfMask | uint32(number))
		}
	}
}

// scan returns the numbers of the best entry's halves.
func (s *Search) scan(c *Codebook) (first, second [Width]int32) {
	var best Lanes
	for lane := range best {
		best[lane] = math.MaxFloat32
	}
	bits := func(v float32) int32 { return int32(math.Float32bits(v)) } // which keep the order of losses
	table := &s.halves[0]
	for runs := c.runs; len(runs) > 0; runs = runs[2+4*runs[0]:] {
		var least [Width]int32
		for lane := range least {
			least[lane] = math.MaxInt32
		}
		for four := runs[2:][:4*runs[0]]; len(four) >= 4; four = four[4:] {
			a, b := &table[four[0]/lanesBytes], &table[four[1]/lanesBytes]
			c, d := &table[four[2]/lanesBytes], &table[four[3]/lanesBytes]
			for lane := range Width {
				least[lane] = min(least[lane], min(bits(a[lane]), bits(b[lane])), min(bits(c[lane]), bits(d[lane])))
			}
		}
		number := int32(runs[1] / lanesBytes)
		for lane, loss := range &s.halves[1][number] {
			loss += math.Float32frombits(uint32(least[lane]))
			if loss < best[lane] {
				best[lane], first[lane], second[lane] = loss, least[lane]&halfMask, number
			}
		}
	}
	return first, second
}

func (c *Codebook) expand(t *Target, at int, numbers *[Width]int32, q *[Cell]Lanes, sums *[3]Lanes) {
	for lane, number := range numbers {
		for column := at; column < at+c.columns/2; column++ {
			level, w := float32(t.Levels[number%int32(c.base)]*t.Signs[column][lane]), t.Weights[column][lane]
			r := t.X[column][lane] - float32(t.Step[lane]*level)
			wr := float32(w * r)
			sums[0][lane] += float32(wr * r)
			sums[1][lane] += float32(wr * level)
			sums[2][lane] += float32(float32(w*level) * level)
			q[column][lane], number = level, number/int32(c.base)
		}
	}
}

// Signs sets signs to ±1 as x is. With even, a lane that has an odd number of
// negative values gets the wrong sign where weight × magnitude is least.
func Signs(signs, x, weights *[Cell]Lanes, even bool) {
	const signBit, one = 1 << 31, 0x3f800000
	var flip uint32
	if even {
		flip = signBit
	}
	if isNative() {
		signsVector(&signs[0][0], &x[0][0], &weights[0][0], math.Float32frombits(flip))
		return
	}
	for lane := range Width {
		var parity uint32
		cheapest := uint32(math.MaxUint32) // a cost, with its column in the last bits
		for column := range x {
			bits := math.Float32bits(x[column][lane])
			cost := math.Float32bits(x[column][lane]*weights[column][lane]) &^ (signBit | (Cell - 1))
			parity, cheapest = parity^bits, min(cheapest, cost|uint32(column))
			signs[column][lane] = math.Float32frombits(bits&signBit | one)
		}
		if parity&flip != 0 {
			signs[cheapest%Cell][lane] *= -1
		}
	}
}

// KeepBetter copies other to best in the lanes where its first element is less.
func KeepBetter(best, other []Lanes) {
	other = other[:len(best)]
	if loss := &best[0]; isNative() {
		keepBetterVector(&loss[0], &other[0][0], len(best))
		return
	}
	for lane := range Width {
		if other[0][lane] < best[0][lane] {
			for i := range best {
				best[i][lane] = other[i][lane]
			}
		}
	}
}
