package arch

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/graph"
)

// DeepSeek V4's MTP head has tensors under the same names as the model's, so it lies in a file of its own.

// HasDraftFile reports whether that is so for the model's architecture.
func (s *Spec) HasDraftFile() bool {
	a, _ := findArchitecture(s.Architecture)
	return a != nil && a.draftModule != ""
}

// IsDraftFile reports whether a file has an MTP head, and no first layer.
func IsDraftFile(tensors []gguf.TensorInfo) bool {
	has := func(part string) bool {
		return slices.ContainsFunc(tensors, func(t gguf.TensorInfo) bool { return strings.Contains(t.Name, part) })
	}
	return has(".nextn.eh_proj.") && !has("blk.0.")
}

// KeepOnlyDraft makes the conversion one of the MTP head's file. It comes before Match.
func (v *Conversion) KeepOnlyDraft() error {
	if !v.Spec.HasDraftFile() {
		return fmt.Errorf("an MTP head in a file of its own is %w for %s, whose head is converted with the model",
			ErrUnsupported, v.Spec.Architecture)
	}
	v.Spec.DraftLayers, v.Spec.draftAlone = 1, true
	return nil
}

// inOtherFile reports whether a stored tensor is the MTP head's while the model is converted, or the other way round.
func (v *Conversion) inOtherFile(short string) bool {
	module := v.architecture.draftModule
	return module != "" && strings.HasPrefix(short, module+".") != v.Spec.draftAlone
}

// ReadDraft returns the graph in the file of the model's MTP head.
func (s *Spec) ReadDraft(meta *gguf.Metadata, tensors []gguf.TensorInfo) (*graph.Draft, error) {
	name, _ := meta.String("general.architecture")
	if name != s.Architecture || !s.HasDraftFile() || !IsDraftFile(tensors) {
		return nil, fmt.Errorf("it is not the file of a %s model's MTP head", s.Architecture)
	}
	head, err := read(meta, tensors, true)
	if err != nil {
		return nil, err
	}
	if head.Graph.Draft == nil || head.Width != s.Width || head.Vocabulary != s.Vocabulary {
		return nil, fmt.Errorf("it is for a width of %d and %d tokens, and the model has %d and %d",
			head.Width, head.Vocabulary, s.Width, s.Vocabulary)
	}
	return head.Graph.Draft, nil
}
