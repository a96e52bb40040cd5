package layerwise

import (
	"cmp"
	"context"
	"math"

	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/source"
)

// This file checks a matrix on the held-out tokens: before it is rounded, to choose its setting,
// and afterwards, to find the rows that plain rounding would have served better.

const (
	// trialRows of a matrix stand for all of them.
	trialRows = linalg.Tile
	// fewestHeld is the number of held-out tokens below which their verdict is mostly noise.
	fewestHeld = 16
	// SearchEvery is how often the dampings are searched among a tensor's experts. Those between take the last.
	SearchEvery = 8
	// rowMargin is the share by which a single row's loss must be lower to count as such. It is far less
	// certain than that of a sample.
	rowMargin = 0.15
	// blindAim is the share of the error so far that a matrix makes up for if it cannot be checked.
	blindAim = 0.3
	// longestAim is past 1 since the damping shortens the regression's step.
	longestAim = 1.5
	// streamCaution is the share of its best aim that a matrix takes if it adds to the residual stream.
	// Each fit leaves its noise in the stream for good, while what it does not mend the next one can.
	streamCaution = 0.7
)

// setting is how one matrix is rounded.
type setting struct {
	feedbackLevel, aimLevel int
	// aim is the share of the regression's step to take.
	aim float32
	// plainRate is plain rounding's loss on the held-out tokens, over the squares of what it rounds.
	plainRate float32
}

// settings are the last ones of some tensors.
type settings map[string]setting

// choose finds the matrix's setting.
func (m *matrix) choose(ctx context.Context, known settings, group int) error {
	if m.held.tokens < fewestHeld {
		m.setting = setting{aim: blindAim}
		return nil
	}
	last, seen := known[m.name]
	m.setting = last
	m.holdFirstToken()
	s, err := m.read(source.SampleRows(m.height, min(trialRows, m.height)))
	if err != nil {
		return err
	}
	if err := m.try(ctx, s, !seen || group%SearchEvery == 0); err != nil {
		return err
	}
	known[m.name] = m.setting
	return nil
}

// holdFirstToken puts the mean first token among those held out, with the weight that it has in the sums.
// Otherwise what is spent on it would look like a loss.
func (m *matrix) holdFirstToken() {
	if m.sink.counts && m.held.ordinary == 0 {
		m.held.ordinary = m.held.tokens
		scale := math.Sqrt(float64(m.held.tokens) / float64(max(1, m.tokens)))
		m.held.add(m.original.Pool(), m.sink.inputs, m.sink.errors, []float32{float32(scale)})
	}
}

// try sets the share to aim with from a sample, and with searches the dampings too.
func (m *matrix) try(ctx context.Context, s sample, searches bool) error {
	shortfall, err := m.shortfallOf(s, m.held.errors, m.held.tokens)
	if err != nil {
		return err
	}
	target, shares := m.lessBase(s, s.values), map[int]float32{}
	feedback := &search{level: &m.feedbackLevel, loss: func(level int) (float32, error) {
		return m.roundingLoss(ctx, target, level)
	}}
	aim := &search{level: &m.aimLevel, loss: func(level int) (change float32, err error) {
		shares[level], change, err = m.bestAim(ctx, s, shortfall, level)
		return change, err
	}}
	plain, err := feedback.loss(plainLevel)
	if err != nil {
		return err
	}
	m.plainRate = plain / max(simd.Dot(target, target), math.SmallestNonzeroFloat32)
	if searches {
		m.feedbackLevel = min(m.feedbackLevel, highestLevel)
		err = descend(feedback, aim)
	} else {
		_, err = aim.loss(m.aimLevel)
	}
	if plain < feedback.least {
		m.feedbackLevel = plainLevel
	}
	m.aim = shares[m.aimLevel]
	if m.shortfall != nil {
		m.aim *= streamCaution
	}
	return err
}

// roundingLoss returns the squared error on the held-out tokens of some rows that are rounded under a level of damping.
func (m *matrix) roundingLoss(ctx context.Context, target []float32, level int) (float32, error) {
	if quantblock.IsFloat(m.typ) {
		return 0, nil
	}
	data, err := m.roundAt(ctx, target, level)
	if err != nil {
		return 0, err
	}
	losses, err := m.rowLosses(target, data, nil)
	return simd.Sum(losses), err
}

// bestAim takes the regression's step for a sample. It returns the share of it that leaves the least
// of the held-out tokens' shortfall, and the change that this makes in their loss.
func (m *matrix) bestAim(
	ctx context.Context, s sample, shortfall []float32, level int,
) (share, change float32, err error) {
	if !m.hasErrors() {
		return 0, 0, nil
	}
	step, err := m.aimed(ctx, s, level, 1)
	if err != nil {
		return 0, 0, err
	}
	m.subtract(s.values, step) // so it points backwards
	moved, err := m.outputs(m.held.x, step, m.columns)
	if err != nil {
		return 0, 0, err
	}
	moved = moved[:cmp.Or(m.held.ordinary, m.held.tokens)*len(s.rows)] // the first token is mended apart
	along, square := -simd.Dot(moved, shortfall), simd.Dot(moved, moved)
	if !(along > 0 && square > 0) {
		return 0, 0, nil
	}
	share = min(along/square, longestAim)
	return share, share * (share*square - 2*along), nil
}

// rowLosses returns each row's squared error on the held-out tokens and the mean first token, when data stands
// in for target. shortfall, if not nil, is what those outputs lack besides.
func (m *matrix) rowLosses(target []float32, data []byte, shortfall []float32) ([]float32, error) {
	errors, err := m.decode(m.typ, data, m.columns)
	if err != nil {
		return nil, err
	}
	m.subtract(target, errors)
	missed, err := m.outputs(m.held.x, errors, m.columns)
	if err != nil {
		return nil, err
	}
	if shortfall != nil {
		simd.Add(missed, shortfall)
	}
	return columnSquares(missed, len(target)/m.columns), nil
}

// guard rounds plainly those of a sample's rows that lose less that way. A trial on some rows would miss
// a fault in a few, such as those that make a huge activation.
func (m *matrix) guard(s sample, data []byte) error {
	if m.held.tokens < fewestHeld {
		return nil
	}
	shortfall, err := m.shortfallOf(s, m.held.errors, m.held.tokens)
	if err != nil {
		return err
	}
	target := m.lessBase(s, s.values)
	losses, err := m.rowLosses(target, data, shortfall)
	if err != nil {
		return err
	}
	var suspects []int
	var theirs []float32
	for row, before := range columnSquares(shortfall, len(s.rows)) {
		values := target[row*m.columns:][:m.columns]
		if !(losses[row] <= (1+rowMargin)*(before+m.plainRate*simd.Dot(values, values))) {
			suspects, theirs = append(suspects, row), append(theirs, values...)
		}
	}
	if suspects == nil {
		return nil
	}
	plain, err := m.roundPlainly(theirs)
	if err != nil {
		return err
	}
	plainLosses, err := m.rowLosses(theirs, plain, pickColumns(shortfall, len(s.rows), suspects))
	if err != nil {
		return err
	}
	for i, row := range suspects {
		if !(losses[row] <= (1+rowMargin)*plainLosses[i]) {
			rowBytes := m.typ.RowBytes(m.columns)
			copy(data[row*rowBytes:][:rowBytes], plain[i*rowBytes:])
		}
	}
	return nil
}
