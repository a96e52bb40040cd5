package arch

import (
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/model/picture"
)

var halves = [3]float32{0.5, 0.5, 0.5}

// idefics3Tower is SmolVLM's: SigLIP on tiles of the image and on an overview, and then a pixel shuffle.
var idefics3Tower = towerKind{
	projector: "idefics3", modelTypes: []string{"idefics3", "smolvlm"}, modules: []string{"vision_model", "connector"},
	fixed: Tower{Mean: halves, Deviation: halves, Filter: picture.Lanczos, Placeholder: "<image>", Token: "<image>"},
	read: func(whole, p *config, t *Tower) {
		readSigLIP(whole.object("vision_config"), t, Tower{Width: 1152, Heads: 16, Patch: 32})
		t.Merge, t.Output = whole.size("scale_factor", 2), whole.object("text_config").size("hidden_size", 4096)
		p.requireSize("resample", 1)
		p.object("max_image_size").requireSize("longest_edge", t.ImageSize)
		t.longestEdge = p.object("size").size("longest_edge", 4*t.ImageSize)
		if !p.flag("do_image_splitting", true) {
			t.longestEdge = t.ImageSize
		}
	},
	keys: func(t *Tower, k keys) {
		k.count(keyMerge, &t.Merge, 1)
		k.count("preproc_image_size", &t.longestEdge, t.ImageSize)
	},
	build: func(m *nn.Model, t *Tower, g *graph.Tower) {
		sigLIP(m, t, "vision_model")
		x := m.Rows(t.Width * t.Merge * t.Merge)
		g.Projector = m.Block(m.Linear(x, "mm.model.fc", "connector.modality_projection.proj", t.Output, nn.Matrix{}))
	},
	tile: tileIdefics3,
}

const gemmaProjection = "mm.input_projection"

// gemma3Tower is SigLIP on a square, and then a mean over each 4 × 4 patches.
var gemma3Tower = towerKind{
	projector: "gemma3", modelTypes: []string{"gemma3"}, modules: []string{"vision_tower", "multi_modal_projector"},
	fixed: Tower{
		Mean: halves, Deviation: halves, Filter: picture.Bilinear, Together: true,
		Placeholder: "<start_of_image>", Token: "<image_soft_token>",
	},
	read: func(whole, p *config, t *Tower) {
		readSigLIP(whole.object("vision_config"), t, Tower{Width: 768, Heads: 12, Patch: 16})
		side := int(math.Sqrt(float64(whole.size("mm_tokens_per_image", 256))))
		t.Merge, t.Output = t.positions/side, whole.object("text_config").size("hidden_size", 2304)
		p.requireSize("resample", 2)
		p.requireFlag("do_pan_and_scan", false)
	},
	keys: func(t *Tower, k keys) { k.count(keyMerge, &t.Merge, 4) },
	build: func(m *nn.Model, t *Tower, g *graph.Tower) {
		sigLIP(m, t, "vision_tower.vision_model|vision_tower")
		m.NormShift, g.Averages = 1, true
		s := m.In("multi_modal_projector")
		x := s.RMSNorm(m.Rows(t.Width), "mm.soft_emb_norm", "mm_soft_emb_norm")
		// llama.cpp transposes this matrix as it runs, so it cannot be quantized.
		turned := nn.Tensor{Name: gemmaProjection + ".weight", Shape: []int{t.Output, t.Width}, Float32: true}
		weight := s.Parameter(turned, nn.Form{Name: "mm_input_projection_weight", Shape: []int{t.Width, t.Output}})
		g.Projector = m.Block(x.Apply(graph.Linear{Weight: weight, Rows: t.Output, Columns: t.Width}, t.Output))
	},
	tile: func(t *Tower, _ picture.Size, _ int) Tiling {
		return t.whole(t.square(), "\n\n<start_of_image>", "<end_of_image>\n\n")
	},
}

func (t *Tower) square() picture.Size { return picture.Size{Width: t.ImageSize, Height: t.ImageSize} }

