package quantize

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/mix/allocate"
)

const (
	// rotatedSpeed is the default of MixSpeed for a rotated file of its name's size.
	rotatedSpeed = 0.9
	// rotationShare is what rotating the activations adds to the stock mix's time.
	rotationShare = 0.03
)

// decodeTimes are llama.cpp's times for a weight of each type, as multiples of Q4_K's, on an x86 processor that
// has more bandwidth than its threads can use. The types near 1 are those that it repacks there.
// docs/quantization.md has the method.
var decodeTimes = map[gguf.Type]float64{
	gguf.Q2_K: 1, gguf.Q4_K: 1, gguf.Q4_0: 1, gguf.IQ4_NL: 1.1, gguf.MXFP4: 1.1,
	gguf.Q3_K: 2, gguf.Q5_K: 1.8, gguf.Q6_K: 1.8, gguf.IQ4_XS: 1.8,
	gguf.Q4_1: 2.4, gguf.Q5_0: 2.1, gguf.Q5_1: 2.7, gguf.Q8_0: 2.2,
	gguf.IQ1_S: 2.1, gguf.IQ1_M: 2, gguf.IQ2_XXS: 2.7, gguf.IQ2_XS: 2.6, gguf.IQ2_S: 2.1,
	gguf.IQ3_XXS: 2.6, gguf.IQ3_S: 3.8,
}

// decodeTime estimates a tensor's part in llama.cpp's time for one token.
func (r *run) decodeTime(t gguf.TensorInfo, typ gguf.Type) float64 {
	weights, experts := float64(t.Elements()), r.engine.Spec.Experts
	head := r.engine.Spec.Graph.Head
	switch {
	case strings.HasSuffix(t.Name, arch.Embedding) && (head == nil || t.Name != head.Weight): // only one row is read
		return 0
	case strings.Contains(t.Name, "_exps."):
		weights *= float64(experts.Used) / float64(experts.Count)
	}
	// The remaining types go by their bytes, as Q8_0 does.
	byBytes := decodeTimes[gguf.Q8_0] * quantblock.BitsPerWeight(typ) / quantblock.BitsPerWeight(gguf.Q8_0)
	return weights * cmp.Or(decodeTimes[typ], byBytes)
}

// planSpeed sets the time that the free tensors may take together. The stock mix takes whole,
// of which the other tensors take fixed.
func (r *run) planSpeed(b *budget, whole, fixed float64) error {
	o := r.options
	speed := o.MixSpeed
	if o.Rotate {
		fixed += rotationShare * whole
		if o.MaxBytes == 0 && o.BitsPerWeight == 0 && len(o.AllowTypes) == 0 {
			speed = cmp.Or(speed, rotatedSpeed)
		}
	}
	if speed == 0 {
		b.time = math.Inf(1)
		return nil
	}
	b.time = whole/speed - fixed
	if o.MixSpeed == 0 { // a default that cannot be met gives the fastest mix
		return nil
	}
	least := allocate.TimeOf(b.options, allocate.Fastest(b.options, b.bytes))
	if least > b.time {
		return fmt.Errorf("--mix-speed is %g, and the fastest file of the types of %s within %d bytes has %.2f: "+
			"lower it, or raise the size", o.MixSpeed, r.mix.Name, r.MaxBytes, math.Floor(100*whole/(least+fixed))/100)
	}
	return nil
}
