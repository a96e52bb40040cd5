package api

import (
	"fmt"
	"math"
	"strings"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

// logprobs reads the switch and the count of chats and of Ollama.
func (f *fields) logprobs(r *decode.Request) {
	count := f.get("top_logprobs")
	top := orZero(count.integer(0, host.MaxLogprobs))
	if f.get("logprobs").is(top > 0) {
		r.Logprobs = &top
	} else if top > 0 {
		count.fail("needs logprobs to be true")
	}
}

// spelling returns a token as JSON can carry it. One that is no UTF-8 is written as OpenAI does, as in
// bytes:\xe2\x80, so that two such tokens do not become the same replacement character.
func spelling(piece string) string {
	if utf8.ValidString(piece) {
		return piece
	}
	var text strings.Builder
	text.WriteString("bytes:")
	for _, b := range []byte(piece) {
		fmt.Fprintf(&text, `\x%02x`, b)
	}
	return text.String()
}

// byteList is bytes as a list of numbers, where a []byte would be written in base64.
func byteList(piece string) []uint16 {
	list := make([]uint16, len(piece))
	for i := range list {
		list[i] = uint16(piece[i])
	}
	return list
}

// tokenEntry is a token with its log probability, in the form that chats, responses, Ollama and llama-server share.
type tokenEntry struct {
	ID      *int32   `json:"id,omitzero"`
	Token   string   `json:"token"`
	Bytes   []uint16 `json:"bytes"`
	Logprob *float64 `json:"logprob,omitzero"`
	// Prob and TopProbs take the others' place under llama-server's post_sampling_probs.
	Prob        *float64     `json:"prob,omitzero"`
	TopLogprobs []tokenEntry `json:"top_logprobs,omitzero"`
	TopProbs    []tokenEntry `json:"top_probs,omitzero"`
}

// entryForm says what a tokenEntry has.
type entryForm struct{ ids, probabilities bool }

func (form entryForm) entry(l decode.Logprob) tokenEntry {
	e := tokenEntry{Token: spelling(l.Bytes), Bytes: byteList(l.Bytes)}
	if form.ids {
		e.ID = new(l.Token)
	}
	if form.probabilities {
		e.Prob = new(math.Exp(l.Value))
	} else {
		e.Logprob = new(l.Value)
	}
	return e
}

func (form entryForm) entries(logprobs []decode.Logprob) []tokenEntry {
	entries := make([]tokenEntry, len(logprobs))
	for i, l := range logprobs {
		top := make([]tokenEntry, len(l.Likeliest))
		for j, other := range l.Likeliest {
			top[j] = form.entry(other)
		}
		entries[i] = form.entry(l)
		if form.probabilities {
			entries[i].TopProbs = top
		} else {
			entries[i].TopLogprobs = top
		}
	}
	return entries
}

// columns is the log probabilities of a completion, in OpenAI's older form.
type columns struct {
	Tokens    []string             `json:"tokens"`
	Logprobs  []*float64           `json:"token_logprobs"`
	Likeliest []map[string]float64 `json:"top_logprobs"`
	Offsets   []int                `json:"text_offset"`
}

func newColumns() *columns {
	return &columns{[]string{}, []*float64{}, []map[string]float64{}, []int{}}
}

func (c *columns) add(l decode.Logprob, offset int) {
	top := make(map[string]float64, len(l.Likeliest))
	for _, other := range l.Likeliest {
		// Two tokens may have one spelling, and the likelier comes first.
		name := spelling(other.Bytes)
		if _, taken := top[name]; !taken {
			top[name] = other.Value
		}
	}
	c.Tokens = append(c.Tokens, spelling(l.Bytes))
	c.Logprobs = append(c.Logprobs, new(l.Value))
	c.Likeliest = append(c.Likeliest, top)
	c.Offsets = append(c.Offsets, offset)
}

// addPrompt adds an echoed prompt, whose first token has no probability. A token that the text does not spell,
// such as BOS, takes no room in it.
func (c *columns) addPrompt(text string, logprobs []decode.Logprob) {
	offset := 0
	for i, l := range logprobs {
		c.add(l, offset)
		if i == 0 {
			c.Logprobs[0], c.Likeliest[0] = nil, nil
		}
		// SentencePiece puts a space before the text.
		for _, piece := range []string{l.Bytes, strings.TrimPrefix(l.Bytes, " ")} {
			if strings.HasPrefix(text, piece) {
				text = text[len(piece):]
				offset += characters(piece)
				break
			}
		}
	}
}

// characters counts the characters that begin in a piece of UTF-8.
func characters(piece string) (count int) {
	for _, b := range []byte(piece) {
		if utf8.RuneStart(b) {
			count++
		}
	}
	return count
}
