package layerwise

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/quant/gptq"
)

// A probe has ProbeRows of a matrix, or GroupProbeRows of an expert or a head.
const (
	ProbeRows      = 128
	GroupProbeRows = 32
)

// probe is some rows of a matrix, exact and at each candidate type. The kernels multiply
// them, so their errors include the rounding of the inputs to 8 bits, which under a K
// type can cost more than that of the weights.
//
// To second order, an error e in a matrix's output costs ½ (g·e)², where g is the loss
// gradient there. The rows' errors are unrelated, so that is ½ Σ g²e² over the rows.
type probe struct {
	name       string
	values     []float32
	exact      *matmul.Matrix
	candidates []candidate
	gradients  []float32 // |g|² for each tried token
	// Each row's share of |g|², with that of the rows that it stands for: in the first
	// token of a chunk, and in the others.
	first, other []float32
	centred      bool // a softmax ignores what all rows share
	want         []float32
}

type candidate struct {
	data   []byte
	matrix *matmul.Matrix
	loss   float64 // Σ g²e² so far
	got    []float32
}

// factors are one covariance's, for each block size.
type factors map[int]*gptq.Factor

// probes returns one for each of the matrices of s that has candidates.
func (m *measurer) probes(ctx context.Context, s *statistics, choose rowChooser) (probes []*probe, err error) {
	var types []gguf.Type
	for _, name := range s.names {
		types = append(types, m.candidates[name]...)
	}
	f := factors{}
	defer func() {
		for _, factor := range f {
			m.factorer.Recycle(factor)
		}
	}()
	for _, typ := range types {
		if size := typ.BlockSize(); !quantblock.IsFloat(typ) && f[size] == nil {
			factor, err := m.factorer.Factor(s.covariance, s.damping, sharedRuns(types, size))
			if err != nil {
				return nil, fmt.Errorf("tensor %q: %w", s.names[0], err)
			}
			f[size] = factor
		}
	}
	return m.newProbes(ctx, s.names, f, choose)
}

// sharedRuns returns runs that suit all the types with one block size, so that one
// factorization serves them.
func sharedRuns(types []gguf.Type, size int) []int {
	var runs []int
	cell := 1
	for _, typ := range types {
		if !quantblock.IsFloat(typ) && typ.BlockSize() == size {
			own := quantblock.Lookup(typ).Runs()
			runs, cell = append(runs, own...), max(cell, own[len(own)-1])
		}
	}
	runs = slices.DeleteFunc(runs, func(length int) bool { return length < cell })
	slices.Sort(runs)
	slices.Reverse(runs)
	return slices.Compact(runs)
}

// newProbes rounds with feedback under f, or to nearest where f has no factor. All types are rounded side by side.
func (m *measurer) newProbes(ctx context.Context, names []string, f factors, choose rowChooser) ([]*probe, error) {
	var probes []*probe
	var jobs []gptq.Job
	var fed []*candidate // of each job
	for _, name := range names {
		if m.candidates[name] == nil {
			continue
		}
		t := m.original.Source.Tensor(name)
		p := &probe{name: name, candidates: make([]candidate, len(m.candidates[name]))}
		rows, err := choose(p)
		if err != nil {
			return nil, err
		}
		p.values, err = m.readRows(t, 0, rows)
		if err != nil {
			return nil, err
		}
		probes = append(probes, p)
		for i, typ := range m.candidates[name] {
			if factor := f[typ.BlockSize()]; factor != nil {
				jobs = append(jobs, gptq.Job{Factor: factor, Problem: roundingOf(typ, p.values, t.Columns())})
				fed = append(fed, &p.candidates[i])
			}
		}
	}
	rounded, err := gptq.RoundAll(ctx, m.original.Pool(), jobs)
	if err != nil {
		return nil, fmt.Errorf("tensor %q: %w", names[0], err)
	}
	for i, c := range fed {
		c.data = rounded[i].Data
	}
	for _, p := range probes {
		if err := m.fill(p); err != nil {
			return nil, fmt.Errorf("tensor %q: %w", p.name, err)
		}
	}
	return probes, nil
}

