// Package distill has the arithmetic of distillation for a quantized model. Its integers stay as they are.
// What is trained is a factor on each block's scale and minimum, and on each weight of a norm.
package distill

import (
	"encoding/binary"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// minimumShare is the step of a minimum's factor over that of a scale's. A minimum is about
// 2.5 standard deviations of its weights, so the two steps then move them alike.
const minimumShare = 0.4

// TensorOf returns the name of the weights that distillation trains in a node, or "".
func TensorOf(n *graph.Node, m *source.Model) string {
	var name string
	switch op := n.Op.(type) {
	case graph.Linear:
		if !op.Router {
			name = op.Weight
		}
	case graph.Norm:
		name = op.Weight
	}
	t := m.Tensor(name)
	if t == nil || Count(t) == 0 || graph.Is[graph.Linear](n) == (t.Type == gguf.F32) {
		return ""
	}
	return name
}

// Count returns the number of factors that a tensor has.
func Count(t *source.Tensor) int {
	if t.Type == gguf.F32 {
		return int(t.Elements())
	}
	if f := quantblock.Lookup(t.Type); f != nil {
		return int(t.Elements()) / f.Size * f.Factors()
	}
	return 0
}

// Changed returns a tensor with each of its factors at 1 plus a share of its change.
func Changed(t *source.Tensor, changes []float32, share float32) *source.Tensor {
	f, perRow := quantblock.Lookup(t.Type), len(changes)/t.Rows()
	return t.Patched(func(first int, data []byte) {
		own := make([]float32, len(data)/t.Type.RowBytes(t.Columns())*perRow)
		simd.Affine(own, changes[first*perRow:], 0, share)
		for len(data) > 0 {
			if f == nil {
				v := math.Float32frombits(binary.LittleEndian.Uint32(data))
				binary.LittleEndian.PutUint32(data, math.Float32bits(v*(1+own[0])))
				data, own = data[4:], own[1:]
				continue
			}
			f.Rescale(data, own)
			data, own = data[f.Type.BlockBytes():], own[f.Factors():]
		}
	})
}

// RoundingError returns about how far a type's values are from the weights, over their size.
func RoundingError(t gguf.Type) float32 {
	return float32(math.Exp2(0.6 - quantblock.BitsPerWeight(t)))
}

// Direct turns a tensor's slopes into the direction of RMSProp, times a size. squares has each factor's
// sum of squared slopes, which it adds to. It returns by how much a step of 1 would lower the loss, to first order.
func Direct(t *source.Tensor, slopes, squares []float32, size float32) (gain float64) {
	f := quantblock.Lookup(t.Type)
	for i, slope := range slopes {
		squares[i] += slope * slope
		slopes[i] = 0
		if !(squares[i] > 0 && squares[i] <= math.MaxFloat32) {
			continue
		}
		slopes[i] = -size * slope / float32(math.Sqrt(float64(squares[i])))
		if f != nil && f.HasMin && i%2 == 1 {
			slopes[i] *= minimumShare
		}
		gain -= float64(slope * slopes[i])
	}
	return gain
}
