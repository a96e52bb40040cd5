// Package softtoken lets the rows that a vision tower makes of an image lie among a sequence's tokens.
//
// Each row has a negative id, which is a hash of the image, the tower and the row's place. So whatever compares,
// caches or cuts tokens treats images rightly without knowing of them, and only the engine looks up what an id stands
// for. It can do so for as long as anything holds the Image.
package softtoken

import (
	"context"
	"crypto/sha256"
	"errors"
	"io/fs"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"weak"
)

// Is reports whether a token stands for a row of an image.
func Is(token int32) bool { return token < 0 }

// Among reports whether some tokens have an image.
func Among(tokens []int32) bool { return slices.ContainsFunc(tokens, Is) }

// Grid is the shape of a tile's soft tokens, which go row by row.
type Grid struct{ Rows, Columns int }

// Tokens returns their number.
func (g Grid) Tokens() int { return g.Rows * g.Columns }

// Source describes an image as one tower sees it.
type Source struct {
	// Digest covers all that decides the rows.
	Digest [sha256.Size]byte
	Tiles  []Grid
	// Together says that a tile's tokens see each other, in the layers that allow it.
	Together bool
	// Compute returns the rows of all tiles, in order. Its error wraps fs.ErrClosed once its tower is closed.
	Compute func(ctx context.Context) ([]float32, error)
	// Tower is comparable, and is the same for two sources that either could stand for.
	Tower any
}

// Image may be used concurrently.
type Image struct {
	Runs     []*Run
	Together bool

	sources   []Source // under the lock of live, until there are rows
	tokens    int
	computing chan struct{} // a lock whose wait can be cancelled
	rows      atomic.Pointer[[]float32]
}

// Run is the soft tokens of one tile.
type Run struct {
	Image *Image
	Grid
	IDs []int32

	first int // among the image's rows
}

// live has each run by its first id, and each image by its digest.
var live = struct {
	sync.Mutex
	runs   map[int32]weak.Pointer[Run]
	images map[[sha256.Size]byte]weak.Pointer[Image]
}{runs: map[int32]weak.Pointer[Run]{}, images: map[[sha256.Size]byte]weak.Pointer[Image]{}}

// New returns an image whose rows are not computed yet, or else one with the same digest that is still held.
func New(s Source) *Image {
	live.Lock()
	defer live.Unlock()
	if m := live.images[s.Digest].Value(); m != nil {
		// Another model may have the same weights in its tower, and be closed before it has run.
		if !m.Ready() && !slices.ContainsFunc(m.sources, func(known Source) bool { return known.Tower == s.Tower }) {
			m.sources = append(m.sources, s)
		}
		return m
	}
	m := &Image{Together: s.Together, sources: []Source{s}, computing: make(chan struct{}, 1)}
	random := rand.NewChaCha8(s.Digest)
	draw := func() int32 { return int32(random.Uint64()) | math.MinInt32 }
	var firsts []int32
	for _, grid := range s.Tiles {
		run := &Run{Image: m, Grid: grid, IDs: []int32{draw()}, first: m.tokens}
		for live.runs[run.IDs[0]].Value() != nil {
			run.IDs[0] = draw()
		}
		for range grid.Tokens() - 1 {
			run.IDs = append(run.IDs, draw())
		}
		live.runs[run.IDs[0]] = weak.Make(run)
		firsts = append(firsts, run.IDs[0])
		m.Runs = append(m.Runs, run)
		m.tokens += grid.Tokens()
	}
	live.images[s.Digest] = weak.Make(m)
	digest := s.Digest
	runtime.AddCleanup(m, func(firsts []int32) { forget(digest, firsts) }, firsts)
	return m
}

// forget spares the entries that another image has taken since.
func forget(digest [sha256.Size]byte, firsts []int32) {
	live.Lock()
	defer live.Unlock()
	if live.images[digest].Value() == nil {
		delete(live.images, digest)
	}
	for _, first := range firsts {
		if live.runs[first].Value() == nil {
			delete(live.runs, first)
		}
	}
}

// ErrUnknown is for soft tokens that begin no run of an image that is held.
var ErrUnknown = errors.New("a negative token id stands for no image")

// Find returns the run that some tokens begin with. They may end within it.
func Find(tokens []int32) (*Run, error) {
	live.Lock()
	run := live.runs[tokens[0]].Value()
	live.Unlock()
	if run == nil {
		return nil, ErrUnknown
	}
	if count := min(len(tokens), len(run.IDs)); !slices.Equal(tokens[:count], run.IDs[:count]) {
		return nil, ErrUnknown
	}
	return run, nil
}

// Tokens returns the number of the image's soft tokens.
func (m *Image) Tokens() int { return m.tokens }

// Ready reports whether Rows would return at once.
func (m *Image) Ready() bool { return m.rows.Load() != nil }

// Rows runs the tower, unless that has been done.
func (m *Image) Rows(ctx context.Context) ([]float32, error) {
	if rows := m.rows.Load(); rows != nil {
		return *rows, nil
	}
	select {
	case m.computing <- struct{}{}:
		defer func() { <-m.computing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if !m.Ready() {
		if err := m.compute(ctx); err != nil {
			return nil, err
		}
	}
	return *m.rows.Load(), nil
}

func (m *Image) compute(ctx context.Context) (err error) {
	live.Lock()
	sources := m.sources
	live.Unlock()
	var rows []float32
	for _, s := range slices.Backward(sources) {
		rows, err = s.Compute(ctx)
		if !errors.Is(err, fs.ErrClosed) {
			break
		}
	}
	if err != nil {
		return err
	}
	live.Lock()
	defer live.Unlock()
	m.sources = nil
	m.rows.Store(&rows)
	return nil
}

// Values returns the run's share of its image's Rows.
func (r *Run) Values(ctx context.Context) ([]float32, error) {
	rows, err := r.Image.Rows(ctx)
	width := len(rows) / r.Image.tokens
	return rows[r.first*width:][:len(r.IDs)*width], err
}
