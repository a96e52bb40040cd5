package parse

import (
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/text/chat"
)

// Format is how one model's chats are written. It is safe for concurrent use.
type Format struct {
	template *chat.Template
	dialect  dialect
	turn
	// calls is the syntax that the model is expected to use. readers take that, and the others that it may use.
	calls   *syntax
	readers []*callReader
	// strays are the control tokens that markers are made of.
	strays     []string
	sees, ends map[int32]bool

	withTools, withoutTools reading
}

// turn describes an assistant's turn, apart from its calls.
type turn struct {
	reason block
	// space is the white space with which a turn begins.
	space string
	// contentOpen begins content at the start of a turn, and contentAfterReasoning after reasoning. Most are empty.
	contentOpen, contentAfterReasoning string
	// contentOpens are all that the parser takes in their place.
	contentOpens []string
	// contentEnds follow content, before the token that stops the model. turnEnd does so where there is no such token.
	contentEnds []string
	turnEnd     string
	// manyMessages says that a turn is a series of messages, each of which ends as reasoning does.
	manyMessages bool
}

// block is the markers around reasoning. They are empty if the model does not reason.
type block struct{ open, close string }

// Learn renders turns with known reasoning, content and calls, and reads the format from what the template prints.
// If that shows no calls, or shows them in a way that cannot be described, the messages will spell out the tools.
func Learn(t *chat.Template) *Format {
	f := &Format{template: t}
	signs := f.signs()
	p := newProber(f)
	p.learnTurn(signs)
	f.calls = p.learnCalls()
	syntaxes := []*syntax{f.calls}
	for _, known := range knownSyntaxes {
		if !strings.Contains(signs, known.sign) {
			continue
		}
		syntaxes = append(syntaxes, known.syntax)
		if f.calls == nil && known.taught {
			f.calls, syntaxes[0] = known.syntax, known.syntax
		}
	}
	if f.calls == nil || f.dialect.calls == unreadable {
		// What the template says of tools would ask for a syntax that is not understood.
		f.dialect.showsTools = false
	}
	if f.calls == nil {
		f.calls, syntaxes[0] = hermes, hermes
	}
	p.learnResults()
	f.learnTokens(p.ending, append(syntaxes, hermes, hermesList))
	f.withTools, f.withoutTools = f.newReading(f.readers, f.reason), f.newReading(nil, f.reason)
	return f
}

// signs returns the template's source and the vocabulary's added tokens, in which to look for well-known markers.
func (f *Format) signs() string {
	var text strings.Builder
	text.WriteString(f.template.Source())
	t := f.template.Tokenizer()
	for id := range int32(t.Size()) {
		if t.IsAdded(id) || t.IsControl(id) {
			text.Write(t.Piece(id))
		}
	}
	return text.String()
}

// learnTokens finds the tokens that end a turn and those that the parser must see, and makes the readers of calls.
// ending is what the template prints after content.
func (f *Format) learnTokens(ending string, syntaxes []*syntax) {
	t := f.template.Tokenizer()
	eos, _ := t.EOS()
	inside := strings.Join(append(f.calls.markers(), f.reason.close), " ")
	f.sees, f.ends = map[int32]bool{}, map[int32]bool{}
	var controls []int32
	var stops []string
	for id := range int32(t.Size()) {
		if !t.IsControl(id) && !t.IsStop(id) {
			continue
		}
		piece := trim(string(t.Piece(id)))
		isLast := piece == lastAtom(ending) || f.dialect.calls == printed && piece == lastAtom(f.calls.closing)
		goesOn := strings.Contains(inside, piece) && id != eos
		switch {
		case piece == "":
			f.ends[id] = t.IsStop(id)
		case (t.IsStop(id) || isLast) && !goesOn:
			f.ends[id], stops = true, append(stops, piece)
		default:
			controls = append(controls, id)
		}
	}
	if spoken := beforeAny(ending, stops); spoken == ending {
		f.turnEnd = ending
	} else {
		f.contentEnds = append(f.contentEnds, spoken)
	}
	all := slices.Concat(f.contentOpens, f.contentEnds, []string{f.reason.open, f.reason.close, f.turnEnd, harmonyType})
	for i, s := range syntaxes {
		if slices.Index(syntaxes, s) == i {
			spoken := *s
			spoken.closing = beforeAny(s.closing, stops)
			f.readers = append(f.readers, newCallReader(&spoken))
			all = append(append(all, spoken.markers()...), spoken.closing)
		}
	}
	f.calls = f.readers[0].syntax
	needed := strings.Join(all, " ")
	for _, id := range controls {
		if piece := trim(string(t.Piece(id))); strings.Contains(needed, piece) {
			f.sees[id], f.strays = true, append(f.strays, piece)
		}
	}
}

// beforeAny returns a text up to the first of some others in it.
func beforeAny(text string, others []string) string {
	for _, other := range others {
		text, _, _ = strings.Cut(text, other)
	}
	return text
}

// Sees reports whether a control token is part of a marker, so that the parser and the grammar need it as text.
func (f *Format) Sees(token int32) bool { return f.sees[token] }

// Ends reports whether a token ends the assistant's turn. Beside the tokenizer's stop tokens, that is the one after a
// turn of calls. It is not one that the template also prints within a turn.
func (f *Format) Ends(token int32) bool { return f.ends[token] }

// Summary says what was learned.
type Summary struct {
	// Call is how the model writes a call of NAME with the argument KEY set to VALUE.
	Call string `json:"call"`
	// Arguments is "json", or "keyed" if each has its own markers.
	Arguments string `json:"arguments"`
	// Learned is false if the template prints no calls that can be read, so that they are spelled out in the messages.
	Learned bool `json:"learned"`
	// ShowsTools is false if the tools are described in the system message, in zq's own words.
	ShowsTools bool `json:"shows_tools"`
	// Reasoning is REASONING between its markers, or empty.
	Reasoning string `json:"reasoning,omitempty"`
}

// Summary describes the format.
func (f *Format) Summary() Summary {
	s := Summary{Arguments: "json", Learned: f.dialect.calls == printed, ShowsTools: f.dialect.showsTools}
	example := Call{ID: "ID", Name: "NAME", Arguments: `{"KEY": "VALUE"}`}
	s.Call = f.calls.write([]Call{example}, strings.Clone)
	if f.calls.keyed != nil {
		s.Arguments = "keyed"
	}
	if f.reason.close != "" {
		s.Reasoning = trim(f.reason.open + "REASONING" + f.reason.close)
	}
	return s
}
