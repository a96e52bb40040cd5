package weights

import (
	"cmp"
	"slices"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/model/source"
)

// Repack says which matrices may be copied out of the file.
type Repack int

// The user's choices.
const (
	// RepackAuto allows all that gain by it. Where they do not fit in memory, each choice gives way to the next.
	RepackAuto Repack = iota
	// RepackLean leaves the types whose panels are much larger than their rows, as those of a codebook are.
	RepackLean
	RepackNever
)

// ParseRepack reads a user's --repack.
func ParseRepack(name string) (Repack, error) {
	names := []string{"auto", "lean", "never"}
	name, err := usageerr.Choice("--repack", cmp.Or(name, names[0]), names...)
	return Repack(max(0, slices.Index(names, name))), err
}

// copies reports whether a tensor in a mapped file is to be repacked.
func (r Repack) copies(t *source.Tensor) bool {
	ways := matmul.WaysOf(t.Type, t.Elements())
	grows := ways.PanelBytes > t.Bytes()+t.Bytes()/16
	return r == RepackAuto && !ways.Stays || r == RepackLean && !grows
}

// Bytes returns the memory that a running model's weights take, where there is enough.
func (r Repack) Bytes(src *source.Model) (bytes int64) {
	for _, t := range src.Tensors {
		if _, file := t.Values().Mapped(0, 0); file != nil && !r.copies(t) {
			bytes += t.Bytes()
		} else {
			bytes += matmul.WaysOf(t.Type, t.Elements()).PanelBytes
		}
	}
	return bytes
}
