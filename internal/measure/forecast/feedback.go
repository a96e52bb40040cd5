package forecast

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/layerwise"
	"github.com/zenlm/zq/job"
)

const (
	// A measured mix draws about drawnGroups different experts.
	drawnGroups = 13
	// A search of the dampings factors a covariance about searchFactors times.
	searchFactors = 4
	// batchRows of a matrix are held as floats, and the model writes mostSequences at once.
	batchRows, mostSequences = 2048, 64
)

// Feedback describes a run of gptq or best.
type Feedback struct {
	Types Types
	// Candidates, if not nil, are those of a measured mix.
	Candidates map[string][]gguf.Type
	Gradients  bool
	// Given is the text. The model writes Written more chunks, and Distilled for distillation.
	Given              Text
	Written, Distilled int
	// Memory is the most bytes of activations to hold.
	Memory int64
}

func (f Feedback) text() Text { return Text{f.Given.Chunks + f.Written, f.Given.Length} }

func (f Feedback) sample() Text {
	return Text{max(1, min(layerwise.SensitivityChunks, f.text().Chunks/2)), f.Given.Length}
}

// Rounding returns the steps of error feedback, up to the writing of the file, and the disk that they need.
func (m *Model) Rounding(f Feedback) (steps []job.Step, scratch int64) {
	share := func(step job.Step, more ...any) {
		step.Shared = fmt.Sprint(step.Stage, f.Given, f.Written, f.Distilled, more)
		steps = append(steps, step)
	}
	var early float64 // on disk before any block is finished
	if f.Written+f.Distilled > 0 {
		share(m.writingText(f))
		if m.spills(m.allBytes(fast)) {
			early = m.allBytes(fast)
		}
	}
	if f.Gradients || f.Candidates != nil {
		share(m.backward("weighing tokens", f.sample()))
		_, inputs := m.savedInputs(f.sample())
		early = max(early, inputs+3*m.blockOnDisk(fast))
	}
	if f.Candidates != nil {
		share(m.measuring(f), f.Gradients, f.Candidates)
	}
	if !f.Gradients && m.head != nil && m.head.Name == arch.Embedding {
		step := m.Calibrating(f.sample())
		step.Stage = "calibrating the embedding"
		steps = append(steps, step)
	}
	steps = append(steps, m.quantizing(f))
	steps[0].Seconds += m.Hashing(m.Bytes(nil))
	spilled := int64(max(0, 2*4*m.streamWidth*f.text().tokens()-float64(f.Memory)) + 3*m.blockOnDisk(fitting))
	scratch = m.Bytes(f.Types) + int64(4*m.width*m.width)
	if f.Distilled > 0 {
		steps = append(steps, m.distilling(f))
		scratch += m.Bytes(f.Types) / 2 // two steps' state, for each scale
	}
	// All that is spilled is gone before the file is written, and so shares its room.
	return steps, max(scratch, scratch+spilled-m.Bytes(f.Types), int64(early)-m.Bytes(f.Types))
}

func (m *Model) writingText(f Feedback) job.Step {
	chunks, length := f.Written+f.Distilled, f.Given.Length
	cache := max(1, m.CacheBytes(length))
	rounds := math.Ceil(float64(chunks) / float64(min(mostSequences, max(1, f.Memory/cache))))
	together := math.Ceil(float64(chunks) / rounds)
	seconds := m.loading(fast) + rounds*float64(length)*m.decode(fast, int(together), length)
	heap, mapped := m.allBytes(fast), m.allBytes(engineOf{})
	if m.spills(heap) {
		heap, mapped = fast.bytes(m.head), engineOf{}.bytes(m.head)
	}
	heap += together * (float64(cache) + 4*float64(m.spec.Vocabulary))
	return m.step("writing calibration text", seconds, heap, mapped)
}

// savedInputs returns how many bytes of them a backward pass has in memory, and on disk.
func (m *Model) savedInputs(text Text) (held, spilled float64) {
	each := 4 * m.streamWidth * text.inSweeps().swept()
	held = each * float64(len(m.blocks))
	if m.spills(held) {
		held, spilled = float64(m.Room), held-float64(m.Room)
	}
	return held + 2*each, spilled
}

// backward runs each block forward twice and back once, and the head once each way.
func (m *Model) backward(stage string, text Text) job.Step {
	seconds := text.tokens() * (3*m.forward(fast, text.Length) + 2*m.logits(fast))
	seconds += 3 * text.inSweeps().sweeps() * m.loading(fast)
	for _, b := range m.blocks {
		seconds += 3 * text.tokens() * m.attend(b, text.Length) // its gradient has four products more
	}
	streams, _ := m.savedInputs(text)
	weights := max(2*m.blockBytes(fast)+4*m.bufferBytes(text.Length), 2*fast.bytes(m.head))
	return m.step(stage, seconds, streams+weights, max(m.blockBytes(engineOf{}), engineOf{}.bytes(m.head)))
}

