package arch

import (
	"errors"
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/model/nn"
)

// wanSmall is the most values of a tensor that ComfyUI-GGUF's converter keeps in F32.
const wanSmall = 1024

// WanTable converts Wan's diffusion transformer, from its own names or diffusers', to its own. Its loaders
// take all sizes from the tensors, and so does this. A number of layers other than 0 is checked.
func WanTable(layers int) *Table {
	return &Table{Architecture: Wan, tensors: func(m *matcher) ([]nn.Tensor, error) {
		w := &wanTensors{matcher: m, diffusers: m.names["proj_out.weight"] != ""}
		patches := w.shape("patch_embedding.weight", "patch_embedding.weight")
		if len(patches) != 5 {
			return nil, errors.New("it has no patch_embedding.weight of 5 dimensions, so it is no Wan transformer")
		}
		w.width = patches[0]
		w.module("patch_embedding", "patch_embedding", patches...)
		w.conditions()
		for layer := 0; layer < min(max(layers, 1), maxLayers) || layers == 0 && w.hasLayer(layer); layer++ {
			w.layer(fmt.Sprintf("blocks.%d.", layer))
		}
		w.module("head.head", "proj_out", w.side("head.head", "proj_out", 0), w.width)
		w.add("head.modulation", "scale_shift_table", 1, 2, w.width)
		return w.tensors, nil
	}}
}

// wanTensors takes each name in Wan's own layout, and then in diffusers'.
type wanTensors struct {
	*matcher
	diffusers bool
	width     int
	tensors   []nn.Tensor
}

func (w *wanTensors) either(own, other string) string {
	if w.diffusers {
		return other
	}
	return own
}

func (w *wanTensors) shape(own, other string) []int {
	return w.stored[w.names[w.either(own, other)]].Shape
}

// side returns the rows (0) or columns (1) of a module's matrix, or 0 if there is none.
func (w *wanTensors) side(own, other string, index int) int {
	if shape := w.shape(own+".weight", other+".weight"); len(shape) == 2 {
		return shape[index]
	}
	return 0
}

func (w *wanTensors) hasLayer(layer int) bool {
	prefix := fmt.Sprintf("blocks.%d.", layer)
	return w.shape(prefix+"modulation", prefix+"scale_shift_table") != nil
}

func (w *wanTensors) add(own, other string, shape ...int) {
	t, values := listed(own, shape, w.either(own, other)), 1
	for _, size := range shape {
		values *= size
	}
	t.Float32 = len(shape) != 2 || values <= wanSmall
	w.tensors = append(w.tensors, t)
}

func (w *wanTensors) module(own, other string, shape ...int) {
	w.add(own+".weight", other+".weight", shape...)
	w.add(own+".bias", other+".bias", shape[0])
}

func (w *wanTensors) conditions() {
	const other = "condition_embedder."
	for _, part := range []string{"text", "time"} {
		own, theirs := part+"_embedding.", other+part+"_embedder.linear_"
		w.module(own+"0", theirs+"1", w.width, w.side(own+"0", theirs+"1", 1))
		w.module(own+"2", theirs+"2", w.width, w.width)
	}
	w.module("time_projection.1", other+"time_proj", 6*w.width, w.width)

	// Wan 2.1 takes an image through CLIP.
	const images = other + "image_embedder."
	features := w.side("img_emb.proj.1", images+"ff.net.0.proj", 1)
	if features == 0 {
		return
	}
	w.module("img_emb.proj.0", images+"norm1", features)
	w.module("img_emb.proj.1", images+"ff.net.0.proj", features, features)
	w.module("img_emb.proj.3", images+"ff.net.2", w.width, features)
	w.module("img_emb.proj.4", images+"norm2", w.width)
	if shape := w.shape("img_emb.emb_pos", images+"pos_embed"); shape != nil {
		w.add("img_emb.emb_pos", images+"pos_embed", shape...)
	}
}

func (w *wanTensors) layer(prefix string) {
	attention := func(own, other string) {
		own, other = prefix+own+".", prefix+other+"."
		for _, part := range []string{"q", "k", "v", "o"} {
			w.module(own+part, other+"to_"+strings.Replace(part, "o", "out.0", 1), w.width, w.width)
		}
		w.add(own+"norm_q.weight", other+"norm_q.weight", w.width)
		w.add(own+"norm_k.weight", other+"norm_k.weight", w.width)
		if w.side(own+"k_img", other+"add_k_proj", 0) > 0 {
			w.module(own+"k_img", other+"add_k_proj", w.width, w.width)
			w.module(own+"v_img", other+"add_v_proj", w.width, w.width)
			w.add(own+"norm_k_img.weight", other+"norm_added_k.weight", w.width)
		}
	}
	w.add(prefix+"modulation", prefix+"scale_shift_table", 1, 6, w.width)
	attention("self_attn", "attn1")
	w.module(prefix+"norm3", prefix+"norm2", w.width)
	attention("cross_attn", "attn2")
	inner := w.side("blocks.0.ffn.0", "blocks.0.ffn.net.0.proj", 0)
	w.module(prefix+"ffn.0", prefix+"ffn.net.0.proj", inner, w.width)
	w.module(prefix+"ffn.2", prefix+"ffn.net.2", w.width, inner)
}

// IsWan reports whether some stored names are those of a Wan transformer.
func IsWan(stored map[string]Stored) bool {
	m, err := newMatcher(stored)
	return err == nil && m.names["patch_embedding.weight"] != "" &&
		m.names["head.modulation"]+m.names["condition_embedder.time_proj.weight"] != ""
}
