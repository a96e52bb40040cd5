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

var towerKinds = []*towerKind{&idefics3Tower, &gemma3Tower, &gemma4Tower, &qwen3VLTower}

// The limits of a tower keep an image's work and memory bounded, whatever a file says.
const (
	maxPatch     = 64
	maxMerge     = 8
	maxImageSize = 4096
	maxPatches   = 1 << 16
)

// towerKind is one value of clip.projector_type.
type towerKind struct {
	projector  string
	modelTypes []string
	// modules begin the short names of its tensors in a checkpoint.
	modules []string
	// fixed has its defaults, and what no key says.
	fixed Tower
	// read takes the checkpoint's config.json, and the settings of its image processor.
	read  func(whole, processor *config, t *Tower)
	keys  func(t *Tower, k keys)
	build func(m *nn.Model, t *Tower, g *graph.Tower)
	// tile says how an image of some size is resized and cut, into no more soft tokens than a limit if it can.
	tile func(t *Tower, size picture.Size, limit int) Tiling
}

// Tower is the keys of a vision encoder, as llama.cpp's mmproj file has it, and the graph that follows from them.
type Tower struct {
	Projector                         string
	Layers, Width, Heads, FeedForward int
	// Output is the width of the language model.
	Output  int
	Epsilon float32
	// Sizes are in pixels, but Merge is in patches.
	Patch, Merge, ImageSize int
	// A channel goes from 0 to 1 before it is standardized by these.
	Mean, Deviation [3]float32
	Filter          picture.Filter
	// Placeholder is what a chat template prints for an image, and Token what stands for each of its soft tokens.
	Placeholder, Token string
	// Wrapped, if not "", is the Placeholder with what the template puts around it.
	Wrapped string
	// Together says that the language model lets an image's tokens see each other.
	Together bool
	// Graph is set by ReadTower alone.
	Graph *graph.Tower

	kind                              *towerKind
	longestEdge, minPixels, maxPixels int
	// positions is the Side of the position table.
	positions int
	// swapped says that ffn_up and ffn_down have each other's names, as in early files.
	swapped bool
	// scalar reads a tensor of one value. It is nil in a conversion.
	scalar func(name string) float32
}

// Tiling says how an image reaches the language model.
type Tiling struct {
	// Sizes are those that it is resized to, one after another.
	Sizes []picture.Size
	// The result is cut into tiles of this size, row by row. With Overview, all of it is then resized to one more.
	Tile     picture.Size
	Overview bool
	// Text takes the place of the tower's Placeholder. It has the tower's Token once for each tile.
	Text string
}

// Tiles returns their number, with the overview.
func (t Tiling) Tiles() int {
	whole := t.Sizes[len(t.Sizes)-1]
	tiles := whole.Width / t.Tile.Width * (whole.Height / t.Tile.Height)
	if t.Overview {
		tiles++
	}
	return tiles
}

// Tiling returns that of an image. A limit other than 0 takes the place of the model's own most soft tokens.
func (t *Tower) Tiling(size picture.Size, limit int) (Tiling, error) {
	tiling := t.kind.tile(t, size, limit)
	columns, rows := tiling.Tile.Width/t.Patch, tiling.Tile.Height/t.Patch
	tokens := tiling.Tiles() * rows * columns / (t.Merge * t.Merge)
	switch {
	case limit > 0 && tokens > limit:
		return tiling, fmt.Errorf("an image of %d × %d pixels takes at least %d tokens of this model: "+
			"raise --image-max-tokens from %d", size.Width, size.Height, tokens, limit)
	case rows*columns > maxPatches, t.Graph.Positions.Separable && max(rows, columns) > t.positions:
		return tiling, fmt.Errorf("an image of %d × %d patches is more than the tower can take: "+
			"lower --image-max-tokens, or crop the image", columns, rows)
	}
	return tiling, nil
}

// unit returns the side of a soft token in pixels.
func (t *Tower) unit() int { return t.Patch * t.Merge }

func (k *towerKind) newTower() *Tower {
	t := k.fixed
	t.kind, t.Projector = k, k.projector
	return &t
}

func findTowerKind(projector string) (*towerKind, error) {
	var names []string
	for _, kind := range towerKinds {
		if kind.projector == projector {
			return kind, nil
		}
		names = append(names, kind.projector)
	}
	return nil, fmt.Errorf("the projector type %.80q is %w: zq runs %s",
		projector, ErrUnsupported, strings.Join(names, ", "))
}

