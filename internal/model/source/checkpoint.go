package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/authorship"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/checkpoint/quantized"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

const configName = "config.json"

// openCheckpoint goes from the smallest files to the largest, so that whatever
// can be refused is refused before the weights are downloaded.
func openCheckpoint(ctx context.Context, f *folder, o Options) (*Model, error) {
	if f.isAdapter() && f.weights == "" {
		return nil, f.notCheckpoint()
	}
	conversion, scheme, err := readConfig(ctx, f)
	if err == nil && o.OnlyMTP {
		err = conversion.KeepOnlyDraft()
	}
	if err != nil {
		return nil, err
	}
	for _, warning := range conversion.Warnings {
		o.Progress.Warnf("%s", warning)
	}
	layout, err := f.layout(ctx)
	if err != nil {
		return nil, err
	}
	m := &Model{Name: f.modelName(), Folder: f.dir, TokenizerFolder: f.dir, Format: "safetensors"}
	if checkpoint.IsPickle(layout.Files[0]) {
		m.Format = "pytorch"
	}
	m.Meta, err = readMetadata(ctx, f, &conversion.Spec, o)
	if err != nil {
		return nil, err
	}
	about := authorship.Model{Name: m.Name, TrainedAs: f.trainedAs}
	about.Card, err = f.readCard(ctx, o.Progress)
	if err != nil {
		return nil, err
	}
	if !scheme.Supported() && f.repo != nil && !o.HeadersOnly {
		if err := checkHeaders(ctx, f, layout, scheme); err != nil {
			return nil, err
		}
	}
	stored, err := f.openWeights(ctx, layout, o.HeadersOnly)
	if err != nil {
		return nil, err
	}
	m.closers, m.Missing = append(m.closers, stored.Close), f.missing.Load()
	if n := len(stored.Unlisted); n > 0 {
		o.Progress.Warnf("%s does not list %d of the shards' tensors, such as %.120q: they are left out",
			layout.Index, n, stored.Unlisted[0])
	}
	if err := m.addDenseSteps(ctx, f, stored, o); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	if err := m.takeTensors(ctx, f, conversion, scheme, stored.Tensors, o); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	m.Paths = slices.Compact(slices.Sorted(slices.Values(append(f.used, stored.Paths...))))
	m.describe(about)
	return m, nil
}

// layout finds the files of weights.
func (f *folder) layout(ctx context.Context) (*checkpoint.Layout, error) {
	if f.weights != "" {
		return checkpoint.Single(f.dir, f.weights), nil
	}
	if err := f.fetch(ctx, among(checkpoint.IndexOf(f.names))); err != nil {
		return nil, err
	}
	return checkpoint.Locate(f.dir, f.names)
}

// takeTensors makes the model's tensors of the stored ones.
func (m *Model) takeTensors(ctx context.Context, f *folder, conversion *arch.Conversion, scheme quantized.Scheme,
	stored map[string]*checkpoint.Tensor, o Options,
) error {
	base, ofAdapter, err := adapter.Split(stored)
	if err != nil {
		return err
	}
	weights, method, err := scheme.Weights(base)
	if err != nil {
		return err
	}
	m.Scheme = method
	if scheme.Name != "" && scheme.Name != method {
		o.Progress.Notef("%s names the quantization %.80q, but the tensors are %s: they are read as they are stored",
			configName, scheme.Name, cmp.Or(method, "floats"))
	}
	if err := m.splitTower(ctx, f, weights, o); err != nil {
		return err
	}
	if err := m.bind(ctx, f, conversion, weights, o); err != nil {
		return err
	}
	if conversion.Spec.Pooling == arch.Rank && m.Tensor(arch.Classifier) == nil {
		if err := m.addAnswerRows(); err != nil {
			return err
		}
	}
	return m.mergeOwnAdapter(ctx, f, ofAdapter, o)
}

// checkHeaders refuses weights that zq cannot read, without downloading them.
func checkHeaders(ctx context.Context, f *folder, layout *checkpoint.Layout, scheme quantized.Scheme) error {
	headers, err := f.openWeights(ctx, layout, true)
	if err != nil {
		return err
	}
	_, _, err = scheme.Weights(headers.Tensors)
	return errors.Join(err, headers.Close())
}

func readConfig(ctx context.Context, f *folder) (conversion *arch.Conversion, scheme quantized.Scheme, err error) {
	if !f.has(configName) {
		return nil, scheme, f.notCheckpoint()
	}
	var config map[string]any
	if err := f.readJSON(ctx, configName, &config); err != nil {
		return nil, scheme, err
	}
	for _, name := range slices.Sorted(maps.Keys(quantized.SettingsFiles)) {
		if f.has(name) && config != nil && config["quantization_config"] == nil {
			settings := map[string]any{"quant_method": quantized.SettingsFiles[name]}
			if err := f.readJSON(ctx, name, &settings); err != nil {
				return nil, scheme, err
			}
			config["quantization_config"] = settings
		}
	}
	conversion, err = arch.FromConfig(config)
	if err == nil {
		scheme, err = quantized.Parse(config)
	}
	if err != nil {
		return nil, scheme, fmt.Errorf("%s of %s: %w", configName, f.label, err)
	}
	f.trainedAs, _ = config["_name_or_path"].(string)
	return conversion, scheme, readPooling(ctx, f, &conversion.Spec, f.trainedAs)
}

