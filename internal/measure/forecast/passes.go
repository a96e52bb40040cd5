package forecast

import (
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/job"
)

// The ways in which the jobs run the original.
var (
	calibrating = engineOf{precision: weights.Rounded16Bit}
	fitting     = engineOf{precision: weights.RoundedFloats}
	evaluating  = engineOf{precision: weights.BF16Inputs}
	fast        = engineOf{fast: true}
)

// Hashing returns the seconds that a checksum of some bytes takes.
func (m *Model) Hashing(bytes int64) float64 { return float64(bytes) * m.hash() }

// sweepBytes is the heap of a pass that holds one block at a time.
func (m *Model) sweepBytes(e engineOf, text sweptText) float64 {
	return m.blockBytes(e) + 4*m.streamWidth*text.swept() + m.bufferBytes(text.Length)
}

func (m *Model) sweep(e engineOf, text sweptText) float64 {
	return text.tokens()*m.forward(e, text.Length) + text.sweeps()*m.loading(e)
}

// Calibrating is the step that computes an importance matrix.
func (m *Model) Calibrating(text Text) job.Step {
	long := sweptText{text, engine.LongSweepChunks(m.spec, text.Length, m.Room)}
	return m.step("calibrating", m.sweep(calibrating, long), m.sweepBytes(calibrating, long), m.blockBytes(calibrating))
}

// ImatrixBytes returns the size of an importance matrix's file.
func (m *Model) ImatrixBytes(text Text) int64 {
	floats := text.tokens()
	for _, b := range m.blocks {
		for _, s := range b.sites {
			floats += s.columns * s.groups * float64(len(s.matrices))
		}
	}
	return int64(4 * floats)
}

// Writing is the step that writes a file. With rounds it rounds each tensor on the way, and else they are done.
func (m *Model) Writing(stage string, types Types, rounds, weighted bool) job.Step {
	const copies = 2 // into the system's cache and out to the disk, each about as fast as a hash
	file := engineOf{types: types}
	seconds := copies * m.Hashing(m.Bytes(types))
	for _, t := range m.source.Tensors {
		if typ := file.typeOf(t); rounds && typ != t.Type {
			seconds += float64(t.Elements()) * (m.encode(typ, weighted) + 2*m.stream())
		}
	}
	return m.step(stage, seconds, write.WorkerBytes*float64(m.threads), min(write.MappedBytes, m.allBytes(engineOf{})))
}

// scored returns how many of a text's tokens have their logits compared.
func scored(text Text) float64 { return text.tokens() / 2 }

// Evaluating is the step that scores some files on a text. withBase runs the original beside them, and
// without it only the original's head runs, on saved states.
// checks adds those of a release, which hold each file whole.
func (m *Model) Evaluating(text Text, files []Types, withBase, checks bool) job.Step {
	const sliceTokens = 96
	var seconds, heap, block float64
	if len(files) > 0 {
		seconds, heap = scored(text)*m.logits(evaluating), evaluating.bytes(m.head)
		heap += 2 * 4 * sliceTokens * float64(m.spec.Vocabulary)
	}
	mapped := evaluating.bytes(m.head)
	run := func(e engineOf) {
		seconds += m.sweep(e, text.inSweeps())
		heap += m.sweepBytes(e, text.inSweeps()) - m.blockBytes(e)
		block = max(block, m.blockBytes(e))
	}
	if withBase {
		run(evaluating)
	}
	for _, types := range files {
		e := engineOf{types: types, precision: evaluating.precision}
		run(e)
		seconds += scored(text) * m.logits(e)
		heap, mapped = heap+e.bytes(m.head), mapped+e.bytes(m.head)
	}
	heap, mapped = heap+block, mapped+block
	for i := 0; checks && i < len(files); i++ {
		e := engineOf{types: files[i]}
		seconds, mapped = seconds+m.checking(e), max(mapped, m.allBytes(e))
	}
	return m.step("evaluating", seconds, heap, mapped)
}

// SavedBaseBytes returns the size of the file that keeps the original's pass over some texts.
func (m *Model) SavedBaseBytes(texts []Text) int64 {
	bytes := evaluating.bytes(m.head)
	for _, text := range texts {
		bytes += 4 * m.width * scored(text)
	}
	return int64(bytes)
}

// checking returns the seconds in which a file's weights are read through, and it ends a short answer.
func (m *Model) checking(e engineOf) float64 {
	const promptTokens, answerTokens = 64, 24
	seconds := promptTokens*m.forward(e, promptTokens) + answerTokens*m.decode(e, 1, promptTokens)
	for _, t := range m.source.Tensors {
		seconds += 2 * float64(t.Elements()) * m.stream()
	}
	return seconds
}

// decode returns the seconds for one more token in each of some sequences of a length, which reads the weights once.
func (m *Model) decode(e engineOf, sequences, length int) float64 {
	read := e.bytes(m.head)
	for _, b := range m.blocks {
		for _, s := range b.sites {
			for _, w := range s.matrices {
				read += e.bytes(w.Tensor) * w.rows / float64(w.Shape[1]) * min(1, float64(sequences)*s.used/s.groups)
			}
		}
	}
	read += float64(sequences) * float64(m.CacheBytes(length/2))
	// A float that streams is 8 bytes of traffic.
	return float64(sequences)*(m.forward(e, length)+m.logits(e)) + read/8*m.stream()
}