func (t *Tower) check() error {
	switch {
	case t.Layers > maxLayers || t.Width > maxHeadWidth || t.Patch > maxPatch || t.Merge < 1 || t.Merge > maxMerge ||
		max(t.ImageSize, t.longestEdge) > maxImageSize || t.ImageSize/t.Patch > int(math.Sqrt(maxPatches)):
		return fmt.Errorf("the tower is past the limits of %d layers, a width of %d, patches of %d pixels, "+
			"squares of %d patches, and images of %d pixels a side and %d patches",
			maxLayers, maxHeadWidth, maxPatch, maxMerge, maxImageSize, maxPatches)
	case t.Width%(4*t.Heads) != 0:
		return fmt.Errorf("the tower's width %d gives its %d heads no multiple of 4 values", t.Width, t.Heads)
	case !isPositive(float64(slices.Min(t.Deviation[:]))) || math.IsNaN(float64(slices.Max(t.Mean[:]))):
		return fmt.Errorf("the pixels' mean %v and deviation %v are no numbers, or not above 0", t.Mean, t.Deviation)
	case t.maxPixels == 0 && t.ImageSize%t.unit() != 0:
		return fmt.Errorf("the image size %d is no multiple of %d patches of %d pixels", t.ImageSize, t.Merge, t.Patch)
	}
	return nil
}

func (t *Tower) model(has func(name string) bool) (*nn.Model, *graph.Tower) {
	m := nn.New(nn.Options{Layers: t.Layers, Width: t.Width, Epsilon: t.Epsilon, Has: has, LayerPrefix: "v."})
	g := &graph.Tower{Merge: t.Merge, Positions: graph.Positions{Table: TowerPositions, Side: t.positions}}
	t.kind.build(m, t, g)
	g.Embedding, g.Layers, g.Final = m.Graph().Embedding, m.Graph().Layers, m.Graph().Final
	return m, g
}

// Tensors of a tower that other packages treat specially.
const (
	TowerPatches   = "v.patch_embd.weight"
	TowerPositions = "v.position_embd.weight"
)

// patches declares the convolution that embeds a patch, and returns it as a Linear.
func (t *Tower) patches(s nn.Scope, suffix string, form nn.Form) graph.Linear {
	weight := nn.Tensor{Name: TowerPatches + suffix, Shape: []int{t.Patch, t.Patch, 3, t.Width}, Float32: true}
	return graph.Linear{Weight: s.Parameter(weight, form), Rows: t.Width, Columns: t.patchValues()}
}

func (t *Tower) patchValues() int { return 3 * t.Patch * t.Patch }

// grid declares a square table of positions.
func (t *Tower) grid(s nn.Scope, stored string) {
	count := t.positions * t.positions
	s.Parameter(nn.Tensor{Name: TowerPositions, Shape: []int{t.Width, count}, Float32: true},
		nn.Form{Name: stored, Shape: []int{count, t.Width}})
}

func (t *Tower) heads() nn.Heads {
	width := t.Width / t.Heads
	var h nn.Heads
	h.HeadShape = graph.HeadShape{Heads: t.Heads, KVHeads: t.Heads, KeyWidth: width, ValueWidth: width}
	h.Scale, h.Bidirectional = float32(1/math.Sqrt(float64(width))), true
	return h
}

var biased = nn.Matrix{Bias: nn.Bias}

// mlp is the feed-forward network of a ViT, with the names of its two modules.
func (t *Tower) mlp(b nn.Scope, x nn.Value, first, second string) nn.Value {
	up, down := "ffn_up", "ffn_down"
	if t.swapped {
		up, down = down, up
	}
	return b.Linear(b.Linear(x, up, first, t.FeedForward, biased).Activate(graph.GELU), down, second, t.Width, biased)
}

// whole is the Tiling of an image that is resized once, and not cut.
func (t *Tower) whole(size picture.Size, before, after string) Tiling {
	return Tiling{Sizes: []picture.Size{size}, Tile: size, Text: before + t.Token + after}
}

// pixelLimit returns the most pixels of an image, under a limit of soft tokens that may be 0.
func (t *Tower) pixelLimit(tokens int) int {
	return cmp.Or(min(tokens, maxPatches)*t.unit()*t.unit(), t.maxPixels)
}
