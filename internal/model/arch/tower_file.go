package arch

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// TowerArchitecture is the general.architecture of an mmproj file.
const TowerArchitecture = "clip"

const (
	visionPrefix = "clip.vision."
	keyMerge     = "projector.scale_factor"
)

// IsTower reports whether a file is an mmproj file.
func IsTower(meta *gguf.Metadata) bool {
	name, _ := meta.String("general.architecture")
	return name == TowerArchitecture
}

// TowerFromConfig reads a checkpoint's config.json, and the settings of its image processor, which may be nil.
// It returns nil for a model without a tower that zq knows.
func TowerFromConfig(values, processor map[string]any) (*Tower, error) {
	var err error
	whole := &config{values: values, err: &err}
	index := slices.IndexFunc(towerKinds, func(kind *towerKind) bool {
		return slices.Contains(kind.modelTypes, whole.text("model_type", ""))
	})
	if index < 0 || !whole.has("vision_config") {
		return nil, nil
	}
	t := towerKinds[index].newTower()
	p := &config{values: processor, path: "the image processor's ", err: &err}
	p.requireFlag("do_resize", true)
	p.requireFlag("do_rescale", true)
	if math.Abs(255*p.positive("rescale_factor", 1.0/255)-1) > 1e-6 {
		p.reject("rescale_factor", "1/255")
	}
	if p.flag("do_normalize", t.Mean != [3]float32{}) {
		readChannels(p, "image_mean", &t.Mean)
		readChannels(p, "image_std", &t.Deviation)
	} else {
		t.Mean, t.Deviation = [3]float32{}, [3]float32{1, 1, 1}
	}
	t.kind.read(whole, p, t)
	if err != nil {
		return nil, err
	}
	return t, t.check()
}

func readChannels(c *config, key string, channels *[3]float32) {
	items := lookup[[]any](c, key, nil, "a list of 3 numbers")
	for i, item := range items {
		number, ok := item.(float64)
		if !ok || len(items) != len(channels) {
			c.reject(key, "a list of 3 numbers")
			return
		}
		channels[i] = float32(number)
	}
}

// requireSize refuses a number that an mmproj file has no key for, unless it is the usual one.
func (c *config) requireSize(key string, only int) {
	if size := c.size(key, only); size != only {
		c.fail(fmt.Errorf("%s%s = %d is %w: llama.cpp always runs this tower with %d",
			c.path, key, size, ErrUnsupported, only))
	}
}

// Match pairs the tower's tensors with those of a checkpoint. It returns no bindings if that has none of them.
func (t *Tower) Match(stored map[string]Stored) ([]nn.Binding, error) {
	stored = maps.Clone(stored)
	maps.DeleteFunc(stored, func(name string, _ Stored) bool { return !t.Owns(name) })
	m, err := newMatcher(stored)
	if err != nil || len(stored) == 0 {
		return nil, err
	}
	model, _ := t.model(hasAll)
	var bindings []nn.Binding
	for _, tensor := range model.Tensors {
		b, found, err := m.bind(tensor)
		switch {
		case err != nil:
			return nil, err
		case found:
			bindings = append(bindings, b)
		case !tensor.Optional:
			return nil, missing(tensor.Forms[0].Name, 0)
		}
	}
	for _, name := range m.unused() {
		if !strings.Contains(name, ".head.") { // SigLIP's pooling, which no language model reads
			return nil, fmt.Errorf("tensor %.120q is %w: a %s tower has no place for it",
				name, ErrUnsupported, t.Projector)
		}
	}
	return bindings, nil
}

// Owns reports whether a checkpoint's tensor is a part of the tower, which may be nil.
func (t *Tower) Owns(stored string) bool {
	module, _, _ := strings.Cut(shortName(stored), ".")
	return t != nil && slices.Contains(t.kind.modules, module)
}

// InTower reports whether a checkpoint's tensor is a part of any kind of tower.
func InTower(stored string) bool {
	return slices.ContainsFunc(towerKinds, func(kind *towerKind) bool { return kind.newTower().Owns(stored) })
}

// sizes lists the keys that every tower has.
func (t *Tower) sizes(visit func(key string, size *int)) {
	visit("projection_dim", &t.Output)
	visit("image_size", &t.ImageSize)
	visit("patch_size", &t.Patch)
	visit(keyWidth, &t.Width)
	visit(keyFeedForward, &t.FeedForward)
	visit(keyLayers, &t.Layers)
	visit(keyHeads, &t.Heads)
}

