package prompt

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/model/arch"
)

// Truncation says what a caller wants done with a long input to a model that embeds or ranks.
// The zero value cuts nothing.
type Truncation struct {
	// Allowed cuts an input that is past the limit. Otherwise that is a TooLongError.
	Allowed bool
	// Tokens, if not 0, lowers the limit.
	Tokens int
	// Side is the end that is cut off: arch.CutLeft, arch.CutRight, or "" for the model's own choice.
	Side string
	// QueryTokens and DocumentTokens, if not 0, cut those parts of a ranker's input, whatever Allowed says.
	QueryTokens, DocumentTokens int
}

// TooLongError is the error for an input past the limit, when it may not be cut.
type TooLongError struct{ Tokens, Limit int }

func (e *TooLongError) Error() string {
	return fmt.Sprintf("it has %d tokens, and this model's maximum context length is %d tokens", e.Tokens, e.Limit)
}

// Inputs makes the inputs of a model that embeds or ranks, within a limit of tokens. It cuts
// them as sentence-transformers does: the markers and the template stay, and the text gives way.
type Inputs struct {
	language   *Language
	joints     joints
	limit      int
	strategy   string
	truncation Truncation
}

// MaxLength returns the most tokens that the model's makers let an input have. That may be
// fewer than its context, which is the number of positions that it has weights for.
func (l *Language) MaxLength(context int) (int, error) {
	rules, err := arch.ReadLengthRules(l.meta)
	return min(context, cmp.Or(rules.MaxLength, context)), err
}

// Inputs takes a limit that counts the markers too.
func (l *Language) Inputs(limit int, t Truncation) (*Inputs, error) {
	rules, err := arch.ReadLengthRules(l.meta)
	if err != nil {
		return nil, err
	}
	j, err := l.joints()
	if err != nil {
		return nil, err
	}
	t.Side = cmp.Or(t.Side, rules.Side)
	in := &Inputs{
		language: l, joints: j, limit: min(limit, cmp.Or(t.Tokens, limit)), strategy: rules.Strategy, truncation: t,
	}
	if j.templated && in.strategy == "" {
		// sentence-transformers cuts the end of a filled template, which is where the document is.
		in.strategy = arch.CutOnlySecond
	}
	return in, nil
}

// Text returns an embedder's input for a text, which it takes as plain.
func (in *Inputs) Text(text string) ([]int32, error) {
	ids, err := in.language.Prompt(text, false)
	if err != nil {
		return nil, err
	}
	return in.Tokens(ids)
}

// Tokens fits an embedder's input that is already tokenized. It adds no markers, and keeps those that are there.
func (in *Inputs) Tokens(ids []int32) ([]int32, error) {
	if len(ids) <= in.limit {
		return ids, nil
	}
	if !in.truncation.Allowed {
		return nil, &TooLongError{len(ids), in.limit}
	}
	before, text, after := splitMarkers(ids, in.joints.before, in.joints.after)
	room, err := in.room(len(before)+len(after), 1)
	if err != nil {
		return nil, err
	}
	return slices.Concat(before, in.keep(text, room), after), nil
}

// Pairs returns a function that makes a ranker's input of the query and a document. Both stay
// plain text. A long query is tokenized only once, however many documents there are.
func (in *Inputs) Pairs(query string) (func(document string) ([]int32, error), error) {
	l, j, t := in.language, in.joints, in.truncation
	head, err := l.encodeBetween([][]int32{j.before, j.between}, query)
	if err != nil {
		return nil, err
	}
	before, queryIDs, afterQuery := splitMarkers(head, j.before, j.between)
	return func(document string) ([]int32, error) {
		tail, err := l.encodeBetween([][]int32{j.between, j.after}, document)
		if err != nil {
			return nil, err
		}
		beforeDocument, documentIDs, after := splitMarkers(tail, j.between, j.after)
		// Either end of the joint may have merged into a token of the text beside it.
		between := beforeDocument[min(len(j.between)-len(afterQuery), len(beforeDocument)):]
		markers := len(before) + len(between) + len(after)

		q := min(len(queryIDs), cmp.Or(t.QueryTokens, len(queryIDs)))
		d := min(len(documentIDs), cmp.Or(t.DocumentTokens, len(documentIDs)))
		if q == len(queryIDs) && d == len(documentIDs) && q <= in.limit && d <= in.limit {
			whole, err := l.encodeBetween([][]int32{j.before, j.between, j.after}, query, document)
			if err != nil || len(whole) <= in.limit {
				return whole, err
			}
		}
		if markers+q+d > in.limit {
			if !t.Allowed {
				return nil, &TooLongError{markers + q + d, in.limit}
			}
			room, err := in.room(markers, 2)
			if err != nil {
				return nil, err
			}
			q, d = share(in.strategy, q, d, room)
		}
		return slices.Concat(before, in.keep(queryIDs, q), between, in.keep(documentIDs, d), after), nil
	}, nil
}

// room returns how many tokens the markers leave, which must be one for each text at least.
func (in *Inputs) room(markers, texts int) (int, error) {
	if in.limit-markers < texts {
		return 0, fmt.Errorf("a limit of %d tokens leaves no room for the text beside the model's %d markers: "+
			"allow %d or more",
			in.limit, markers, markers+texts)
	}
	return in.limit - markers, nil
}

func (in *Inputs) keep(ids []int32, count int) []int32 {
	if in.truncation.Side == arch.CutLeft {
		return ids[len(ids)-count:]
	}
	return ids[:count]
}

// share divides the room between a query and a document that together exceed it. A strategy
// that cuts only one of them gives way to longest_first where it would leave nothing of that one.
func share(strategy string, query, document, room int) (int, int) {
	switch {
	case strategy == arch.CutOnlySecond && query < room:
		return query, room - query
	case strategy == arch.CutOnlyFirst && document < room:
		return room - document, document
	case query > document:
		document = min(document, room/2)
		return room - document, document
	default:
		query = min(query, room/2)
		return query, room - query
	}
}

// splitMarkers cuts ids into what it shares with the start of first, its middle, and what it
// shares with the end of last.
func splitMarkers(ids, first, last []int32) (before, text, after []int32) {
	start, end := 0, len(ids)
	for start < min(end, len(first)) && ids[start] == first[start] {
		start++
	}
	for i := len(last) - 1; i >= 0 && end > start && ids[end-1] == last[i]; i-- {
		end--
	}
	return ids[:start], ids[start:end], ids[end:]
}
