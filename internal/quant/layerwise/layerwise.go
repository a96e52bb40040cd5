// Package layerwise quantizes a model a block at a time. Two residual streams go
// through it side by side, the original's and that of the model quantized so far;
// each matrix is rounded for the second's inputs and aimed at the first's outputs.
package layerwise

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/gptq"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/job"
)

// Options says what to calibrate on.
type Options struct {
	// Gradients weighs tokens by the loss gradient, which is what the method best adds to gptq.
	Gradients bool
	// Chunks are all of one length.
	Chunks [][]int32
	// Write returns Written more of them, and then Distilled that only distillation reads.
	// It is not called if they are saved.
	Written, Distilled int
	Write              func(ctx context.Context, chunks int) ([][]int32, error)
	// Importance has some matrices' mean squared inputs from another calibration,
	// which are blended into the covariance's diagonal.
	Importance map[string][]float32
	// Bases has, for some tensors, one of the same shape. Only the difference from that is rounded.
	Bases map[string]*source.Tensor
	// Folder keeps finished parts, so that a run that was stopped can go on.
	Folder string
	// Shared, if not "", keeps the sensitivities and the costs in its place, for other runs too.
	Shared string
	// Memory is the most bytes of activations to hold. The rest go to Folder, or are computed again.
	// It also bounds the covariances of the experts that are rounded together.
	Memory   int64
	Progress job.Progress
}

// Run is one model's quantization.
type Run struct {
	Options
	// Reach has, after Quantize, the Counts of the tokens that each layer's experts saw.
	Reach []imatrixfile.Entry
	// Distillation is nil unless Quantize has distilled.
	Distillation *Distillation

	original *engine.Model
	// quantized is a view of the original with the tensors that are rounded so far.
	quantized *source.Model
	// reference runs the original, and student runs quantized. Both are nil if llama.cpp runs the model.
	reference, student *engine.Native
	journal, shared    *journal
	sensitivities      sensitivities // nil until needed
	width, length      int           // of a token's state, and of a chunk
	// carried is how many more floats of a token cross from block to block: see engine.Native.HiddenWidth.
	carried int
	// fitted is how many of the Chunks the matrices are fitted to. The rest are held out, to check them on.
	fitted int
	// unseen are the chunks for distillation.
	unseen   [][]int32
	scratch  scratch
	factorer gptq.Factorer
}

// Start prepares a run. It reads every weight once, to know the model again on a resume.
func Start(ctx context.Context, original *engine.Model, o Options) (*Run, error) {
	r := &Run{Options: o, original: original, width: original.Spec.Width, length: len(o.Chunks[0])}
	r.scratch.inputs.Queue, r.scratch.errors.Queue = original.Queue(), original.Queue()
	r.factorer = gptq.Factorer{Pool: original.Pool(), Queue: original.Queue()}
	original.Precision = weights.RoundedFloats
	r.reference, r.quantized = original.Native(), original.Source.Overlay()
	if r.reference != nil {
		r.carried = r.reference.HiddenWidth() - r.width
		var err error
		r.student, err = r.reference.Student(r.quantized)
		if err != nil {
			return nil, err
		}
	}
	identity, err := r.identity(ctx)
	r.journal = &journal{folder: o.Folder, identity: identity, files: map[string][]*gguf.File{}}
	r.shared = &journal{folder: cmp.Or(o.Shared, o.Folder), identity: identity, parent: r.journal}
	if err == nil && r.Written+r.Distilled > 0 {
		err = r.addWrittenText(ctx)
	}
	if err != nil {
		r.Close(true)
		return nil, err
	}
	r.Chunks, r.fitted = holdOut(r.Chunks)
	return r, nil
}

func (r *Run) addWrittenText(ctx context.Context) error {
	const name = "tokens"
	saved, err := r.shared.floats("text", func() (map[string][]float32, error) {
		chunks, err := r.Write(ctx, r.Written+r.Distilled)
		var tokens []float32 // which are exact for any vocabulary that zq takes
		for _, token := range slices.Concat(chunks...) {
			tokens = append(tokens, float32(token))
		}
		return map[string][]float32{name: tokens}, err
	})
	if err != nil {
		return err
	}
	var written [][]int32
	for tokens := range slices.Chunk(saved[name], r.length) {
		chunk := make([]int32, r.length)
		for i, token := range tokens {
			chunk[i] = int32(token)
		}
		written = append(written, chunk)
	}
	r.Chunks, r.unseen = slices.Concat(r.Chunks, written[:r.Written]), written[r.Written:]
	return nil
}

// Shed lets go of the model, and of all else but the quantized tensors. Only Close may follow.
func (r *Run) Shed() { *r = Run{journal: r.journal} }

