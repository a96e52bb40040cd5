package adapter

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Only training uses the tensors of MonteCLoRA's sampler and VeLoRA's projection.
const (
	monteCarloSampler = "lora_monteclora_sampler"
	veLoRAProjection  = "lora_velora_embed"
)

// readLoRA reads LoRA, with rsLoRA, DoRA, BD-LoRA and lora_bias.
func readLoRA(m module) error {
	maps.DeleteFunc(m.left, func(role string, _ *checkpoint.Tensor) bool {
		return role == veLoRAProjection || strings.HasPrefix(role, monteCarloSampler)
	})
	if strings.HasSuffix(m.module, ".experts") {
		return m.readExperts()
	}
	isEmbedding := m.has("lora_embedding_A") || m.has("lora_embedding_B")
	roleA, roleB := "lora_A", "lora_B"
	if isEmbedding {
		roleA, roleB = "lora_embedding_A", "lora_embedding_B"
	}
	p, err := m.product(roleA, roleB, isEmbedding)
	if err != nil {
		return err
	}
	if !isEmbedding {
		if err := m.expandBlocks(p); err != nil {
			return err
		}
	}
	if p.A.Rows != p.Rank() {
		return errRanks
	}
	key := m.module
	if m.targets("weight") { // PEFT looks a parameter up by its own name
		key += ".weight"
	}
	p.Scale, err = m.loRAScale(key, p.Rank())
	if err != nil {
		return err
	}
	change, err := m.addProduct(p)
	if err != nil {
		return err
	}
	if m.settings.QALoRA {
		change.step = refusePooledInputs(change.step, p)
	}
	if m.settings.DoRA || m.has("lora_magnitude_vector") {
		if err := m.readMagnitudes(change, "lora_magnitude_vector", isEmbedding); err != nil {
			return err
		}
	}
	return m.readBias(p.Scale)
}

func (c *Config) loRAScale(key string, rank int) (float32, error) {
	if err := c.checkRank(key, rank); err != nil {
		return 0, err
	}
	alpha, err := c.alphaOf(key)
	if c.settings.RsLoRA {
		return float32(alpha / math.Sqrt(float64(rank))), err
	}
	return float32(alpha / float64(rank)), err
}

// refusePooledInputs names the cause if QA-LoRA was in force. PEFT heeds it only on a GPTQ base, where A
// then has a column for each group of inputs.
func refusePooledInputs(plain step, p *Product) step {
	return func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		if p.A.Columns < base.Columns {
			return base, errors.New("use_qalora pools the adapter's inputs, which neither PEFT nor zq can merge")
		}
		return plain(base, shape)
	}
}

// readBias reads what lora_bias adds.
func (m module) readBias(scale float32) error {
	const role = "lora_B.bias"
	if !m.has(role) {
		return nil
	}
	bias, err := m.values(role, 1)
	if err != nil {
		return err
	}
	simd.Affine(bias, bias, 0, scale)
	_, err = m.setStep("bias", func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		sum := lazytensor.Combine(gguf.F32, base, lazytensor.Of(bias, len(bias)), simd.Add)
		return sum, checkShape([]int{len(bias)}, shape)
	})
	return err
}

// expandBlocks fills in the zeros of BD-LoRA's block-diagonal factor, of which only the blocks are stored.
func (m module) expandBlocks(p *Product) error {
	var factor *lazytensor.Matrix
	switch s := m.settings.BlockDiagonal; {
	case s == nil:
		return nil
	case containsAny(m.module, s.A):
		factor = &p.A
	case containsAny(m.module, s.B):
		factor = &p.B
	default:
		return nil
	}
	stored, blocks := *factor, max(m.settings.BlockDiagonal.Blocks, 1)
	if stored.Rows%blocks != 0 {
		return fmt.Errorf("do not fall into the %d blocks of use_bdlora: use the config that was saved with them",
			blocks)
	}
	*factor = byRow(stored.Rows, stored.Columns*blocks, func(row int, dst []float32) error {
		clear(dst)
		return stored.Floats(row, 1, dst[row/(stored.Rows/blocks)*stored.Columns:], nil)
	})
	return nil
}

// byRow returns a matrix that is computed a row at a time.
func byRow(height, columns int, fill func(row int, dst []float32) error) lazytensor.Matrix {
	return lazytensor.New(gguf.F32, height, columns, nil, func(first, count int, dst []float32, _ *[]byte) error {
		for i := range count {
			if err := fill(first+i, dst[i*columns:][:columns]); err != nil {
				return err
			}
		}
		return nil
	})
}

// readMagnitudes makes a change DoRA: after it, each row is brought to a trained length. In PEFT's
// embeddings, each column is.
func (m module) readMagnitudes(change *Change, role string, ofColumns bool) error {
	magnitudes, err := m.values(role, 1)
	if err != nil {
		return err
	}
	add := change.step
	change.product = nil
	change.step = func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error) {
		sum, err := add(base, shape)
		switch {
		case err != nil:
			return sum, err
		case ofColumns:
			return withColumnNorms(sum, magnitudes), checkShape([]int{len(magnitudes)}, []int{sum.Columns})
		}
		return withRowNorms(sum, magnitudes), checkShape([]int{len(magnitudes)}, []int{sum.Rows})
	}
	return nil
}

