package layerwise

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// gpuPasses keeps the whole text's streams, and one site's inputs and errors, on a GPU. The host gets a few
// numbers for each token, from which it chooses and weighs the rows to sum. So a block takes as many copies
// whatever the text's length.
type gpuPasses struct {
	*quantizer
	queue *gpu.Queue
	// These are the current block in both models.
	originalParts, studentParts *offload.Parts

	wantedRows, actualRows gpu.Memory
	x, errors              gpu.Memory
	choices                gpu.Buffer
	sums                   gpuSums

	// These are for the current site of experts or heads: each group's tokens, and all tokens' experts.
	picks  [][]pick
	chosen []gpu.Pair
}

// widestInput returns the most floats that a site's inputs or errors take for one chunk.
func (q *quantizer) widestInput() int {
	widest := q.length * q.width
	for _, block := range q.original.Spec.Graph.Layers {
		for _, site := range block.Sites() {
			widest = max(widest, q.inputRows(block, site)*site.Input.Width)
		}
	}
	return widest
}

// inputRows returns how many rows offload.Parts.Input writes.
func (q *quantizer) inputRows(b *graph.Block, site *graph.Site) int {
	if !site.Input.Routed || site.ReadsDispatch() {
		return q.length
	}
	router := b.Route.Op.(graph.Route)
	return gpu.SlotsFor(router.Count, router.Used, q.length)
}

// queueFor returns that of the GPU which can keep a layer's calibration, or nil. That may take half of its memory.
func (q *quantizer) queueFor(layer int) *gpu.Queue {
	queue := q.reference.WholeBlockQueue(layer)
	if queue == nil {
		return nil
	}
	hasImages := func(chunk []int32) bool { return slices.ContainsFunc(chunk, softtoken.Is) }
	needsGuide := func(s *graph.Site) bool { return s.Input.Routed && !s.ReadsDispatch() && s.ExpertScale == 0 }
	for _, sublayer := range q.original.Spec.Graph.Layers[layer].Sublayers() {
		if slices.ContainsFunc(sublayer.Sites, needsGuide) {
			return nil
		}
	}
	bytes := 4 * 2 * int64(len(q.Chunks)) * int64(q.hiddenSize()+q.widestInput())
	if bytes > queue.GPU.Bytes/2 || slices.ContainsFunc(q.Chunks, hasImages) {
		return nil
	}
	return queue
}

// passesFor brings the streams to where a block will run.
func (q *quantizer) passesFor(layer int, original, student *engine.Block) (passes, error) {
	queue := q.queueFor(layer)
	if q.onGPU != nil && q.onGPU.queue != queue {
		if err := q.leaveGPU(); err != nil {
			return nil, err
		}
	}
	if queue == nil {
		return hostPasses{q}, nil
	}
	if q.onGPU == nil {
		if err := q.enterGPU(queue); err != nil {
			return nil, err
		}
	}
	var sites []*graph.Site
	for _, sublayer := range original.Sublayers {
		sites = append(sites, q.withRouter(original.Graph, sublayer.Sites)...)
	}
	p := q.onGPU
	var originalErr, studentErr error
	p.originalParts, originalErr = original.OnGPU(original.Sublayers, sites, q.length)
	p.studentParts, studentErr = student.OnGPU(original.Sublayers, sites, q.length)
	return p, cmp.Or(originalErr, studentErr)
}

func (q *quantizer) enterGPU(queue *gpu.Queue) error {
	allocate := func(chunkFloats int) gpu.Memory { return queue.Allocate(4 * len(q.Chunks) * chunkFloats) }
	p := &gpuPasses{
		quantizer: q, queue: queue, sums: newGPUSums(queue),
		wantedRows: allocate(q.hiddenSize()), actualRows: allocate(q.hiddenSize()),
		x: allocate(q.widestInput()), errors: allocate(q.widestInput()),
	}
	for chunk := range q.Chunks {
		wanted, actual, err := q.states(chunk)
		if err != nil {
			return err
		}
		gpu.Upload(queue, p.chunkOf(p.wantedRows, chunk), wanted)
		gpu.Upload(queue, p.chunkOf(p.actualRows, chunk), actual)
	}
	q.onGPU = p
	return queue.Err()
}

// leaveGPU brings the streams back to the host, unless they are there.
func (q *quantizer) leaveGPU() error {
	p := q.onGPU
	if p == nil {
		return nil
	}
	q.onGPU = nil
	for chunk := range q.Chunks {
		gpu.Download(p.queue, q.wanted.fresh(chunk), p.chunkOf(p.wantedRows, chunk))
		gpu.Download(p.queue, q.actual.fresh(chunk), p.chunkOf(p.actualRows, chunk))
		if err := cmp.Or(q.wanted.keep(chunk), q.actual.keep(chunk)); err != nil {
			return err
		}
	}
	return p.queue.Err()
}

func (p *gpuPasses) tokens() int { return len(p.Chunks) * p.length }

