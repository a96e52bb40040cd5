package main

import (
	. "github.com/zenlm/zq/internal/compute/asmgen/arm"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// This file has the wide panel for SMMLA, which multiplies two tokens by two rows over eight columns.
// Where the plain one has a vector's four rows for two steps in turn, it has two rows' eight columns in turn.

// pairSteps turns a vector's levels for two steps into that form.
func pairSteps(k *Kernel, levels []V, spare V) {
	k.Do(ZIP1, spare, levels[0], levels[1])
	k.Do(ZIP2, levels[1], levels[0], levels[1])
	k.Move(levels[0], spare)
}

// matrixGroupProduct is groupProduct over such a panel. The sums are the same.
func (k *integerKernel) matrixGroupProduct(codes, input R, g int) {
	k.zero(k.group)
	for step := g * k.Group / 4; step < (g+1)*k.Group/4; step += 2 {
		if step%Lanes == 0 {
			k.loadInputs(Bytes, input, 4*step, k.InputBytes)
		}
		zip := []Op{ZIP1Halves, ZIP2Halves}[step/2%2]
		for pair, both := range k.tokenPairs {
			k.Do(zip, both, k.inputs[2*pair], k.inputs[2*pair+1])
		}
		for vector := range k.vectors {
			for half := range 2 { // until the end, a pair's first token has the first two rows of both
				k.Load(k.operand, Bytes, codes, k.CodesAt+(step+half)*panel.VectorBytes+vector*Bytes)
				for pair, both := range k.tokenPairs {
					k.Do(SMMLA, k.group[2*pair+half][vector], both, k.operand)
				}
			}
		}
	}
	for pair := range k.tokenPairs {
		for vector := range k.vectors {
			first, second := k.group[2*pair][vector], k.group[2*pair+1][vector]
			k.Do(ZIP1Halves, k.spare, first, second)
			k.Do(ZIP2Halves, second, first, second)
			k.group[2*pair][vector], k.spare = k.spare, first // no group's sums outlive a turn of a loop
		}
	}
}
