package matmul

import (
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/simd"
)

type workerBuffers struct {
	packBuffers
	row          []float32 // one token's input, normalized
	panels       []byte    // those of a mapped matrix
	band, factor []float32 // [tokens][bandRows]
}

// A band of panels is multiplied into a thread's own buffer, and finished from there.
// Float inputs are too large for a cache, so its panels share each reading of them,
// over few enough columns that the band stays in the second cache.
const (
	bandPanels = 4
	bandRows   = bandPanels * panel.Rows
	bandBlocks = 1024 / panel.Unit
	// Products of int16 values are so fast that their band must be smaller.
	int16BandBlocks = bandBlocks / 4
)

// multiplying is the round that takes the products' panels, one product after another.
type multiplying Multiplier

func (m *multiplying) Task(worker, index int) {
	first, end := index*m.taskPanels, (index+1)*m.taskPanels
	for i := 0; i < len(m.jobs) && end > 0; i++ {
		p := &m.jobs[i]
		count := p.Matrix.panels()
		for band := max(first, 0); band < min(end, count); band += bandPanels {
			(*Multiplier)(m).band(&m.workers[worker], p, band, min(end, count, band+bandPanels))
		}
		first, end = first-count, end-count
	}
}

// band computes and finishes the outputs of some panels.
func (m *Multiplier) band(w *workerBuffers, p *job, first, end int) {
	w.band = w.multiply(w.band, p.Matrix, first, end, &m.inputs[p.input], m.ahead)
	if p.Factor != nil {
		w.factor = w.multiply(w.factor, p.Factor, first, end, &m.inputs[p.factorInput], m.ahead)
	}
	row := first * panel.Rows
	rows := min(end*panel.Rows, p.Matrix.Rows) - row
	for token := range p.tokens {
		p.finish(w.band[token*bandRows:][:rows], w.factor, token*bandRows, token, row)
	}
}

func (p *Product) scales() bool { return p.Scale != 0 && p.Scale != 1 }

// finish takes a token's results, from one row on, through the optional steps and into Out.
func (p *Product) finish(result, factors []float32, factorsAt, token, row int) {
	if p.Bias != nil {
		simd.Add(result, p.Bias[row:])
	}
	if p.Activation != nil {
		p.Activation(result)
	}
	if p.Factor != nil {
		factor := factors[factorsAt:][:len(result)]
		if p.FactorBias != nil {
			simd.Add(factor, p.FactorBias[row:])
		}
		simd.Multiply(result, factor)
	}
	if p.scales() {
		simd.Affine(result, result, 0, p.Scale)
	}
	out := p.Out[token*p.Stride+row:][:len(result)]
	if p.Add {
		simd.Add(out, result)
	} else {
		copy(out, result)
	}
}

// multiply returns the product of a band, [tokens][bandRows], in out or a larger buffer.
func (w *workerBuffers) multiply(out []float32, m *Matrix, first, end int, in *input, ahead int) []float32 {
	out = grow(out, in.padded*bandRows)
	if m.format.codec == nil {
		w.multiplyFloats(out, m, first, end, in, ahead)
		return out
	}
	for index := first; index < end; index++ {
		if part := out[(index-first)*panel.Rows:]; in.lookups {
			w.multiplyCodebook(part, m, index, in)
		} else {
			packed := w.panelsOf(m, index, index+1)
			w.multiplyQuantized(part, packed, in, m.ahead(ahead, packed, index+1))
		}
	}
	return out
}

func (w *workerBuffers) multiplyFloats(out []float32, m *Matrix, first, end int, in *input, ahead int) {
	clear(out)
	step, together := bandBlocks, end-first
	if len(in.tiles) == 1 { // nothing is read twice
		step, together = in.blocks, 1
	} else if m.format == int16Format {
		step = int16BandBlocks
	}
	for start := first; start < end; start += together {
		panels, sums := w.panelsOf(m, start, start+together), out[(start-first)*panel.Rows:]
		ahead := m.ahead(ahead, panels, start+together)
		for block := 0; block < in.blocks; block += step {
			for i := range in.tiles {
				t := &in.tiles[i]
				for index := range together {
					t.run(&panels[index*m.panelBytes+block*m.format.blockBytes], &in.of(t, block)[0],
						min(step, in.blocks-block), &sums[t.first*bandRows+index*panel.Rows], bandRows, ahead)
				}
			}
		}
	}
	if m.format == int16Format {
		for token, step := range in.steps {
			simd.ScaleSums(out[token*bandRows:][:(end-first)*panel.Rows], m.steps[first*panel.Rows:], step)
		}
	}
}

func (w *workerBuffers) multiplyQuantized(out []float32, packed []byte, in *input, ahead int) {
	widened := false
	for i := range in.tiles {
		t, weights := &in.tiles[i], packed
		if t.wide {
			if !widened {
				w.wide, widened = grow(w.wide, in.blocks*in.format.wideBytes), true
				in.kernels.widen(&w.wide[0], &packed[0], in.blocks)
			}
			weights = w.wide
		}
		t.run(&weights[0], &in.of(t, 0)[0], in.blocks, &out[t.first*bandRows], bandRows, ahead)
	}
}
