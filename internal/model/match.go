package model

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// wrappers matches what comes before a name, or not, by which class saved the model.
var wrappers = regexp.MustCompile(`^((base_model|model|language_model|transformer|bert|distilbert)\.)+`)

var oldNormNames = strings.NewReplacer("LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias")

// shortName returns the same for all spellings of a stored name.
func shortName(name string) string { return oldNormNames.Replace(wrappers.ReplaceAllString(name, "")) }

var (
	// buffers matches the short names that hold no weights.
	buffers = regexp.MustCompile(`(rotary_emb\w*\.(inv_freq|cos_cached|sin_cached)|\.attn\.(masked_)?bias|^embeddings\.(position|token_type)_ids)$`)
	// otherParts matches those of parts that a model of text does without: for images and
	// sound, and the heads of an encoder's pretraining.
	otherParts = regexp.MustCompile(`^(vision_tower|vision_model|visual|multi_modal_projector|audio_tower|image_newline|pooler|cls\.(predictions|seq_relationship)|vocab_(transform|layer_norm|projector))\b`)
	layerName  = regexp.MustCompile(`^layers\.(\d+)\.`)
)

// Stored describes a checkpoint's tensor.
type Stored struct {
	// Shape is in PyTorch's order.
	Shape []int
	// Spare says that it may be left out.
	Spare bool
	// AnyShape says that the caller checks the shape.
	AnyShape bool
}

// matcher finds slots among stored tensors.
type matcher struct {
	stored map[string]Stored
	names  map[string]string // from short to stored
	used   map[string]bool
	// upright says that what is usually stored transposed is not, as in MLX.
	upright bool
}

func newMatcher(stored map[string]Stored) (*matcher, error) {
	m := &matcher{stored: stored, names: map[string]string{}, used: map[string]bool{}}
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		short := shortName(name)
		if other, twice := m.names[short]; twice {
			return nil, fmt.Errorf("tensors %.120q and %.120q are the same weight: remove one", other, name)
		}
		if !buffers.MatchString(short) {
			m.names[short] = name
		}
	}
	return m, nil
}

// bind returns the first of a slot's forms that has any tensor. A source that is absent is "".
func (m *matcher) bind(slot Slot) (b Binding, found bool, err error) {
	for _, form := range slot.Forms {
		if m.upright && form.Transposed && form.Period == 0 {
			form.Transposed, form.Shape = false, reversed(form.Shape)
		}
		b = Binding{Slot: slot, Form: form}
		for i := range max(form.Count, 1) {
			name := m.names[shortName(form.name(i))]
			b.Sources, found, m.used[name] = append(b.Sources, name), found || name != "", true
			if shape := m.stored[name].Shape; name != "" && !m.stored[name].AnyShape && !slices.Equal(shape, form.Shape) {
				return b, found, fmt.Errorf("tensor %q has shape %v, but the model's config calls for %v", name, shape, form.Shape)
			}
		}
		if found {
			break
		}
	}
	return b, found, nil
}

// unused returns, sorted, the stored names that no slot took.
func (m *matcher) unused() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Values(m.names)), func(name string) bool { return m.used[name] || m.stored[name].Spare })
}

