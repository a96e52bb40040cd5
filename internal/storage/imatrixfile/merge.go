package imatrixfile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/job"
)

// Merge adds up matrices of one model, giving what one run over all their texts would
// have. It has every entry that any part has, and the parts' tokens in order; if those
// cannot be joined it has none, and progress is told why. The parts are not changed.
//
// A .dat file does not record its chunk size, so that of the first other part is
// assumed. The result is Legacy only if all the parts are.
func Merge(parts []*Matrix, progress job.Progress) (*Matrix, error) {
	if len(parts) == 0 {
		return nil, errors.New("there is no importance matrix to merge")
	}
	out := &Matrix{Legacy: true}
	for i, part := range parts {
		if err := part.check(); err != nil {
			return nil, fmt.Errorf("cannot merge %s: %w", label(parts, i), err)
		}
		out.Legacy = out.Legacy && part.Legacy
		out.Chunks += part.Chunks
		out.ChunkSize = cmp.Or(out.ChunkSize, part.ChunkSize)
		for _, dataset := range part.Datasets {
			if !slices.Contains(out.Datasets, dataset) {
				out.Datasets = append(out.Datasets, dataset)
			}
		}
	}
	if !out.Legacy {
		out.ChunkSize = cmp.Or(out.ChunkSize, assumedChunkSize)
	}
	var names []string
	shares := map[string][]share{}
	// Parts that know their experts go first, and so give each entry its shape.
	for _, legacy := range []bool{false, true} {
		for i, part := range parts {
			if part.Legacy != legacy {
				continue
			}
			if legacy && !out.Legacy {
				progress.Notef("%s does not record its chunk size: it is weighted as chunks of %d tokens",
					label(parts, i), out.ChunkSize)
				part = part.inTokens(out.ChunkSize)
			}
			for _, e := range part.Entries {
				if shares[e.Name] == nil {
					names = append(names, e.Name)
				}
				shares[e.Name] = append(shares[e.Name], share{&e, label(parts, i), legacy})
			}
		}
	}
	for _, name := range names {
		e, err := add(shares[name])
		if err != nil {
			return nil, err
		}
		out.Entries = append(out.Entries, e)
	}
	out.joinTokens(parts, progress)
	if err := out.check(); err != nil {
		return nil, fmt.Errorf("cannot merge the importance matrices, as in their sum %w", err)
	}
	return out, nil
}

// share is one part's entry for a weight.
type share struct {
	*Entry
	file   string
	legacy bool
}

// add sums in float64, so that many parts round only once.
func add(shares []share) (Entry, error) {
	first := shares[0]
	experts := len(first.Counts)
	sums, counts := make([]float64, len(first.Sums)), make([]float64, experts)
	for _, s := range shares {
		weights := slices.Repeat([]float64{1}, experts)
		if s.legacy && experts > 1 && len(s.Sums) == len(sums) {
			// Its one count is that of its busiest expert. The others are taken to have
			// been as much less busy as they were in the parts so far.
			s.Entry = s.split(experts)
			busiest := slices.Max(counts)
			for expert, count := range counts {
				if count > 0 {
					weights[expert] = count / busiest
				}
			}
		}
		if s.Columns != first.Columns || len(s.Counts) != experts {
			return Entry{}, fmt.Errorf("%q has %s in %s but %s in %s: merge only matrices of one model",
				s.Name, describe(first.Columns, experts), first.file, describe(s.Columns, len(s.Counts)), s.file)
		}
		// The conversions forbid a fused multiply-add, which only some processors have.
		for i, sum := range s.Sums {
			sums[i] += float64(weights[i/s.Columns] * float64(sum))
		}
		for i, count := range s.Counts {
			counts[i] += float64(weights[i] * float64(count))
		}
	}
	return Entry{first.Name, first.Columns, narrow(sums), narrow(counts)}, nil
}

func narrow(values []float64) []float32 {
	out := make([]float32, len(values))
	for i, v := range values {
		out[i] = float32(v)
	}
	return out
}

func (m *Matrix) joinTokens(parts []*Matrix, progress job.Progress) {
	if !slices.ContainsFunc(parts, func(part *Matrix) bool { return part.Vocabulary != parts[0].Vocabulary }) {
		m.Vocabulary = parts[0].Vocabulary
	}
	if !slices.ContainsFunc(parts, func(part *Matrix) bool { return len(part.Tokens) > 0 }) {
		return
	}
	if reason := whyNoTokens(parts); reason != "" {
		progress.Warnf("the merged importance matrix stores no calibration tokens, because %s", reason)
		return
	}
	for _, part := range parts {
		m.Tokens = append(m.Tokens, part.Tokens...)
	}
}

// whyNoTokens says why the parts' tokens cannot be joined, or "" if they can.
func whyNoTokens(parts []*Matrix) string {
	total := 0
	for i, part := range parts {
		total += len(part.Tokens)
		switch {
		case len(part.Tokens) == 0:
			return label(parts, i) + " has none"
		case part.ChunkSize != parts[0].ChunkSize:
			return fmt.Sprintf("%s has chunks of %d tokens and %s of %d",
				label(parts, 0), parts[0].ChunkSize, label(parts, i), part.ChunkSize)
		case part.Vocabulary != parts[0].Vocabulary:
			return fmt.Sprintf("%s and %s have different vocabularies", label(parts, 0), label(parts, i))
		case total > MaxTokens:
			return fmt.Sprintf("there are more than %d", MaxTokens)
		}
	}
	return ""
}

func label(parts []*Matrix, i int) string { return cmp.Or(parts[i].Path, fmt.Sprintf("part %d", i+1)) }
