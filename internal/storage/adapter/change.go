package adapter

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Change is all that an adapter does to one tensor. Its parts apply in the order of the fields.
type Change struct {
	// saved is the base's own weight as the trainer had it, which a tied head shares. trained is a copy.
	saved, trained *checkpoint.Tensor
	tokens         *tokenRows
	step           step
	// product is set if the step only adds one.
	product func(shape []int) (*Product, error)
	// height is the number of rows that the step is made for, or 0 if it takes any.
	height int
	// upright says that no whole tensor is stored transposed.
	upright bool

	// Optional says that the change is void if the base lacks the tensor, as when it scales a bias.
	Optional bool
}

// step returns a tensor after a change. shape is that of the tensor, with the outputs before the inputs.
type step func(base lazytensor.Matrix, shape []int) (lazytensor.Matrix, error)

// tokenRows are rows of an embedding or a head that were trained alone.
type tokenRows struct {
	values lazytensor.Matrix
	// rowOf has each token's row among the values.
	rowOf map[int]int
	last  int
}

// Apply returns a tensor as the adapter makes it. Its values are still read lazily. base has a row for
// each output, as shape has, even if checkpoints store the tensor transposed, as GPT-2's do.
func (c *Change) Apply(base lazytensor.Matrix, shape []int, transposed bool) (_ lazytensor.Matrix, err error) {
	if whole := cmp.Or(c.trained, c.saved); whole != nil {
		base, err = readWhole(whole, shape, transposed && !c.upright)
		if err != nil {
			return base, err
		}
	}
	if c.tokens != nil {
		base, err = c.tokens.apply(base)
		if err != nil {
			return base, err
		}
	}
	if c.step == nil {
		return base, nil
	}
	return c.step(base, shape)
}

func readWhole(t *checkpoint.Tensor, shape []int, transposed bool) (lazytensor.Matrix, error) {
	stored := slices.Clone(t.Shape)
	if transposed {
		slices.Reverse(stored)
	}
	if err := checkShape(stored, shape); err != nil {
		return lazytensor.Matrix{}, err
	}
	values, err := t.Matrix()
	if err == nil && transposed {
		values = values.Transposed()
	}
	return values, err
}

func checkShape(made, actual []int) error {
	if !slices.Equal(made, actual) {
		return fmt.Errorf("the adapter is made for the shape %v, not %v", made, actual)
	}
	return nil
}

// Product returns the change as a product of two matrices, or nil if it is more than that. The base's own
// weight, which PEFT saves beside a change to an embedding, does not count.
func (c *Change) Product(shape []int) (*Product, error) {
	if c.product == nil || c.trained != nil || c.tokens != nil {
		return nil, nil
	}
	return c.product(shape)
}

// Replaces reports whether the adapter has the whole tensor.
func (c *Change) Replaces() bool { return c != nil && (c.saved != nil || c.trained != nil) }

// Sets reports whether the adapter has the values of all the rows from first to end.
func (c *Change) Sets(first, end int) bool {
	if c.Replaces() {
		return true
	}
	for row := first; row < end; row++ {
		if c == nil || c.tokens == nil {
			return false
		}
		if _, trained := c.tokens.rowOf[row]; !trained {
			return false
		}
	}
	return true
}

// Vocabulary returns the number of rows that the trainer's embedding had, given the changes to it and to
// the head, which may be nil, and the base's number.
func Vocabulary(embedding, head *Change, base int) int {
	for _, c := range []*Change{embedding, head} {
		if c == nil {
			continue
		}
		if whole := cmp.Or(c.trained, c.saved); whole != nil && len(whole.Shape) == 2 {
			return whole.Shape[0]
		}
		if c.height > 0 {
			return c.height
		}
		if c.tokens != nil {
			base = max(base, c.tokens.last+1)
		}
	}
	return base
}

// Tie takes the changes to the embedding and to the head of a base in which they are one matrix, and returns
// what each becomes as the trainer runs the model. nil is no change. In PEFT the two share the base's
// weight and trainable tokens, but anything else only under ensure_weight_tying.
func (c *Config) Tie(embedding, head *Change) (_, _ *Change) {
	e, h := *cmp.Or(embedding, &Change{}), *cmp.Or(head, &Change{})
	e.saved, h.saved = cmp.Or(e.saved, h.saved), cmp.Or(h.saved, e.saved)
	if h.trained == nil {
		h.tokens = cmp.Or(h.tokens, e.tokens)
	}
	if (c.MLX || c.settings.KeepsTied) && h.trained == nil && h.step == nil {
		h.trained, h.step, h.product = e.trained, e.step, e.product
	}
	return e.orNil(), h.orNil()
}

func (c *Change) orNil() *Change {
	if !c.Replaces() && c.tokens == nil && c.step == nil {
		return nil
	}
	return c
}

func (m module) readTokens() error {
	const role = "trainable_tokens_delta" // despite the name, it holds the rows themselves
	if !m.has(role) {
		return nil
	}
	values, err := m.matrix(role, 2)
	if err != nil {
		return err
	}
	indices := m.settings.Tokens.of(m.module)
	if indices == nil {
		indices = m.settings.OnlyTokens.of(m.module)
	}
	if len(indices) != values.Rows || slices.Min(indices) < 0 || slices.Max(indices) >= math.MaxInt32 {
		return fmt.Errorf("hold %d trainable tokens, which the indices in %s do not fit: "+
			"use the one that was saved with them",
			values.Rows, ConfigName)
	}
	tokens := &tokenRows{values: values, rowOf: map[int]int{}, last: slices.Max(indices)}
	for row, token := range indices {
		tokens.rowOf[token] = row
	}
	m.change(m.module + ".weight").tokens = tokens
	return nil
}

func (t *tokenRows) apply(base lazytensor.Matrix) (lazytensor.Matrix, error) {
	if t.last >= base.Rows || t.values.Columns != base.Columns {
		return base, fmt.Errorf("the adapter's tokens, up to %d and of width %d, lie outside its %d rows of %d",
			t.last, t.values.Columns, base.Rows, base.Columns)
	}
	values, err := finite(t.values)
	return base.Map(gguf.F32, func(token int, dst []float32) error {
		if row, trained := t.rowOf[token]; trained {
			copy(dst, values[row*len(dst):])
		}
		return nil
	}), err
}

var errNotFinite = errors.New("the adapter has values that are not finite, as after training has diverged")

// finite returns all of a matrix.
func finite(m lazytensor.Matrix) ([]float32, error) {
	values, err := m.All()
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(values, func(v float32) bool { return !(math.Abs(float64(v)) <= math.MaxFloat32) }) {
		return nil, errNotFinite
	}
	return values, nil
}
