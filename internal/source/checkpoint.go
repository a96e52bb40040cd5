package source

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/checkpoint"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/tokenizer"
)

const configName = "config.json"

var errNotDownloaded = errors.New("only its header was downloaded")

// openCheckpoint goes from the smallest files to the largest, so that whatever
// can be refused is refused before the weights are downloaded.
func openCheckpoint(ctx context.Context, f *folder, o Options) (*Model, error) {
	conversion, err := readConfig(ctx, f)
	if err != nil {
		return nil, err
	}
	for _, warning := range conversion.Warnings {
		o.Progress.Warnf("%s", warning)
	}
	if err := f.fetch(ctx, among(checkpoint.IndexName)); err != nil {
		return nil, err
	}
	layout, err := checkpoint.Locate(f.dir, f.names)
	if err != nil {
		return nil, err
	}
	m := &Model{Name: f.modelName()}
	if m.Meta, err = readMetadata(ctx, f, &conversion.Spec, o); err != nil {
		return nil, err
	}
	weights, err := f.openWeights(ctx, layout, o.HeadersOnly)
	if err != nil {
		return nil, err
	}
	if n := len(weights.Unlisted); n > 0 {
		o.Progress.Warnf("%s does not list %d of the shards' tensors, such as %.120q: they are left out", checkpoint.IndexName, n, weights.Unlisted[0])
	}
	if err := m.bind(ctx, f, conversion, weights, o); err != nil {
		return nil, errors.Join(err, weights.Close())
	}
	m.Paths = slices.Compact(slices.Sorted(slices.Values(append(f.used, weights.Paths...))))
	m.close = weights.Close
	m.describeTensors()
	return m, nil
}

func readConfig(ctx context.Context, f *folder) (*model.Conversion, error) {
	if !f.has(configName) {
		return nil, f.notCheckpoint()
	}
	if err := f.fetch(ctx, among(configName)); err != nil {
		return nil, err
	}
	var config map[string]any
	if err := pyjson.ReadFile(f.path(configName), &config); err != nil {
		return nil, err
	}
	conversion, err := model.FromConfig(config)
	if err != nil {
		return nil, fmt.Errorf("%s of %s: %w", configName, f.label, err)
	}
	return conversion, nil
}

func readMetadata(ctx context.Context, f *folder, spec *model.Spec, o Options) (*gguf.Metadata, error) {
	err := f.fetch(ctx, func(name string) bool {
		return name == generationName || name == modulesName || tokenizer.SourceFiles(name)
	})
	if err != nil {
		return nil, err
	}
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", spec.Architecture)
	meta.Set("general.type", "model")
	meta.Set("general.name", f.modelName())
	// These two get their values from the tensors, and their place in the order here.
	meta.Set(sizeLabelKey, "")
	meta.Set(fileTypeKey, uint32(0))
	meta.Set("general.quantization_version", uint32(2))
	if err := readSampling(f, meta); err != nil {
		return nil, err
	}
	spec.WriteKeys(meta)
	if err := readPooling(ctx, f, spec.Architecture, meta); err != nil {
		return nil, err
	}
	return meta, tokenizer.Import(f.dir, meta, tokenizer.ImportOptions{Rows: spec.Vocabulary, Pre: o.TokenizerPre, Progress: o.Progress})
}

// bind gives the model its tensors.
func (m *Model) bind(ctx context.Context, f *folder, conversion *model.Conversion, weights *checkpoint.Checkpoint, o Options) error {
	shapes := make(map[string][]int, len(weights.Tensors))
	for name, stored := range weights.Tensors {
		shapes[name] = stored.Shape
	}
	slots, err := conversion.Match(shapes)
	if err != nil {
		return fmt.Errorf("%s: %w", f.label, err)
	}
	var embedding *checkpoint.Tensor
	for _, slot := range slots {
		stored := weights.Tensors[slot.Source]
		t, err := newTensor(slot, stored)
		if err != nil {
			return err
		}
		if slot.Name == model.Embedding {
			embedding = stored
		}
		if slot.Name == model.Output && conversion.Tied {
			same, err := sameValues(ctx, embedding, stored)
			if err != nil {
				return err
			}
			if same {
				continue
			}
			o.Progress.Warnf("%s ties the embeddings, but the stored %s differs from them: it is kept as the output matrix", configName, stored.Name)
		}
		m.add(t)
	}
	return nil
}

func newTensor(slot model.Slot, stored *checkpoint.Tensor) (*Tensor, error) {
	t := &Tensor{
		TensorInfo: gguf.TensorInfo{Name: slot.Name, Type: gguf.F32, Shape: slices.Clone(slot.Shape)},
		stored:     gguf.F32,
		transposed: slot.Transposed,
		interleave: slot.Interleave,
	}
	if slot.Values != nil {
		t.data = appendFloats(nil, slot.Values)
		return t, nil
	}
	var err error
	if t.stored, err = stored.Type(); err != nil {
		return nil, err
	}
	if !slot.Float32 {
		t.Type = t.stored
	}
	if t.data = stored.Data; t.data == nil {
		t.unreadable = errNotDownloaded
	}
	return t, nil
}

// sameValues compares two float tensors of one shape. If either has not been
// downloaded, it goes by their first, middle and last pieces.
func sameValues(ctx context.Context, a, b *checkpoint.Tensor) (bool, error) {
	const piece = 1 << 15 // values
	sides := [2]struct {
		*checkpoint.Tensor
		kind gguf.Type
		data []byte
	}{{Tensor: a}, {Tensor: b}}
	var err error
	for i := range sides {
		if sides[i].kind, err = sides[i].Type(); err != nil {
			return false, err
		}
		sides[i].data = make([]byte, sides[i].kind.RowBytes(piece))
	}
	total := int(a.Section.Size()) / sides[0].kind.BlockBytes()
	step := piece
	if a.Data == nil || b.Data == nil {
		step = max(piece, (total-piece)/2)
	}
	x, y := make([]float32, piece), make([]float32, piece)
	for first := 0; first < total; first += step {
		if err := ctx.Err(); err != nil {
			return false, err
		}
		count := min(piece, total-first)
		for i := range sides {
			s := &sides[i]
			s.data = s.data[:s.kind.RowBytes(count)]
			if _, err := io.ReadFull(io.NewSectionReader(s.Section, int64(s.kind.RowBytes(first)), int64(len(s.data))), s.data); err != nil {
				return false, fmt.Errorf("reading tensor %q of %s: %w", s.Name, s.Path, err)
			}
		}
		if sides[0].kind == sides[1].kind && bytes.Equal(sides[0].data, sides[1].data) {
			continue
		}
		err := errors.Join(block.Decode(sides[0].kind, sides[0].data, x[:count]), block.Decode(sides[1].kind, sides[1].data, y[:count]))
		if err != nil || !slices.Equal(x[:count], y[:count]) {
			return false, err
		}
	}
	return true, nil
}
