package quantize

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

const (
	// RotatedMark is in the name of a rotated file, after its type.
	RotatedMark = "-rotated"
	// RotationNeeds says what a rotated file runs in.
	RotationNeeds = "zq, or llama.cpp b11556 or later"

	// A larger block spreads a huge channel further. Blocks past largestBlock have not been tried.
	smallestBlock, largestBlock = 32, 1024
)

// Rotation says how a file's matrices are rotated. Such a file runs only in what RotationNeeds names.
type Rotation struct {
	Block   int `json:"block"`
	Tensors int `json:"tensors"`
}

// rotate makes the source the rotated model. That comes before any plan, since it adds keys and a tensor.
func (r *run) rotate(given *imatrixfile.Matrix) error {
	o := r.options
	spec, err := engine.Check(r.source)
	if err != nil {
		return err
	}
	if err := arch.CheckRotatable(spec.Architecture); err != nil {
		return err
	}
	switch {
	case spec.Rotation != nil:
		return errors.New("the model is rotated already")
	case given != nil && len(given.Tokens) == 0:
		return fmt.Errorf("%s is of the inputs before rotation, and stores no tokens to start again from", o.Imatrix)
	}
	rotation := chooseRotation(r.source)
	if rotation == nil {
		return fmt.Errorf("no matrix has rows of whole blocks of %d", smallestBlock)
	}
	before, err := r.headerBytes()
	if err != nil {
		return err
	}
	r.source.Rotate(rotation)
	after, err := r.headerBytes()
	r.rotationBytes = after - before
	return err
}

// headerBytes returns the size of a file with the source's keys and tensors, if each tensor had one value.
func (r *run) headerBytes() (int64, error) {
	infos := r.source.Infos()
	for i := range infos {
		infos[i].Type, infos[i].Shape = gguf.F32, slices.Repeat([]int{1}, len(infos[i].Shape))
	}
	return gguf.Size(r.source.Meta, infos)
}

// chooseRotation takes every tensor that llama.cpp allows. All share one size of block, so that is
// the largest that leaves out no more than a hundredth of the weights that the smallest would rotate.
func chooseRotation(m *source.Model) *arch.Rotation {
	weights := func(block int) (sum int64) {
		for _, t := range m.Tensors {
			if arch.IsRotatable(t.Name) && t.Columns()%block == 0 {
				sum += t.Elements()
			}
		}
		return sum
	}
	r := &arch.Rotation{Block: largestBlock, Signs: map[int]*[]float32{}}
	for weights(r.Block) < weights(smallestBlock)/100*99 {
		r.Block /= 2
	}
	for _, t := range m.Tensors {
		if width := t.Columns(); arch.IsRotatable(t.Name) && width%r.Block == 0 {
			r.Tensors, r.Signs[width] = append(r.Tensors, t.Name), signsFor(width)
		}
	}
	if len(r.Tensors) < 2 { // the embedding alone will not do
		return nil
	}
	return r
}

// signsFor returns random signs. Without them a row's mean would gather in the first value of each block.
func signsFor(width int) *[]float32 {
	random, signs := rand.New(rand.NewPCG(3, uint64(width))), make([]float32, width)
	for i := range signs {
		signs[i] = float32(1 - 2*random.IntN(2))
	}
	return &signs
}

// noteRotation tells of the source's rotation, whether it came with it or not.
func (r *run) noteRotation() error {
	rotation, err := arch.ReadRotation(r.source.Meta, r.source.Infos())
	if rotation != nil {
		r.Rotation = &Rotation{rotation.Block, len(rotation.Tensors)}
		r.notef("the file is rotated, so it needs %s: an older runtime refuses it, or prints nonsense", RotationNeeds)
	}
	return err
}

// defaultOutput names a rotated file as such.
func (r *run) defaultOutput() string {
	name := strings.TrimSuffix(r.source.Name, RotatedMark) + "-" + r.mix.Name
	if r.Rotation != nil {
		name += RotatedMark
	}
	return name + ".gguf"
}
