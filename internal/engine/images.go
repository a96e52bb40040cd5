package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/model/softtoken"
)

var errImagesInLlama = errors.New("images take zq's own engine, and llama.cpp runs this model: " +
	"use --engine zq on the CPU or with CUDA")

var errPartOfImage = errors.New("a step ends within an image whose tokens see each other")

// CheckImages returns an error if the model, as it runs now, cannot take soft tokens.
func (m *Model) CheckImages() error {
	if m.Native() == nil {
		return errImagesInLlama
	}
	return nil
}

// See returns the soft tokens of some images. Like Vision, it may be used concurrently.
func (m *Model) See(ctx context.Context, files []*picture.File) (*vision.Seen, error) {
	// Without a tower no engine would help, and Vision says so.
	if err := m.CheckImages(); err != nil && m.Vision.HasTower() {
		return nil, err
	}
	return m.Vision.See(ctx, files)
}

// layOut extends a layout by some tokens, as Layout.Extend does.
func (m *Model) layOut(layout softtoken.Layout, kept int, tokens []int32) (softtoken.Layout, error) {
	layout, err := layout.Extend(kept, tokens)
	if err == nil && len(layout) > 0 {
		err = m.CheckImages()
	}
	return layout, err
}

// imagesWith returns the layout of the session's tokens and some that follow them.
func (s *Session) imagesWith(tokens []int32) (layout softtoken.Layout, err error) {
	if s.laidOut < len(s.tokens) {
		s.images, err = s.model.layOut(s.images, s.laidOut, s.tokens[s.laidOut:])
		if err != nil {
			return nil, err
		}
	}
	s.laidOut = len(s.tokens)
	s.images, err = s.model.layOut(s.images, len(s.tokens), tokens)
	return s.images, err
}

// softRows returns the rows of a span's images. It runs the tower on those that lack them.
func (n *Native) softRows(ctx context.Context, span cpu.Span) ([]cpu.Given, error) {
	var given []cpu.Given
	end, width := span.Position+span.Tokens, n.Spec.Width
	for _, p := range span.Layout.Within(span.Position, end) {
		rows, err := p.Values(ctx)
		switch {
		case err != nil:
			return nil, err
		case len(rows) != p.Tokens()*width:
			return nil, fmt.Errorf("an image's rows have the width %d, and %s has %d",
				len(rows)/p.Tokens(), n.Source.Name, width)
		}
		first := max(p.First, span.Position)
		rows = rows[(first-p.First)*width : (min(p.End(), end)-p.First)*width]
		given = append(given, cpu.Given{Token: first - span.Position, Rows: rows})
	}
	return given, nil
}
