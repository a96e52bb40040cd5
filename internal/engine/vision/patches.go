package vision

import (
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// Cut returns the patches of an image's tiles.
func Cut(spec *arch.Tower, p *picture.Picture, tiling arch.Tiling) []Tile {
	for _, size := range tiling.Sizes {
		p = p.Resize(size, spec.Filter)
	}
	var tiles []Tile
	for top := 0; top < p.Height; top += tiling.Tile.Height {
		for left := 0; left < p.Width; left += tiling.Tile.Width {
			tiles = append(tiles, patches(spec, p.Crop(left, top, tiling.Tile)))
		}
	}
	if tiling.Overview {
		tiles = append(tiles, patches(spec, p.Resize(tiling.Tile, spec.Filter)))
	}
	return tiles
}

func patches(spec *arch.Tower, p *picture.Picture) Tile {
	var levels [3][256]float32
	for c := range levels {
		for level := range levels[c] {
			levels[c][level] = (float32(level)/255 - spec.Mean[c]) / spec.Deviation[c]
		}
	}
	tile := Tile{Grid: softtoken.Grid{Rows: p.Height / spec.Patch, Columns: p.Width / spec.Patch}}
	tile.Values = make([]float32, 0, 3*p.Width*p.Height)
	layout := softtoken.Patches(tile.Grid, spec.Merge)
	for patch := range tile.Tokens() {
		place := layout.Place(patch)
		corner := (place[1]*p.Width + place[2]) * spec.Patch
		for c, plane := range p.Planes {
			for y := range spec.Patch {
				for _, level := range plane[corner+y*p.Width:][:spec.Patch] {
					tile.Values = append(tile.Values, levels[c][level])
				}
			}
		}
	}
	return tile
}
