package zq_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func complete(t *testing.T, m *zq.Model, r zq.Request) zq.Answer {
	t.Helper()
	answer, err := m.Complete(t.Context(), r)
	testenv.Must(t, err)
	return answer
}

func TestAnAnswerHasItsFinishReasonAndUsage(t *testing.T) {
	m, streamed := scripted(t), ""
	r := zq.Request{Turns: []zq.Turn{{Role: "user", Content: "123"}}, OnText: func(piece string) { streamed += piece }}
	a := complete(t, m, r)
	text, err := m.Detokenize(a.Tokens)
	if a.Content != "one two three" || streamed != a.Content || text != a.Content || err != nil ||
		a.FinishReason != zq.FinishStop || a.Usage != (zq.Usage{PromptTokens: 4, OutputTokens: 4}) {
		t.Errorf("got %+v, streamed as %q", a, streamed)
	}
	a = complete(t, m, zq.Request{Tokens: []int32{'x'}, GenerateOptions: zq.GenerateOptions{MaxTokens: 1}})
	if a.Content != "why" || a.FinishReason != zq.FinishLength {
		t.Errorf("got %+v", a)
	}
}

// toolTemplate ends its prompt in the last message, which cues a script.
const toolTemplate = `{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}` +
	`{% if m.role != 'assistant' %}<|im_start|>{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}` +
	`<use={{ c.function.name }}>{{ c.function.arguments | tojson }}</use>{% endfor %}` +
	`{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}`

func TestAToolIsCalledAndItsResultRead(t *testing.T) {
	model := testmodel.Scripted(t, toolTemplate,
		[]string{"@call", "<use=tide>", `{"port": `, `"Brest"}`, "</use>"}, []string{"@noon", "At noon."})
	m := open(t, model, zq.Options{})
	r := zq.Request{Turns: []zq.Turn{{Role: "user", Content: "@call"}}, Tools: []zq.Tool{{Name: "tide"}}}
	a := complete(t, m, r)
	if len(a.Calls) != 1 || a.Calls[0].ID == "" || a.Calls[0].Name != "tide" ||
		a.Calls[0].Arguments != `{"port": "Brest"}` || a.Content != "" || a.FinishReason != zq.FinishToolCalls {
		t.Fatalf("got %+v", a)
	}
	r.Turns = append(r.Turns, a.Turn, zq.Turn{Role: "tool", CallID: a.Calls[0].ID, Content: "@noon"})
	// The second prompt has the first, the call with its end, and two tokens of the result.
	if b := complete(t, m, r); b.Content != "At noon." || b.Usage.PromptTokens != a.Usage.PromptTokens+5+2 {
		t.Errorf("got %+v after %+v", b, a)
	}
}

func TestSchemasHoldARandomModel(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Template: toolTemplate, Context: 1024}), zq.Options{})
	schema := json.RawMessage(`{"type": "object", "required": ["z", "a"], "additionalProperties": false,
		"properties": {"z": {"enum": ["ebb", "flood"]}, "a": {"type": "boolean"}}}`)
	fits := func(text string) bool {
		var value struct {
			Z string
			A *bool
		}
		return json.Unmarshal([]byte(text), &value) == nil && value.A != nil && (value.Z == "ebb" || value.Z == "flood")
	}
	for seed := range uint64(4) {
		o := zq.GenerateOptions{Temperature: 1, Seed: &seed, Schema: schema}
		if text, err := join(m.Generate(t.Context(), "1", o)); err != nil || !fits(text) {
			t.Errorf("the answer is %q, %v", text, err)
		}
		o.Schema = nil
		a := complete(t, m, zq.Request{
			Turns: []zq.Turn{{Role: "user", Content: "1"}}, GenerateOptions: o,
			Tools: []zq.Tool{{Name: "tide", Parameters: schema}}, MustCall: true,
		})
		if len(a.Calls) == 0 || !fits(a.Calls[0].Arguments) {
			t.Errorf("the forced call is %+v", a)
		}
	}
}

func TestFaultyRequestsAreNamed(t *testing.T) {
	m, user := scripted(t), []zq.Turn{{Role: "user", Content: "a"}}
	for want, r := range map[string]zq.Request{
		"the prompt is empty":    {},
		"one of Turns":           {Turns: user, Text: "a"},
		"outside the vocabulary": {Tokens: []int32{-1}},
		"only a chat":            {Text: "a", Tools: []zq.Tool{{Name: "f"}}},
		"no tool to call":        {Turns: user, MustCall: true},
		"turn 1 has a CallID":    {Turns: []zq.Turn{{Role: "user", CallID: "1"}}},
		"a name of its own":      {Turns: user, Tools: []zq.Tool{{Name: "f"}, {Name: "f"}}},
		"tool f is no JSON":      {Turns: user, Tools: []zq.Tool{{Name: "f", Parameters: []byte("{")}}},
		"no JSON object":         {Turns: user, GenerateOptions: zq.GenerateOptions{Schema: []byte(`"a"`)}},
		"cannot be enforced":     {Turns: user, GenerateOptions: zq.GenerateOptions{Schema: []byte(`{"$ref":"x"}`)}},
	} {
		_, err := m.Complete(t.Context(), r)
		testenv.WantError(t, err, want)
	}
}

func TestTokensAreTheModels(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{}), zq.Options{})
	const text = "1<|im_end|>"
	special, err := m.Tokenize(text, zq.TokenizeOptions{Special: true})
	testenv.Must(t, err)
	plain, err := m.Tokenize(text, zq.TokenizeOptions{})
	testenv.Must(t, err)
	back, err := m.Detokenize(special)
	if !slices.Equal(special, []int32{'1', testmodel.TurnEnd}) || plain[1] != '<' || back != text || err != nil {
		t.Errorf("got %v, %v and %q", special, plain, back)
	}
	_, err = m.Detokenize([]int32{1 << 20})
	testenv.WantError(t, err, "no token id")
}

func TestABatchEqualsItsTextsAlone(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "bert"}), zq.Options{})
	texts, tokens := []string{"a b", "c", "a b c d"}, 0
	all, err := m.EmbedBatch(t.Context(), texts)
	testenv.Must(t, err)
	for i, text := range texts {
		alone, err := m.Embed(t.Context(), text)
		testenv.Must(t, err)
		own, err := m.Tokenize(text, zq.TokenizeOptions{Prompt: true})
		testenv.Must(t, err)
		tokens += len(own)
		if !slices.Equal(alone, all.Vectors[i]) || i > 0 && slices.Equal(alone, all.Vectors[0]) {
			t.Errorf("%q has another vector alone, or that of the first", text)
		}
	}
	if all.Usage.PromptTokens != tokens {
		t.Errorf("the usage is %+v, want %d tokens", all.Usage, tokens)
	}
	_, err = m.EmbedBatch(t.Context(), []string{"a", strings.Repeat("a ", 9000)})
	testenv.WantError(t, err, "text 2", "truncate")
	_, err = m.Rerank(t.Context(), "a", texts)
	testenv.WantError(t, err, "not a ranking model")
}
