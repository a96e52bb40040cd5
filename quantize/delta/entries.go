package delta

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/memory"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/layerwise"
	"github.com/zenlm/zq/internal/storage/deltafile"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
)

// unchanged reports whether the base has a tensor's very bytes.
func (r *run) unchanged(t *source.Tensor) bool {
	base := r.base.Counterpart(t.Name)
	same := base != nil && base.Type == t.Type && base.Rows() == t.Rows() && base.Columns() == t.Columns()
	const step = 256
	for first := 0; same && first < t.Rows(); first += step {
		own, ownErr := t.Read(first, min(step, t.Rows()-first), nil)
		other, err := base.Read(first, min(step, t.Rows()-first), nil)
		same = err == nil && ownErr == nil && bytes.Equal(own, other) // an error comes again when it is stored
	}
	return same
}

// pack fills the entries exactly. They pass through a file, so only one tensor is in memory.
func (r *run) pack(ctx context.Context) error {
	path := r.stage.Path(r.Output) + ".spool"
	spool, err := os.Create(path)
	if err != nil {
		return err
	}
	sizes := make([]int, len(r.fine.Tensors))
	for i := 0; i < len(sizes) && err == nil; i++ {
		var packed []byte
		if t := r.fine.Tensors[i]; !r.unchanged(t) {
			packed, err = deltafile.Pack(t.Values(), r.base.Counterpart(t.Name).Values())
		}
		err = cmp.Or(err, ctx.Err())
		if err == nil {
			sizes[i], err = spool.Write(packed)
		}
		r.Progress.Steps("packing", int64(i+1), int64(len(sizes)))
	}
	err = errors.Join(err, spool.Close())
	if err != nil {
		return err
	}
	file, err := mmap.Open(path)
	if err != nil {
		return err
	}
	r.release = func(bool) { _ = file.Close() } // it was only read
	rest := file.Bytes()
	for i, size := range sizes {
		r.file.Entries[i].Packed, rest = rest[:size], rest[size:]
	}
	return nil
}

// round fills the entries with codes where they fit, and else with whole tensors.
func (r *run) round(ctx context.Context) error {
	if !quantblock.IsFloat(r.fine.MainType()) {
		return fmt.Errorf("%s is quantized, so its difference from the base is mostly rounding: "+
			"give it in floats, or use --lossless", r.fine.Name)
	}
	m, err := engine.New(ctx, r.fine, engine.OwnFirst(r.Settings))
	if err == nil {
		defer m.Close()
		err = m.NeedsOwn("that")
	}
	if err != nil {
		return fmt.Errorf("%s cannot be calibrated: %w: use --lossless", r.fine.Name, err)
	}
	shares := memory.SharesOf(r.Memory)
	m.Within(engine.Room{Folder: filepath.Dir(r.Output), Bytes: shares.Weights})
	task := layerwise.Options{Folder: r.Output + ".zq-work", Memory: shares.Activations, Progress: r.Progress}
	task.Chunks, err = r.chunks(m)
	if err != nil {
		return err
	}
	var types map[string]gguf.Type
	task.Bases, types, err = r.plan(m)
	if err != nil {
		return err
	}
	work, err := layerwise.Start(ctx, m, task)
	if err != nil {
		return err
	}
	r.release = func(keep bool) {
		if work.Close(keep) {
			r.Progress.Warnf("the finished work is kept in %s: the same command goes on from it", task.Folder)
		}
	}
	rounded, err := work.Quantize(ctx, types)
	for i := 0; err == nil && i < len(r.fine.Tensors); i++ {
		switch t, e := r.fine.Tensors[i], &r.file.Entries[i]; {
		case task.Bases[t.Name] != nil:
			shared := min(t.Rows(), r.base.Counterpart(t.Name).Rows())
			e.Added, err = t.Read(shared, t.Rows()-shared, nil)
			if err == nil {
				e.Codes, err = rounded.Tensors[i].Parts.Codes.Read(0, t.Rows(), nil)
			}
		case !r.unchanged(t):
			e.Whole, err = t.Read(0, t.Rows(), nil)
		}
	}
	return err
}

// plan returns the bases of the matrices that get codes, and each tensor's type.
func (r *run) plan(m *engine.Model) (bases map[string]*source.Tensor, types map[string]gguf.Type, err error) {
	names := []string{arch.Embedding, arch.Output}
	for _, block := range m.Spec.Graph.Layers {
		for _, site := range block.Sites() {
			names = append(names, site.Tensors()...)
		}
	}
	bases, types = map[string]*source.Tensor{}, map[string]gguf.Type{}
	for i, name := range names {
		t, base, codes := r.fine.Tensor(name), r.base.Counterpart(name), r.file.CodeType()
		switch {
		case t == nil:
		case base == nil || base.Columns() != t.Columns() || i >= 2 && base.Rows() != t.Rows():
			return nil, nil, fmt.Errorf("%s has no %s of the shape %v, so %s is no fine-tune of it: give its base",
				r.base.Name, name, t.Shape, r.fine.Name)
		case !quantblock.IsFloat(t.Type):
			return nil, nil, fmt.Errorf("%s of %s is quantized: give the fine-tune in floats, or use --lossless",
				name, r.fine.Name)
		case t.Columns()%codes.BlockSize() != 0 || r.unchanged(t):
			types[name] = t.Type
		default:
			bases[name], types[name] = t.Extended(base), codes
		}
	}
	return bases, types, nil
}

func (r *run) chunks(m *engine.Model) ([][]int32, error) {
	lang, err := prompt.Load(r.fine.Meta)
	if err != nil {
		return nil, err
	}
	given := corpus.Calibration()
	if r.Calibration != "" {
		given = corpus.File(r.Calibration)
	}
	text, err := lang.Chunks(given, engine.DefaultChunk(m.Spec), r.Chunks, r.Progress)
	if err != nil {
		return nil, err
	}
	defer func() { _ = text.Close() }() // it was only read
	return text.Next(text.Chunks())
}
