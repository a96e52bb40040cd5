package prompt

import (
	"bytes"
	"errors"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// Import is tokenizer.Import, with the marker that ends the chat template's turns among the stop tokens.
func Import(dir string, meta *gguf.Metadata, o tokenizer.ImportOptions) error {
	o.TurnEnd = func(draft *gguf.Metadata) (int32, bool) {
		t, err := tokenizer.Load(draft)
		if err != nil {
			return 0, false // whoever uses the tokenizer reports it
		}
		l := Language{Tokenizer: t, meta: draft}
		marker, found, _ := l.TurnEnd() // a template that fails can be replaced later
		return marker, found
	}
	if err := tokenizer.Import(dir, meta, o); err != nil {
		return err
	}
	addBuiltInTemplate(meta)
	return nil
}

// The messages of the conversation that shows how a template ends a turn.
const (
	question     = "Which way is north"
	answer       = "Uphill from here"
	nextQuestion = "And south"
)

var errNoAnswer = errors.New("the chat template leaves out the assistant's message")

// TurnEnd returns the added token with which the chat template ends the assistant's turn. It finds none
// in a model without a template, or one whose turns end in plain text.
func (l *Language) TurnEnd() (marker int32, found bool, err error) {
	template, err := l.Template()
	if template == nil {
		return 0, false, err
	}
	messages := []chat.Message{
		{Role: "user", Content: question}, {Role: "assistant", Content: answer}, {Role: "user", Content: nextQuestion},
	}
	text, err := template.Render(chat.Request{Messages: messages[:2]})
	if err != nil {
		return 0, false, err
	}
	last, ok := l.afterAnswer(text)
	if !ok {
		return 0, false, errNoAnswer
	}
	// What a template prints at the very end, such as an EOS or the next opening, is no part of the turn.
	// So the turn is compared with one that another follows.
	between := last
	if longer, err := template.Render(chat.Request{Messages: messages}); err == nil {
		if tokens, ok := l.afterAnswer(longer); ok {
			between = tokens
		}
	}
	marker, found = l.pickTurnEnd(last, between, l.opener(text))
	return marker, found, nil
}

// afterAnswer returns the tokens from the end of the answer up to the next message, without white space.
func (l *Language) afterAnswer(text string) ([]int32, bool) {
	at := strings.LastIndex(text, answer)
	if at < 0 {
		return nil, false
	}
	text, _, _ = strings.Cut(text[at+len(answer):], nextQuestion)
	return l.visibleTokens(text), true
}

func (l *Language) visibleTokens(text string) []int32 {
	tokens, _ := l.Tokenizer.Encode(text, true) // a text that is too long has no marker worth finding
	return slices.DeleteFunc(tokens, func(id int32) bool { return len(bytes.TrimSpace(l.Tokenizer.Piece(id))) == 0 })
}

// opener returns the marker that opens the first turn of a conversation, or -1.
func (l *Language) opener(text string) int32 {
	before, _, found := strings.Cut(text, question)
	if !found {
		return -1
	}
	bos, _ := l.Tokenizer.BOS()
	for _, id := range l.visibleTokens(before) {
		if l.Tokenizer.IsAdded(id) && id != bos {
			return id
		}
	}
	return -1
}

// pickTurnEnd chooses among the tokens that follow an answer when it is the last, and between two turns.
func (l *Language) pickTurnEnd(last, between []int32, opener int32) (int32, bool) {
	t := l.Tokenizer
	shared := 0
	for shared < min(len(last), len(between)) && last[shared] == between[shared] {
		if last[shared] == opener && !t.IsStop(opener) {
			break
		}
		shared++
	}
	closing := last[:shared]
	if at := slices.IndexFunc(closing, t.IsStop); at >= 0 {
		return closing[at], true
	}
	// Earlier markers close a part of the turn, such as its answer, and may close its reasoning too.
	for _, id := range slices.Backward(closing) {
		if t.IsAdded(id) {
			return id, true
		}
	}
	// Harmony ends the last turn in its own way.
	if at := slices.IndexFunc(last, t.IsStop); at >= 0 {
		return last[at], true
	}
	// GLM's turns have no end but the opening of the next.
	if len(between) > shared && t.IsAdded(between[shared]) {
		return between[shared], true
	}
	return 0, false
}
