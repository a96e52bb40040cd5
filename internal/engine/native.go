package engine

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// Native is zq's own engine. Besides running a model, it can stop within a block and take gradients.
type Native struct {
	*Model

	ropes            weights.RopeTables
	programs         map[string]*programs // by the signature of their graph
	embedding, final *layer
	gpuFinal         *gpu.Norm // see finalOnGPU
	// separator ends a ranker's query, or is -1. The tokens after it are of the second type.
	separator  int32
	ranker     *ranker         // loaded when first needed
	head       *weights.Linear // loaded by the first Logits
	resident   []*layer        // loaded by the first Session
	shared     weights.Shared  // nil without variants
	draft      *draftHead      // nil unless UseDraft was called
	freeStates []stateBuffer
	layout     *pageLayout // see Model.pages
	// caches are for a block that is held on its own.
	caches cpu.Caches
	focus  *softtoken.Layout // shared with its students: see Focus

	// These are reused from step to step.
	stream, carried, lastGuessed []float32
	replayer                     recurrent.Runner
	spans                        []cpu.Span
	gpuSpans                     []gpu.Span
	offloaded                    []*offload.Block
	terms                        []cpu.Term
	inputs                       []Input
	byHead                       []float32
	hostLogits                   []float32
}

// layer is a block's weights, and what runs them.
type layer struct {
	*weights.Block
	*programs
	offloaded *offload.Block // nil unless a GPU runs all of it
}

// programs are compiled when first needed. Layers that differ only in their weights share them,
// so the steps stay in cache while the weights stream past.
type programs struct {
	part              lower.Part
	fused, withDeltas *cpu.Program
	withImages        *cpu.Program // of an embedding
}

func (n *Native) newLayer(w *weights.Block) *layer {
	signature := w.Graph.Signature()
	if n.programs[signature] == nil {
		n.programs[signature] = &programs{part: lower.Whole(w.Graph)}
	}
	return &layer{Block: w, programs: n.programs[signature]}
}

func (p *programs) program(deltas bool) *cpu.Program {
	program := &p.fused
	if deltas {
		program = &p.withDeltas
	}
	if *program == nil {
		*program = cpu.Compile(p.part, cpu.Options{Deltas: deltas})
	}
	return *program
}

// Native returns nil if llama.cpp runs the model.
func (m *Model) Native() *Native {
	n, _ := m.backend.(*Native)
	return n
}

func newNative(m *Model) *Native {
	n := &Native{
		Model: m, separator: -1, focus: new(softtoken.Layout),
		ropes: weights.RopeTables{}, programs: map[string]*programs{}, caches: cpu.Caches{},
	}
	m.backend = n
	return n
}

func (m *Model) openNative(settings job.Settings) error {
	n := newNative(m)
	if id, ok := m.Source.Meta.Int("tokenizer.ggml.seperator_token_id"); ok && typesTokens(m.Source, m.Spec) {
		n.separator = int32(id)
	}
	if err := n.loadEnds(); err != nil {
		return err
	}
	if llamacpp.Linked && !strings.EqualFold(settings.Engine, Own) {
		settings.Progress.Notef("computing with zq's own engine")
	}
	return n.place(settings)
}

// loadEnds loads what comes before the layers, and after them but for the head.
func (n *Native) loadEnds() error {
	embedding, err := n.loader(nil).Block(n.Spec.Graph.Embedding)
	if err != nil {
		return err
	}
	final, err := n.loader(nil).Block(n.Spec.Graph.Final)
	n.embedding, n.final, n.gpuFinal = n.newLayer(embedding), n.newLayer(final), nil
	return err
}

// Student returns an engine on the same threads that runs an overlay of the source as it would a quantized
// file. It needs no Close.
func (n *Native) Student(overlay *source.Model) (*Native, error) {
	student := n.fork(overlay)
	student.CacheType = gguf.F16
	return student, student.loadEnds()
}

func (n *Native) fork(src *source.Model) *Native {
	m := &Model{
		Source: src, Spec: n.Spec, Precision: n.Precision, CacheType: n.CacheType, Repack: n.Repack,
		Vision: n.Vision, placement: n.placement, runner: n.runner.Fork(), room: n.room, store: n.store,
	}
	fork := newNative(m)
	fork.ropes, fork.separator, fork.focus = n.ropes, n.separator, n.focus
	return fork
}