func readSigLIP(c *config, t *Tower, defaults Tower) {
	t.Width, t.Heads = c.size("hidden_size", defaults.Width), c.size("num_attention_heads", defaults.Heads)
	t.Layers, t.FeedForward = c.size("num_hidden_layers", 12), c.size("intermediate_size", 3072)
	t.ImageSize, t.Patch = c.size("image_size", 224), c.size("patch_size", defaults.Patch)
	t.Epsilon, t.positions = float32(c.positive("layer_norm_eps", 1e-6)), t.ImageSize/t.Patch
	c.requireText("hidden_act", "gelu_pytorch_tanh")
}

func sigLIP(m *nn.Model, t *Tower, module string) {
	s := m.In(module).In("embeddings")
	embed := t.patches(s, "", nn.Form{Name: "patch_embedding.weight", Shape: []int{t.Width, 3, t.Patch, t.Patch}})
	embed.Bias = s.Vector("v.patch_embd.bias", "patch_embedding.bias", t.Width)
	t.grid(s, "position_embedding.weight")
	h, heads := m.Rows(t.patchValues()).Apply(embed, t.Width), t.heads()
	for b := range m.Blocks(strings.ReplaceAll(module, "|", ".encoder.layers|") + ".encoder.layers") {
		x := b.LayerNorm(h, "ln1", "layer_norm1")
		q, k, v := nn.QKV(b.In("self_attn"), x, heads.Widths(), [3]string{"q_proj", "k_proj", "v_proj"}, nn.Bias, 0)
		h = h.Add(b.Linear(heads.Attend(q, k, v), "attn_out", "self_attn.out_proj", t.Width, biased))
		h = h.Add(t.mlp(b, b.LayerNorm(h, "ln2", "layer_norm2"), "mlp.fc1", "mlp.fc2"))
	}
	m.States(m.In(module).LayerNorm(h, "v.post_ln", "post_layernorm"))
}

// tileIdefics3 shortens the longest edge by a tile at a time, until the tokens are within the limit.
func tileIdefics3(t *Tower, size picture.Size, limit int) Tiling {
	perTile := t.ImageSize / t.unit() * (t.ImageSize / t.unit())
	for edge := t.longestEdge; ; edge = (edge - 1) / t.ImageSize * t.ImageSize {
		tiling := t.tilesWithin(size, max(edge, 1))
		if limit == 0 || tiling.Tiles()*perTile <= limit || edge <= t.ImageSize {
			return tiling
		}
	}
}

// tilesWithin follows transformers, which resizes to the longest edge and then to whole tiles.
func (t *Tower) tilesWithin(size picture.Size, edge int) Tiling {
	withLongest := func(size picture.Size, longest int, round func(shorter int) int) picture.Size {
		aspect := float64(size.Width) / float64(size.Height)
		if size.Width >= size.Height {
			return picture.Size{Width: longest, Height: round(int(float64(longest) / aspect))}
		}
		return picture.Size{Width: round(int(float64(longest) * aspect)), Height: longest}
	}
	toTiles := func(pixels int) int { return (max(pixels, 1) + t.ImageSize - 1) / t.ImageSize * t.ImageSize }
	first := withLongest(size, edge, func(pixels int) int { return max(pixels+pixels%2, 1) })
	whole := withLongest(first, toTiles(max(first.Width, first.Height)), toTiles)
	tiling := Tiling{Sizes: []picture.Size{first, whole}, Tile: t.square(), Overview: whole != t.square()}
	const around = "<fake_token_around_image>"
	var text strings.Builder
	if tiling.Overview {
		for row := range whole.Height / t.ImageSize {
			for column := range whole.Width / t.ImageSize {
				fmt.Fprintf(&text, "%s<row_%d_col_%d>%s", around, row+1, column+1, t.Token)
			}
			text.WriteString("\n")
		}
		text.WriteString("\n")
	}
	tiling.Text = text.String() + around + "<global-img>" + t.Token + around
	return tiling
}
