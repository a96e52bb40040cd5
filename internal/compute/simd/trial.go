package simd

// Width is the number of float32 lanes that the widest level handles at once.
const Width = 16

// Lanes holds one value for each of Width independent problems.
type Lanes [Width]float32

// Trial rounds values to the grid Step × q - Min, and measures the result. With
// r the residual and w the weight, the sums are what a least-squares refit needs.
// The assembly relies on the order of the fields.
type Trial struct {
	Step, Min Lanes
	Loss      Lanes // Σ w r²
	RQ, R     Lanes // Σ w r q, Σ w r
	QQ, Q     Lanes // Σ w q², Σ w q

	Ladder *Ladder // if not nil, the integers q, whatever low and high are
}

// Run fills in the sums for the integers q from low to high. It gives the same
// bits at every level and on every processor, for none fuses a multiply and an add.
func (t *Trial) Run(x, weights []Lanes, low, high float32) {
	weights = weights[:len(x)]
	if isNative() {
		if t.Ladder != nil {
			tryLadderVector(&x[0][0], &weights[0][0], len(x), &t.Step[0], &t.Ladder.rungs[0])
		} else {
			tryVector(&x[0][0], &weights[0][0], len(x), &t.Step[0], low, high)
		}
		return
	}
	for lane := range Width {
		step, minimum := t.Step[lane], t.Min[lane]
		inverse := Inverse(step)
		var loss, sumRQ, sumR, sumQQ, sumQ float32
		for i := range x {
			v, w := x[i][lane]+minimum, weights[i][lane]
			q := Nearest(v*inverse, low, high)
			if t.Ladder != nil {
				q, _ = t.Ladder.Nearest(v * inverse)
			}
			r := v - float32(step*q)
			wr, wq := float32(w*r), float32(w*q)
			loss += float32(wr * r)
			sumRQ += float32(wr * q)
			sumR += wr
			sumQQ += float32(wq * q)
			sumQ += wq
		}
		t.Loss[lane], t.RQ[lane], t.R[lane], t.QQ[lane], t.Q[lane] = loss, sumRQ, sumR, sumQQ, sumQ
	}
}

// Inverse returns 1 / step, or 0 for a step too small for any format to store.
func Inverse(step float32) float32 {
	if step*step < 0x1p-80 {
		return 0
	}
	return 1 / step
}

// Nearest returns the integer from low to high that is nearest to v, ties to even.
func Nearest(v, low, high float32) float32 {
	const shift = 3 << 22 // a float32 this large has no fraction bits
	if v < low {
		v = low
	}
	if v > high {
		v = high
	}
	return float32(float32(v)+shift) - shift
}
