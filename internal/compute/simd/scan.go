package simd

// ScanStrip is the number of columns in a strip of a scan's state. The columns do not depend on each other,
// and a strip stays in the first cache while a run of tokens passes.
const ScanStrip = 32

// ScanSize returns the floats in a state of some rows and columns, which is [strips][rows][ScanStrip].
func ScanSize(rows, columns int) int { return (columns + ScanStrip - 1) / ScanStrip * ScanStrip * rows }

// ScanFactors are one token's scalars in Scan.
type ScanFactors struct{ Decay, Rate, Erase, Gain, Skip float32 }

// Scan takes one strip of a state S past a token. It has a row for each number of the key.
//
//	next = Decay × S + key × (Rate × value - Erase × Sᵀ × key)ᵀ
//	out = Gain × nextᵀ × query + Skip × value
//
// next may be state. value has at most ScanStrip numbers, and out as many.
func Scan(out, next, state, query, key, value []float32, f ScanFactors) {
	rows := len(key)
	out, query = out[:len(value)], query[:rows]
	next, state = next[:rows*ScanStrip], state[:rows*ScanStrip]
	if len(value) < ScanStrip {
		var wideOut, wideValue [ScanStrip]float32
		copy(wideValue[:], value)
		Scan(wideOut[:], next, state, query, key, wideValue[:], f)
		copy(out, wideOut[:])
		return
	}
	factors := [...]float32{f.Decay, f.Rate, f.Erase, f.Gain, f.Skip}
	switch {
	case current == Go || rows%2 != 0:
		scanPlain(out, next, state, query, key, value, f)
	case f.Erase == 0:
		scanVector(&out[0], &next[0], &state[0], &query[0], &key[0], &value[0], &factors[0], rows)
	default:
		scanDeltaVector(&out[0], &next[0], &state[0], &query[0], &key[0], &value[0], &factors[0], rows)
	}
}

func scanPlain(out, next, state, query, key, value []float32, f ScanFactors) {
	var held, change, sum [ScanStrip]float32
	for row := 0; row < len(key) && f.Erase != 0; row++ {
		for i, v := range state[row*ScanStrip:][:ScanStrip] {
			held[i] += key[row] * v
		}
	}
	for i := range change {
		change[i] = f.Rate*value[i] - f.Erase*held[i]
	}
	for row, k := range key {
		to, q := next[row*ScanStrip:][:ScanStrip], query[row]
		for i, v := range state[row*ScanStrip:][:ScanStrip] {
			to[i] = f.Decay*v + k*change[i]
			sum[i] += q * to[i]
		}
	}
	for i, v := range sum {
		out[i] = f.Gain*v + f.Skip*value[i]
	}
}
