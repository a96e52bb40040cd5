package trial

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/simd"
)

// Finding is one check. Its Problem is "" if the model passes.
type Finding struct{ Name, Problem string }

// Inspect makes the checks that need not run the model. One that fails the first cannot be scored.
// base has the keys of its base, or is nil.
func Inspect(m *engine.Model, base *gguf.Metadata) ([]Finding, error) {
	own, err := language.Load(m.Source.Meta)
	if err != nil {
		return nil, err
	}
	var other *language.Language
	findings := []Finding{{"finite tensors", nonFinite(m)}}
	if base != nil {
		if other, err = language.Load(base); err != nil {
			return nil, err
		}
		findings = append(findings, Finding{"tokenizer", otherTokens(own, other)})
	}
	if m.HeadName() == "" {
		return findings, nil
	}
	turn, problem := lastTurn(own)
	if turn == nil && problem == "" && other != nil {
		if theirs, _ := lastTurn(other); theirs != nil {
			problem = "it has no chat template, and its base has one"
		}
	}
	return append(findings, Finding{"chat template", problem}, Finding{"stop token", missingStop(own, other, turn)}), nil
}

func nonFinite(m *engine.Model) string {
	problems := make([]string, len(m.Source.Tensors))
	m.Pool().Run(len(problems), func(_, i int) {
		t := m.Source.Tensors[i]
		var scratch []byte
		values := make([]float32, t.Columns())
		for row := 0; row < t.Rows() && problems[i] == ""; row++ {
			if err := t.Floats(row, 1, values, &scratch); err != nil || !(simd.Magnitude(values) <= math.MaxFloat32) {
				problems[i] = fmt.Sprintf("row %d of tensor %q has a NaN or an infinity", row, t.Name)
			}
		}
	})
	return cmp.Or(problems...)
}

var hardTexts = []string{
	"Hello, world! It's 12345.678 in the U.S.A.; they'll PAY $3", "  two  spaces\n\n\tand a tab \n", "naïve cafe\u0301 Ünïcödé привет 東京は大きい 🦙",
	"func main() {\n    x := []int{1, 2, 300}\n}\n",
}

func otherTokens(own, base *language.Language) string {
	for _, text := range hardTexts {
		got, gotErr := own.Prompt(text, true)
		if want, wantErr := base.Prompt(text, true); !slices.Equal(got, want) || (gotErr == nil) != (wantErr == nil) {
			return fmt.Sprintf("it tokenizes %q otherwise than its base", text)
		}
	}
	return ""
}

// lastTurn returns the tokens with which the template ends an answer, or nil without a template.
func lastTurn(l *language.Language) (tokens []int32, problem string) {
	const said = "Goodbye"
	template, err := l.Template()
	var text string
	if template != nil {
		text, err = template.Render(chat.Request{Messages: []chat.Message{{Role: "user", Content: "Hello"}, {Role: "assistant", Content: said}}})
	}
	switch at := strings.LastIndex(text, said); {
	case err != nil:
		return nil, err.Error()
	case template == nil:
		return nil, ""
	case at < 0:
		return nil, "its chat template leaves out the assistant's message"
	default:
		tokens, _ = l.Tokenizer.Encode(text[at:], true) // it is short
		return tokens, ""
	}
}

func missingStop(own, base *language.Language, turn []int32) string {
	t, stops := own.Tokenizer, 0
	for id := range int32(t.Size()) {
		if t.IsStop(id) {
			stops++
		} else if base != nil && base.Tokenizer.IsStop(id) {
			return fmt.Sprintf("it does not stop at %q, as its base does", t.Piece(id))
		}
	}
	switch {
	case stops == 0:
		return "it has no stop token"
	case slices.ContainsFunc(turn, t.IsAdded) && !slices.ContainsFunc(turn, t.IsStop):
		return fmt.Sprintf("its chat template ends an answer as in %q, with no stop token", t.Decode(turn))
	}
	return ""
}

// stopTokens is how long an answer to a short question may be.
const stopTokens = 200

// Stops checks that the model ends at least one of a few short answers. One without a chat
// template only continues text, so there is nothing to check.
func (r *Runner) Stops(ctx context.Context) ([]Finding, error) {
	if turn, _ := lastTurn(r.language); turn == nil {
		return nil, nil
	}
	for _, question := range []string{"Hello!", "What is the capital of France? Answer in one word.", "Is ice cold? Say yes or no."} {
		if _, stopped, err := r.reply(ctx, chat.Request{Messages: []chat.Message{{Role: "user", Content: question}}}, stopTokens); stopped || err != nil {
			return []Finding{{Name: "stops"}}, err
		}
	}
	return []Finding{{"stops", fmt.Sprintf("it ends none of three short answers within %d tokens", stopTokens)}}, nil
}