func (p *gpuPasses) chunkOf(stream gpu.Memory, chunk int) gpu.Memory {
	return stream.Plus(chunk * p.hiddenSize())
}

func (p *gpuPasses) all(stream gpu.Memory) gpu.Selection { return gpu.All(stream, p.tokens(), p.width) }

// eachChunk stops early if the context ends.
func (p *gpuPasses) eachChunk(ctx context.Context, visit func(chunk int)) {
	for chunk := 0; chunk < len(p.Chunks) && ctx.Err() == nil; chunk++ {
		visit(chunk)
	}
}

// finished waits for the work so far.
func (p *gpuPasses) finished(ctx context.Context) error { return cmp.Or(p.queue.Err(), ctx.Err()) }

// pass takes a stream through a sublayer.
func (p *gpuPasses) pass(ctx context.Context, parts *offload.Parts, s *graph.Sublayer, stream gpu.Memory) {
	p.eachChunk(ctx, func(chunk int) { parts.Complete(s, p.chunkOf(stream, chunk)) })
}

// takeInputs fills p.x with the student's inputs to a site.
func (p *gpuPasses) takeInputs(ctx context.Context, w siteWork) {
	size := p.inputRows(w.original.Graph, w.Site) * w.Input.Width
	p.eachChunk(ctx, func(chunk int) {
		p.studentParts.Input(w.Site, p.chunkOf(p.actualRows, chunk), p.x.Plus(chunk*size))
		if w.Input.Routed {
			p.saveChoices(chunk)
		}
	})
}

// takeDrift fills p.errors with how far p.x is from the original's inputs.
func (p *gpuPasses) takeDrift(ctx context.Context, w siteWork) {
	p.eachChunk(ctx, func(chunk int) {
		p.originalParts.Input(w.Site, p.chunkOf(p.wantedRows, chunk), p.errors.Plus(chunk*p.length*w.Input.Width))
	})
	p.queue.Add(p.errors, gpu.Memory{}, gpu.All(p.x, p.tokens(), w.Input.Width).Times(-1))
}

// relativeTo is Run.relativeWeights for a stream.
func (p *gpuPasses) relativeTo(stream gpu.Memory) []float32 {
	weights := p.queue.Squares(stream, p.tokens(), p.width)
	for token, squares := range weights {
		weights[token] = p.relativeWeight(squares)
	}
	return weights
}

// everyToken returns a pick of each token's own row.
func (p *gpuPasses) everyToken() []pick {
	picks := make([]pick, p.tokens())
	for token := range picks {
		picks[token] = pick{token: token, row: token, errorRow: token, share: 1, weight: 1, scale: 1}
	}
	return picks
}

func (p *gpuPasses) observe(ctx context.Context, w siteWork, s *statistics) error {
	adds := w.StreamScale != 0
	if adds {
		p.pass(ctx, p.originalParts, w.sublayer, p.wantedRows)
	}
	if s != nil {
		p.takeInputs(ctx, w)
		picks := p.everyToken()
		if adds {
			p.takeShortfall(ctx, w, picks)
		} else {
			p.takeDrift(ctx, w)
		}
		p.sum(s, picks)
	}
	p.step(float64(len(p.Chunks)))
	return p.finished(ctx)
}

// takeShortfall fills p.errors with minus the shortfall, and weighs the picks. The original is past the site.
func (p *gpuPasses) takeShortfall(ctx context.Context, w siteWork, picks []pick) {
	p.queue.Gather(p.errors, p.all(p.actualRows).Times(1/w.StreamScale))
	p.queue.Add(p.errors, gpu.Memory{}, p.all(p.wantedRows).Times(-1/w.StreamScale))
	p.eachChunk(ctx, func(chunk int) {
		p.originalParts.AddOutput(w.Site, p.x.Plus(chunk*p.length*w.Input.Width), p.chunkOf(p.errors, chunk))
	})
	for token, weight := range p.relativeTo(p.wantedRows) {
		scale := float32(math.Sqrt(float64(weight)))
		picks[token].share, picks[token].weight, picks[token].scale = -1, scale, scale
	}
}

func (p *gpuPasses) advance(ctx context.Context, w siteWork, _ bool) error {
	p.pass(ctx, p.studentParts, w.sublayer, p.actualRows)
	return p.finished(ctx)
}

func (p *gpuPasses) complete(ctx context.Context, w siteWork, reach []float32) error {
	if !p.wantedIsPast {
		p.pass(ctx, p.originalParts, w.sublayer, p.wantedRows)
	}
	p.eachChunk(ctx, func(chunk int) {
		p.studentParts.Complete(w.sublayer, p.chunkOf(p.actualRows, chunk))
		if reach != nil {
			p.saveChoices(chunk)
		}
	})
	if reach == nil {
		return p.finished(ctx)
	}
	if err := p.loadChoices(ctx); err != nil {
		return err
	}
	for _, choice := range p.chosen {
		reach[choice.Expert]++
	}
	return nil
}
