package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/checkpoint/quantized"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// TowerPrefix begins the name of a tower's file. llama.cpp and Ollama know one by it.
const TowerPrefix = "mmproj-"

const (
	processorName      = "processor_config.json"
	imageProcessorName = "preprocessor_config.json"
)

// companion opens a model's tower when it is first needed.
type companion struct {
	mutex sync.Mutex
	open  func(ctx context.Context) (*Model, error)
	tower *Model
}

// HasTower reports whether Tower has one to open.
func (m *Model) HasTower() bool { return m.companion != nil }

// Tower returns the model's vision tower as an mmproj file has it, or nil. It is valid while m is open.
func (m *Model) Tower(ctx context.Context) (*Model, error) {
	c := m.companion
	if c == nil {
		return nil, nil
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.tower != nil {
		return c.tower, nil
	}
	tower, err := c.open(ctx)
	c.tower = tower
	return tower, err
}

func (m *Model) setTower(open func(ctx context.Context) (*Model, error)) {
	c := &companion{open: open}
	m.companion = c
	m.closers = append(m.closers, func() error {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		if c.tower == nil {
			return nil
		}
		return c.tower.Close()
	})
}

// TakeTower gives m the tower of another model, which it then keeps open until its own Close.
func (m *Model) TakeTower(from *Model) {
	m.companion = from.companion
	m.closers = append(m.closers, from.Close)
}

// chooseTower applies --mmproj and --no-mmproj.
func (m *Model) chooseTower(ctx context.Context, o Options) error {
	switch {
	case o.NoMMProj && o.MMProj != "":
		return errors.New("--mmproj and --no-mmproj contradict each other: give one")
	case o.NoMMProj || o.OnlyMTP:
		m.companion = nil
	case o.MMProj != "":
		ref := o.MMProj
		o.MMProj, o.OnlyMMProj, o.Adapters = "", false, nil
		other, err := Open(ctx, ref, o)
		if err != nil {
			return fmt.Errorf("--mmproj: %w", err)
		}
		m.towerPaths = other.Paths
		if arch.IsTower(other.Meta) {
			other.companion = &companion{tower: other}
		}
		m.TakeTower(other)
		if !m.HasTower() {
			return fmt.Errorf("--mmproj %s has no vision tower: give an mmproj file, or a checkpoint that has one", ref)
		}
	}
	return nil
}

// onlyTower returns a model's tower, which then closes the model.
func (m *Model) onlyTower(ctx context.Context) (*Model, error) {
	if arch.IsTower(m.Meta) {
		return m, nil
	}
	tower, err := m.Tower(ctx)
	if err == nil && tower == nil {
		err = fmt.Errorf("%s has no vision tower that zq knows: leave out --only-mmproj", m.Name)
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	view := *tower
	view.closers, view.Missing = []func() error{m.Close}, m.Missing
	return &view, nil
}

// dropChangedTower is for an adapter with some tensors. zq merges none into a tower, and the one that the model has
// would give other rows than the adapter was trained with.
func (m *Model) dropChangedTower(names iter.Seq[string], o Options) {
	for name := range names {
		if m.HasTower() && arch.InTower(name) {
			m.companion = nil
			o.Progress.Warnf("the adapter changes %.120q in the vision tower, which is left out, so the model takes "+
				"no images: merge the adapter with PEFT to keep it", name)
		}
	}
}

// ReadTower builds the graph of a model that Tower returned.
func (m *Model) ReadTower() (*arch.Tower, error) {
	var failed error
	spec, err := arch.ReadTower(m.Meta, m.Infos(), func(name string) float32 {
		t := m.Tensor(name)
		values := make([]float32, max(t.Columns(), 1))
		if t.unreadable == nil {
			failed = cmp.Or(failed, t.Floats(0, 1, values, nil))
		}
		return values[0]
	})
	if err := cmp.Or(err, failed); err != nil {
		return nil, fmt.Errorf("%s: %w", m.Name, err)
	}
	return spec, nil
}

// TowerView returns an overlay of a tower in which each weight of a Linear has a row for each output.
func (m *Model) TowerView(spec *arch.Tower) *Model {
	view := m.Overlay()
	for _, t := range view.Tensors {
		if values, changed := spec.AsMatrix(t.Name, t.values); changed {
			*t = *newTensor(t.Name, []int{values.Columns, values.Rows}, values)
		}
	}
	return view
}

// findTower looks beside a GGUF for the mmproj file of a model with the same name and width, and takes the largest.
func (m *Model) findTower() {
	name, _ := m.Meta.String("general.name")
	architecture, _ := m.Meta.String("general.architecture")
	width, _ := m.Meta.Int(architecture + ".embedding_length")
	folder := filepath.Dir(m.Paths[0])
	entries, _ := os.ReadDir(folder) // a folder that cannot be listed shows none
	found, largest := "", int64(0)
	for _, entry := range entries {
		candidate := filepath.Join(folder, entry.Name())
		if !IsTowerFile(entry.Name()) || name == "" {
			continue
		}
		info, err := os.Stat(candidate)
		if err == nil && info.Mode().IsRegular() && info.Size() > largest && isTowerOf(candidate, name, width) {
			found, largest = candidate, info.Size()
		}
	}
	if found != "" {
		m.towerPaths = []string{found}
		m.setTower(func(context.Context) (*Model, error) { return openGGUF(found) })
	}
}

// IsTowerFile goes by a file's name.
func IsTowerFile(name string) bool {
	name = strings.ToLower(path.Base(name))
	return strings.Contains(name, "mmproj") && strings.HasSuffix(name, ".gguf")
}

func isTowerOf(path, name string, width int) bool {
	file, err := gguf.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }() // it was only read
	own, _ := file.Metadata().String("general.name")
	output, _ := file.Metadata().Int("clip.vision.projection_dim")
	return strings.EqualFold(own, name) && output == width
}

// towerOnHub returns the mmproj file of a repository of GGUFs, in 16 bits if there is one, or "".
func (f *folder) towerOnHub() string {
	towers := slices.DeleteFunc(slices.Sorted(slices.Values(f.names)), func(name string) bool {
		return !IsTowerFile(name)
	})
	if len(towers) == 0 {
		return ""
	}
	isHalf := func(name string) bool { return strings.Contains(strings.ToLower(name), "f16") }
	return towers[max(0, slices.IndexFunc(towers, isHalf))]
}

// takeTowerOnHub downloads the file only when an image comes.
func (m *Model) takeTowerOnHub(f *folder) {
	if name := f.towerOnHub(); name != "" {
		m.setTower(func(ctx context.Context) (*Model, error) {
			if err := f.repo.Fetch(ctx, name); err != nil {
				return nil, err
			}
			return openGGUF(f.path(name))
		})
	}
}

// readTowerConfig returns nil for a checkpoint without a tower that zq knows.
func readTowerConfig(ctx context.Context, f *folder) (*arch.Tower, error) {
	var config, processor map[string]any
	if err := f.readJSON(ctx, configName, &config); err != nil || config["vision_config"] == nil {
		return nil, err
	}
	for _, name := range []string{imageProcessorName, processorName} {
		var settings map[string]any
		if f.has(name) {
			if err := f.readJSON(ctx, name, &settings); err != nil {
				return nil, err
			}
		}
		if name == processorName {
			settings, _ = settings["image_processor"].(map[string]any)
		}
		if settings != nil {
			processor = settings
		}
	}
	return arch.TowerFromConfig(config, processor)
}

// splitTower gives the model the tower among a checkpoint's weights, and takes those out. A tower that cannot be
// converted costs the model only its images.
func (m *Model) splitTower(ctx context.Context, f *folder, weights map[string]quantized.Weight, o Options) error {
	if o.NoMMProj || o.MMProj != "" || o.OnlyMTP {
		return nil
	}
	spec, err := readTowerConfig(ctx, f)
	var tower *Model
	if err == nil && spec != nil {
		tower, err = bindTower(spec, weights)
	}
	if err != nil && ctx.Err() == nil {
		o.Progress.Warnf("the vision tower of %s is left out, so the model takes no images: %v", f.label, err)
	}
	if tower == nil || err != nil {
		return ctx.Err()
	}
	maps.DeleteFunc(weights, func(name string, _ quantized.Weight) bool { return spec.Owns(name) })
	m.setTower(func(context.Context) (*Model, error) {
		tower.describeTower(m, spec)
		return tower, nil
	})
	return nil
}

func bindTower(spec *arch.Tower, weights map[string]quantized.Weight) (*Model, error) {
	bindings, err := spec.Match(describeWeights(weights))
	if err != nil || bindings == nil {
		return nil, err
	}
	tower := &Model{}
	return tower, tower.addBound(bindings, weights)
}

// addBound adds tensors that each have one source.
func (m *Model) addBound(bindings []nn.Binding, weights map[string]quantized.Weight) error {
	for _, b := range bindings {
		stored := weights[b.Sources[0]]
		values, err := stored.Open()
		if err != nil {
			return err
		}
		t := newTensor(b.Name, b.Shape, b.Fill([]lazytensor.Matrix{values}))
		if stored.Remote {
			t.unreadable = checkpoint.ErrRemote
		}
		m.add(t)
	}
	return nil
}

// describeTower gives a checkpoint's tower its keys, with the authorship of its language model.
func (m *Model) describeTower(of *Model, spec *arch.Tower) {
	m.Name, m.Paths, m.Format, m.Meta = TowerPrefix+of.Name, of.Paths, of.Format, &gguf.Metadata{}
	for _, key := range of.Meta.Keys() {
		if strings.HasPrefix(key, "general.") && !strings.HasPrefix(key, "general.sampling.") {
			value, _ := of.Meta.Get(key)
			m.Meta.Set(key, value)
		}
	}
	m.Meta.Set("general.architecture", arch.TowerArchitecture)
	m.Meta.Set("general.type", "mmproj")
	m.Meta.Set(sizeLabelKey, m.countedLabel())
	m.Meta.Set(fileTypeKey, fileTypes[m.MainType()])
	spec.WriteKeys(m.Meta)
}