func (m *Model) distilling(f Feedback) job.Step {
	text := Text{f.Distilled, f.Given.Length}
	batch := Text{max(1, layerwise.StepTokens/f.Given.Length), f.Given.Length}
	step := m.backward("distilling", batch)
	step.Seconds *= float64(text.Chunks) / float64(batch.Chunks)
	// The teacher takes one sweep, and the weights' gradients as long as another.
	step.Seconds += 2*m.sweep(fitting, text.inSweeps()) + text.tokens()*m.logits(fitting)
	return step
}

// reach returns the seconds for a token's way from the start of a sublayer to the input of its site at an index.
func (m *Model) reach(b block, index int, e engineOf, length int) (seconds float64) {
	own := b.sites[index]
	for _, s := range b.sites[index-own.after : index] {
		seconds += m.multiply(s, e)
	}
	if own.attends {
		seconds += m.attend(b, length)
	}
	return seconds + b.values*m.stream()*float64(own.after+1)/float64(len(b.sites))
}

// factoring has a sixth of the cube in products. The rest of what the probe took goes with the square.
func (m *Model) factoring(columns float64) float64 {
	side := float64(m.side)
	rest := max(0, m.factor()-side*side*side/6*m.dense())
	return columns * columns * (columns/6*m.dense() + rest/(side*side))
}

// rounding is for one row, whose feedback has half the square of its length in products.
func (m *Model) rounding(t gguf.Type, columns float64) float64 {
	return columns * max(0, m.feedback(t)+(columns-float64(m.side))/2*m.dense())
}

func (m *Model) measuring(f Feedback) job.Step {
	sample := f.sample()
	tokens, seconds, sums := sample.tokens(), m.loading(fitting), 0.0
	for _, b := range m.blocks {
		for i, s := range b.sites {
			passes, rows, groups := 2.0, float64(layerwise.ProbeRows), 1.0
			if s.grouped {
				rows, groups = layerwise.GroupProbeRows, min(s.groups, drawnGroups)
				seconds += tokens * (2*m.multiply(s, fitting) + s.columns*s.columns/2*m.gram()) // the stream, the prior
			} else if s.adds {
				seconds += passes * tokens * m.multiply(s, fitting)
			}
			seconds += passes * tokens * m.reach(b, i, fitting, sample.Length)
			seen := tokens * s.used / s.groups
			own := seen*s.columns*s.columns/2*m.gram() + 2*m.factoring(s.columns)
			for _, w := range s.matrices {
				own += m.trying(f.Candidates[w.Name], rows, s.columns, seen)
			}
			seconds += groups * own
			sums = max(sums, 4*s.columns*s.columns*(groups+2))
		}
	}
	streams := min(2*4*m.streamWidth*tokens, float64(f.Memory))
	heap := streams + m.blockBytes(fitting) + sums + 2*m.bufferBytes(sample.Length)
	return m.step("measuring tensors", seconds, heap, m.blockBytes(engineOf{}))
}

// trying rounds some rows to each of some types, and multiplies tokens by them. Such a product is so
// narrow that rounding its inputs takes as long as inputRows more would.
func (m *Model) trying(types []gguf.Type, rows, columns, tokens float64) (seconds float64) {
	const inputRows = 48
	for _, t := range types {
		seconds += rows*m.rounding(t, columns) + tokens*columns*(rows+inputRows)*m.product(t, weights.Exact)
	}
	return seconds + tokens*columns*rows*m.product(gguf.F32, weights.Exact)
}

