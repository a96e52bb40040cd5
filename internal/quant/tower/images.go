package tower

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/corpus"
)

const (
	// Patches is how many are enough to calibrate on.
	Patches = 32 << 10
	// tilesOfImage keeps a model that cuts an image into many tiles from seeing only a few images.
	tilesOfImage = 2
	// imageTokens does so for one that takes an image whole.
	imageTokens = 280
)

var imageExtensions = []string{".png", ".jpg", ".jpeg", ".webp"}

// collection is tiles, up to some number of patches.
type collection struct {
	spec  *arch.Tower
	tiles []vision.Tile
	room  int
}

var errFull = errors.New("there are enough patches")

// add takes the last tile, which is the overview if there is one, and one from the middle.
func (c *collection) add(p *picture.Picture) error {
	tiling, err := c.spec.Tiling(p.Size, 0)
	if smaller, err := c.spec.Tiling(p.Size, imageTokens); err == nil && !tiling.Overview {
		tiling = smaller
	}
	if err != nil {
		return err
	}
	tiles := vision.Cut(c.spec, p, tiling)
	if len(tiles) > tilesOfImage {
		tiles = []vision.Tile{tiles[len(tiles)-1], tiles[(len(tiles)-1)/2]}
	}
	for _, tile := range tiles {
		c.tiles = append(c.tiles, tile)
		c.room -= tile.Tokens()
	}
	if c.room <= 0 {
		return errFull
	}
	return nil
}

// Read returns tiles of the first images at a path: an image, a folder of them, or a data set whose rows name some.
func Read(spec *arch.Tower, path string, patches int) ([]vision.Tile, error) {
	c := &collection{spec: spec, room: patches}
	add := func(file *picture.File) error {
		p, err := file.Decode()
		if err != nil {
			return err
		}
		return c.add(p)
	}
	err := filepath.WalkDir(path, func(name string, entry fs.DirEntry, err error) error {
		isImage := slices.Contains(imageExtensions, strings.ToLower(filepath.Ext(name)))
		if err != nil || !isImage || strings.HasPrefix(entry.Name(), ".") {
			return err
		}
		file, err := picture.ReadFile(name)
		if err != nil {
			return err
		}
		return add(file)
	})
	if err == nil && c.tiles == nil {
		err = corpus.Images(path, add)
	}
	switch {
	case err != nil && !errors.Is(err, errFull):
		return nil, err
	case c.tiles == nil:
		return nil, fmt.Errorf("%s has no images, and a vision tower is calibrated on those: "+
			"give a folder of them, or chats that name some", path)
	}
	return c.tiles, nil
}

// Generate returns tiles of "dead leaves": discs of all sizes that cover each other. Such images have the
// edges and the spectrum of photographs (Lee, Mumford and Huang 2001), and need no data set.
func Generate(spec *arch.Tower, seed uint64, patches int) ([]vision.Tile, error) {
	c, random := &collection{spec: spec, room: patches}, rand.New(rand.NewPCG(seed, 0))
	for {
		if err := c.add(deadLeaves(random)); errors.Is(err, errFull) {
			return c.tiles, nil
		} else if err != nil {
			return nil, err
		}
	}
}

func deadLeaves(random *rand.Rand) *picture.Picture {
	const discs, largest = 3000, 200
	p := picture.New(picture.Size{Width: 384 + random.IntN(256), Height: 384 + random.IntN(256)})
	smallest, saturation, grain := 2+30*random.Float64()*random.Float64(), random.Float64(), 12*random.Float64()
	for range discs {
		radius := min(smallest/math.Sqrt(1-random.Float64()), largest) // its density falls with the third power
		centreX, centreY := random.Float64()*float64(p.Width), random.Float64()*float64(p.Height)
		slopeX, slopeY, grey := random.NormFloat64()/2, random.NormFloat64()/2, 255*random.Float64()
		var colour [3]float64
		for c := range colour {
			colour[c] = grey + saturation*(255*random.Float64()-grey)
		}
		for y := max(0, int(centreY-radius)); y < min(p.Height, int(centreY+radius)+1); y++ {
			down := float64(y) - centreY
			half := math.Sqrt(max(0, radius*radius-down*down))
			for x := max(0, int(centreX-half)); x < min(p.Width, int(centreX+half)); x++ {
				shade := slopeX*(float64(x)-centreX) + slopeY*down + grain*(random.Float64()-0.5)
				for c, plane := range p.Planes {
					plane[y*p.Width+x] = uint8(min(max(colour[c]+shade, 0), 255))
				}
			}
		}
	}
	return p
}
