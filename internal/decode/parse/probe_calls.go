package parse

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

var probeHoles = strings.NewReplacer(
	probeName, holeName, probeOtherName, holeName, probeID, holeID, probeOtherID, holeID,
	probeKey, holeKey, probeOtherKey, holeKey)

// patternOf makes holes of all that varies between calls.
func patternOf(text string) string {
	all := atoms(probeHoles.Replace(text))
	for i, atom := range all {
		if strings.Trim(atom, "0123456789") == "" {
			all[i] = holeCount
		}
	}
	return strings.Join(all, "")
}

// calling returns the text of a turn with one call, from the call's first marker on.
func (p *prober) calling(arguments pyjson.Object) string {
	return p.withoutMarkers(p.spoken(Message{Calls: []Call{probeCall(arguments)}}), p.contentOpens...)
}

// learnCalls returns the template's syntax, or nil if it prints no calls or they cannot be read back.
func (p *prober) learnCalls() *syntax {
	text := p.calling(object(probeKey, probeValue, probeOtherKey, probeOtherValue))
	if !strings.Contains(text, probeKey) {
		return nil
	}
	p.dialect.calls = unreadable
	s := &syntax{}
	first, arguments, ok := cutJSON(text)
	if !ok {
		first, arguments, s.keyed = p.learnKeyed(text)
	}
	s.python = ok && !json.Valid([]byte(arguments))
	if arguments == "" || trim(first) == "" {
		return nil
	}
	s.first, s.closing = patternOf(first), patternOf(text[len(first)+len(arguments):])
	p.learnNeighbours(s, arguments)
	if !p.readsBack(s) {
		return nil
	}
	p.dialect.calls = printed
	return s
}

// cutJSON finds the arguments of the plain call, if they are one object.
func cutJSON(text string) (before, arguments string, ok bool) {
	start := strings.LastIndexByte(text[:strings.Index(text, probeKey)], '{')
	if start < 0 {
		return "", "", false
	}
	var l literal
	rest, s := l.read(text[start:])
	read := Call{Name: probeName, Arguments: l.take()}
	return text[:start], text[start : len(text)-len(rest)], s == whole && read.Meaning() == plainCall.Meaning()
}

// learnNeighbours finds how a call is written after another, after reasoning and after content.
func (p *prober) learnNeighbours(s *syntax, arguments string) {
	other := Call{ID: probeOtherID, Name: probeOtherName, Arguments: plainCall.Arguments}
	next, ok := between(p.spoken(Message{Calls: []Call{plainCall, other}}), arguments, arguments)
	p.dialect.oneCall = !ok
	// If each call is a turn of its own, the model stops after the first.
	if ok && (p.ending == "" || !strings.Contains(next, p.ending)) {
		s.next = patternOf(next)
	}
	text := p.spoken(Message{Reasoning: probeReasoning, Calls: []Call{plainCall}})
	if lead, ok := between(text, probeReasoning, arguments); ok {
		s.afterReasoning = patternOf(p.withoutMarkers(lead, p.contentOpens...))
	}
	text = p.spoken(Message{Content: probeContent, Calls: []Call{plainCall}})
	p.dialect.callsAlone = !strings.Contains(text, arguments)
	if lead, ok := between(text, probeContent, arguments); ok && !isMarked(s.first) {
		s.otherFirsts = []string{patternOf(lead)}
	}
}

// pair is the text of a call with two arguments, taken apart.
type pair struct {
	form
	separator, closing string
}

// cutPair takes apart what follows the first key, given what stands before each key.
func cutPair(text, prefix, first, second string) (p pair, ok bool) {
	middle, hasFirst := between(text, probeKey, first)
	joint, hasSecond := between(text, first, probeOtherKey)
	joint, hasPrefix := strings.CutSuffix(joint, prefix)
	_, end, _ := strings.Cut(text, second)
	joint, ending := probeHoles.Replace(joint), probeHoles.Replace(end)
	p.open, p.close = prefix+holeKey+probeHoles.Replace(middle), commonStart(joint, ending)
	p.separator = joint[len(p.close):]
	p.closing = strings.TrimPrefix(end, withKey(p.close, probeOtherKey))
	return p, hasFirst && hasSecond && hasPrefix
}