// WriteKeys sets those that llama.cpp's mtmd reads.
func (t *Tower) WriteKeys(meta *gguf.Metadata) {
	k := keyWriter{meta, visionPrefix}
	meta.Set("clip.has_vision_encoder", true)
	if t.kind == &gemma4Tower { // its file may have an encoder of sound too
		meta.Set(visionPrefix+"projector_type", t.Projector)
	} else {
		meta.Set("clip.projector_type", t.Projector)
	}
	meta.Set("clip.use_gelu", true)
	t.sizes(func(key string, size *int) { k.count(key, size, 0) })
	meta.Set(visionPrefix+"attention.layer_norm_epsilon", t.Epsilon)
	meta.Set(visionPrefix+"image_mean", t.Mean[:])
	meta.Set(visionPrefix+"image_std", t.Deviation[:])
	t.kind.keys(t, k)
}

// ReadTower builds the graph of an mmproj file, and checks that it reads every tensor but those for sound.
// scalar returns the value of a tensor that has only one.
func ReadTower(meta *gguf.Metadata, tensors []gguf.TensorInfo, scalar func(name string) float32) (*Tower, error) {
	if sees, _ := meta.Bool("clip.has_vision_encoder"); !sees || !IsTower(meta) {
		return nil, errors.New("it is no mmproj file with a vision tower: give the one that came with the model")
	}
	projector, _ := meta.String("clip.projector_type")
	ofVision, _ := meta.String(visionPrefix + "projector_type")
	kind, err := findTowerKind(cmp.Or(projector, ofVision))
	if err != nil {
		return nil, err
	}
	t, shapes := kind.newTower(), map[string][]int{}
	for _, tensor := range tensors {
		if !strings.HasPrefix(tensor.Name, "a.") && !strings.HasPrefix(tensor.Name, "mm.a.") {
			shapes[tensor.Name] = tensor.Shape
		}
	}
	if err := t.readKeys(meta); err != nil {
		return nil, err
	}
	t.readShapes(shapes)
	if err := t.check(); err != nil {
		return nil, err
	}
	t.scalar = scalar
	m, g := t.model(func(name string) bool { return shapes[name] != nil })
	t.Graph = g
	if err := checkShapes(m.Tensors, shapes); err != nil {
		return nil, err
	}
	for _, tensor := range m.Tensors {
		delete(shapes, tensor.Name)
	}
	if len(shapes) > 0 {
		return nil, fmt.Errorf("tensor %.80q is %w: zq knows no such part of a %s tower",
			slices.Min(slices.Collect(maps.Keys(shapes))), ErrUnsupported, t.Projector)
	}
	return t, nil
}

func (t *Tower) readKeys(meta *gguf.Metadata) error {
	k := &keyReader{meta: meta, prefix: visionPrefix}
	t.sizes(func(key string, size *int) { *size = k.size(key, 0) })
	t.Epsilon = cmp.Or(k.number("attention.layer_norm_epsilon"), 1e-6)
	mean, _ := meta.Floats(k.take("image_mean"))
	deviation, _ := meta.Floats(k.take("image_std"))
	if len(mean) != 3 || len(deviation) != 3 {
		return fmt.Errorf("keys %simage_mean and image_std must each list 3 numbers", visionPrefix)
	}
	t.Mean, t.Deviation = [3]float32(mean), [3]float32(deviation)
	t.kind.keys(t, k)
	k.passOver("projector_type")
	if silu, _ := meta.Bool("clip.use_silu"); silu {
		return fmt.Errorf("clip.use_silu is %w in a %s tower", ErrUnsupported, t.Projector)
	}
	for _, key := range meta.Keys() {
		if strings.HasPrefix(key, visionPrefix) && !k.applied[key] {
			k.fail(fmt.Errorf("key %.120q is %w in a %s tower", key, ErrUnsupported, t.Projector))
		}
	}
	return k.err
}

// readShapes takes what no key says, or what early files have wrong.
func (t *Tower) readShapes(shapes map[string][]int) {
	if up := shapes["v.blk.0.ffn_up.weight"]; len(up) == 2 {
		t.swapped, t.FeedForward = up[0] != t.Width, up[1]
		if t.swapped {
			t.FeedForward = up[0]
		}
	}
	t.positions = 1
	switch table := shapes[TowerPositions]; len(table) {
	case 2:
		t.positions = int(math.Sqrt(float64(table[1])))
	case 3:
		t.positions = table[1]
	}
}

// AsMatrix returns a tensor with a row for each output of its Linear, and false for one that is stored so.
func (t *Tower) AsMatrix(name string, stored lazytensor.Matrix) (lazytensor.Matrix, bool) {
	switch {
	case strings.HasPrefix(name, TowerPatches):
		return stored.Reshaped(t.patchValues()), true
	case name == gemmaProjection+".weight" && t.kind == &gemma3Tower:
		return stored.As(gguf.F32).Transposed(), true
	}
	return stored, false
}