// loader returns a loader for a GPU, or with nil for the CPU.
func (n *Native) loader(d *device) weights.Loader {
	l := weights.Loader{Source: n.Source, Pool: n.Pool(), Precision: n.Precision, Ropes: n.ropes, Shared: n.shared}
	if d != nil {
		l.Move, l.MoveRounded = d.Take, d.TakeRounded
	}
	return l
}

// residentLoader is loader for weights that are kept, and so can stay in the mapped file for now.
func (n *Native) residentLoader(d *device) weights.Loader {
	l := n.loader(d)
	l.KeepDeltas = n.keepsDeltas()
	if n.store != nil && d == nil {
		l.Spill = n.storeFor(n.Repack.Bytes(n.Source))
	}
	if l.Spill != nil {
		return l
	}
	if n.residence == nil {
		n.residence = weights.NewResidence(n.Source, n.Repack, n.available)
	}
	l.Residence = n.residence
	return l
}

// streamingLoader returns a loader for a block that is held on its own. It lets go of the
// pages that earlier blocks read, or the whole file would end up resident.
func (n *Native) streamingLoader(index int) weights.Loader {
	mmap.Release()
	d := n.deviceOf(index, false)
	l := n.loader(d)
	if d == nil {
		l.Spill = n.storeFor(BlockBytes(n.graphOf(index)))
	}
	return l
}

// graphOf returns a layer's graph. The one after the last is the MTP head's, which is not steered.
func (n *Native) graphOf(index int) *graph.Block {
	if index == n.Spec.Layers {
		return n.Spec.Graph.Draft.Layer
	}
	return n.Steering.apply(n.Spec.Graph.Layers[index], index)
}

// load reads a layer. With a device, that is to run all of it.
func (n *Native) load(l weights.Loader, index int, d *device) (*layer, error) {
	block, err := l.Block(n.graphOf(index))
	loaded := n.newLayer(block)
	if err == nil && d != nil {
		loaded.offloaded, err = d.Load(block)
	}
	return loaded, cmp.Or(n.Err(), err)
}

// cacheFor returns the one cache that all blocks of a shape use when they are held on their own,
// or nil for a block without attention.
func (n *Native) cacheFor(b *graph.Block) *matmul.Cache { return n.caches.For(b, n.CacheType) }

func (n *Native) newCache(b *graph.Block) *matmul.Cache { return cpu.NewCache(b, n.CacheType) }

// alone returns the spans of a pass over some tokens of one sequence of the given length.
func (n *Native) alone(cache *matmul.Cache, position, tokens, length int, images softtoken.Layout) []cpu.Span {
	span := matmul.Span{Cache: cache, Position: position, Tokens: tokens}
	return []cpu.Span{{Span: span, Long: n.IsLong(length), Layout: images}}
}

// HiddenWidth returns how many floats cross from block to block for each token. A chunk's hidden floats are its
// residual stream, [tokens][StreamWidth], and after that the floats that its tokens carry, if the model has any.
func (n *Native) HiddenWidth() int { return hiddenWidth(n.Spec.Graph) }

func hiddenWidth(g *graph.Model) int { return g.StreamWidth() + g.Carried }

func (n *Native) streamWidth() int { return n.Spec.Graph.StreamWidth() }

// Split returns the two parts of a chunk's hidden floats.
func (n *Native) Split(hidden []float32) (stream, carried []float32) {
	size := len(hidden) / n.HiddenWidth() * n.streamWidth()
	return hidden[:size], hidden[size:]
}

// Embed fills hidden with what enters the first block.
func (n *Native) Embed(ctx context.Context, tokens []int32, hidden []float32) error {
	images, err := n.layOut(nil, 0, tokens)
	if err != nil {
		return err
	}
	stream, carried := n.Split(hidden[:len(tokens)*n.HiddenWidth()])
	return n.embed(ctx, tokens, n.alone(nil, 0, len(tokens), 0, images), stream, carried)
}