func (f *folder) readJSON(ctx context.Context, name string, v any) error {
	if err := f.fetch(ctx, among(name)); err != nil {
		return err
	}
	return pyjson.ReadFile(f.path(name), v)
}

func readMetadata(ctx context.Context, f *folder, spec *arch.Spec, o Options) (*gguf.Metadata, error) {
	if err := f.fetch(ctx, tokenizer.SourceFiles); err != nil {
		return nil, err
	}
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", spec.Architecture)
	meta.Set("general.type", "model")
	meta.Set("general.name", f.modelName())
	meta.Set(fileTypeKey, uint32(0)) // it gets its value from the tensors, and its place in the order here
	meta.Set("general.quantization_version", uint32(2))
	if err := readSampling(f, meta, o.Progress); err != nil {
		return nil, err
	}
	spec.WriteKeys(meta)
	if err := writeLengthRules(ctx, f, spec, meta); err != nil {
		return nil, err
	}
	return meta, prompt.Import(f.dir, meta, tokenizer.ImportOptions{
		Rows: spec.Vocabulary, Pre: o.TokenizerPre, Pooled: spec.Pooling != arch.NoPooling, Progress: o.Progress,
	})
}

func describeWeights(weights map[string]quantized.Weight) map[string]arch.Stored {
	stored := make(map[string]arch.Stored, len(weights))
	for name, w := range weights {
		stored[name] = arch.Stored{Shape: w.Shape, Spare: w.Spare}
	}
	return stored
}

// bind gives the model its tensors.
func (m *Model) bind(ctx context.Context, f *folder, conversion *arch.Conversion,
	weights map[string]quantized.Weight, o Options,
) error {
	bindings, leftOut, err := conversion.Match(describeWeights(weights))
	if err != nil {
		return fmt.Errorf("%s: %w", f.label, err)
	}
	if conversion.Spec.DraftLayers > 0 { // only the tensors have shown that
		conversion.Spec.WriteKeys(m.Meta)
	}
	if conversion.DraftNeedsNewRuntime() && !o.NoMTP {
		o.Progress.Warnf("older builds of llama.cpp, such as b9222, do not load a %s file with its MTP head: "+
			"--no-mtp leaves that out", conversion.Spec.Architecture)
	}
	if len(leftOut) > 0 {
		o.Progress.Notef("%d tensors that are no part of the model of text are left out, such as %.120q",
			len(leftOut), leftOut[len(leftOut)-1])
	}
	for _, b := range bindings {
		sources, remote := make([]lazytensor.Matrix, len(b.Sources)), false
		for i, name := range b.Sources {
			sources[i], err = weights[name].Open()
			if err != nil {
				return err
			}
			remote = remote || weights[name].Remote
		}
		t := newTensor(b.Name, b.Shape, b.Fill(sources))
		if remote {
			t.unreadable = checkpoint.ErrRemote
		}
		if b.Scale != 0 {
			m.Meta.Set(queryScaleKey, b.Scale)
		}
		if b.Name == arch.Output && conversion.Tied {
			same, err := sameValues(ctx, m.Tensor(arch.Embedding), t)
			if err != nil {
				return err
			}
			if same {
				continue
			}
			o.Progress.Warnf("%s ties the embeddings, but the stored %s differs from them: "+
				"it is kept as the output matrix",
				configName, b.Sources[0])
		}
		m.add(t)
	}
	return nil
}

// sameValues compares two tensors of one shape. If either has not been downloaded, it
// goes by their first, middle and last pieces, if those can be had.
func sameValues(ctx context.Context, a, b *Tensor) (bool, error) {
	piece := max(1, 1<<15/a.Columns())
	step, x, y := piece, make([]float32, piece*a.Columns()), make([]float32, piece*a.Columns())
	if a.unreadable != nil || b.unreadable != nil {
		step = max(piece, (a.Rows()-piece)/2)
	}
	for first := 0; first < a.Rows(); first += step {
		count := min(piece, a.Rows()-first)
		err := ctx.Err()
		if err == nil {
			err = a.named(a.values.Floats(first, count, x, nil))
		}
		if err == nil {
			err = b.named(b.values.Floats(first, count, y, nil))
		}
		if errors.Is(err, checkpoint.ErrRemote) {
			return a.Type == b.Type, nil
		}
		if err != nil || !slices.Equal(x, y) {
			return false, err
		}
	}
	return true, nil
}
