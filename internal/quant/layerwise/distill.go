package layerwise

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/autograd"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/distill"
)

const (
	// StepTokens is the size of a step's batch. Each step packs all the weights anew, which a smaller one
	// would spend its time on.
	StepTokens = 1024
	// stepGain, over the root of the number of steps, is the share of a batch's loss that the first move
	// takes off, to first order. That sets the learning rate, as in Polyak's rule, so it suits any model
	// and type. The rate then falls to 0 in a straight line.
	stepGain = 0.8
	// normBoost is how much further a norm's weight moves than a scale. It has far less noise in its slope.
	normBoost = 4
	// longestShare is how far past its last step the model may be taken.
	longestShare = 2
)

// The entries of a part that holds one block's state after a step. The first two follow a tensor's name.
const (
	changesSuffix = ".changes"
	squaresSuffix = ".squares"
	// gainName has what distill.Direct returned for the block.
	gainName = "gain"
)

// Distillation is what came of it: the mean KL divergence on the held-out chunks.
type Distillation struct {
	Before, After float64
}

// distiller trains the scales, minimums and norms against the original's logits. It reads text that the
// matrices were not fitted to: on that which they were, the gradient points toward fitting its noise.
// The state of its optimizer lies in the journal, a part for each block, so it is never all in memory,
// and a run goes on from its last step.
type distiller struct {
	*quantizer
	// rounded has the tensors as they were before, and names those of each block. The last block is the final norm.
	rounded map[string]*source.Tensor
	names   [][]string
	state   []map[string]record
	batches [][][]int32
	// normError stands in for the rounding error of a norm, which has none.
	normError float32
	collector *distill.Collector
	// batchLoss is that of a batch before any step. lastGain is the sum of all blocks' gains in the last step.
	batchLoss, lastGain float64
	// ahead has the original's final states for the next chunks.
	ahead [][]float32
}

// distill needs the original's stream after the last block. It leaves the model as it was unless that gets better.
func (q *quantizer) distill(ctx context.Context) error {
	d := q.newDistiller()
	if len(d.batches) == 0 || d.normError == 0 || q.fitted == len(q.Chunks) {
		return nil
	}
	before, err := d.heldOutLoss(ctx)
	if err != nil {
		return err
	}
	d.batchLoss = before * float64(len(d.batches[0])*d.length)
	for step := d.resume(); step < len(d.batches); step++ {
		if err := d.step(ctx, step); err != nil {
			return err
		}
	}
	after, err := d.searchLine(ctx, before)
	q.Distillation = &Distillation{before, after}
	return err
}

// searchLine leaves the model with the share of its changes that loses least on the held-out chunks, which
// may be none, and returns that loss. The loss is close to a parabola in that share.
func (d *distiller) searchLine(ctx context.Context, before float64) (float64, error) {
	losses, best := map[float32]float64{0: before}, float32(0)
	try := func(share float32) (err error) {
		d.apply(share)
		losses[share], err = d.heldOutLoss(ctx)
		if losses[share] < losses[best] {
			best = share
		}
		return err
	}
	for _, share := range []float32{1, 0.5} {
		if err := try(share); err != nil {
			return 0, err
		}
	}
	curve := 2 * (losses[1] - 2*losses[0.5] + before)
	lowest := min((before+curve-losses[1])/(2*curve), longestShare)
	if curve > 0 && lowest > 0 && (best == 0 || math.Abs(lowest-float64(best)) > 0.2) {
		if err := try(float32(lowest)); err != nil {
			return 0, err
		}
	}
	d.apply(best)
	return losses[best], nil
}

func (q *quantizer) newDistiller() *distiller {
	d := &distiller{quantizer: q, rounded: map[string]*source.Tensor{}}
	d.collector = distill.NewCollector(q.quantized, q.original.Pool(), q.original.Queue())
	g := q.original.Spec.Graph
	var logErrors, weights float64
	for _, block := range append(slices.Clip(g.Layers), g.Final) {
		var names []string
		for _, n := range block.Nodes {
			name := distill.TensorOf(n, q.quantized)
			if name == "" || d.rounded[name] != nil || q.quantized.Tensor(name).Type != q.types[name] {
				continue
			}
			t := new(*q.quantized.Tensor(name))
			d.rounded[name], names = t, append(names, name)
			if !quantblock.IsFloat(t.Type) {
				logErrors += float64(t.Elements()) * math.Log(float64(distill.RoundingError(t.Type)))
				weights += float64(t.Elements())
			}
		}
		d.names = append(d.names, names)
	}
	if weights > 0 {
		d.normError = float32(math.Exp(logErrors / weights))
	}
	d.state = make([]map[string]record, len(d.names))
	d.batches = slices.Collect(slices.Chunk(q.unseen, max(1, StepTokens/q.length)))
	return d
}

// pass takes some chunks through the student as it is now. states are the original's final ones.
func (d *distiller) pass(
	ctx context.Context, chunks [][]int32, states [][]float32, o engine.BackwardOptions,
) ([]engine.Sensitivity, error) {
	o.Teacher, o.Fast, o.From = &engine.Teacher{Model: d.reference, States: states}, true, d.length/32
	student, err := d.reference.Student(d.quantized) // a new one reads the final norm anew
	if err != nil {
		return nil, err
	}
	results, err := student.Backward(ctx, chunks, o)
	return results, d.explain(err)
}

