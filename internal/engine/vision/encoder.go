package vision

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// recentBytes bounds the images, and their rows, that are kept for further questions about them.
const recentBytes = 256 << 20

// ErrBlind is wrapped by the error for an image that a model without a tower is given.
var ErrBlind = errors.New("takes no images")

// Encoder turns images into one model's soft tokens. It may be used concurrently, and opens the tower when the first
// image comes. The tower runs on one image at a time.
type Encoder struct {
	// Passes counts the images that the tower has run on.
	Passes atomic.Int64

	model    *source.Model
	width    int
	exact    bool
	settings job.Settings

	mutex       sync.Mutex
	file        *source.Model
	spec        *arch.Tower
	fingerprint string
	recent      []kept                    // the latest is last
	all         map[*softtoken.Image]bool // if not nil, holds every image in the place of recent

	running chan struct{} // a lock whose wait can be cancelled
	closed  bool          // under running
}

type kept struct {
	image *softtoken.Image
	bytes int
}

// NewEncoder returns that of a language model of some width. See NewTower for exact.
func NewEncoder(model *source.Model, width int, exact bool, settings job.Settings) *Encoder {
	return &Encoder{model: model, width: width, exact: exact, settings: settings, running: make(chan struct{}, 1)}
}

// ForTexts is the function of that name, for the encoder's model.
func (e *Encoder) ForTexts(ctx context.Context) corpus.See {
	return ForTexts(ctx, e.model, e.width, e.settings)
}

// HasTower reports whether the model has one.
func (e *Encoder) HasTower() bool { return e.model.HasTower() }

// Spec opens the tower.
func (e *Encoder) Spec(ctx context.Context) (*arch.Tower, error) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.spec != nil {
		return e.spec, nil
	}
	if !e.model.HasTower() {
		return nil, fmt.Errorf("%s %w, since no vision tower was found for it: if it has an mmproj file, "+
			"give that with --mmproj", e.model.Name, ErrBlind)
	}
	file, err := e.model.Tower(ctx)
	if err != nil {
		return nil, err
	}
	spec, err := read(file)
	if err != nil {
		return nil, err
	}
	if spec.Output != e.width {
		return nil, fmt.Errorf("%s is for a model of width %d, and %s has %d: give the mmproj file that came with it",
			file.Name, spec.Output, e.model.Name, e.width)
	}
	e.fingerprint, err = file.Fingerprint(ctx, e.settings.Threads)
	if err != nil {
		return nil, err
	}
	e.file, e.spec = file, spec
	return spec, nil
}

// Seen is the images of one conversation. Their soft tokens stand for them as long as it is held.
type Seen struct {
	chat.Images
	Held []*softtoken.Image
}

// See returns the soft tokens of some images. It neither decodes them nor runs the tower: Image.Rows does that.
func (e *Encoder) See(ctx context.Context, files []*picture.File) (*Seen, error) {
	if e.settings.ImageMaxTokens < 0 {
		return nil, usageerr.Errorf("--image-max-tokens cannot be negative")
	}
	spec, err := e.Spec(ctx)
	if err != nil {
		return nil, err
	}
	seen := &Seen{Images: chat.Images{Placeholder: spec.Placeholder, Token: spec.Token}}
	seen.Wrapped = cmp.Or(spec.Wrapped, spec.Placeholder)
	for _, file := range files {
		tiling, err := spec.Tiling(file.Size, e.settings.ImageMaxTokens)
		if err != nil {
			return nil, err
		}
		image, shown := e.tokensOf(file, tiling), chat.Image{Text: tiling.Text}
		for _, run := range image.Runs {
			shown.Runs = append(shown.Runs, run.IDs)
		}
		seen.All, seen.Held = append(seen.All, shown), append(seen.Held, image)
	}
	return seen, nil
}

func (e *Encoder) tokensOf(file *picture.File, tiling arch.Tiling) *softtoken.Image {
	spec := e.spec
	unit := spec.Patch * spec.Merge
	grid := softtoken.Grid{Rows: tiling.Tile.Height / unit, Columns: tiling.Tile.Width / unit}
	identity := fmt.Appendf(nil, "%s %t %t %v %x",
		e.fingerprint, e.exact, spec.Together, tiling.Sizes, sha256.Sum256(file.Data))
	image := softtoken.New(softtoken.Source{
		Digest: sha256.Sum256(identity), Together: spec.Together, Tower: e,
		Tiles:   slices.Repeat([]softtoken.Grid{grid}, tiling.Tiles()),
		Compute: func(ctx context.Context) ([]float32, error) { return e.encode(ctx, file, tiling) },
	})
	e.keep(kept{image, len(file.Data) + 4*image.Tokens()*e.width})
	return image
}

func (e *Encoder) keep(latest kept) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.all != nil {
		e.all[latest.image] = true
		return
	}
	e.recent = append(slices.DeleteFunc(e.recent, func(k kept) bool { return k.image == latest.image }), latest)
	first, bytes := len(e.recent)-1, latest.bytes
	for first > 0 && bytes+e.recent[first-1].bytes <= recentBytes {
		first--
		bytes += e.recent[first].bytes
	}
	e.recent = slices.Delete(e.recent, 0, first)
}

// encode has threads of its own, so that a server's other sequences go on meanwhile.
func (e *Encoder) encode(ctx context.Context, file *picture.File, tiling arch.Tiling) ([]float32, error) {
	select {
	case e.running <- struct{}{}:
		defer func() { <-e.running }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if e.closed {
		return nil, fmt.Errorf("the vision tower of %s: %w", e.model.Name, fs.ErrClosed)
	}
	decoded, err := file.Decode()
	if err != nil {
		return nil, err
	}
	tiles := Cut(e.spec, decoded, tiling)
	pool := parallel.NewPool(e.settings.Threads)
	defer pool.Close()
	tower, err := NewTower(e.file, pool, e.exact)
	if err != nil {
		return nil, err
	}
	if err := tower.Encode(ctx, tiles); err != nil {
		return nil, err
	}
	e.countPass()
	var rows []float32
	for _, tile := range tiles {
		rows = append(rows, tile.Values...)
	}
	return rows, nil
}

func (e *Encoder) countPass() {
	passes := e.Passes.Add(1)
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.all != nil {
		e.settings.Progress.Steps("encoding images", passes, int64(len(e.all)))
	}
}

// Close waits for the image that the tower is running on. The model's source may then be closed.
func (e *Encoder) Close() {
	e.running <- struct{}{}
	e.closed = true
	<-e.running
	e.mutex.Lock()
	defer e.mutex.Unlock()
	e.recent = nil
}