// fill gives a probe its matrices. A candidate that has no data yet is rounded to nearest.
func (m *measurer) fill(p *probe) (err error) {
	columns := m.original.Source.Tensor(p.name).Columns()
	p.exact, err = m.pack(gguf.F32, simd.AsBytes(p.values), columns)
	for i, typ := range m.candidates[p.name] {
		c := &p.candidates[i]
		if err == nil && c.data == nil {
			c.data, err = m.roundToNearest(typ, p.values, columns, nil)
		}
		if err == nil {
			c.matrix, err = m.pack(typ, c.data, columns)
		}
		if err == nil && p.name == arch.Embedding {
			c.loss, err = m.lookupLoss(typ, c.data, p.values)
		}
	}
	return err
}

// rowChooser returns a probe's rows, and sets their weights.
type rowChooser func(p *probe) ([]int, error)

// chooseRows draws a probe's rows, each as often as it is likely to cost.
func (m *measurer) chooseRows(p *probe) (rows []int, err error) {
	if p.name == arch.Embedding || p.name == arch.Output { // the rows of real text matter most
		for i := range ProbeRows {
			chunk, position := m.Chunks[i%len(m.Chunks)], i*37%m.length
			if softtoken.Is(chunk[position]) { // it has no row, so a token of the chunk's text stands in
				chunk = slices.DeleteFunc(slices.Clone(chunk), softtoken.Is)
			}
			rows = append(rows, int(chunk[position%len(chunk)]))
		}
		p.first = slices.Repeat([]float32{1.0 / ProbeRows}, ProbeRows)
		p.other, p.gradients, p.centred = p.first, m.found[headWeights], true
		return rows, nil
	}
	sizes, err := m.rowSquares(p.name)
	if err != nil {
		return nil, err
	}
	first, other := m.found[p.name+firstRows], m.found[p.name+otherRows]
	share := func(part float32, whole float64) float64 { return float64(part) / max(whole, 1e-300) }
	firstCost, otherCost := dot(first, sizes), dot(other, sizes)
	firstSum, otherSum := float64(simd.Sum(first)), float64(simd.Sum(other))
	chances, total := make([]float64, len(sizes)), 0.0
	for row, size := range sizes {
		chances[row] = float64(size)*(share(first[row], firstCost)+2*share(other[row], otherCost)) +
			0.1/float64(len(sizes))
		total += chances[row]
	}
	row, passed := 0, chances[0]
	for i := range ProbeRows {
		for ; passed < (float64(i)+0.5)*total/ProbeRows && row < len(sizes)-1; passed += chances[row] {
			row++
		}
		standsFor := total / (chances[row] * ProbeRows)
		rows = append(rows, row)
		p.first = append(p.first, float32(standsFor*share(first[row], firstSum)))
		p.other = append(p.other, float32(standsFor*share(other[row], otherSum)))
	}
	p.gradients = m.found[p.name]
	return rows, nil
}

// lookupLoss is the loss from the errors of an embedding's rows, which meet a gradient
// that may point anywhere.
func (m *measurer) lookupLoss(typ gguf.Type, data []byte, values []float32) (float64, error) {
	errors := make([]float32, len(values))
	err := quantblock.Decode(typ, data, errors)
	m.subtract(values, errors)
	return float64(simd.Dot(errors, errors)) / float64(len(errors)) * float64(simd.Sum(m.found[arch.Embedding])), err
}

// try adds one chunk to each candidate's loss.
func (p *probe) try(multiplier *matmul.Multiplier, x, gradients []float32) {
	rows := p.exact.Rows
	// In one call the types share the rounding of x, and their few rows are work for many threads.
	p.want = matmul.Grow(p.want, len(gradients)*rows)
	products := []matmul.Product{{Matrix: p.exact, Out: p.want}}
	for i := range p.candidates {
		c := &p.candidates[i]
		c.got = matmul.Grow(c.got, len(p.want))
		products = append(products, matmul.Product{Matrix: c.matrix, Out: c.got})
	}
	multiplier.Multiply(x, products...)
	simd.Affine(p.want, p.want, 0, -1)
	for i := range p.candidates {
		c, shares := &p.candidates[i], p.first
		simd.Add(c.got, p.want)
		for token, square := range gradients {
			errors := c.got[token*rows:][:rows]
			if p.centred {
				simd.Affine(errors, errors, -simd.Sum(errors)/float32(rows), 1)
			}
			simd.Multiply(errors, errors)
			c.loss += float64(square) * float64(simd.Dot(errors, shares))
			shares = p.other
		}
	}
}
