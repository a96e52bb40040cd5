package arch

import (
	"math"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/model/picture"
)

const (
	gemma4SoftTokens = 280
	gemma4TowerBase  = 100
)

// gemma4Tower keeps an image's proportions, and has the blocks of the language model, with RoPE along each axis.
var gemma4Tower = towerKind{
	projector: "gemma4v", modelTypes: []string{"gemma4"}, modules: []string{"vision_tower", "embed_vision"},
	fixed: Tower{
		Deviation: [3]float32{1, 1, 1}, ImageSize: 224, Filter: picture.Bicubic,
		Placeholder: "<|image|>", Token: "<|image|>",
	},
	read: readGemma4Tower, keys: gemma4TowerKeys, build: buildGemma4Tower, tile: tileGemma4,
}

func readGemma4Tower(whole, p *config, t *Tower) {
	c, text := whole.object("vision_config"), whole.object("text_config")
	t.Width, t.Heads = c.size("hidden_size", 768), c.size("num_attention_heads", 12)
	t.Layers, t.FeedForward = c.size("num_hidden_layers", 16), c.size("intermediate_size", 3072)
	t.Patch, t.Merge = c.size("patch_size", 16), c.size("pooling_kernel_size", 3)
	t.Epsilon, t.positions = float32(c.positive("rms_norm_eps", 1e-6)), c.size("position_embedding_size", 10240)
	t.Output, t.Together = text.size("hidden_size", 2304), text.text("use_bidirectional_attention", "") == "vision"
	c.requireText("hidden_activation", "gelu_pytorch_tanh")
	c.requireSize("num_key_value_heads", t.Heads)
	c.requireSize("head_dim", t.Width/t.Heads)
	c.object("rope_parameters").requireSize("rope_theta", gemma4TowerBase)
	p.requireSize("resample", 3)
	t.maxPixels = t.pixelLimit(p.size("max_soft_tokens", gemma4SoftTokens))
}

func gemma4TowerKeys(t *Tower, k keys) {
	k.count(keyMerge, &t.Merge, 3)
	k.count("image_max_pixels", &t.maxPixels, gemma4SoftTokens*t.unit()*t.unit())
	// llama.cpp has no key for this, and knows the two small models by their width.
	together, usual := 0, 1
	if t.Together {
		together = 1
	}
	if t.Output == 1536 || t.Output == 2560 {
		usual = 0
	}
	k.count("zq.vision.bidirectional", &together, usual)
	t.Together = together != 0
}

func buildGemma4Tower(m *nn.Model, t *Tower, g *graph.Tower) {
	s := m.In("vision_tower")
	byChannel := nn.Order{Size: 1, Across: true} // a checkpoint has a pixel's channels together
	for i := range t.patchValues() {
		byChannel.Runs = append(byChannel.Runs, i%(t.Patch*t.Patch)*3+i/(t.Patch*t.Patch))
	}
	embed := t.patches(s, "", nn.Form{
		Name: "patch_embedder.input_proj.weight", Shape: []int{t.Width, t.patchValues()}, Order: byChannel,
	})
	s.Parameter(nn.Tensor{Name: TowerPositions, Shape: []int{t.Width, t.positions, 2}, Float32: true},
		nn.Form{Name: "patch_embedder.position_embedding_table", Shape: []int{2, t.positions, t.Width}})
	g.Positions.Separable, g.Averages = true, true

	centre := graph.Shift{Vector: make([]float32, t.patchValues())}
	for i := range centre.Vector {
		centre.Vector[i] = -0.5
	}
	h := m.Rows(t.patchValues()).Apply(centre, t.patchValues()).Scale(2).Apply(embed, t.Width)
	for b := range m.Blocks("vision_tower.encoder.layers") {
		x := t.gemma4Attention(b.In("self_attn"), b.RMSNorm(h, "ln1", "input_layernorm"))
		h = h.Add(b.RMSNorm(x, "attn_post_norm", "post_attention_layernorm"))

		x = b.RMSNorm(h, "ln2", "pre_feedforward_layernorm")
		gate := t.clamped(b, x, "ffn_gate", "mlp.gate_proj", t.FeedForward).Activate(graph.GELU)
		x = gate.Mul(t.clamped(b, x, "ffn_up", "mlp.up_proj", t.FeedForward))
		x = t.clamped(b, x, "ffn_down", "mlp.down_proj", t.Width)
		h = h.Add(b.RMSNorm(x, "ffn_post_norm", "post_feedforward_layernorm"))
	}
	m.States(h.Scale(float32(math.Sqrt(float64(t.Width)))))

	optional := func(name string) string {
		shape := []int{t.Width}
		tensor := nn.Tensor{Name: "v." + name, Shape: shape, Float32: true, Optional: true}
		return s.Parameter(tensor, nn.Form{Name: name, Shape: shape})
	}
	x := m.Rows(t.Width)
	op := graph.Standardize{Bias: optional("std_bias"), Scale: optional("std_scale")}
	if op != (graph.Standardize{}) {
		x = x.Apply(op, t.Width)
	}
	g.Projector = m.Block(m.Linear(x.Normalize(1), gemmaProjection, "embed_vision.embedding_projection", t.Output,
		nn.Matrix{}))
}