// embed is for the tokens of one span.
func (n *Native) embed(ctx context.Context, tokens []int32, span []cpu.Span, stream, carried []float32) error {
	if err := n.checkTokens(tokens, span[0].Position); err != nil {
		return err
	}
	images, err := n.softRows(ctx, span[0])
	if err != nil {
		return err
	}
	program := n.embedding.program(false)
	if images != nil {
		if n.embedding.withImages == nil {
			n.embedding.withImages = cpu.Compile(n.embedding.part, cpu.Options{Images: true})
		}
		program = n.embedding.withImages
	}
	copy(stream, n.runner.Run(program, cpu.Pass{
		Weights: n.embedding.Block, IDs: tokens, Images: images, Carried: carried, Separator: n.separator, Spans: span,
	}))
	return n.runner.Err()
}

// finish turns the stream after the last block into final states, which then lie at its end.
func (n *Native) finish(hidden []float32) []float32 {
	if final := n.finalOnGPU(); final != nil {
		n.headDevice().Finish(final, hidden)
		return hidden
	}
	return n.runner.Run(n.final.program(false), cpu.Pass{Weights: n.final.Block, Rows: hidden})
}

// HeadInput returns what the head multiplies, given the hidden floats after the last block.
// It is valid until the model next runs.
func (n *Native) HeadInput(hidden []float32) []float32 {
	stream, _ := n.Split(hidden)
	n.stream = append(n.stream[:0], stream...)
	return n.finish(n.stream)
}

func (n *Native) stateWidth() int { return n.Spec.Width }

func (n *Native) loadHead() error {
	if n.head != nil {
		return nil
	}
	if n.Spec.Graph.Head == nil {
		return fmt.Errorf("%s embeds or ranks texts, and predicts no tokens: use a language model", n.Source.Name)
	}
	head, err := n.residentLoader(n.headDevice()).Linear(*n.Spec.Graph.Head)
	if err := cmp.Or(n.Err(), err); err != nil {
		return err
	}
	n.head = head
	return nil
}

func (n *Native) logits(steps []Step, states, logits []float32) error {
	n.terms = n.terms[:0]
	if steps == nil {
		if err := n.addHeadTerm(n, len(states)/n.Spec.Width, states, logits); err != nil {
			return err
		}
	}
	for _, s := range steps {
		own := s.Session.model.Native()
		if err := n.addHeadTerm(own, s.Wanted, states, logits); err != nil {
			return err
		}
		states, logits = states[s.Wanted*n.Spec.Width:], logits[s.Wanted*own.Spec.Vocabulary:]
	}
	if err := n.residence.Step(n.Pool()); err != nil {
		return err
	}
	n.runner.MultiplyTerms(n.terms)
	for _, t := range n.terms {
		n.SoftCap(t.Out[:t.Tokens*t.Rows()], n.Spec.Graph.LogitCap)
	}
	return n.Err()
}

func (n *Native) addHeadTerm(of *Native, tokens int, states, logits []float32) error {
	if err := of.loadHead(); err != nil {
		return err
	}
	last := len(n.terms) - 1
	if last >= 0 && n.terms[last].Linear == of.head {
		n.terms[last].Tokens += tokens
	} else if tokens > 0 {
		n.terms = append(n.terms, cpu.Term{Linear: of.head, Tokens: tokens, X: states, Out: logits})
	}
	return nil
}

// LogitsOnGPU is Logits for a model that has a Queue. They stay on its GPU until the next call.
func (n *Native) LogitsOnGPU(states []float32) (gpu.Memory, error) {
	if err := n.loadHead(); err != nil {
		return gpu.Memory{}, err
	}
	if n.head.Delta == (weights.Delta{}) && n.Spec.Graph.LogitCap == 0 {
		return n.headDevice().Logits(n.head, states), n.Err()
	}
	n.hostLogits = matmul.Grow(n.hostLogits, len(states)/n.Spec.Width*n.Spec.Vocabulary)
	if err := n.Logits(states, n.hostLogits); err != nil {
		return gpu.Memory{}, err
	}
	return n.headDevice().Hold(n.hostLogits), n.Err()
}

// zq's own engine has no cache of its own beside the session's.
func (*Native) paged() bool        { return true }
func (*Native) seal(*Session, int) {}

func (n *Native) close() {
	if n.draft != nil && n.draft.file != nil {
		_ = n.draft.file.Close() // it was only read
	}
}
