package arch

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/model/nn"
)

// wrappers matches what comes before a name, or not, by which class saved the model.
var wrappers = regexp.MustCompile(`^((base_model|model|language_model|text_model|diffusion_model|` +
	`transformer|bert|distilbert|roberta)\.)+`)

var oldNormNames = strings.NewReplacer("LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias")

// shortName returns the same for all spellings of a stored name.
func shortName(name string) string { return oldNormNames.Replace(wrappers.ReplaceAllString(name, "")) }

var (
	// buffers matches the short names that hold no weights.
	buffers = regexp.MustCompile(`(rotary_emb\w*\.(inv_freq|cos_cached|sin_cached)|` +
		`\.attn\.(masked_)?bias|^embeddings\.(position|token_type)_ids)$`)
	// otherParts matches those of parts that a model of text does without: for images and
	// sound, and the heads of an encoder's pretraining.
	otherParts = regexp.MustCompile(`^(vision_tower|vision_model|visual|multi_modal_projector|audio_tower|` +
		`embed_(vision|audio)|vision_embedder|mm_projector|connector|image_newline|` +
		`pooler|cls\.(predictions|seq_relationship)|vocab_(transform|layer_norm|projector)|` +
		`lm_head\.(dense|layer_norm|decoder))\b`)
	layerName = regexp.MustCompile(`^layers\.(\d+)\.`)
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

// matcher finds a model's tensors among the stored ones.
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

// bind returns the first of a tensor's forms of which anything is stored. A source that is absent is "".
func (m *matcher) bind(tensor nn.Tensor) (b nn.Binding, found bool, err error) {
	for _, form := range tensor.Forms {
		if m.upright && form.Transposed && form.Period == 0 {
			form.Transposed, form.Shape = false, transposed(form.Shape)
		}
		b = nn.Binding{Tensor: tensor, Form: form}
		for i := range max(form.Count, 1) {
			name := m.names[shortName(form.NameOf(i))]
			b.Sources = append(b.Sources, name)
			found = found || name != ""
			m.used[name] = true
			stored := m.stored[name]
			if name != "" && !stored.AnyShape && !slices.Equal(stored.Shape, form.Shape) {
				return b, found, fmt.Errorf("tensor %q has shape %v, but the model's config calls for %v",
					name, stored.Shape, form.Shape)
			}
		}
		if found {
			break
		}
	}
	return b, found, nil
}

// unused returns, sorted, the stored names that nothing took.
func (m *matcher) unused() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Values(m.names)), func(name string) bool {
		return m.used[name] || m.stored[name].Spare
	})
}

