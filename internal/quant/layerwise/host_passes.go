package layerwise

import (
	"cmp"
	"context"

	"github.com/zenlm/zq/internal/compute/simd"
)

// hostPasses take a chunk at a time, so the streams may lie on disk. A GPU may still take the products.
type hostPasses struct{ *quantizer }

func (q hostPasses) observe(ctx context.Context, w siteWork, sums *statistics) error {
	for chunk := range q.Chunks {
		if err := q.observeChunk(w, chunk, sums); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		q.step(1)
	}
	return nil
}

func (q hostPasses) observeChunk(w siteWork, chunk int, s *statistics) error {
	site, original, student := w.Site, w.original, w.student
	if s == nil && site.StreamScale == 0 {
		return nil
	}
	wanted, actual, err := q.states(chunk)
	if err != nil {
		return err
	}
	target := original.Input(site, wanted)
	if site.StreamScale == 0 {
		q.addWithDrift(s, chunk, target, student.Input(site, actual))
		return nil
	}

	original.AddOutput(site, target, wanted)
	if s != nil {
		// The shortfall is the original's stream after the site, less what the original
		// matrix makes of the student's stream and input.
		shortfall := q.duplicate(q.scratch.difference, actual)
		q.scratch.difference = shortfall
		x := student.Input(site, actual)
		original.AddOutput(site, x, shortfall)
		q.subtract(wanted, shortfall)
		if site.StreamScale != 1 { // the matrix mends it before that scale
			simd.Affine(shortfall, shortfall, 0, 1/site.StreamScale)
		}
		q.take(s, chunk, x, shortfall, q.relativeWeights(wanted))
		if chunk < len(q.kept) {
			q.kept[chunk] = q.duplicate(q.kept[chunk], x)
		}
	}
	return q.wanted.keep(chunk)
}

func (q hostPasses) advance(ctx context.Context, w siteWork, observed bool) error {
	student, site := w.student, w.Site
	for chunk := range q.Chunks {
		hidden, err := q.actual.get(chunk)
		if err != nil {
			return err
		}
		if observed && chunk < len(q.kept) {
			student.AddOutput(site, q.kept[chunk], hidden)
		} else {
			student.AddOutput(site, student.Input(site, hidden), hidden)
		}
		if err := cmp.Or(q.actual.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

func (q hostPasses) complete(ctx context.Context, w siteWork, reach []float32) error {
	sublayer, original, student := w.sublayer, w.original, w.student
	for chunk := range q.Chunks {
		wanted, actual, err := q.states(chunk)
		if err != nil {
			return err
		}
		if !q.wantedIsPast {
			original.Complete(sublayer, wanted)
		}
		student.Complete(sublayer, actual)
		if reach != nil {
			for _, expert := range student.Routing().Chosen {
				reach[expert]++
			}
		}
		if err := q.wanted.keep(chunk); err != nil {
			return err
		}
		if err := cmp.Or(q.actual.keep(chunk), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
