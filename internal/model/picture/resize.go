package picture

import "math"

// Filter resamples with Pillow's results, since the towers were trained on those and a greedy answer can turn on
// one step of a pixel. That takes its 22-bit weights and its rounding between the two passes, which no Go library has.
type Filter struct {
	support float64
	weight  func(distance float64) float64
}

// Bicubic is Catmull-Rom's spline.
var (
	Bilinear = Filter{1, func(x float64) float64 { return 1 - x }}
	Bicubic  = Filter{2, func(x float64) float64 {
		if x < 1 {
			return (1.5*x-2.5)*x*x + 1
		}
		return (((x-5)*x+8)*x - 4) * -0.5
	}}
	Lanczos = Filter{3, func(x float64) float64 { return sinc(x) * sinc(x/3) }}
)

func sinc(x float64) float64 {
	if x == 0 {
		return 1
	}
	return math.Sin(math.Pi*x) / (math.Pi * x)
}

const weightBits = 22

// taps are the weights of some neighbouring samples.
type taps struct {
	first   int
	weights []int32
}

// taps returns those of each sample of a line that changes its length.
func (f Filter) taps(from, to int) []taps {
	scale := float64(from) / float64(to)
	widening := max(scale, 1)
	all := make([]taps, to)
	var weights []float64
	for i := range all {
		centre, sum := (float64(i)+0.5)*scale, 0.0
		all[i].first = max(0, int(centre-f.support*widening+0.5))
		weights = weights[:0]
		for at := all[i].first; at < min(from, int(centre+f.support*widening+0.5)); at++ {
			weight := f.weight(min(math.Abs(float64(at)-centre+0.5)/widening, f.support))
			weights = append(weights, weight)
			sum += weight
		}
		for _, weight := range weights {
			all[i].weights = append(all[i].weights, int32(math.Round(weight/sum*(1<<weightBits))))
		}
	}
	return all
}

func rounded(sum int32) uint8 { return clamp(int(sum+1<<(weightBits-1)) >> weightBits) }

// plane resizes one plane, whose rows are stride apart: first across, and then down.
func (f Filter) plane(samples []uint8, stride int, from, to Size) []uint8 {
	if from.Width != to.Width {
		samples, stride = across(samples, stride, from.Height, f.taps(from.Width, to.Width)), to.Width
	}
	resized, sums := make([]uint8, to.Width*to.Height), make([]int32, to.Width)
	for y, t := range f.taps(from.Height, to.Height) {
		clear(sums)
		for i, weight := range t.weights {
			if weight == 0 {
				continue
			}
			for x, sample := range samples[(t.first+i)*stride:][:len(sums)] {
				sums[x] += weight * int32(sample)
			}
		}
		for x, sum := range sums {
			resized[y*to.Width+x] = rounded(sum)
		}
	}
	return resized
}

func across(samples []uint8, stride, rows int, columns []taps) []uint8 {
	resized := make([]uint8, 0, rows*len(columns))
	for y := range rows {
		for _, t := range columns {
			var sum int32
			for i, sample := range samples[y*stride+t.first:][:len(t.weights)] {
				sum += t.weights[i] * int32(sample)
			}
			resized = append(resized, rounded(sum))
		}
	}
	return resized
}

// Resize returns the picture at another size, or itself.
func (p *Picture) Resize(size Size, f Filter) *Picture {
	if size == p.Size {
		return p
	}
	resized := &Picture{Size: size}
	for c, plane := range p.Planes {
		resized.Planes[c] = f.plane(plane, p.Width, p.Size, size)
	}
	return resized
}
