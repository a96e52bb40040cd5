package adapter

import (
	"errors"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// readAdaLoRA reads B × diag(E) × A. Its scale goes by the rank that training started with.
func readAdaLoRA(m module) error {
	m.take("ranknum")
	if t := m.left["lora_E"]; t != nil && len(t.Shape) == 2 && t.Shape[0] == 0 { // every rank was pruned
		m.take("lora_A")
		m.take("lora_B")
		m.take("lora_E")
		return nil
	}
	p, err := m.plainProduct("lora_A", "lora_B", false)
	if err != nil {
		return err
	}
	singular, err := m.values("lora_E", 2)
	if err != nil {
		return err
	}
	start, alpha := m.settings.StartRank, m.settings.LoRAAlpha
	if len(singular) != p.Rank() {
		return errRanks
	}
	if alpha == nil || *alpha <= 0 || start < 1 {
		return fmt.Errorf("have no scale, since %s lacks a lora_alpha and an init_r above 0: %s", ConfigName, wayOut)
	}
	p.A, p.Scale = scaleRows(p.A, singular), float32(*alpha/(start+1e-5))
	_, err = m.addProduct(p)
	return err
}

// readVeRA reads two trained vectors, which scale the corners of two random matrices that all modules share.
func readVeRA(m module) error {
	if m.shared["vera_A"] == nil || m.shared["vera_B"] == nil {
		return fmt.Errorf("need VeRA's random projections: save it with save_projection=True, or %s", wayOut)
	}
	a, err := matrixOf(m.shared["vera_A"], 2)
	if err != nil {
		return err
	}
	b, err := matrixOf(m.shared["vera_B"], 2)
	if err != nil {
		return err
	}
	byRank, err := m.values("vera_lambda_d", 1)
	if err != nil {
		return err
	}
	byOutput, err := m.values("vera_lambda_b", 1)
	if err != nil {
		return err
	}
	if len(byRank) != a.Rows || a.Rows != b.Columns || len(byOutput) > b.Rows {
		return errRanks
	}
	_, err = m.setProduct("weight", func(shape []int) (*Product, error) {
		inputs := min(shape[len(shape)-1], a.Columns)
		corner := a.Transposed().Slice(0, inputs).Transposed()
		return &Product{A: scaleRows(corner, byRank), B: scaleRows(b.Slice(0, len(byOutput)), byOutput), Scale: 1}, nil
	})
	return err
}

// readIA3 reads a factor for each output, or in a feed-forward module for each input. The shape tells which.
func readIA3(m module) error {
	stored := m.left["ia3_l"]
	factors, err := m.values("ia3_l", 2)
	if err != nil {
		return err
	}
	ofInputs := stored.Shape[0] == 1 && len(factors) > 1
	_, err = m.setStep("weight", func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		if ofInputs {
			return scaleColumns(base, factors), checkShape([]int{base.Rows, len(factors)}, shape)
		}
		return scaleRows(base, factors), checkShape([]int{len(factors), base.Columns}, shape)
	})
	if err != nil || ofInputs {
		return err
	}
	bias, err := m.setStep("bias", func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		return scaleColumns(base, factors), checkShape([]int{len(factors)}, shape)
	})
	if err == nil {
		bias.Optional = !bias.Replaces()
	}
	return err
}

// readHiRA reads a product that multiplies the weight value by value: W + W ⊙ BA.
func readHiRA(m module) error {
	isEmbedding := m.has("hira_embedding_A")
	roleA, roleB := "hira_A", "hira_B"
	if isEmbedding {
		roleA, roleB = "hira_embedding_A", "hira_embedding_B"
	}
	p, err := m.plainProduct(roleA, roleB, isEmbedding)
	if err != nil {
		return err
	}
	return m.setDelta(p.Shape(), func(base lazytensor.Matrix) (lazytensor.Matrix, error) {
		values, err := p.values()
		return lazytensor.Combine(gguf.F32, base, values, simd.Multiply), err
	})
}

// setDelta has a matrix of a shape added to the module's weight.
func (m module) setDelta(made []int, deltaFor func(base lazytensor.Matrix) (lazytensor.Matrix, error)) error {
	change, err := m.setStep("weight", func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		if err := checkShape(made, shape); err != nil {
			return base, err
		}
		delta, err := deltaFor(base)
		return lazytensor.Combine(gguf.F32, base, delta, simd.Add), err
	})
	if err == nil {
		change.height = made[0]
	}
	return err
}

// readLoHa reads the Hadamard product of two products of low rank. LyCORIS calls the left factor "a".
func readLoHa(m module) error {
	first, err := m.plainProduct("hada_w1_b", "hada_w1_a", false)
	if err != nil {
		return err
	}
	second, err := m.plainProduct("hada_w2_b", "hada_w2_a", false)
	if err != nil {
		return err
	}
	if second.check(first.Shape()) != nil {
		return errors.New("are products of two shapes: save it again")
	}
	first.Scale, err = m.loRAScale(m.module, first.Rank())
	if err != nil {
		return err
	}
	return m.setDelta(first.Shape(), func(lazytensor.Matrix) (lazytensor.Matrix, error) {
		x, err := first.values()
		if err != nil {
			return x, err
		}
		y, err := second.values()
		return lazytensor.Combine(gguf.F32, x, y, simd.Multiply), err
	})
}

// readLoKr reads the Kronecker product of two matrices.
func readLoKr(m module) error {
	outer, err := m.wholeOrProduct("lokr_w1")
	if err != nil {
		return err
	}
	inner, err := m.wholeOrProduct("lokr_w2")
	if err != nil {
		return err
	}
	alpha, err := m.alphaOf(m.module)
	if err != nil {
		return err
	}
	rank := m.settings.RankPattern.valueFor(m.module, m.settings.Rank)
	if rank == nil || *rank < 1 {
		return fmt.Errorf("have no scale, since %s lacks r: restore that file", ConfigName)
	}
	scale := float32(alpha / *rank)
	height, columns := outer.Rows*inner.Rows, outer.Columns*inner.Columns
	delta := byRow(height, columns, func(row int, dst []float32) error {
		factors, err := outer.Slice(row/inner.Rows, 1).All()
		if err != nil {
			return err
		}
		values, err := inner.Slice(row%inner.Rows, 1).All()
		for i, factor := range factors {
			simd.Affine(dst[i*len(values):][:len(values)], values, 0, factor*scale)
		}
		return err
	})
	return m.setDelta([]int{height, columns}, func(lazytensor.Matrix) (lazytensor.Matrix, error) { return delta, nil })
}

// wholeOrProduct takes a matrix that is stored as it is, or as two factors.
func (m module) wholeOrProduct(role string) (values lazytensor.Matrix, err error) {
	if m.has(role) {
		shape := m.left[role].Shape
		whole, err := m.values(role, 2)
		if err != nil {
			return values, err
		}
		return lazytensor.Of(whole, shape[1]), nil
	}
	p, err := m.plainProduct(role+"_b", role+"_a", false)
	if err != nil {
		return values, err
	}
	values, err = p.values()
	if err != nil {
		return values, fmt.Errorf("cannot be used (%w)", err)
	}
	return values, nil
}
