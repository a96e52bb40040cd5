package imatrixfile

import (
	"fmt"
	"slices"
	"strings"
)

// PriorTokens is how many tokens an expert must see for its statistics to stand alone.
const PriorTokens = 32

// Smoothed returns Weights, with a prior in place of the tokens that an expert saw fewer
// than PriorTokens. For experts that read the same vector it is their common mean square;
// the others' columns have nothing in common, and are taken to be alike.
func (e *Entry) Smoothed() func(expert int) []float32 {
	if len(e.Counts) == 1 || !strings.Contains(e.Name, "_exps") {
		return e.Weights
	}
	var tokens, total float64
	sums, prior := make([]float64, e.Columns), make([]float32, e.Columns)
	for expert, count := range e.Counts {
		tokens += float64(count)
		for column, v := range e.sums(expert) {
			sums[column], total = sums[column]+float64(v), total+float64(v)
		}
	}
	if tokens == 0 {
		return e.Weights
	}
	for column, sum := range sums {
		prior[column] = float32(sum / tokens)
		if e.isExpertOutput() {
			prior[column] = float32(total / float64(e.Columns) / tokens)
		}
	}
	return func(expert int) []float32 {
		weights, share := e.Weights(expert), e.Counts[expert]/PriorTokens
		for column := 0; column < e.Columns && share < 1; column++ {
			weights[column] = float32(share*weights[column]) + float32((1-share)*prior[column])
		}
		return weights
	}
}

func (e *Entry) isExpertOutput() bool { return strings.Contains(e.Name, "ffn_down_exps") }

// Scarcity returns a sentence on the experts that saw fewer than PriorTokens, or "".
// It needs only the entries' names and counts.
func Scarcity(entries []Entry) string {
	const named = 3
	var all, scarce, unreached int
	var examples []string
	for _, e := range entries {
		if !e.isExpertOutput() {
			continue
		}
		all += len(e.Counts)
		for _, count := range e.Counts {
			if count < PriorTokens {
				scarce++
			}
			if count == 0 {
				unreached++
			}
		}
		if least := slices.Min(e.Counts); least < PriorTokens && len(examples) < named {
			expert := slices.Index(e.Counts, least)
			examples = append(examples, fmt.Sprintf("expert %d of %q saw %g", expert, e.Name, least))
		}
	}
	if scarce == 0 {
		return ""
	}
	return fmt.Sprintf("calibration barely reached %d of %d experts, and %d of those not at all (%s): "+
		"below %d tokens a prior stands in, so calibrate on more, or more varied, text",
		scarce, all, unreached, strings.Join(examples, "; "), PriorTokens)
}