// Match pairs the model's tensors, in the order to write them, with those of a
// checkpoint. Every stored tensor must be used, be a known buffer, or be among those
// that it returns as left out. A tied model's stored head is among the bindings: only
// its values can tell whether it is needed. It sets the Spec's DraftLayers.
func (v *Conversion) Match(stored map[string]Stored) (bindings []nn.Binding, leftOut []string, err error) {
	m, err := newMatcher(stored)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(v.factors)) {
		tensor := nn.Tensor{Name: name, Shape: []int{len(v.factors[name])}, Float32: true, Values: v.factors[name]}
		bindings = append(bindings, nn.Binding{Tensor: tensor})
	}
	// Many checkpoints have lost the head that their config announces, and some have one that it does not.
	draft := strings.Replace(v.architecture.draftTensor, "%d", strconv.Itoa(v.Spec.Layers), 1)
	if m.names[draft] != "" && !v.leavesDraft {
		v.Spec.DraftLayers = 1
	}
	var absent []nn.Tensor
	for _, tensor := range v.Tensors() {
		if tensor.Name == Embedding && v.Tied { // saving a tied pair once may keep either name
			tensor.Forms = append(tensor.Forms, nn.Form{Name: "lm_head.weight", Shape: tensor.Forms[0].Shape})
		}
		if strings.HasSuffix(tensor.Name, "attn_q_norm.weight") {
			tensor.Scale = v.queryScale
		}
		if len(tensor.Forms) == 0 {
			continue
		}
		if f := tensor.Forms[0]; f.Transposed && f.Period == 0 && f.Shape[0] != f.Shape[1] {
			m.upright = slices.Equal(stored[m.names[shortName(f.Name)]].Shape, transposed(f.Shape))
		}
		b, found, err := m.bind(tensor)
		switch gap := slices.Index(b.Sources, ""); {
		case err != nil:
			return nil, nil, fmt.Errorf("%w: use the config.json that was saved with these weights", err)
		case tensor.LeftOut:
			if found {
				leftOut = append(leftOut, b.Sources...)
			}
		case found && gap >= 0:
			return nil, nil, missing(b.Form.NameOf(gap), 0)
		case found:
			bindings = append(bindings, b)
		default:
			absent = append(absent, tensor)
		}
	}
	unknown := slices.DeleteFunc(m.unused(), func(name string) bool {
		needless := v.doesWithout(shortName(name))
		if needless {
			leftOut = append(leftOut, name)
		}
		return needless
	})
	if len(unknown) > 0 {
		return nil, nil, fmt.Errorf("tensor %.120q%s is %w: a %s model of %d layers has no place for it, "+
			"and leaving it out could change the results",
			unknown[0], andMore(len(unknown)-1), ErrUnsupported, v.Spec.Architecture, v.Spec.Layers)
	}
	return bindings, leftOut, v.checkAbsent(absent, bindings)
}

func (v *Conversion) doesWithout(short string) bool {
	if v.inOtherFile(short) {
		return true
	}
	if match := layerName.FindStringSubmatch(short); match != nil && v.leavesDraft {
		layer, _ := strconv.Atoi(match[1])
		return layer == v.Spec.Layers
	}
	// Beside RoBERTa's head of pretraining lies its bias. In a decoder that would change the logits.
	return otherParts.MatchString(short) || short == "lm_head.bias" && v.Spec.Encoder
}

// checkAbsent allows an optional tensor to be absent only from all layers at once.
func (v *Conversion) checkAbsent(absent []nn.Tensor, present []nn.Binding) error {
	role := func(tensor nn.Tensor) string {
		return strings.TrimLeft(strings.TrimPrefix(tensor.Name, "blk."), "0123456789")
	}
	roles := map[string]bool{}
	for _, b := range present {
		roles[role(b.Tensor)] = true
	}
	needed := slices.DeleteFunc(slices.Clone(absent), func(tensor nn.Tensor) bool {
		return tensor.Optional && !roles[role(tensor)]
	})
	if len(needed) > 0 {
		return missing(needed[0].Forms[0].NameOf(0), len(needed)-1)
	}
	lacksHead := slices.ContainsFunc(absent, func(tensor nn.Tensor) bool { return tensor.Name == Output })
	if lacksHead && !v.Tied && v.Spec.Pooling == NoPooling {
		return fmt.Errorf("tensor %q is missing, and the embeddings are not tied: "+
			"save the model with its head, or set tie_word_embeddings in config.json if they are",
			"lm_head.weight")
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
func (s *Spec) MatchSome(stored map[string]Stored, upright bool) (bindings []nn.Binding, err error) {
	a, err := findArchitecture(s.Architecture)
	if err != nil {
		return nil, err
	}
	m, err := newMatcher(stored)
	if err != nil {
		return nil, err
	}
	m.upright = upright
	for _, tensor := range a.tensors(s) {
		b, found, err := m.bind(tensor)
		switch {
		case err != nil:
			return nil, err
		case found && tensor.NoAdapters:
			return nil, fmt.Errorf("an adapter on %.120q is %w: merge it with PEFT, and convert the result",
				b.Sources[0], ErrUnsupported)
		case found && !tensor.LeftOut:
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

func transposed(shape []int) []int {
	return []int{shape[1], shape[0]}
}