// Close releases the quantized tensors, and removes the saved parts unless they are to be kept.
// It reports whether any are.
func (r *Run) Close(keep bool) bool { return r.journal.close(keep) }

// Quantize returns a view of the model in which the matrices that the engine
// multiplies, and the embedding, have the given types. It is valid until Close.
func (r *Run) Quantize(ctx context.Context, types map[string]gguf.Type) (*source.Model, error) {
	q := &quantizer{Run: r, types: types, journal: r.journal.with(r.Gradients, types)}
	if r.reference == nil {
		return r.quantized, q.watched(ctx)
	}
	layers := r.original.Spec.Graph.Layers
	for layer := range layers {
		if q.queueFor(layer) != nil { // which depends on the card's size
			q.journal = q.journal.with("on a GPU", layer)
		}
	}
	if err := q.part("embedding", []string{arch.Embedding}, func() error { return q.embedding(ctx) }, nil); err != nil {
		return nil, err
	}
	if err := q.perLayerEmbedding(ctx); err != nil {
		return nil, err
	}
	if err := q.openStreams(ctx); err != nil {
		return nil, err
	}
	defer q.closeStreams()
	r.Reach = nil
	for _, block := range layers {
		for _, site := range q.withRouter(block, block.Sites()) {
			q.progress.total += r.effortAt(site).total(len(r.Chunks))
		}
	}
	for layer, block := range layers {
		err := q.part(fmt.Sprintf("block-%d", layer), q.tensorsOf(block),
			func() error { return q.block(ctx, layer, true) }, func() error { return q.block(ctx, layer, false) })
		if err != nil {
			return nil, err
		}
	}
	if err := q.leaveGPU(); err != nil {
		return nil, err
	}
	if r.original.HeadName() == arch.Output {
		if err := q.part("head", []string{arch.Output}, func() error { return q.head(ctx) }, nil); err != nil {
			return nil, err
		}
	}
	if r.original.HeadName() == "" {
		return r.quantized, nil
	}
	if err := q.distill(ctx); err != nil || r.original.Spec.Graph.Draft == nil {
		return r.quantized, err
	}
	return r.quantized, q.draft(ctx)
}

// perLayerEmbedding rounds that table, if the model has one, so that the blocks can mend its error.
func (q *quantizer) perLayerEmbedding(ctx context.Context) error {
	names := []string{arch.PerLayerEmbedding}
	if _, planned := q.types[names[0]]; !planned {
		return nil
	}
	return q.part("per-layer-embedding", names, func() error { return q.round(ctx, names, nil) }, nil)
}

// tensorsOf returns those that quantizing a block changes.
func (q *quantizer) tensorsOf(b *graph.Block) (names []string) {
	for _, site := range q.withRouter(b, b.Sites()) {
		names = append(names, site.Tensors()...)
	}
	return names
}

// explain returns a GPU's failure in place of err, which that may have caused.
func (r *Run) explain(err error) error { return cmp.Or(r.original.Err(), err) }

func (r *Run) tied() bool { return r.original.HeadName() == arch.Embedding }

// quantizer is one call of Quantize.
type quantizer struct {
	*Run
	types   map[string]gguf.Type
	journal *journal
	// The residual streams: the original's, and that of the model quantized so far.
	wanted, actual *stream
	// onGPU, if not nil, has taken them over.
	onGPU *gpuPasses
	// wantedIsPast says that the first is already past the current sublayer.
	wantedIsPast bool
	// kept has the student's inputs to a site, for as many chunks as there is room, so
	// that they need not be computed again once the site is rounded.
	kept     [][]float32
	progress progress
	resumed  bool
}

// part makes and saves the named tensors, or finds them saved and calls replay.
// Either way the student then reads them from the journal, and not from memory.
func (q *quantizer) part(title string, names []string, compute, replay func() error) error {
	saved := q.journal.load(title)
	if saved == nil {
		if err := q.explain(compute()); err != nil {
			return err
		}
		var records []record
		for _, name := range names {
			t := q.quantized.Tensor(name)
			if q.Bases[name] != nil {
				t = t.Parts.Codes
			}
			data, err := t.Read(0, t.Rows(), nil)
			if err != nil {
				return err
			}
			records = append(records, record{gguf.TensorInfo{Name: name, Type: gguf.I8, Shape: []int{len(data)}}, data})
		}
		var err error
		saved, err = q.journal.save(title, records)
		if err != nil {
			return err
		}
		replay = nil
	} else if !q.resumed {
		q.resumed = true
		q.Progress.Notef("going on from the work saved in %s", q.Folder)
	}
	for _, name := range names {
		q.set(name, saved[name].data)
	}
	if replay != nil {
		return q.explain(replay())
	}
	return nil
}