func (m *Model) quantizing(f Feedback) job.Step {
	text, student := f.text(), engineOf{types: f.Types, precision: fitting.precision}
	tokens := text.tokens()
	held := max(tokens/layerwise.HeldOutShare, float64(text.Length))
	held = min(held, layerwise.HeldOutTokens, tokens-float64(text.Length))
	streams := min(2*4*m.streamWidth*tokens, float64(f.Memory))
	keptRow := 4 * float64(max(m.spec.FeedForward, m.spec.Heads*m.spec.HeadWidth, 1))
	kept := min(tokens, (float64(f.Memory)-streams)/keptRow)
	seconds := 2*m.loading(fitting) + m.loading(student) + 3*m.Hashing(m.Bytes(f.Types))
	var sums, keptColumns float64
	for _, b := range m.blocks {
		for i, s := range b.sites {
			seconds += m.observing(b, i, student, text, kept) + m.fitting(s, student, tokens-held, held)
			sums = max(sums, m.sumBytes(s, held, tokens, f.Memory))
			if s.adds && !s.grouped {
				keptColumns = max(keptColumns, s.columns)
			}
		}
	}
	for _, t := range m.ends() {
		s := site{matrices: []matrix{{t, float64(t.Rows())}}, columns: m.width, groups: 1, used: 1}
		switch {
		case t.Name == arch.Output:
			seconds += m.fitting(s, student, tokens-held, held)
		case t == m.head:
			seconds += m.factoring(m.width) + s.rows()*m.rounding(student.typeOf(t), m.width)
		default:
			seconds += float64(t.Elements()) * m.encode(student.typeOf(t), false)
		}
	}
	heap := streams + 4*kept*keptColumns + sums + 2*m.blockBytes(fitting) + 3*m.bufferBytes(text.Length)
	return m.step("quantizing", seconds, heap+m.largestBlock(student), 0)
}

// ends returns the embedding and the output matrix, as far as the model has them.
func (m *Model) ends() []*source.Tensor {
	ends := map[*source.Tensor]bool{m.source.Tensor(arch.Embedding): true, m.source.Tensor(arch.Output): true}
	delete(ends, nil)
	return slices.Collect(maps.Keys(ends))
}

// observing returns the seconds in which both streams reach a site, and pass it if it adds to them.
func (m *Model) observing(b block, index int, student engineOf, text Text, kept float64) float64 {
	s := b.sites[index]
	original, own := m.reach(b, index, fitting, text.Length), m.reach(b, index, student, text.Length)
	through, rounded := m.multiply(s, fitting), m.multiply(s, student)
	switch {
	case !s.adds:
		return text.tokens() * (original + own)
	case s.grouped: // both run the sublayer, the student's inputs are found for each wave twice, and it runs again
		again := float64(layerwise.Waves-1) / layerwise.Waves
		return text.tokens() * (original + (3+again)*own + (2+again)*through + rounded)
	}
	return text.tokens()*(original+own+2*through+rounded) + (text.tokens()-kept)*own
}

// fitting returns the seconds for a site's sums over the fitted tokens, and for aiming and rounding its matrices.
func (m *Model) fitting(s site, student engineOf, fitted, held float64) float64 {
	errors, aims := s.columns, 2.0 // a drift is first multiplied by the weights
	if s.adds {
		errors, aims = m.width, 1
	}
	seconds := fitted * s.used * (s.columns*(s.columns/2+errors)*m.gram() + 4*(s.columns+errors)*m.stream())
	factors, trials := float64(searchFactors), float64(searchFactors*strip)
	if s.grouped {
		factors, trials = 2+factors/layerwise.SearchEvery, strip+trials/layerwise.SearchEvery
		if !s.adds {
			seconds += fitted * s.columns * s.columns / 2 * m.gram() // the prior
		}
	}
	seconds += s.groups * factors * m.factoring(s.columns)
	checks := (aims * held * s.used / s.groups) * s.columns * m.product(gguf.F32, weights.RoundedFloats)
	for _, w := range s.matrices {
		row := m.rounding(student.typeOf(w.Tensor), s.columns) + aims*s.columns*s.columns*m.dense() + checks
		seconds += s.groups * (w.rows + trials) * (row + 12*s.columns*m.stream())
	}
	return seconds
}

// sumBytes returns the size of a site's covariance, errors, factors and held-out tokens, and of the rows being rounded.
func (m *Model) sumBytes(s site, held, tokens float64, memory int64) float64 {
	errors := s.columns
	if s.adds {
		errors = m.width
	}
	each := 4 * (s.columns + errors) * (s.columns + held*s.used/s.groups)
	factor := 4 * s.columns * s.columns
	factors := min(searchFactors, max(3, math.Floor(float64(memory)/4/factor)+1)) * factor
	rows := 4 * 4 * min(s.rows(), batchRows) * s.columns
	if !s.grouped {
		return each + factors + rows
	}
	const pendingRows = 256
	each += 4 * (s.columns + errors) * 2 * pendingRows
	groups, missing := s.groups, 0.0
	if s.adds {
		spare := max(0, float64(memory)-2*4*m.streamWidth*tokens)
		groups, missing = groups/layerwise.Waves, min(4*m.width*tokens, spare)
	}
	return max(each, min(groups*each, float64(memory))) + missing + factors + rows
}
