package arch

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/model/picture"
)

const (
	// qwenFrames is the depth of the patch embedding, which sees a still image as that many equal frames.
	qwenFrames = 2
	// qwenMostTokens is llama.cpp's default. The checkpoints allow 16,384, which a CPU takes many minutes for.
	qwenMostTokens = 4096
)

// qwen3VLTower is Qwen3.5's. It takes an image at about its own size, and has RoPE along each axis.
var qwen3VLTower = towerKind{
	projector: "qwen3vl_merger", modelTypes: []string{"qwen3_5", "qwen3_5_moe"}, modules: []string{"visual"},
	fixed: Tower{
		Mean: halves, Deviation: halves, Epsilon: 1e-6, Merge: 2, Filter: picture.Bicubic,
		Placeholder: "<|image_pad|>", Token: "<|image_pad|>", Wrapped: "<|vision_start|><|image_pad|><|vision_end|>",
	},
	read: readQwen3VL, build: buildQwen3VL, tile: tileQwen3VL,
	keys: func(t *Tower, k keys) {
		k.exactly("spatial_merge_size", t.Merge)
		k.count("image_min_pixels", &t.minPixels, t.pixelLimit(64))
		k.count("image_max_pixels", &t.maxPixels, t.pixelLimit(qwenMostTokens))
		k.passOver("is_deepstack_layers") // such a layer has tensors of its own, which are refused
	},
}

func readQwen3VL(whole, p *config, t *Tower) {
	c := whole.object("vision_config")
	t.Width, t.Heads = c.size("hidden_size", 1152), c.size("num_heads", 16)
	t.Layers, t.FeedForward = c.size("depth", 27), c.size("intermediate_size", 4304)
	t.Patch, t.Output = c.size("patch_size", 16), c.size("out_hidden_size", 3584)
	t.positions = int(math.Sqrt(float64(c.size("num_position_embeddings", 2304))))
	t.ImageSize = t.positions * t.Patch
	c.requireText("hidden_act", "gelu_pytorch_tanh")
	c.requireSize("spatial_merge_size", t.Merge)
	c.requireSize("temporal_patch_size", qwenFrames)
	c.object("rope_parameters").requireSize("rope_theta", defaultRopeBase)
	if len(lookup[[]any](c, "deepstack_visual_indexes", nil, "a list")) > 0 {
		c.fail(fmt.Errorf("%sdeepstack_visual_indexes are %w", c.path, ErrUnsupported))
	}
	p.requireSize("resample", 3)
	t.minPixels = p.size("min_pixels", p.object("size").size("shortest_edge", t.pixelLimit(64)))
	most := t.pixelLimit(qwenMostTokens)
	t.maxPixels = min(most, p.size("max_pixels", p.object("size").size("longest_edge", most)))
}

func buildQwen3VL(m *nn.Model, t *Tower, g *graph.Tower) {
	s, pixels := m.In("visual"), m.Rows(t.patchValues())
	frame := func(index int, suffix string) graph.Linear {
		return t.patches(s, suffix, nn.Form{
			Name: "patch_embed.proj.weight", Shape: []int{t.Width, 3, qwenFrames, t.Patch, t.Patch},
			Period: qwenFrames * t.Patch, First: index * t.Patch, Take: t.Patch,
		})
	}
	first, second := frame(0, ""), frame(1, ".1")
	first.Bias = s.Vector("v.patch_embd.bias", "patch_embed.proj.bias", t.Width)
	t.grid(s, "pos_embed.weight")
	h, heads := pixels.Apply(first, t.Width).Add(pixels.Apply(second, t.Width)), t.heads()
	heads.Rope.Rope = graph.Rope{
		Kind: graph.RopeHalves, Width: heads.KeyWidth, Base: defaultRopeBase, Twice: true,
		Axes: strings.Repeat(graph.ByRow, heads.KeyWidth/4) + strings.Repeat(graph.ByColumn, heads.KeyWidth/4),
	}
	for b := range m.Blocks("visual.blocks") {
		qkv := b.FusedLinear(b.LayerNorm(h, "ln1", "norm1"), "attn_qkv", "attn.qkv", heads.Widths(), biased)
		h = h.Add(b.Linear(heads.Attend(qkv[0], qkv[1], qkv[2]), "attn_out", "attn.proj", t.Width, biased))
		h = h.Add(t.mlp(b, b.LayerNorm(h, "ln2", "norm2"), "mlp.linear_fc1", "mlp.linear_fc2"))
	}
	m.States(s.LayerNorm(h, "v.post_ln", "merger.norm"))

	x := m.Rows(t.Width * t.Merge * t.Merge)
	x = s.Linear(x, "mm.0", "merger.linear_fc1", x.Width(), biased).Activate(graph.ExactGELU)
	g.Projector = m.Block(s.Linear(x, "mm.2", "merger.linear_fc2", t.Output, biased))
}

// tileQwen3VL rounds each side to whole tokens, and scales an image that then lies outside the limits of pixels.
func tileQwen3VL(t *Tower, size picture.Size, limit int) Tiling {
	unit, most := float64(t.unit()), float64(cmp.Or(t.pixelLimit(limit), 1))
	least, area := min(float64(t.minPixels), most), float64(size.Width*size.Height)
	scaled := func(factor float64, round func(float64) float64) [2]float64 {
		return [2]float64{round(float64(size.Width) * factor / unit), round(float64(size.Height) * factor / unit)}
	}
	pixels := func(tokens [2]float64) float64 { return tokens[0] * tokens[1] * unit * unit }
	tokens := scaled(1, math.RoundToEven)
	if pixels(tokens) < max(least, 1) {
		tokens = scaled(math.Sqrt(max(least, 1)/area), math.Ceil)
	}
	if pixels(tokens) > most {
		shrink := math.Sqrt(area / most)
		for i, side := range []int{size.Width, size.Height} {
			tokens[i] = math.Floor(float64(side) / shrink / unit)
		}
	}
	if slices.Min(tokens[:]) == 0 { // a strip is one token across
		longest := max(1, math.Floor(most/unit/unit))
		tokens = [2]float64{min(max(tokens[0], 1), longest), min(max(tokens[1], 1), longest)}
	}
	return t.whole(picture.Size{Width: int(tokens[0] * unit), Height: int(tokens[1] * unit)}, "", "")
}