// learnKeyed describes arguments that are written one by one. text is that of the plain call.
func (p *prober) learnKeyed(text string) (first, arguments string, k *keyed) {
	before := text[:strings.Index(text, probeKey)]
	first = commonStart(before, p.calling(pyjson.Object{}))
	prefix := before[len(first):]
	texts, hasTexts := cutPair(text, prefix, probeValue, probeOtherValue)
	numbered := p.calling(object(probeKey, int64(73914), probeOtherKey, int64(86425)))
	numbers, hasNumbers := cutPair(numbered, prefix, "73914", "86425")
	if !hasTexts || !hasNumbers {
		return "", "", nil
	}
	k = &keyed{text: texts.form, other: numbers.form, separator: texts.separator}
	if k.other.close == "" && len(k.text.close) > 1 {
		k.quote = k.text.close
	}
	p.learnStrings(k, prefix)
	p.learnLiterals(k)
	return first, text[len(first) : len(text)-len(texts.closing)], k
}

// hardValue has the characters that a template may escape or wrap.
const hardValue = probeValue + " <a> & \"b\"\n\\c" + probeValue

// learnStrings finds what the template does to a string with special characters.
func (p *prober) learnStrings(k *keyed, prefix string) {
	text := p.calling(object(probeKey, hardValue, probeOtherKey, hardValue+probeOtherValue))
	hard, isRaw := cutPair(text, prefix, hardValue, probeOtherValue)
	switch {
	case !isRaw || k.text.close == "":
		k.text = form{}
	case hard.form != k.text:
		k.wrapped = hard.form
	}
}

// learnLiterals finds how the template writes values that are not strings.
func (p *prober) learnLiterals(k *keyed) {
	prefix, middle, _ := strings.Cut(k.other.open, holeKey)
	open := atoms(middle)
	opens := map[string]string{"number": k.other.open}
	for _, value := range []any{true, nil, []any{probeValue}, object(probeOtherKey, probeValue)} {
		_, text, _ := strings.Cut(p.calling(object(probeKey, value)), probeKey)
		k.python = k.python || strings.Contains(text, "None") || strings.Contains(text, "True")
		k.elements = k.elements ||
			strings.Contains(k.other.close, "</") && strings.Contains(text, "</"+probeOtherKey+">")
		// Where one word differs from a number's marker, it names the type.
		own, same := atoms(text), len(atoms(commonStart(middle, text)))
		if same < len(open) && len(open) <= len(own) && slices.Equal(open[same+1:], own[same+1:len(open)]) {
			opens[typeOfJSON(dump(value))] = prefix + holeKey + strings.Join(own[:len(open)], "")
			k.other.open = prefix + holeKey + strings.Join(open[:same], "") + holeWord + strings.Join(open[same+1:], "")
		}
	}
	for name := range typesByName {
		if opens[name] == "" {
			opens[name] = opens["number"]
		}
	}
	k.opens = opens
}

// readsBack reports whether a parser for the syntax gives the calls that the template printed.
func (p *prober) readsBack(s *syntax) bool {
	prompt := &Prompt{format: p.Format, reason: p.reason}
	prompt.reading = p.newReading([]*callReader{newCallReader(s)}, p.reason)
	prompt.offer(p.tools)
	hard := probeCall(object(probeKey, hardValue, probeOtherKey, "12", "zqkeyc", int64(12)))
	for _, call := range []Call{hard, probeCall(pyjson.Object{})} {
		parser := prompt.NewParser(nil)
		parts := parser.Push(p.withoutMarkers(p.spoken(Message{Calls: []Call{call}}), p.contentOpens...))
		parts = append(parts, parser.End()...)
		isCall := func(part Part) bool { return part.Call != nil && part.Call.Meaning() == call.Meaning() }
		if !slices.ContainsFunc(parts, isCall) {
			return false
		}
	}
	return true
}
