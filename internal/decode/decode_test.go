package decode

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

const template = `{% for m in messages %}<|turn|>` +
	`{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}` +
	`{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>{% endif %}`

// The vocabulary has these, and then the bytes.
var markers = []string{"<unk>", "<s>", "<|end|>", "<|turn|>", "<think>", "</think>", "<|other|>"}

const end = 2

func newDecoder(t *testing.T, flags Sampling, keys map[string]any) *Decoder {
	const unknown, control, normal, oneByte = 2, 3, 1, 6
	tokens := append(slices.Clone(markers), "▁")
	types := slices.Concat([]int32{unknown}, slices.Repeat([]int32{control}, len(markers)-1), []int32{normal})
	for b := range 256 {
		tokens, types = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(types, oneByte)
	}
	meta := new(gguf.Metadata)
	meta.Set("tokenizer.ggml.model", "llama")
	meta.Set("tokenizer.ggml.tokens", tokens)
	meta.Set("tokenizer.ggml.token_type", types)
	meta.Set("tokenizer.ggml.scores", make([]float32, len(tokens)))
	meta.Set("tokenizer.ggml.add_space_prefix", false)
	meta.Set("tokenizer.chat_template", template)
	for key, value := range keys {
		meta.Set(key, value)
	}
	d, err := New(meta, len(tokens), flags)
	testenv.Must(t, err)
	return d
}

// script is a model that wants to write some tokens and then stop. Its second choice is always "z".
type script struct {
	size, start int
	tokens      []int32
}

func (s script) Next(_ context.Context, sequence []int32) ([]float32, error) {
	logits, wanted := make([]float32, s.size), int32(end)
	if at := len(sequence) - s.start; at >= 0 && at < len(s.tokens) {
		wanted = s.tokens[at]
	}
	logits[len(markers)+1+'z'] = 5
	logits[wanted] = 10
	return logits, nil
}

const contextLength = 512

func run(t *testing.T, d *Decoder, r Request, text string, emit func(Event) error) Answer {
	t.Helper()
	if r.Prompts == nil {
		r.Messages = []Message{{Role: "user", Content: "a"}}
	}
	r.Temperature = new(0.0)
	plan, err := d.Plan(t.Context(), r, contextLength)
	testenv.Must(t, err)
	tokens, err := d.Language.Tokenizer.Encode(text, true)
	testenv.Must(t, err)
	whole, err := plan.Run(t.Context(), script{d.size, len(plan.Tokens[0]), tokens}, emit)
	testenv.Must(t, err)
	return whole
}

