package sample

import (
	"bytes"
	"cmp"
	"slices"
)

// mostMerged bounds the candidates whose spellings are compared in pairs. Editors ask for top-k 40 first.
const mostMerged = 128

// keepConfident is llama.cpp's step "infill", which editors use for completions of code. It ends the text unless the
// model is fairly sure of what comes next.
func (s *Sampler) keepConfident() {
	s.normalize()
	isText := func(c candidate) bool { return !s.words.IsStop(c.id) }
	var text, stop float64
	for _, c := range s.kept {
		if isText(c) {
			text += c.weight
		} else {
			stop += c.weight
		}
	}
	if 3*stop*float64(len(s.kept)) > text {
		s.kept = slices.DeleteFunc(s.kept, isText)
		return
	}
	ranked := s.likeliest(mostMerged)
	best := ranked[0]
	s.mergePrefixes(ranked)
	const leastChance = 0.2
	ranked = slices.DeleteFunc(ranked, func(c candidate) bool { return isText(c) && c.weight < leastChance })
	texts, total := 0, 0.0
	for _, c := range ranked {
		total += c.weight
		if isText(c) {
			texts++
		}
	}
	if texts == 0 {
		// Where a grammar or the request forbids the end, the likeliest token has to do.
		if eos, _ := s.words.EOS(); eos >= 0 && int(eos) < len(s.changed) && s.changed[eos] != Banned {
			best.id = eos
		}
		s.kept = append(s.kept[:0], best)
		return
	}
	ranked = slices.DeleteFunc(ranked, func(c candidate) bool { return isText(c) && c.weight*float64(texts+1) < total })
	if len(ranked) == 0 {
		ranked = append(ranked, best)
	}
	s.kept = append(s.kept[:0], ranked...)
	slices.SortFunc(s.kept, func(a, b candidate) int { return cmp.Compare(a.id, b.id) })
}

// mergePrefixes gives the weight of two tokens to the likelier wherever one begins the other, since both may lead to
// the same text. The candidates are in order of rank.
func (s *Sampler) mergePrefixes(ranked []candidate) {
	pieces := make([][]byte, len(ranked))
	for i, c := range ranked {
		if !s.words.IsStop(c.id) {
			pieces[i] = s.words.Piece(c.id)
		}
	}
	for i := range ranked {
		for j := range ranked {
			short, long := &ranked[i], &ranked[j]
			begins := i != j && len(pieces[i]) > 0 && bytes.HasPrefix(pieces[j], pieces[i])
			if !begins || short.weight == 0 || long.weight == 0 {
				continue
			}
			into, from := short, long
			if long.weight > short.weight {
				into, from = long, short
			}
			into.weight += from.weight
			from.weight = 0
		}
	}
}
