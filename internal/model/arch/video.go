package arch

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/nn"
)

// The parts of a video model, which zq converts and quantizes for other programs, and does not run.
const (
	Wan       = "wan"
	T5Encoder = "t5encoder"
)

// Table is the conversion of a model without a graph.
type Table struct {
	Architecture string
	// Vocabulary is 0 for a model without a tokenizer.
	Vocabulary int

	keys    func(k keyWriter)
	tensors func(stored *matcher) ([]nn.Tensor, error)
}

// TableFromConfig returns nil for the config.json of any other model.
func TableFromConfig(values map[string]any) (*Table, error) {
	var err error
	var table *Table
	c := &config{values: values, err: &err}
	class := append(c.texts("architectures"), c.text("_class_name", ""))[0]
	switch {
	case err != nil: // FromConfig says what is wrong
		return nil, nil
	case class == "WanModel" || class == "WanTransformer3DModel":
		table = WanTable(c.size("num_layers", 0))
	case class == "UMT5EncoderModel" || class == "T5EncoderModel":
		table = t5Table(c, class == "UMT5EncoderModel")
	}
	return table, err
}

// WriteKeys sets the architecture's own keys.
func (t *Table) WriteKeys(meta *gguf.Metadata) {
	if t.keys != nil {
		t.keys(keyWriter{meta, t.Architecture + "."})
	}
}

// Match pairs the model's tensors with those of a checkpoint, all of which must be used.
func (t *Table) Match(stored map[string]Stored) (bindings []nn.Binding, err error) {
	m, err := newMatcher(stored)
	if err != nil {
		return nil, err
	}
	tensors, err := t.tensors(m)
	if err != nil {
		return nil, err
	}
	for _, tensor := range tensors {
		b, found, err := m.bind(tensor)
		switch {
		case err != nil:
			return nil, err
		case !found && !tensor.Optional:
			return nil, missing(tensor.Forms[0].Name, 0)
		case found && !tensor.LeftOut:
			bindings = append(bindings, b)
		}
	}
	if unknown := m.unused(); len(unknown) > 0 {
		return nil, fmt.Errorf("tensor %.120q%s is %w: zq knows no such part of a %s model, "+
			"and leaving it out could change the results",
			unknown[0], andMore(len(unknown)-1), ErrUnsupported, t.Architecture)
	}
	return bindings, nil
}

// listed returns a tensor that is stored as it is, under any of some names. Its shape is in PyTorch's order.
func listed(name string, shape []int, stored ...string) nn.Tensor {
	t := nn.Tensor{Name: name, Shape: slices.Clone(shape), Float32: len(shape) == 1}
	slices.Reverse(t.Shape)
	for _, own := range stored {
		t.Forms = append(t.Forms, nn.Form{Name: own, Shape: shape})
	}
	return t
}
