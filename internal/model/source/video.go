package source

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/authorship"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/checkpoint/quantized"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// pipelineParts are the folders in which a video model's repository has the parts that zq converts.
var pipelineParts = []string{"transformer", "transformer_2", "high_noise_model", "low_noise_model", "text_encoder"}

// tokenizerFolder lies beside a pipeline's text encoder.
const tokenizerFolder = "tokenizer"

// readTable returns nil for a checkpoint that is no part of a video model.
func readTable(ctx context.Context, f *folder) (*arch.Table, error) {
	if !f.has(configName) {
		return nil, nil
	}
	var config map[string]any
	if err := f.readJSON(ctx, configName, &config); err != nil {
		return nil, err
	}
	table, err := arch.TableFromConfig(config)
	if err != nil {
		return nil, fmt.Errorf("%s of %s: %w", configName, f.label, err)
	}
	return table, nil
}

// openWanFile returns nil for a safetensors file that holds anything else.
func openWanFile(ctx context.Context, path string, o Options) (*Model, error) {
	f := &folder{label: path, dir: filepath.Dir(path), weights: filepath.Base(path)}
	stored, err := checkpoint.Single(f.dir, f.weights).Open(ctx, nil)
	if err != nil {
		return nil, nil //nolint:nilerr // it is no whole model either way
	}
	names := map[string]arch.Stored{}
	for name := range stored.Tensors {
		names[name] = arch.Stored{}
	}
	if err := stored.Close(); err != nil || !arch.IsWan(names) {
		return nil, err
	}
	return openTable(ctx, f, arch.WanTable(0), o)
}

func openTable(ctx context.Context, f *folder, table *arch.Table, o Options) (*Model, error) {
	layout, err := f.layout(ctx)
	if err != nil {
		return nil, err
	}
	m := &Model{Name: f.partName(), Folder: f.dir, Format: "safetensors", Meta: &gguf.Metadata{}}
	m.Meta.Set("general.architecture", table.Architecture)
	m.Meta.Set("general.type", "model")
	m.Meta.Set("general.name", m.Name)
	m.Meta.Set("general.quantization_version", uint32(2))
	table.WriteKeys(m.Meta)
	if table.Vocabulary > 0 {
		if err := m.importTokenizer(ctx, f, table.Vocabulary, o); err != nil {
			return nil, err
		}
	}
	about := authorship.Model{Name: m.Name}
	about.Card, err = f.readCard(ctx, o.Progress)
	if err != nil {
		return nil, err
	}
	stored, err := f.openWeights(ctx, layout, o.HeadersOnly)
	if err != nil {
		return nil, err
	}
	m.closers, m.Missing = append(m.closers, stored.Close), f.missing.Load()
	if err := m.bindTable(table, stored.Tensors); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", f.label, err), m.Close())
	}
	m.Paths = slices.Compact(slices.Sorted(slices.Values(slices.Concat(m.Paths, f.used, stored.Paths))))
	m.describe(about)
	return m, nil
}

func (m *Model) bindTable(table *arch.Table, stored map[string]*checkpoint.Tensor) error {
	weights, _, err := quantized.Scheme{}.Weights(stored)
	if err != nil {
		return err
	}
	bindings, err := table.Match(describeWeights(weights))
	if err != nil {
		return err
	}
	return m.addBound(bindings, weights)
}

func (m *Model) importTokenizer(ctx context.Context, f *folder, rows int, o Options) (err error) {
	own := f
	if !f.has("tokenizer.json") {
		own, err = f.beside(tokenizerFolder)
		if err != nil || !own.has("tokenizer.json") {
			return fmt.Errorf("%s has no tokenizer.json, and no folder %q with one lies beside it: "+
				"save the tokenizer there", f.label, tokenizerFolder)
		}
	}
	if err := own.fetch(ctx, tokenizer.SourceFiles); err != nil {
		return err
	}
	m.TokenizerFolder, m.Paths = own.dir, own.used
	return tokenizer.Import(own.dir, m.Meta, tokenizer.ImportOptions{Rows: rows, Pooled: true, Progress: o.Progress})
}

// partName is modelName for what may be one file, or one folder of a pipeline.
func (f *folder) partName() string {
	if f.weights != "" {
		return strings.TrimSuffix(f.weights, filepath.Ext(f.weights))
	}
	name := f.modelName()
	if whole, err := filepath.Abs(filepath.Join(f.dir, "..")); err == nil && slices.Contains(pipelineParts, name) {
		return (&folder{dir: whole}).modelName() + "-" + name
	}
	return name
}
