package arch

import (
	"errors"

	"github.com/zenlm/zq/gguf"
)

// Outline is Read for an architecture that zq need not know. It fills in only what is seen from outside the blocks.
func Outline(meta *gguf.Metadata, tensors []gguf.TensorInfo) (*Spec, error) {
	s := &Spec{Pooling: PoolingOf(meta)}
	s.Architecture, _ = meta.String("general.architecture")
	k := &keyReader{meta: meta, prefix: s.Architecture + "."}
	s.Layers = k.size(keyLayers, 0)
	s.Context = k.size(keyContext, 0)
	s.Width = k.size(keyWidth, 0)
	s.Encoder = isEncoder(meta, s.Architecture)
	tokens, _ := meta.Strings("tokenizer.ggml.tokens")
	s.Vocabulary = len(tokens)
	if tokens == nil {
		s.Vocabulary = k.size(keyVocabulary, 0)
	}
	for _, t := range tensors {
		if t.Name == longRopeFactors {
			s.Rope.ShortContext = k.size(keyOriginalContext, s.Context)
		}
	}
	if k.err == nil && (s.Layers > maxLayers || s.Pooling < NoPooling || s.Pooling > Rank) {
		k.err = errors.New("the number of blocks or the kind of pooling is out of range: convert the model again")
	}
	return s, k.err
}

func isEncoder(meta *gguf.Metadata, architecture string) bool {
	causal, stated := meta.Bool(architecture + "." + keyCausal)
	return stated && !causal
}
