package quantize

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/quant/layerwise"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/prompt"
)

// workSuffix names the folder beside the output that holds a run's finished blocks.
const workSuffix = ".zq-work"

// roundWithGPTQ runs gptq or best, which both use GPTQ's error feedback, and writes the file.
func (r *run) roundWithGPTQ(ctx context.Context, given *imatrixfile.Matrix) (err error) {
	o, folder := r.options, r.Output+workSuffix
	room := 2 * r.MaxBytes    // for the finished blocks, and the file
	if r.Text.Distilled > 0 { // the optimizer's state is nearly as large under the legacy types
		room += r.MaxBytes
	}
	if _, err := os.Stat(folder); err == nil {
		room = r.MaxBytes
	}
	if err := atomicfile.Check(room, r.Output); err != nil {
		return err
	}
	m, task, err := r.prepareGPTQ(ctx, given)
	if err != nil {
		return err
	}
	closeEngine := sync.OnceFunc(m.Close)
	defer closeEngine()
	task.Folder, task.Shared = folder, o.SharedWork
	work, err := layerwise.Start(ctx, m, task)
	if err != nil {
		return err
	}
	writing := false
	// The work is kept if the run stopped for a reason outside the model, so that it can be resumed.
	defer func() {
		if work.Close(err != nil && (writing || ctx.Err() != nil)) {
			o.Progress.Warnf("the finished work is kept in %s: the same command goes on from it", folder)
		}
	}()

	if r.Mix == measured {
		if err := r.allocate(ctx, work); err != nil {
			return err
		}
	}
	if err := r.savePlan(); err != nil {
		return err
	}
	quantized, err := work.Quantize(ctx, r.types())
	if err != nil {
		return err
	}
	r.noteScarcity(work.Reach)
	r.Distillation = (*Distillation)(work.Distillation)
	for i, t := range quantized.Tensors {
		r.tensors[i].Source = t
	}
	// The closing check needs the memory of the engine's buffers, the sums and the factors.
	work.Shed()
	closeEngine()
	writing = true
	return r.write(ctx, "writing")
}

// prepareGPTQ reads the text, and returns the model to quantize, folded if asked.
func (r *run) prepareGPTQ(
	ctx context.Context, given *imatrixfile.Matrix,
) (*engine.Model, layerwise.Options, error) {
	o, src := r.options, r.source
	task := layerwise.Options{
		Gradients: r.Method == methodBest, Memory: r.shares().Activations, Progress: o.Progress,
	}
	var err error
	task.Chunks = r.chunks
	if r.Folded && given == nil {
		err = r.calibrate(ctx, task.Chunks[:min(len(task.Chunks), foldChunks)])
	}
	if err == nil && r.Folded {
		src, err = r.fold(ctx)
	}
	if err != nil {
		return nil, task, err
	}
	r.addEffort(&task, src)
	src.Meta.Set("quantize.imatrix.chunks_count", uint32(len(task.Chunks)+task.Written))
	if given != nil && !r.storedTokens {
		task.Importance = r.importanceByName()
	}
	m, err := r.openEngine(ctx, src)
	return m, task, err
}

func (r *run) types() map[string]gguf.Type {
	types := map[string]gguf.Type{}
	for _, t := range r.tensors {
		types[t.Source.Name] = t.Type
	}
	return types
}

func (r *run) calibrationChunks(given *imatrixfile.Matrix) ([][]int32, error) {
	o := r.options
	if r.storedTokens {
		chunks := slices.Collect(slices.Chunk(given.Tokens, given.ChunkSize))
		return chunks[:min(len(chunks), cmp.Or(o.Chunks, len(chunks)))], nil
	}
	lang, err := prompt.Load(r.source.Meta)
	if err != nil {
		return nil, err
	}
	lang.See, lang.Longest = r.see(), engine.LongestChunk(r.engine.Spec)
	text, err := lang.Chunks(r.calibrationText(), engine.DefaultChunk(r.engine.Spec), o.Chunks, o.Progress)
	if err != nil {
		return nil, err
	}
	defer func() { _ = text.Close() }() // it was only read
	return text.Next(text.Chunks())
}

func (r *run) importanceByName() map[string][]float32 {
	byName := map[string][]float32{}
	for _, t := range r.tensors {
		if t.Importance != nil && t.Source.Rows() == t.Source.Shape[len(t.Source.Shape)-1] { // not a stack of matrices
			byName[t.Source.Name] = t.Importance(0)
		}
	}
	return byName
}
