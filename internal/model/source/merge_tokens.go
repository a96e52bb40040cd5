package source

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// tokenChanges are an adapter's changes to the two matrices that have a row for each token. Either may be nil.
type tokenChanges struct {
	*adapter.Config
	embedding, head *adapter.Change
	share           float32
}

// vocabulary returns the number of the embedding's rows.
func (m *Model) vocabulary() int {
	if t := m.Tensor(arch.Embedding); t != nil {
		return t.Rows()
	}
	return 0
}

// mergeTokenRows resizes the embedding and the head as the trainer did, and changes them. A tied head becomes
// a matrix of its own only if it then differs.
func (m *Model) mergeTokenRows(ctx context.Context, c tokenChanges, spec *arch.Spec, o Options) error {
	embedding, head := m.Tensor(arch.Embedding), m.Tensor(arch.Output)
	ranksByHead := spec.Pooling == arch.Rank && !spec.Encoder
	tied := head == nil && (spec.Pooling == arch.NoPooling || ranksByHead)
	if tied {
		head = embedding.asHead()
		c.embedding, c.head = c.Tie(c.embedding, c.head)
	}
	size := adapter.Vocabulary(c.embedding, c.head, spec.Vocabulary)
	if size < 1 || size > tokenizer.MaxTokens {
		return fmt.Errorf("its embedding has %d rows, outside the limits of 1 and %d", size, tokenizer.MaxTokens)
	}
	if err := embedding.mergeRows(c.embedding, size, c.share, o); err != nil {
		return err
	}
	if _, stated := m.Meta.Get(spec.Architecture + ".vocab_size"); stated && size != spec.Vocabulary {
		m.Meta.Set(spec.Architecture+".vocab_size", uint32(size))
	}
	if head == nil { // a model that embeds has no use for one
		return nil
	}
	if err := head.mergeRows(c.head, size, c.share, o); err != nil {
		return err
	}
	if tied {
		same, err := sameValues(ctx, embedding, head)
		if err != nil {
			return err
		}
		if !same {
			m.add(head)
		}
	}
	if !ranksByHead || c.head == nil {
		return nil
	}
	m.setTensors(slices.DeleteFunc(m.Tensors, func(t *Tensor) bool { return t.Name == arch.Classifier }))
	return m.addAnswerRows()
}

// asHead returns a view of the embedding under the name of the head.
func (t *Tensor) asHead() *Tensor {
	head := *t
	head.Name = arch.Output
	return &head
}

// mergeRows gives an embedding or a head a number of rows, and applies a change, which may be nil.
func (t *Tensor) mergeRows(change *adapter.Change, size int, share float32, o Options) (err error) {
	old := t.Rows()
	if change == nil && size == old {
		return nil
	}
	if size > old && !change.Sets(old, size) {
		o.Progress.Warnf("the adapter has %d tokens more than its base, but was saved without their rows of %s: "+
			"as in transformers, those start from the mean of the others", size-old, t.Name)
	}
	base := resized(t.values, size)
	whole := base
	if change != nil {
		whole, err = change.Apply(base, []int{size, t.Columns()}, false)
		if err != nil {
			return fmt.Errorf("%s: %w", t.Name, err)
		}
	}
	if size > old { // new tokens have no values in the base, so no share applies to them
		base = lazytensor.Extend(t.values, whole.Slice(old, size-old), size)
	}
	t.Shape = []int{t.Columns(), size}
	t.blend(base, whole, share)
	return nil
}

// resized does what resize_token_embeddings does: it drops the last rows, or adds the mean of all.
func resized(m lazytensor.Matrix, size int) lazytensor.Matrix {
	if size <= m.Rows {
		return m.Slice(0, size)
	}
	sumsOf := sync.OnceValues(func() ([]float64, error) {
		sums := make([]float64, m.Columns)
		return sums, m.EachRow(func(values []float32) {
			for column, v := range values {
				sums[column] += float64(v)
			}
		})
	})
	means := lazytensor.New(gguf.F32, size-m.Rows, m.Columns, nil, func(_, _ int, dst []float32, _ *[]byte) error {
		sums, err := sumsOf()
		for i := range dst {
			dst[i] = float32(sums[i%m.Columns] / float64(m.Rows))
		}
		return err
	})
	return lazytensor.Extend(m, means, size)
}

// isTextFile reports whether a file beside an adapter bears on tokens, templates or stop tokens.
func isTextFile(name string) bool { return name != configName && tokenizer.SourceFiles(name) }

// takeText gives the model the tokenizer, chat templates and stop tokens that an adapter was saved with.
// Whatever the adapter's folder lacks stays the base's. vocabulary is the base's size.
func (m *Model) takeText(ctx context.Context, f *folder, vocabulary int, o Options) error {
	if m.vocabulary() == vocabulary && !slices.ContainsFunc(f.names, isTextFile) {
		return nil
	}
	if err := f.fetch(ctx, tokenizer.SourceFiles); err != nil {
		return err
	}
	m.addPaths(f.used)
	if err := readSampling(f, m.Meta, o.Progress); err != nil {
		return err
	}
	m.TokenizerFolder = f.dir
	return prompt.Import(f.dir, m.Meta, tokenizer.ImportOptions{
		OverBase: true,
		Rows:     m.vocabulary(),
		Pre:      o.TokenizerPre,
		Pooled:   arch.PoolingOf(m.Meta) != arch.NoPooling,
		Progress: o.Progress,
	})
}
