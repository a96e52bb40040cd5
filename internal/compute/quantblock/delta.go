package quantblock

import (
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
)

// The types of a fine-tune's difference from its base. They are zq's own, and no GGUF
// tensor has them. A block is a scale, which is bits 7 to 14 of a half, and 32 codes.
const (
	Delta1 gguf.Type = 1<<16 + iota
	Delta2
)

var deltas = []*Format{newDelta(Delta1, 1, -1, 1), newDelta(Delta2, 2, -3, -1, 1, 3)}

const (
	deltaSize = 32
	// deltaShift moves the range of a half down to where differences lie.
	deltaShift   = 8
	droppedBits  = 7
	largestScale = 0xf7 // above it are the infinities
)

func newDelta(t gguf.Type, bits int, levels ...int8) *Format {
	f := &Format{
		Type:  t,
		Grid:  Grid{Size: deltaSize, Group: deltaSize, Bits: bits, Levels: levels, Shift: deltaShift},
		d:     elsewhere,
		codes: []plane{{offset: 1, bits: bits, run: deltaSize * bits / 8}},
		read:  func(src []byte, b *Block) { b.D, b.Scales[0] = uint16(src[0])<<droppedBits, 1 },
		write: func(b *Block, dst []byte) { dst[0] = uint8(b.D >> droppedBits) },
	}
	f.encode = func(x []float32, b *Block) {
		var sum float32
		for _, v := range x {
			sum += max(v, -v)
		}
		b.D = f.deltaScale(sum / deltaSize)
		for i, v := range x {
			b.Codes[i] = f.deltaCode(v, f.Step(b.D))
		}
	}
	return f
}

// deltaScale returns the best D for normal values of a mean magnitude.
func (f *Format) deltaScale(magnitude float32) uint16 {
	if f.Bits == 2 {
		magnitude *= 0.624
	}
	half := simd.ToHalf(min(magnitude/f.Unit(), simd.MaxHalf))
	return min((half+1<<(droppedBits-1))>>droppedBits, largestScale) << droppedBits
}

// deltaCode returns the nearest level's code.
func (f *Format) deltaCode(v, step float32) uint8 {
	positive := uint8(^math.Float32bits(v) >> 31)
	if f.Bits == 1 {
		return positive
	}
	outer := uint8(math.Float32bits(2*step-max(v, -v)) >> 31)
	return positive<<1 | (1 ^ outer ^ positive)
}

// deltaRounder tries some scales with the feedback on, and keeps each row's best.
type deltaRounder struct {
	*Format
	trial [deltaSize]simd.Lanes
	codes [simd.Width][deltaSize]uint8
	best  [simd.Width]Block
}

func (f *Format) isDelta() bool { return slices.Contains(deltas, f) }

func (r *deltaRounder) RoundBlock(x []simd.Lanes, m *Metric) {
	r.clip(x)
	var magnitudes, least simd.Lanes
	var total float32
	for place, weight := range m.Weights {
		total += weight
		for lane, v := range &x[place] {
			magnitudes[lane] += weight * max(v, -v)
		}
	}
	for i, factor := range []float32{1, 0.8, 1.2, 1.45} {
		var scales [simd.Width]uint16
		for lane := range scales {
			scales[lane] = r.deltaScale(factor * magnitudes[lane] / total)
		}
		for lane, loss := range r.try(x, m, &scales) {
			if i == 0 || loss < least[lane] {
				least[lane], r.best[lane].D = loss, scales[lane]
				copy(r.best[lane].Codes[:], r.codes[lane][:])
			}
		}
	}
}

func (r *deltaRounder) try(x []simd.Lanes, m *Metric, scales *[simd.Width]uint16) (losses simd.Lanes) {
	var steps simd.Lanes
	for lane, d := range scales {
		steps[lane] = r.Step(d)
	}
	copy(r.trial[:], x)
	for place, column := range m.Columns {
		errors := &r.trial[place]
		for lane, v := range errors {
			code := r.deltaCode(v, steps[lane])
			v -= steps[lane] * r.values[code]
			r.codes[lane][column], errors[lane] = code, v
			losses[lane] += m.Weights[place] * v * v
		}
		simd.Spread(r.trial[place+1:], errors, m.Spread[place*deltaSize+place+1:])
	}
	return losses
}

func (r *deltaRounder) Pack(lane int, dst []byte) { r.Format.Pack(&r.best[lane], dst) }
