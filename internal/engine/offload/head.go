package offload

import (
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// LoadFinal uploads the norm after the last block, with any scale that follows it folded in.
// It returns nil if the model does anything else there.
func (d *Device) LoadFinal(w *weights.Block) *gpu.Norm {
	n, factor := w.Graph.Output, float32(1)
	if scale, ok := n.Op.(graph.Scale); ok {
		n, factor = n.Inputs[0], scale.Factor
	}
	op, ok := n.Op.(graph.Norm)
	if !ok || op.Weight == "" || !isWhole(n) || n.Inputs[0] != w.Graph.Input {
		return nil
	}
	scaled := func(values []float32) gpu.Memory {
		values = slices.Clone(values)
		for i := range values {
			values[i] *= factor
		}
		return d.Constant(values)
	}
	own := w.Of(n).Norm
	return &gpu.Norm{
		Weight: scaled(own.Weight), Bias: scaled(own.Bias), Epsilon: op.Epsilon, Width: op.Width, Centered: op.Centered,
	}
}

// Finish applies the final norm to the host's rows, with the bits that a Head gives them.
func (d *Device) Finish(final *gpu.Norm, rows []float32) {
	const batchTokens = 512
	for batch := range slices.Chunk(rows, batchTokens*final.Width) {
		d.Fill(&d.finals, batch)
		d.normalize(final, len(batch)/final.Width)
		gpu.Download(d.Queue, batch, d.finals.Memory)
	}
}

// normalize changes the first rows of d.finals, as a residual step that adds nothing.
func (d *Device) normalize(final *gpu.Norm, tokens int) {
	scratch := d.Grow(&d.scratch, tokens*final.Width)
	d.AddResidual(gpu.Residual{
		Out: scratch, Hidden: d.finals.Memory, Tokens: tokens, Width: final.Width, Stream: *final,
	})
}

// Head ends a pass on the device, so that only the logits come back.
type Head struct {
	Final  *gpu.Norm
	Linear *weights.Linear
	// Wanted has, for each of the pass's spans, how many of its last tokens get a row of Logits.
	Wanted []int
	Logits []float32
	Pool   *parallel.Pool
}

func (d *Device) predict(h *Head, spans []gpu.Span) {
	width, tokens := h.Final.Width, 0
	for _, wanted := range h.Wanted {
		tokens += wanted
	}
	if tokens == 0 {
		return
	}
	finals := gpu.Rows{Memory: d.Grow(&d.finals, tokens*width), Stride: width}
	d.gather(finals, spans, h.Wanted)
	d.normalize(h.Final, tokens)
	d.DownloadMany(h.Pool, h.Logits[:tokens*h.Linear.Rows()], d.multiplyFinals(h.Linear, tokens))
}

// Logits returns those of the host's final states. They stay on the device until its next pass.
func (d *Device) Logits(head *weights.Linear, states []float32) gpu.Memory {
	d.Fill(&d.finals, states)
	return d.multiplyFinals(head, len(states)/head.Matrix.Columns)
}

// Hold is Logits for those that the host has computed.
func (d *Device) Hold(logits []float32) gpu.Memory { return d.Fill(&d.logits, logits) }

func (d *Device) multiplyFinals(head *weights.Linear, tokens int) gpu.Memory {
	finals := gpu.Rows{Memory: d.finals.Memory, Stride: head.Matrix.Columns}
	logits := gpu.Rows{Memory: d.Grow(&d.logits, tokens*head.Rows()), Stride: head.Rows()}
	d.Multiply(gpu.Input{Rows: finals, Tokens: tokens}, gpu.Output{Weights: gpu.Of(head.Matrix), Rows: logits})
	return logits.Memory
}

// gather copies the wanted rows of the stream. Neighbours share a launch, so decoding takes one.
func (d *Device) gather(to gpu.Rows, spans []gpu.Span, wanted []int) {
	width, end, run := to.Stride, 0, 0
	for i, span := range spans {
		end, run = end+span.Tokens, run+wanted[i]
		if next := i + 1; next < len(spans) && wanted[next] == spans[next].Tokens {
			continue
		}
		d.Copy(to, gpu.Rows{Memory: d.batch.Rows().Plus((end - run) * width), Stride: width}, run, width)
		to.Memory, run = to.Plus(run*width), 0
	}
}