// normFactor returns what brings a vector to a norm. One of zeros stays so.
func normFactor(norm float32, squares float64) float32 {
	if squares == 0 {
		return 0
	}
	return norm / float32(math.Sqrt(squares))
}

func withRowNorms(m lazytensor.Matrix, norms []float32) lazytensor.Matrix {
	return m.Map(gguf.F32, func(row int, values []float32) error {
		var squares float64
		for _, v := range values {
			squares += float64(v * v)
		}
		simd.Affine(values, values, 0, normFactor(norms[row], squares))
		return nil
	})
}

// withColumnNorms goes through all of m once, when the first row is read.
func withColumnNorms(m lazytensor.Matrix, norms []float32) lazytensor.Matrix {
	factorsOf := sync.OnceValues(func() ([]float32, error) {
		squares := make([]float64, m.Columns)
		err := m.EachRow(func(values []float32) {
			for column, v := range values {
				squares[column] += float64(v * v)
			}
		})
		factors := make([]float32, m.Columns)
		for column := range factors {
			factors[column] = normFactor(norms[column], squares[column])
		}
		return factors, err
	})
	return m.Map(gguf.F32, func(_ int, values []float32) error {
		factors, err := factorsOf()
		simd.Multiply(values, factors)
		return err
	})
}

// targets reports whether target_parameters names one of the module's parameters.
func (m module) targets(parameter string) bool {
	name := "." + m.module + "." + parameter
	return slices.ContainsFunc(m.settings.Parameters, func(end string) bool { return strings.HasSuffix(name, "."+end) })
}

// readExperts reads LoRA on a parameter that stacks all of a layer's experts. The tensors' names do not say
// which one: PEFT wraps the module once for each, in the order in which the module declares them.
func (m module) readExperts() error {
	outermostFirst := slices.DeleteFunc([]string{"down_proj", "gate_up_proj"}, func(parameter string) bool {
		return !m.targets(parameter)
	})
	if m.depth >= len(outermostFirst) {
		return fmt.Errorf("are for no parameter that target_parameters names: use the %s that was saved with them",
			ConfigName)
	}
	parameter := outermostFirst[m.depth]
	stored, err := m.product("lora_A", "lora_B", false)
	if err != nil {
		return err
	}
	if stored.A.Rows != stored.B.Columns {
		return errRanks
	}
	_, err = m.setProduct(parameter, func(shape []int) (*Product, error) {
		if len(shape) != 3 || stored.A.Rows%shape[0] != 0 {
			return nil, fmt.Errorf("the adapter's rank of %d in all does not fit the shape %v", stored.A.Rows, shape)
		}
		// Before PEFT 0.19, the factors were those of each expert's transpose.
		flipped := stored.A.Columns != shape[2] || shape[1] == shape[2] && !m.savedSince(19)
		p, err := stackExperts(stored, shape[0], flipped)
		if err != nil {
			return nil, err
		}
		p.Scale, err = m.loRAScale(m.module+"."+parameter, p.Rank())
		if err != nil {
			return nil, fmt.Errorf("the adapter's tensors %w", err)
		}
		return p, nil
	})
	return err
}

// stackExperts takes factors as PEFT stores them, A as [expert][rank][input] and B as [output][rank][expert].
func stackExperts(stored *Product, experts int, flipped bool) (*Product, error) {
	b, err := stored.B.All()
	if err != nil {
		return nil, err
	}
	rank, outputs := stored.A.Rows/experts, stored.B.Rows
	var as, bs []lazytensor.Matrix
	for expert := range experts {
		x := stored.A.Slice(expert*rank, rank)
		y := byRow(outputs, rank, func(output int, dst []float32) error {
			for k := range dst {
				dst[k] = b[(output*rank+k)*experts+expert]
			}
			return nil
		})
		if flipped {
			x, y = y.Transposed(), x.Transposed()
		}
		as, bs = append(as, x), append(bs, y)
	}
	return &Product{A: lazytensor.Stack(as), B: lazytensor.Stack(bs)}, nil
}

// readMLX reads mlx-lm's LoRA and DoRA, whose factors are transposed except for experts and embeddings.
func readMLX(m module) error {
	dimensions := 2
	if t := m.left["lora_a"]; t != nil && len(t.Shape) == 3 {
		dimensions = 3
	}
	a, err := m.matrix("lora_a", dimensions)
	if err != nil {
		return err
	}
	b, err := m.matrix("lora_b", dimensions)
	if err != nil {
		return err
	}
	switch {
	case dimensions == 3:
	case strings.HasSuffix(m.module, "embed_tokens") || strings.HasSuffix(m.module, "wte"):
		a, b = b, a
	default:
		a, b = a.Transposed(), b.Transposed()
	}
	s := m.settings.MLXLoRA
	if s == nil || s.Scale == nil {
		return fmt.Errorf("have no scale, since %s lacks lora_parameters.scale: restore that file", ConfigName)
	}
	change, err := m.addProduct(&Product{A: a, B: b, Scale: float32(*s.Scale)})
	if err != nil || !m.has("m") {
		return err
	}
	return m.readMagnitudes(change, "m", false)
}
