// Package adapter reads what PEFT and MLX save of a fine-tune, as changes to a checkpoint's
// tensors: LoRA and its variants, IA3, LoHa, LoKr, OFT and others that merge into the weights.
// It knows nothing of architectures, and opens no files.
package adapter

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// Adapter is a fine-tune, as what it does to its base.
type Adapter struct {
	*Config
	// Changes go by the names that the base's tensors have in a checkpoint.
	Changes map[string]*Change

	// shared has the tensors that belong to no module, such as VeRA's projections.
	shared map[string]*checkpoint.Tensor
}

// module is an adapter's own tensors for one module of the base.
type module struct {
	*Adapter
	place
	// left has those that no change has taken yet, by role.
	left map[string]*checkpoint.Tensor
}

// New reads an adapter's tensors. Each one is used, or is refused by name.
func New(c *Config, tensors map[string]*checkpoint.Tensor) (*Adapter, error) {
	if len(tensors) == 0 {
		return nil, errors.New("the adapter has no tensors: save it again")
	}
	a := &Adapter{Config: c, Changes: map[string]*Change{}, shared: map[string]*checkpoint.Tensor{}}
	modules := map[place]map[string]*checkpoint.Tensor{}
	for _, stored := range slices.Sorted(maps.Keys(tensors)) {
		t, name := tensors[stored], parseName(stored, c.MLX)
		var earlier *checkpoint.Tensor
		switch name.role {
		case rolePlain, roleBase, roleCopy:
			a.keepWhole(name, t)
		case "vera_A", "vera_B":
			a.shared[name.role] = t
		default:
			if modules[name.place] == nil {
				modules[name.place] = map[string]*checkpoint.Tensor{}
			}
			earlier = modules[name.place][name.role]
			modules[name.place][name.role] = t
		}
		if earlier != nil {
			return nil, fmt.Errorf("tensors %.120q and %.120q are of two adapters: "+
				"save one alone, with save_pretrained",
				earlier.Name, t.Name)
		}
	}
	for _, at := range slices.SortedFunc(maps.Keys(modules), comparePlaces) {
		if err := (module{a, at, modules[at]}).read(); err != nil {
			return nil, fmt.Errorf("the adapter's tensors for %.120q %w", at.module, err)
		}
	}
	return a, nil
}

func comparePlaces(a, b place) int {
	return cmp.Or(cmp.Compare(a.module, b.module), cmp.Compare(a.depth, b.depth))
}

// change returns the change to a tensor, which it makes if need be.
func (a *Adapter) change(name string) *Change {
	if a.Changes[name] == nil {
		a.Changes[name] = &Change{upright: a.MLX}
	}
	return a.Changes[name]
}

// keepWhole records a tensor that takes the place of the base's. PEFT saves a trained copy under the
// plain name, so only the config tells it from the base's own weight.
func (a *Adapter) keepWhole(name tensorName, t *checkpoint.Tensor) {
	change := a.change(name.tensor)
	if name.role == roleCopy || name.role == rolePlain && a.copies(name.tensor) {
		change.trained = t
	} else {
		change.saved = t
	}
}

func (m module) read() error {
	if err := m.readTokens(); err != nil {
		return err
	}
	if len(m.left) > 0 && m.method.read != nil {
		if err := m.method.read(m); err != nil {
			return err
		}
	}
	if len(m.left) > 0 {
		first := slices.Min(slices.Collect(maps.Keys(m.left)))
		return fmt.Errorf("include %.160q, which zq does not know in this kind of adapter: %s",
			m.left[first].Name, wayOut)
	}
	return nil
}

// take returns the module's tensor of a role, or nil.
func (m module) take(role string) *checkpoint.Tensor {
	t := m.left[role]
	delete(m.left, role)
	return t
}

func (m module) has(role string) bool { return m.left[role] != nil }

// matrix takes a tensor that must be there, with a number of dimensions.
func (m module) matrix(role string, dimensions int) (lazytensor.Matrix, error) {
	t := m.take(role)
	if t == nil {
		return lazytensor.Matrix{}, fmt.Errorf("lack %s: save it again", role)
	}
	return matrixOf(t, dimensions)
}

func matrixOf(t *checkpoint.Tensor, dimensions int) (lazytensor.Matrix, error) {
	if slices.Contains(t.Shape, 0) {
		return lazytensor.Matrix{}, errors.New("are empty, as when DeepSpeed or FSDP saves without gathering them: " +
			"gather the weights, and save it again")
	}
	if len(t.Shape) != dimensions {
		return lazytensor.Matrix{}, fmt.Errorf("include %.160q, which has the shape %v where %d dimensions belong: "+
			"save it again",
			t.Name, t.Shape, dimensions)
	}
	values, err := t.Matrix()
	if err != nil {
		return values, fmt.Errorf("cannot be read (%w)", err)
	}
	return values, nil
}

// values takes a tensor that must be there, and reads it whole.
func (m module) values(role string, dimensions int) ([]float32, error) {
	matrix, err := m.matrix(role, dimensions)
	if err != nil {
		return nil, err
	}
	values, err := finite(matrix)
	if err != nil {
		return nil, fmt.Errorf("cannot be used (%w)", err)
	}
	return values, nil
}

// setStep gives one of the module's tensors its step, and returns that tensor's change.
func (m module) setStep(parameter string, s step) (*Change, error) {
	change := m.change(m.module + "." + parameter)
	if change.step != nil {
		return nil, errors.New("are of two adapters, one around the other: save one alone")
	}
	change.step = s
	return change, nil
}

// copies reports whether modules_to_save names a module that holds a tensor. PEFT goes by how a
// module's name ends.
func (c *Config) copies(tensor string) bool {
	return slices.ContainsFunc(c.settings.ModulesToSave, func(end string) bool {
		return strings.Contains(tensor, end+".")
	})
}
