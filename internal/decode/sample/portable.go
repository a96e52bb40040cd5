package sample

import "math"

// splitMix is the SplitMix64 generator, whose state is its seed.
type splitMix uint64

func (s *splitMix) next() uint64 {
	*s += 0x9e3779b97f4a7c15
	z := uint64(*s)
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

// uniform is in [0, 1).
func (s *splitMix) uniform() float64 { return float64(s.next()>>11) / (1 << 53) }

// negligible is the exponent below which a weight counts as 0. A million such weights
// together are still lost in rounding beside the likeliest token's 1.
const negligible = -52

// exp returns e^x for x ≤ 0, within 1e-9 of it. math.Exp differs between processors in
// its last bits; here the conversions forbid fused multiply-adds, so nothing does.
func exp(x float64) float64 {
	if !(x >= negligible) {
		return 0
	}
	// x = r - halvings × ln 2, with |r| ≤ ln 2 / 2.
	halvings := int(0.5 - float64(x*math.Log2E))
	r := x + float64(float64(halvings)*math.Ln2)
	// Taylor's series to r^8, in independent pairs of terms for speed.
	r2 := float64(r * r)
	r4 := float64(r2 * r2)
	low := (1 + r) + float64(r2*(1.0/2+float64(r*(1.0/6))))
	high := (1.0/24 + float64(r*(1.0/120))) + float64(r2*(1.0/720+float64(r*(1.0/5040)))) + float64(r4*(1.0/40320))
	return float64((low + float64(r4*high)) * math.Float64frombits(uint64(1023-halvings)<<52))
}