// Match pairs the model's tensors, in the order to write them, with those of a
// checkpoint. Every stored tensor must be used, be a known buffer, or be among those
// that it returns as left out. A tied model's stored head is among the bindings: only
// its values can tell whether it is needed.
func (v *Conversion) Match(stored map[string]Stored) (bindings []Binding, leftOut []string, err error) {
	m, err := newMatcher(stored)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(v.factors)) {
		bindings = append(bindings, Binding{Slot: Slot{Name: name, Shape: []int{len(v.factors[name])}, Float32: true, Values: v.factors[name]}})
	}
	var absent []Slot
	for _, slot := range v.architecture.slots(&v.Spec) {
		if slot.Name == Embedding && v.Tied { // saving a tied pair once may keep either name
			slot.Forms = append(slot.Forms, Form{Name: "lm_head.weight", Shape: slot.Forms[0].Shape})
		}
		if strings.HasSuffix(slot.Name, "attn_q_norm.weight") {
			slot.Scale = v.queryScale
		}
		if len(slot.Forms) == 0 {
			continue
		}
		if f := slot.Forms[0]; f.Transposed && f.Period == 0 && f.Shape[0] != f.Shape[1] {
			m.upright = slices.Equal(stored[m.names[shortName(f.Name)]].Shape, reversed(f.Shape))
		}
		b, found, err := m.bind(slot)
		switch gap := slices.Index(b.Sources, ""); {
		case err != nil:
			return nil, nil, fmt.Errorf("%w: use the config.json that was saved with these weights", err)
		case found && gap >= 0:
			return nil, nil, missing(b.Form.name(gap), 0)
		case found:
			bindings = append(bindings, b)
		default:
			absent = append(absent, slot)
		}
	}
	unknown := slices.DeleteFunc(m.unused(), func(name string) bool {
		if v.doesWithout(shortName(name)) {
			leftOut = append(leftOut, name)
		}
		return v.doesWithout(shortName(name))
	})
	if len(unknown) > 0 {
		return nil, nil, fmt.Errorf("tensor %.120q%s is %w: a %s model of %d layers has no place for it, and leaving it out could change the results",
			unknown[0], andMore(len(unknown)-1), ErrUnsupported, v.Spec.Architecture, v.Spec.Layers)
	}
	return bindings, leftOut, v.checkAbsent(absent, bindings)
}

func (v *Conversion) doesWithout(short string) bool {
	if match := layerName.FindStringSubmatch(short); match != nil && v.Spec.Latent.Rank > 0 { // DeepSeek drafts tokens in a layer past the last
		layer, _ := strconv.Atoi(match[1])
		return layer == v.Spec.Layers
	}
	return otherParts.MatchString(short)
}

// checkAbsent allows an optional tensor to be absent only from all layers at once.
func (v *Conversion) checkAbsent(absent []Slot, present []Binding) error {
	role := func(slot Slot) string { return strings.TrimLeft(strings.TrimPrefix(slot.Name, "blk."), "0123456789") }
	roles := map[string]bool{}
	for _, b := range present {
		roles[role(b.Slot)] = true
	}
	needed := slices.DeleteFunc(slices.Clone(absent), func(slot Slot) bool { return slot.optional && !roles[role(slot)] })
	if len(needed) > 0 {
		return missing(needed[0].Forms[0].name(0), len(needed)-1)
	}
	if slices.ContainsFunc(absent, func(slot Slot) bool { return slot.Name == Output }) && !v.Tied && v.Spec.Pooling == NoPooling {
		return fmt.Errorf("tensor %q is missing, and the embeddings are not tied: save the model with its head, or set tie_word_embeddings in config.json if they are", "lm_head.weight")
	}
	return nil
}

func missing(name string, more int) error {
	return fmt.Errorf("tensor %q%s is missing: download or save the whole model again", name, andMore(more))
}

func andMore(count int) string {
	if count == 0 {
		return ""
	}
	return fmt.Sprintf(" (with %d more)", count)
}

// MatchSome is Match for changes to some of a model's tensors, under their names in a
// checkpoint. With upright, none is stored transposed.
func (s *Spec) MatchSome(stored map[string]Stored, upright bool) (bindings []Binding, err error) {
	a, err := findArchitecture(s.Architecture)
	if err != nil {
		return nil, err
	}
	m, err := newMatcher(stored)
	if err != nil {
		return nil, err
	}
	m.upright = upright
	for _, slot := range a.slots(s) {
		if b, found, err := m.bind(slot); err != nil {
			return nil, err
		} else if found {
			bindings = append(bindings, b)
		}
	}
	for _, name := range m.unused() {
		if !otherParts.MatchString(shortName(name)) {
			return nil, fmt.Errorf("a %s model of %d layers has no tensor %.120q", s.Architecture, s.Layers, name)
		}
	}
	return bindings, nil
}