// gemma4Attention turns the first half of a head by the patch's column, and the second by its row.
func (t *Tower) gemma4Attention(b nn.Scope, x nn.Value) nn.Value {
	heads := t.heads()
	heads.Scale = 1
	placed := func(part string) nn.Value {
		y := t.clamped(b, x, "attn_"+part, part+"_proj", t.Width)
		norm := graph.Norm{Heads: t.Heads, Width: heads.KeyWidth, Epsilon: t.Epsilon}
		y = b.Norm(y, "attn_"+part+"_norm", part+"_norm", norm)
		for i, axis := range []string{graph.ByColumn, graph.ByRow} {
			rope := graph.Rope{Kind: graph.RopeHalves, Width: heads.KeyWidth / 2, Base: gemma4TowerBase}
			rope.Axes = strings.Repeat(axis, rope.Width/2)
			y = y.Rotate(graph.RoPE{Rope: rope, Offset: i * rope.Width}, t.Heads)
		}
		return y
	}
	y := heads.Attend(placed("q"), placed("k"), t.clamped(b, x, "attn_v", "v_proj", t.Width).Normalize(t.Heads))
	return t.clamped(b, y, "attn_out", "o_proj", t.Width)
}

// clamped is a Linear whose input and output may have stored limits.
func (t *Tower) clamped(b nn.Scope, x nn.Value, name, module string, outputs int) nn.Value {
	limit := func(key string, none float64) float32 {
		tensor := nn.Tensor{Name: name + "." + key, Shape: []int{1}, Float32: true, Optional: true}
		found := b.Parameter(tensor, nn.Form{Name: module + "." + key})
		if found == "" || t.scalar == nil {
			return float32(none)
		}
		return t.scalar(found)
	}
	clamp := func(x nn.Value, side string) nn.Value {
		op := graph.Clamp{Low: limit(side+"_min", math.Inf(-1)), High: limit(side+"_max", math.Inf(1))}
		if math.IsInf(float64(op.Low), -1) && math.IsInf(float64(op.High), 1) {
			return x
		}
		return x.Apply(op, x.Width())
	}
	return clamp(b.Linear(clamp(x, "input"), name, module+".linear|"+module, outputs, nn.Matrix{}), "output")
}

// tileGemma4 scales an image up or down to the most whole tokens.
func tileGemma4(t *Tower, size picture.Size, limit int) Tiling {
	pixels, unit := t.pixelLimit(limit), t.unit()
	factor := math.Sqrt(float64(pixels) / float64(size.Width*size.Height))
	tokens := func(side int) int { return int(factor * float64(side) / float64(unit)) }
	columns, rows, most := tokens(size.Width), tokens(size.Height), max(pixels/(unit*unit), 1)
	if rows == 0 {
		columns, rows = min(max(size.Width/size.Height, 1), most), 1
	} else if columns == 0 {
		columns, rows = 1, min(size.Height/size.Width, most)
	}
	return t.whole(picture.Size{Width: columns * unit, Height: rows * unit}, "<|image>", "<image|>")
}