func (d *distiller) heldOutLoss(ctx context.Context) (float64, error) {
	var states [][]float32
	for chunk := d.fitted; chunk < len(d.Chunks); chunk++ {
		hidden, err := d.wanted.get(chunk)
		if err != nil {
			return 0, err
		}
		states = append(states, slices.Clone(d.reference.HeadInput(hidden)))
	}
	results, err := d.pass(ctx, d.Chunks[d.fitted:], states, engine.BackwardOptions{LossOnly: true})
	var sum float64
	for _, result := range results {
		sum += float64(simd.Sum(result.Divergence))
	}
	return sum / float64(len(states)*(d.length-d.length/32)), err
}

// teacherStates returns the original's final states for a step. It sweeps several steps' chunks at once.
func (d *distiller) teacherStates(ctx context.Context, step int) ([][]float32, error) {
	count := len(d.batches[step])
	if len(d.ahead) == 0 {
		end := min(len(d.batches), step+max(1, engine.SweepChunks(d.length)/count))
		var err error
		d.ahead, err = d.reference.Sweep(ctx, slices.Concat(d.batches[step:end]...), engine.SweepOptions{})
		if err != nil {
			return nil, err
		}
	}
	states := d.ahead[:count]
	d.ahead = d.ahead[count:]
	return states, nil
}

func (d *distiller) step(ctx context.Context, step int) error {
	done, blocks := int64(2*step*len(d.names)), int64(2*len(d.batches)*len(d.names))
	d.lastGain = 0
	for _, saved := range d.state {
		d.lastGain += float64(simd.Sum(simd.AsFloats(saved[gainName].data)))
	}
	states, err := d.teacherStates(ctx, step)
	if err != nil {
		return err
	}
	_, err = d.pass(ctx, d.batches[step], states, engine.BackwardOptions{
		Learn: func(_ int, f autograd.Factors) { d.collector.Add(f) },
		Learned: func(block int) error {
			d.Progress.Steps("distilling", done+int64(2*(len(d.names)-block)), blocks)
			return d.update(step, block)
		},
	})
	return err
}

// partOf returns where a block's state after a step lies. Steps take two titles in turn,
// so the last whole one survives.
func (d *distiller) partOf(step, block int) (j *journal, title string) {
	return d.journal.with(step), fmt.Sprintf("distilled-%d-%d", step%2, block)
}

// update moves one block's factors.
func (d *distiller) update(step, block int) error {
	slopes, err := d.collector.Slopes()
	if err != nil {
		return err
	}
	var records []record
	var gain float64
	for _, name := range d.names[block] {
		t, size := d.rounded[name], normBoost*d.normError
		if !quantblock.IsFloat(t.Type) {
			size = distill.RoundingError(t.Type)
		}
		squares := make([]float32, distill.Count(t))
		copy(simd.AsBytes(squares), d.state[block][name+squaresSuffix].data)
		// The root of the count makes the sum of squares a mean.
		gain += distill.Direct(t, slopes[name], squares, size*float32(math.Sqrt(float64(step+1))))
		records = append(records, floatRecord(name+squaresSuffix, squares))
	}
	// The blocks before this one are still to come, so the last step's gain stands in for this one's.
	// The first step only finds that out.
	var rate float64
	if steps := float64(len(d.batches)); d.lastGain > 0 {
		rate = stepGain / math.Sqrt(steps) * (1 - float64(step-1)/steps) * d.batchLoss / d.lastGain
	}
	for _, name := range d.names[block] {
		changes := slopes[name]
		simd.Affine(changes, changes, 0, float32(rate))
		if earlier := d.state[block][name+changesSuffix].data; earlier != nil {
			simd.Add(changes, simd.AsFloats(earlier))
		}
		records = append(records, floatRecord(name+changesSuffix, changes))
	}
	records = append(records, floatRecord(gainName, []float32{float32(gain)}))
	j, title := d.partOf(step, block)
	j.release(title)
	saved, err := j.save(title, records)
	if err == nil {
		d.adopt(block, saved)
	}
	return err
}

// adopt gives the student a block's saved state.
func (d *distiller) adopt(block int, saved map[string]record) {
	d.state[block] = saved
	d.applyTo(block, 1)
}

func (d *distiller) apply(share float32) {
	for block := range d.names {
		d.applyTo(block, share)
	}
}

func (d *distiller) applyTo(block int, share float32) {
	for _, name := range d.names[block] {
		t := d.rounded[name]
		if share != 0 {
			t = distill.Changed(t, simd.AsFloats(d.state[block][name+changesSuffix].data), share)
		}
		*d.quantized.Tensor(name) = *t
	}
}

// resume adopts the last step that is saved whole, and returns the next one.
func (d *distiller) resume() int {
	for step := len(d.batches) - 1; step >= 0; step-- {
		var saved []map[string]record
		for block := range d.names {
			j, title := d.partOf(step, block)
			part := j.load(title)
			if part == nil {
				break
			}
			saved = append(saved, part)
		}
		if len(saved) == len(d.names) {
			for block, part := range saved {
				d.adopt(block, part)
			}
			return step + 1
		}
	}
	return 0
}
