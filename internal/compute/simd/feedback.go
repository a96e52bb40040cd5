package simd

// Unlike Trial.Run, the kernels here may fuse, so their bits depend on the level.

// Feed rounds two or more columns in turn, and passes each one's error on to the
// later ones: x[i] -= error of j × spread[j×stride+i]. It leaves each column as it
// was when it was rounded, and sets Loss, alone of the sums, to Σ weights × error².
func (t *Trial) Feed(x []Lanes, weights, spread []float32, stride int, low, high float32) {
	weights, spread = weights[:len(x)], spread[:(len(x)-1)*stride+len(x)]
	if isNative() {
		_ = x[1]
		if t.Ladder != nil {
			feedLadderVector(&x[0][0], len(x), &weights[0], &spread[0], stride, &t.Step[0], &t.Ladder.rungs[0])
		} else {
			feedVector(&x[0][0], len(x), &weights[0], &spread[0], stride, &t.Step[0], low, high)
		}
		return
	}
	var inverse, errors Lanes
	for lane, step := range t.Step {
		inverse[lane], t.Loss[lane] = Inverse(step), 0
	}
	for j := range x {
		for lane := range Width {
			v := x[j][lane] + t.Min[lane]
			q := Nearest(v*inverse[lane], low, high)
			if t.Ladder != nil {
				q, _ = t.Ladder.Nearest(v * inverse[lane])
			}
			errors[lane] = v - t.Step[lane]*q
			t.Loss[lane] += weights[j] * errors[lane] * errors[lane]
		}
		Spread(x[j+1:], &errors, spread[j*stride+j+1:])
	}
}

// Settle is Feed for a cell whose integers are chosen already: the first Cell
// columns of x become step × q. It replaces each with its error, passes those on
// to all of x, and adds Σ weights × error² to loss.
func Settle(x []Lanes, q *[Cell]Lanes, step *Lanes, weights, spread []float32, stride int, loss *Lanes) {
	_, weights, spread = x[Cell-1], weights[:Cell], spread[:(Cell-1)*stride+len(x)]
	if isNative() {
		settleVector(&x[0][0], len(x), &q[0][0], &step[0], &weights[0], &spread[0], stride, &loss[0])
		return
	}
	for j, w := range weights {
		for lane := range Width {
			x[j][lane] -= step[lane] * q[j][lane]
			loss[lane] += w * x[j][lane] * x[j][lane]
		}
		Spread(x[j+1:], &x[j], spread[j*stride+j+1:])
	}
}

// Spread subtracts errors × factors[i] from each x[i].
func Spread(x []Lanes, errors *Lanes, factors []float32) {
	factors = factors[:len(x)]
	if isNative() && len(x) > 0 {
		spreadVector(&x[0][0], len(x), &errors[0], &factors[0])
		return
	}
	for i, factor := range factors {
		for lane, e := range errors {
			x[i][lane] -= e * factor
		}
	}
}

// productDepth is how much of both factors of a product stays in the first cache.
const productDepth = 128 * RunWidth

// AddProduct adds factor × aᵀb to out. Rows are RunWidth floats: out has RunWidth
// of them, and a and b the same number as each other.
func AddProduct(out, a, b []float32, factor float32) {
	out = out[:RunWidth*RunWidth]
	for first := 0; first < len(a); first += productDepth {
		end := min(len(a), first+productDepth)
		a, b := a[first:end], b[first:end]
		if isNative() {
			addProductVector(&out[0], &a[0], &b[0], len(a)/RunWidth, factor)
			continue
		}
		for i := range RunWidth {
			for j := 0; j < RunWidth; j += 4 {
				var s0, s1, s2, s3 float32
				for row := 0; row < len(a); row += RunWidth {
					v, four := a[row+i], b[row+j:][:4]
					s0, s1, s2, s3 = s0+v*four[0], s1+v*four[1], s2+v*four[2], s3+v*four[3]
				}
				sums := out[i*RunWidth+j:][:4]
				sums[0], sums[1] = sums[0]+factor*s0, sums[1]+factor*s1
				sums[2], sums[3] = sums[2]+factor*s2, sums[3]+factor*s3
			}
		}
	}
}
