package gptq

import (
	"cmp"
	"context"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/linalg"
)

const (
	waveRows = 32 * stripRows
	// stretch is a multiple of every block's size.
	stretch = 256
)

// wave is strips that are rounded side by side, so that a GPU can take the products over
// all positions. The threads round one stretch of positions, and the GPU passes its errors on to the rest.
type wave struct {
	*Factor
	Problem
	pool   *parallel.Pool
	queue  *gpu.Queue
	strips []*strip
	// These are [position][row].
	drift, owed, weights gpu.Panels
	exchange             linalg.Matrix
	errors               gpu.Buffer
}

// roundOnGPU sets each strip's outcome.
func (f *Factor) roundOnGPU(ctx context.Context, pool *parallel.Pool, p Problem, out []byte, outcomes []outcome) {
	w, columns := &wave{Factor: f, Problem: p, pool: pool, queue: f.cholesky.Queue}, len(f.columns)
	for range min(len(outcomes), waveRows/stripRows) {
		w.strips = append(w.strips, f.newStrip(p, out))
	}
	w.owed = w.queue.NewPanels(columns, len(w.strips)*stripRows)
	if p.Drift != nil {
		w.drift, w.weights = p.Drift.CopyOn(w.queue), w.queue.NewPanels(columns, len(w.strips)*stripRows)
	}
	for first := 0; first < p.Rows; first += waveRows {
		own := outcomes[first/stripRows:]
		w.strips = w.strips[:min(len(w.strips), len(own))]
		own[0].err = ctx.Err()
		if own[0].err == nil {
			own[0].err = w.load(first)
		}
		if own[0].err == nil {
			w.round(own)
		}
		own[0].err = cmp.Or(w.queue.Err(), own[0].err)
		if own[0].err != nil {
			return
		}
	}
}

func (w *wave) each(body func(s *strip) error) error {
	failures := make([]error, len(w.strips))
	w.pool.Run(len(w.strips), func(_, i int) { failures[i] = body(w.strips[i]) })
	return cmp.Or(failures...)
}

// share returns one strip's part of a matrix on the GPU.
func (w *wave) share(p gpu.Panels, index int) gpu.Panels {
	return p.Part(0, len(w.columns), index*stripRows, (index+1)*stripRows)
}

// load is strip.load for the strips from a row on.
func (w *wave) load(first int) error {
	for i, s := range w.strips {
		s.first = first + i*stripRows
	}
	if err := w.each(func(s *strip) error { return s.read(s.first, min(stripRows, w.Rows-s.first)) }); err != nil {
		return err
	}
	if w.Drift != nil {
		for i, s := range w.strips {
			s.owed.Put(w.queue, w.share(w.weights, i))
		}
		w.queue.AddProduct(w.owed, w.drift, w.weights, 1, gpu.Replaced)
		for i, s := range w.strips {
			s.weights.Get(w.queue, w.share(w.owed, i))
		}
	}
	w.pool.Run(len(w.strips), func(_, i int) { w.strips[i].arrange() })
	for i, s := range w.strips {
		s.owed.Put(w.queue, w.share(w.owed, i))
	}
	if w.Drift != nil || w.Shortfall != nil {
		w.cholesky.SolveOnGPU(w.owed, len(w.strips)*stripRows)
	}
	return nil
}

func (w *wave) round(outcomes []outcome) {
	rows := len(w.strips) * stripRows
	for end := len(w.columns); end > 0; end = (end - 1) / stretch * stretch {
		first := (end - 1) / stretch * stretch
		w.exchange.Resize(end-first, rows)
		w.exchange.Get(w.queue, w.owed.Part(first, end, 0, rows))
		w.pool.Run(len(w.strips), func(_, i int) {
			s := w.strips[i]
			for row := 0; row < stripRows; row += linalg.Tile {
				copy(s.owed.Panel(row, first, end), w.exchange.Panel(i*stripRows+row, 0, end-first))
			}
			outcomes[i].loss += s.round(first, end)
			for row := 0; row < stripRows; row += linalg.Tile {
				copy(w.exchange.Panel(i*stripRows+row, 0, end-first), s.weights.Panel(row, first, end))
			}
		})
		errors := w.queue.Reshape(&w.errors, end-first, rows)
		w.exchange.Put(w.queue, errors)
		factor := w.cholesky.OnGPU.Part(first, end, 0, first)
		w.queue.AddProduct(w.owed.Part(0, first, 0, rows), factor, errors, 1, gpu.Whole)
	}
}