func TestEachLimitEndsTheAnswerInItsPlace(t *testing.T) {
	d, plain := newDecoder(t, Sampling{}, nil), []Prompt{{Text: "a"}}
	budget := Request{ReasoningBudget: new(2), ReasoningBudgetMessage: "!"}
	comma := int32(len(markers) + 1 + ',')
	for name, c := range map[string]struct {
		request    Request
		text, want string
	}{
		"stop token":         {Request{}, " ab", "|ab|stop"},
		"plain text":         {Request{Prompts: plain}, " a<think>b", "| ab|stop"},
		"most tokens":        {Request{MaxTokens: 2}, "abc", "|ab|length"},
		"least tokens":       {Request{MinTokens: 4}, "ab", "|abzz|stop"},
		"no stop token":      {Request{IgnoreStopTokens: true, MaxTokens: 3}, "a", "|azz|length"},
		"stop string":        {Request{Stop: []string{"", "bc"}}, "abcd", "|a|stop"},
		"kept stop string":   {Request{Stop: []string{"bc"}, KeepStop: true}, "abcd", "|abc|stop"},
		"own stop token":     {Request{StopTokens: []int32{comma}}, "a,b", "|a|stop"},
		"kept stop token":    {Request{StopTokens: []int32{comma}, KeepStop: true}, "a,b", "|a,|stop"},
		"indent":             {Request{Prompts: plain, Indent: 2}, "a\n  b\n c", "|a\n  b\n |length"},
		"control token":      {Request{}, "a<|other|>b", "|ab|stop"},
		"special":            {Request{Special: true}, "a<|other|>b", "|a<|other|>b|stop"},
		"preserved":          {Request{Prompts: plain, Preserved: []string{"<s>"}}, "<s><|other|>", "|<s>|stop"},
		"only the prompt":    {Request{PromptOnly: true}, "ab", "||length"},
		"reasoning":          {Request{}, "<think>ab</think>c", "ab|c|stop"},
		"budget":             {budget, "<think>abcdef", "ab!|ef|stop"},
		"budget in a letter": {Request{ReasoningBudget: new(1)}, "<think>é.f", "é|f|stop"},
		"budget and grammar": {Request{ReasoningBudget: new(1), Regex: "z+"}, "<think>abc", "a|z|stop"},
		"grammar":            {Request{Regex: "[az]{3}"}, "ab", "|azz|stop"},
		"broken letter":      {Request{MaxTokens: 1}, "é", "|\ufffd|length"},
	} {
		a := run(t, d, c.request, c.text, nil)
		if got := fmt.Sprintf("%s|%s|%s", a.Reasoning, a.Content, a.Finish); got != c.want || a.Full {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
	a := run(t, d, Request{IgnoreStopTokens: true}, "", nil)
	if !a.Full || a.Usage.Prompt+a.Usage.Output != contextLength {
		t.Errorf("an answer without end has %+v", a.Usage)
	}
}

func TestASuppressedTokenIsNeverPicked(t *testing.T) {
	b := int32(len(markers) + 1 + 'b')
	d := newDecoder(t, Sampling{}, map[string]any{"tokenizer.ggml.suppress_tokens": []int32{b, 1 << 20}})
	request := Request{}
	request.Bias = map[int32]float32{b: 50}
	if got := run(t, d, request, "abc", nil).Content; got != "azc" || request.Bias[b] != 50 {
		t.Errorf("the answer is %q, and the request's bias %g", got, request.Bias[b])
	}
}

func TestArgumentsStreamBetweenTheOpeningAndTheWholeCall(t *testing.T) {
	const call = `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
	var log strings.Builder
	request := Request{Tools: []Tool{parse.NewTool("f", "", nil)}}
	whole := run(t, newDecoder(t, Sampling{}, nil), request, call+call, func(e Event) error {
		switch {
		case e.Opened != nil:
			fmt.Fprintf(&log, "%d:%s(", e.CallIndex, e.Opened.Name)
		case e.Arguments != "":
			log.WriteString(".")
		case e.Call != nil:
			fmt.Fprintf(&log, ")%d ", e.CallIndex)
		}
		return nil
	})
	first, second, _ := strings.Cut(log.String(), " ")
	if !strings.HasPrefix(first, "0:f(...") || second != strings.ReplaceAll(first, "0", "1")+" " ||
		whole.Finish != Called {
		t.Errorf("the events are %q, and end with %q", log.String(), whole.Finish)
	}
}

func TestLogprobsAreTheSoftmaxOfTheLogits(t *testing.T) {
	d := newDecoder(t, Sampling{}, nil)
	a := run(t, d, Request{Prompts: []Prompt{{Text: "z"}}, Echo: true, Logprobs: new(2)}, "a", nil)
	total := math.Log(math.Exp(10) + math.Exp(5) + float64(d.size-2))
	echoed, first := a.Prompt.Logprobs[1], a.Logprobs[0]
	if math.Abs(echoed.Value-(5-total)) > 1e-6 || math.Abs(first.Value-(10-total)) > 1e-6 ||
		first.Likeliest[1].Bytes != "z" {
		t.Errorf("the prompt has %+v, and the answer %+v", echoed, first)
	}
}

func TestSamplingComesFromTheRequestTheFlagsTheModelAndTheDefaults(t *testing.T) {
	d := newDecoder(t, Sampling{Temperature: new(0.2), TopK: new(2)}, map[string]any{
		"general.sampling.temp": float32(0.3), "general.sampling.top_k": int32(3),
		"general.sampling.top_p": float32(0.5), "general.sampling.min_p": float32(7),
	})
	defaults := Sampling{Temperature: new(0.4), TopK: new(4), TopP: new(0.4), MinP: new(0.4)}
	s := d.Sampling(Request{Sampling: Sampling{Temperature: new(0.1)}, Defaults: defaults})
	if *s.Temperature != 0.1 || *s.TopK != 2 || *s.TopP != 0.5 || *s.MinP != 0.4 || len(d.unusable) != 1 {
		t.Errorf("they are %v, %v, %v and %v, apart from %v", *s.Temperature, *s.TopK, *s.TopP, *s.MinP, d.unusable)
	}
}

func TestAFaultyRequestNamesItsField(t *testing.T) {
	d, plain := newDecoder(t, Sampling{}, nil), []Prompt{{Text: "a"}}
	for field, r := range map[string]Request{
		"prompt":         {Prompts: []Prompt{{Tokens: []int32{-1}}}},
		"messages":       {Messages: []Message{{Role: "user", Content: strings.Repeat("a", contextLength)}}},
		"suffix":         {Prompts: []Prompt{{Infill: &Infill{Suffix: "b"}}}},
		"top_p":          {Prompts: plain, Sampling: Sampling{TopP: new(2.0)}},
		"stop_token_ids": {Prompts: plain, StopTokens: []int32{1 << 20}},
		"min_tokens":     {Prompts: plain, MinTokens: 3, MaxTokens: 2},
		"tool_choice":    {Prompts: plain, MustCall: true},
		"regex":          {Prompts: plain, Regex: "(", ConstraintField: "regex"},
	} {
		_, err := d.Plan(t.Context(), r, contextLength)
		if wrong, ok := errors.AsType[*RequestError](err); !ok || wrong.Field != field {
			t.Errorf("a wrong %s gives %v", field, err)
		}
	}
}
