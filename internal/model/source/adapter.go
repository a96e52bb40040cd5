package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/storage/adapter"
	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// adapterWeights are PEFT's names, and MLX's.
var adapterWeights = []string{"adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"}

func isAdapterFile(name string) bool {
	return name == adapter.ConfigName || slices.Contains(adapterWeights, name)
}

// isAdapter reports whether a folder has an adapter and no whole model. Some trainers put the base's
// config.json beside an adapter.
func (f *folder) isAdapter() bool {
	return f.has(adapter.ConfigName) && (!f.has(configName) || !checkpoint.HasWeights(f.names))
}

func readAdapterConfig(ctx context.Context, f *folder) (*adapter.Config, error) {
	if err := f.fetch(ctx, among(adapter.ConfigName)); err != nil {
		return nil, err
	}
	path := f.path(adapter.ConfigName)
	data, err := pyjson.ReadBytes(path, pyjson.MaxBytes)
	if err != nil {
		return nil, err
	}
	config, err := adapter.Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// openAdapter reads a folder's adapter, whose weights become one of the model's files.
func (m *Model) openAdapter(ctx context.Context, f *folder) (*adapter.Adapter, error) {
	name := f.weights
	if index := slices.IndexFunc(adapterWeights, f.has); name == "" && index >= 0 {
		name = adapterWeights[index]
	}
	if !f.has(adapter.ConfigName) || name == "" {
		return nil, f.notAdapter()
	}
	config, err := readAdapterConfig(ctx, f)
	if err != nil {
		return nil, err
	}
	stored, err := f.openWeights(ctx, checkpoint.Single(f.dir, name), false)
	if err != nil {
		return nil, err
	}
	m.closers = append(m.closers, stored.Close)
	m.addPaths(f.used)
	m.addPaths(stored.Paths)
	return adapter.New(config, stored.Tensors)
}

func (m *Model) addPaths(paths []string) {
	for _, path := range paths {
		if !slices.Contains(m.Paths, path) {
			m.Paths = append(m.Paths, path)
		}
	}
}

func (f *folder) notAdapter() error {
	if inner := f.lastInner(adapter.ConfigName); inner != "" {
		return fmt.Errorf("%s is not an adapter: give one of those in it, such as %q", f.label, inner)
	}
	return fmt.Errorf("%s is not an adapter: it needs %s and one of %s",
		f.label, adapter.ConfigName, strings.Join(adapterWeights, ", "))
}

// mergeOwnAdapter merges the adapter whose tensors are among a checkpoint's, as they are in the state dict
// of a model that PEFT has wrapped.
func (m *Model) mergeOwnAdapter(ctx context.Context, f *folder, own map[string]*checkpoint.Tensor, o Options) error {
	if len(own) == 0 {
		if len(o.Adapters) == 0 && f.has(adapter.ConfigName) && slices.ContainsFunc(adapterWeights, f.has) {
			o.Progress.Warnf("%s holds an adapter too, which is left out: "+
				"unless the weights have it already, add --lora %[1]s",
				f.label)
		}
		return nil
	}
	if !f.has(adapter.ConfigName) {
		return fmt.Errorf("%s has an adapter's tensors among its own, and no %s to say how they apply: "+
			"copy that there, "+
			"or save the model after merge_and_unload()", f.label, adapter.ConfigName)
	}
	config, err := readAdapterConfig(ctx, f)
	if err != nil {
		return err
	}
	config.Layers = nil // the checkpoint has the copies
	a, err := adapter.New(config, own)
	if err == nil {
		err = m.mergeAdapter(ctx, a, 1, o)
	}
	if err != nil {
		return fmt.Errorf("the adapter in %s: %w", f.label, err)
	}
	o.Progress.Notef("%s has an adapter's tensors among its own: they are merged", f.label)
	return nil
}

// matchAdapter finds the tensors that an adapter changes. Each change checks its own shapes.
func matchAdapter(a *adapter.Adapter, spec *arch.Spec) ([]nn.Binding, error) {
	stored := make(map[string]arch.Stored, len(a.Changes))
	for name, change := range a.Changes {
		stored[name] = arch.Stored{AnyShape: true, Spare: change.Optional}
	}
	bindings, err := spec.MatchSome(stored, true)
	if err == nil && len(bindings) == 0 {
		return nil, errors.New("it changes no part of the model of text")
	}
	return bindings, err
}
