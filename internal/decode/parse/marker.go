package parse

import (
	"cmp"
	"slices"
	"strings"
)

// marker is a pattern that the parser looks for outside calls, with what it means.
type marker struct {
	pattern string
	meaning meaning
	// reader is set if the marker begins a call.
	reader *callReader
	// leaves says that the call also ends the reasoning.
	leaves bool
}

type meaning int

const (
	beginsArguments meaning = iota // a call, up to its arguments
	beginsEnvelope                 // a call whose JSON object must be read whole, because its members are unusual
	opensReasoning
	closesReasoning
	opensContent
	closesContent // another message of the same turn may follow
	endsTurn
	stray // a control token that is out of place, and is dropped
)

// markers is a list in order of precedence, with the bytes that can begin one.
type markers struct {
	list   []marker
	starts [256]bool
	// trims says that white space before some of them is dropped, and so must be held back.
	trims bool
}

func newMarkers(lists ...[]marker) *markers {
	m := &markers{list: slices.Concat(lists...)}
	// A call comes before all else. Among the rest, one marker may be the start of another.
	slices.SortStableFunc(m.list, func(a, b marker) int {
		if a.reader != nil || b.reader != nil {
			return cmp.Compare(a.meaning, b.meaning)
		}
		return cmp.Compare(len(trim(b.pattern)), len(trim(a.pattern)))
	})
	for _, own := range m.list {
		m.starts[own.pattern[0]] = true
		m.trims = m.trims || own.meaning != stray
	}
	return m
}

func markersOf(m meaning, patterns ...string) (list []marker) {
	for _, pattern := range distinct(patterns) {
		list = append(list, marker{pattern: pattern, meaning: m})
	}
	return list
}

// reading has the markers of each phase of a turn.
type reading struct{ start, reasoning, content *markers }

// newReading gathers the markers of a format, and those of some call readers.
func (f *Format) newReading(readers []*callReader, reason block) reading {
	var marked, bare, leaving []marker
	for _, r := range readers {
		for _, first := range r.firsts() {
			if !isMarked(first) {
				bare = append(bare, r.markersFor(first, false)...)
				continue
			}
			marked = append(marked, r.markersFor(first, true)...)
			// Some models begin a call, and only then close their reasoning.
			tag := firstAtom(first)
			for _, m := range r.markersFor(tag+reason.close+first[len(tag):], true) {
				m.leaves = true
				leaving = append(leaving, m)
			}
		}
	}
	closes := markersOf(closesReasoning, reason.close)
	others := slices.Concat(
		markersOf(closesContent, f.contentEnds...), markersOf(endsTurn, f.turnEnd), markersOf(stray, f.strays...))
	inContent := slices.Concat(marked, others)
	if f.manyMessages {
		inContent = append(closes, inContent...)
	}
	opens := append(markersOf(opensReasoning, reason.open), markersOf(opensContent, f.contentOpens...)...)
	return reading{
		start:     newMarkers(marked, bare, opens, closes, others),
		reasoning: newMarkers(leaving, marked, closes, markersOf(stray, f.strays...)),
		content:   newMarkers(inContent),
	}
}

// callReader is a syntax with the patterns that follow from it.
type callReader struct {
	*syntax
	envelope *envelope
	// nexts begin a further call after the arguments, or after the envelope.
	nexts *markers
	// closers are the atoms that follow the last call.
	closers []string
	// finishes are the patterns that show that there are no more arguments.
	finishes []string
}

func newCallReader(s *syntax) *callReader {
	r := &callReader{syntax: s, envelope: s.envelope()}
	nexts, closing := []string{s.next}, s.closing
	if e := r.envelope; e != nil {
		_, next, _ := strings.Cut(s.next, "}")
		_, closing, _ = strings.Cut(closing, "}")
		nexts = []string{next, "," + e.head, ";" + e.head, e.head}
	}
	var list []marker
	for _, next := range distinct(nexts) {
		list = append(list, r.markersFor(next, next[0] != '{')...)
	}
	r.nexts = newMarkers(list)
	r.closers = slices.DeleteFunc(atoms(closing), func(atom string) bool { return trim(atom) == "" })
	// A model may leave out an inner closing tag.
	finishes := []string{s.next, throughFirstTag(s.closing)}
	for _, tag := range anyTag.FindAllString(s.closing, -1) {
		if strings.HasPrefix(tag, "</") {
			finishes = append(finishes, tag)
		}
	}
	r.finishes = distinct(finishes)
	return r
}

// markersFor returns the markers for a pattern that leads to arguments. If sure, what stands before an envelope is
// enough to read any object there as one.
func (r *callReader) markersFor(pattern string, sure bool) (list []marker) {
	add := func(pattern string, m meaning) {
		list = append(list, marker{pattern: pattern, meaning: m, reader: r})
	}
	if r.keyed != nil {
		add(pattern, beginsArguments)
		return list
	}
	if strings.Contains(pattern, holeName) {
		add(pattern+lookahead+"{", beginsArguments)
	}
	head := envelopeKeys.FindString(pattern)
	if r.envelope == nil || head == "" {
		return list
	}
	lead := strings.TrimSuffix(pattern, head)
	for _, key := range r.envelope.argumentKeys()[1:] {
		add(lead+`{"`+r.envelope.nameKey+`": "`+holeName+`", "`+key+`": `+lookahead+"{", beginsArguments)
	}
	if sure {
		add(lead+lookahead+"{", beginsEnvelope)
		return list
	}
	for _, key := range append(r.envelope.argumentKeys(), r.envelope.nameKey, "type") {
		add(lead+lookahead+`{"`+key+`"`, beginsEnvelope)
	}
	return list
}

// argumentKeys are the names under which an envelope may hold the arguments, with the template's own first.
func (e *envelope) argumentKeys() []string {
	return distinct([]string{e.argumentsKey, "arguments", "parameters"})
}
