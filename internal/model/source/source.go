// Package source is the one view of a model: a GGUF file, a checkpoint folder
// and a hub id all open as GGUF metadata and lazily read tensors under GGUF names.
package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/deltafile"
	"github.com/zenlm/zq/job"
)

// Options says how to open a model.
type Options struct {
	job.Settings
	// HeadersOnly downloads no weights for a hub id. Reading a tensor that is not
	// cached then fails.
	HeadersOnly bool
	// AsStored leaves the scales of a GGUF's NVFP4 and F8_E4M3 matrices as tensors of their own.
	AsStored bool
}

// Model is an open model. Its tensors may be read concurrently until Close.
type Model struct {
	// Name is a base name for outputs, such as SmolLM2-135M-Instruct.
	Name string
	// Meta has no split.* keys: they describe files, not the model.
	Meta    *gguf.Metadata
	Tensors []*Tensor
	// Paths are the files that the model is read from.
	Paths []string
	// Version is that of the GGUF format, or 0 for a checkpoint.
	Version int
	// A checkpoint has its folder, the Format of its files ("safetensors" or "pytorch"),
	// and if it is quantized the Scheme, as package quantized names it.
	Folder, Format, Scheme string
	// TokenizerFolder is where the tokenizer was read from, a checkpoint's folder or an adapter's, or "".
	TokenizerFolder string
	// Missing is how many bytes HeadersOnly has left to download.
	Missing int64

	byName  map[string]*Tensor
	closers []func() error
	// companion is nil for a model without a vision tower.
	companion  *companion
	towerPaths []string
	changed    bool // by an adapter or a delta
	// fingerprint is that of the base, once a delta has needed it. factors are the last adapter's.
	fingerprint string
	factors     map[string]*adapter.Product
}

// Open opens a GGUF file (any shard of a split one), a checkpoint folder, or, if no such
// path exists, a model in ModelsDir or a hub id. It merges the settings' adapters.
func Open(ctx context.Context, ref string, o Options) (*Model, error) {
	m, err := openPlain(ctx, ref, o)
	if err != nil {
		return nil, err
	}
	if !o.AsStored || len(o.Adapters) > 0 {
		m.foldScales()
	}
	for _, given := range o.Adapters {
		if err := m.change(ctx, given, o); err != nil {
			return nil, errors.Join(err, m.Close())
		}
	}
	if err := m.chooseTower(ctx, o); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	if o.OnlyMMProj {
		return m.onlyTower(ctx)
	}
	if o.NoMTP {
		m.dropDraft()
	}
	if o.OnlyMTP {
		if err := m.takeAsDraft(); err != nil {
			return nil, errors.Join(err, m.Close())
		}
	}
	return m, nil
}

func (m *Model) change(ctx context.Context, given job.Adapter, o Options) (err error) {
	m.changed = true
	if given.Delta {
		err = m.applyDelta(ctx, given.Path, o)
	} else {
		err = m.merge(ctx, given, o)
	}
	if err != nil {
		flag := "--lora"
		if given.Delta {
			flag = "--delta"
		}
		return fmt.Errorf("%s %s: %w", flag, given.Path, err)
	}
	return nil
}

func openPlain(ctx context.Context, ref string, o Options) (*Model, error) {
	f, file, err := locate(ctx, ref, o)
	switch {
	case err != nil:
		return nil, err
	case file == "":
		return openFolder(ctx, f, o)
	case strings.EqualFold(filepath.Ext(file), ".safetensors"):
		if m, err := openWanFile(ctx, file, o); m != nil || err != nil {
			return m, err
		}
	}
	m, err := openGGUF(file)
	switch {
	case err != nil:
		return nil, err
	case f != nil:
		m.takeTowerOnHub(f)
	case !arch.IsTower(m.Meta):
		m.findTower()
	}
	return m, nil
}

func openFolder(ctx context.Context, f *folder, o Options) (_ *Model, err error) {
	if o.Subfolder != "" {
		f, err = f.inner(o.Subfolder)
		if err != nil {
			return nil, err
		}
	}
	table, err := readTable(ctx, f)
	switch {
	case err != nil:
		return nil, err
	case table != nil:
		return openTable(ctx, f, table, o)
	}
	return openCheckpoint(ctx, f, o)
}

// fileSuffix matches what a GGUF's name adds to its model's: a float type, a
// shard's number and the extension.
var fileSuffix = regexp.MustCompile(`(?i)([-_.](b?f16|fp16|f32|fp32))?(-\d{5}-of-\d{5})?(\.gguf)?$`)

func openGGUF(path string) (*Model, error) {
	file, err := gguf.Open(path)
	if err != nil {
		if extension := strings.ToLower(filepath.Ext(path)); extension == ".safetensors" || extension == ".json" {
			return nil, fmt.Errorf("%s is only part of a checkpoint: give its folder, %s", path, filepath.Dir(path))
		}
		return nil, err
	}
	if deltafile.Is(file.Metadata()) {
		err := fmt.Errorf("%s is a delta, not a model: give its base, and it as --delta", path)
		return nil, errors.Join(err, file.Close())
	}
	m := &Model{
		Name:    cmp.Or(fileSuffix.ReplaceAllString(filepath.Base(path), ""), "model"),
		Meta:    file.Metadata(),
		Paths:   file.Paths(),
		Version: file.Version(),
		closers: []func() error{file.Close},
		Format:  "gguf",
	}
	for _, key := range m.Meta.Keys() {
		if strings.HasPrefix(key, "split.") {
			m.Meta.Delete(key)
		}
	}
	for _, info := range file.Tensors() {
		data, err := file.Data(info.Name)
		if err != nil {
			return nil, errors.Join(err, file.Close())
		}
		m.add(storedTensor(info, data))
	}
	return m, nil
}

func (m *Model) add(t *Tensor) {
	if m.byName == nil {
		m.byName = map[string]*Tensor{}
	}
	m.byName[t.Name] = t
	m.Tensors = append(m.Tensors, t)
}

// Inputs returns what no output may replace: the Paths, and the folders of the checkpoint and its adapters.
func (m *Model) Inputs() []string {
	inputs := slices.Concat(m.Paths, m.towerPaths)
	for _, path := range m.Paths {
		if name := filepath.Base(path); name == configName || name == adapter.ConfigName {
			inputs = append(inputs, filepath.Dir(path))
		}
	}
	return inputs
}

// Tensor returns the tensor of a GGUF name, or nil.
func (m *Model) Tensor(name string) *Tensor { return m.byName[name] }

// Infos describes the tensors, in order.
func (m *Model) Infos() []gguf.TensorInfo {
	infos := make([]gguf.TensorInfo, len(m.Tensors))
	for i, t := range m.Tensors {
		infos[i] = t.TensorInfo
	}
	return infos
}

// Close releases the files. What Read returned must not be used afterwards.
func (m *Model) Close() error {
	for _, t := range m.Tensors {
		t.unreadable = fs.ErrClosed
	}
	var errs []error
	for _, release := range m.closers {
		errs = append(errs, release())
	}
	return errors.Join(errs...)
}
