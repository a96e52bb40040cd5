package arch

import (
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/nn"
)

// Read builds a GGUF model's graph, and checks that it applies every key and reads every tensor.
// The error wraps ErrUnsupported if zq could not run the model exactly.
func Read(meta *gguf.Metadata, tensors []gguf.TensorInfo) (*Spec, error) {
	if IsDraftFile(tensors) {
		return nil, fmt.Errorf("running an MTP head on its own is %w: give it to --draft, beside its model",
			ErrUnsupported)
	}
	return read(meta, tensors, false)
}

func read(meta *gguf.Metadata, tensors []gguf.TensorInfo, draftAlone bool) (*Spec, error) {
	name, ok := meta.String("general.architecture")
	if !ok {
		return nil, errors.New("the file has no general.architecture, so it is not a model")
	}
	if kind, _ := meta.String("general.type"); kind == "adapter" || kind == "imatrix" || kind == "mmproj" {
		return nil, fmt.Errorf("running a file of type %s is %w: give the model that it belongs to",
			kind, ErrUnsupported)
	}
	a, err := findArchitecture(name)
	if err != nil {
		return nil, err
	}
	s := a.newSpec()
	s.draftAlone = draftAlone
	k := &keyReader{meta: meta, prefix: name + "."}
	if err := s.readKeys(a, k); err != nil {
		return nil, err
	}
	if err := s.check(a); err != nil {
		return nil, err
	}
	shapes := make(map[string][]int, len(tensors))
	for _, tensor := range tensors {
		shapes[tensor.Name] = tensor.Shape
	}
	if embedding := shapes[Embedding]; len(embedding) > 1 {
		s.Vocabulary = embedding[1]
	}
	m := a.model(&s, func(name string) bool { return shapes[name] != nil })
	s.Graph = m.Graph()
	if err := s.refuseUnapplied(k); err != nil {
		return nil, err
	}
	if err := s.checkVocabulary(meta); err != nil {
		return nil, err
	}
	if s.Pooling == Rank && shapes[Classifier] == nil {
		return nil, fmt.Errorf("a ranking model without %s is %w", Classifier, ErrUnsupported)
	}
	if err := s.refuseUnread(m, withoutRotationGuard(tensors)); err != nil {
		return nil, err
	}
	if err := checkShapes(m.Tensors, shapes); err != nil {
		return nil, err
	}
	if err := s.applyRotation(meta, tensors); err != nil {
		return nil, err
	}
	return &s, nil
}

func (s *Spec) checkVocabulary(meta *gguf.Metadata) error {
	if s.Vocabulary < 1 {
		return fmt.Errorf("the matrix %s is missing: the file holds no weights, or not all of them", Embedding)
	}
	if tokens, ok := meta.Strings("tokenizer.ggml.tokens"); ok && len(tokens) != s.Vocabulary {
		return fmt.Errorf("the vocabulary has %d tokens, but %s has %d rows: convert the model again",
			len(tokens), Embedding, s.Vocabulary)
	}
	return nil
}

// refuseUnread goes by the operations that reach the output, so naming a tensor is not enough.
func (s *Spec) refuseUnread(m *nn.Model, tensors []gguf.TensorInfo) error {
	allowed := m.Graph().Tensors()
	for _, t := range m.Tensors {
		allowed[t.Name] = allowed[t.Name] || t.Spare
	}
	for _, t := range tensors {
		if !allowed[t.Name] {
			return fmt.Errorf("tensor %.80q is %w: zq knows no such part of a %s model of %d layers",
				t.Name, ErrUnsupported, s.Architecture, s.Layers)
		}
	}
	return nil
}

func checkShapes(wanted []nn.Tensor, shapes map[string][]int) error {
	for _, t := range wanted {
		shape, present := shapes[t.Name]
		if !present && !t.Optional {
			return fmt.Errorf("tensor %s is missing: convert the model again", t.Name)
		}
		if present && !slices.Equal(trimOnes(shape), trimOnes(t.Shape)) {
			return fmt.Errorf("tensor %s has shape %v, but the model's keys call for %v: convert the model again",
				t.Name, shape, t.Shape)
		}
	}
	return nil
}

// trimOnes drops the last dimensions of size 1, which some writers store.
func trimOnes(shape []int) []int {
	for len(shape) > 0 && shape[len(shape)-1] == 1 {
		shape = shape[:len(shape)-1]
	}
	return shape
}
