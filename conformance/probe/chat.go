package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// chatJob is a template, for a vocabulary of the bytes and some control tokens.
type chatJob struct {
	Template, BOS, EOS string
	Controls           []string
	Now                time.Time
	Cases              []chatCase
}

// chatCase is a request in OpenAI's form, and what the model writes in answer.
type chatCase struct {
	Request json.RawMessage
	Answer  string
	// Plain asks for the template's rendering of the request as it is, and nothing else.
	Plain bool
}

type chatResult struct {
	Error  string `json:"error,omitempty"`
	Prompt string `json:"prompt"`
	// Whole and Bytes are the answer when it is read at once, and when it is read a byte at a time.
	Whole readAnswer `json:"whole"`
	Bytes readAnswer `json:"bytes"`
	// Early is how many bytes of arguments the first half of the answer gives, before the rest is there.
	Early int `json:"early"`
	// Forced says whether the grammar of a forced call takes the answer.
	Forced bool `json:"forced"`
}

type readAnswer struct {
	Reasoning string `json:"reasoning"`
	Content   string `json:"content"`
	// Calls has each one's name and arguments, as they were streamed.
	Calls [][2]string `json:"calls"`
}

func chats() error {
	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var job chatJob
		if err := input.Decode(&job); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := output.Encode(job.run()); err != nil {
			return err
		}
	}
}

func (job chatJob) run() map[string]any {
	template, err := job.load()
	if err != nil {
		return map[string]any{"error": err.Error()}
	}
	format := parse.Learn(template)
	results := make([]chatResult, len(job.Cases))
	for i, c := range job.Cases {
		results[i], err = c.run(template, format, job.Now)
		if err != nil {
			results[i].Error = err.Error()
		}
	}
	return map[string]any{"summary": format.Summary(), "cases": results}
}

func (job chatJob) load() (*chat.Template, error) {
	const unknown, control, oneByte = 2, 3, 6
	tokens := append([]string{"<unk>", job.BOS, job.EOS}, job.Controls...)
	types := append([]int32{unknown}, slices.Repeat([]int32{control}, len(tokens)-1)...)
	tokens, types = append(tokens, "▁"), append(types, 1)
	for b := range 256 {
		tokens, types = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(types, oneByte)
	}
	meta := new(gguf.Metadata)
	meta.Set("tokenizer.ggml.model", "llama")
	meta.Set("tokenizer.ggml.tokens", tokens)
	meta.Set("tokenizer.ggml.token_type", types)
	meta.Set("tokenizer.ggml.scores", make([]float32, len(tokens)))
	meta.Set("tokenizer.ggml.add_space_prefix", false)
	meta.Set("tokenizer.chat_template", job.Template)
	t, err := tokenizer.Load(meta)
	if err != nil {
		return nil, err
	}
	return chat.Load(meta, t)
}

func (c chatCase) run(template *chat.Template, format *parse.Format, now time.Time) (result chatResult, err error) {
	parsed, err := pyjson.Parse(c.Request)
	if err != nil {
		return result, err
	}
	fields, _ := parsed.(pyjson.Object)
	row := chat.Request{Now: now, AddGenerationPrompt: fields.Get("add_generation_prompt") == true}
	row.Tools, _ = fields.Get("tools").([]any)
	row.Variables, _ = fields.Get("variables").(pyjson.Object)
	if c.Plain {
		messages, _ := fields.Get("messages").([]any)
		for _, message := range messages {
			raw, _ := message.(pyjson.Object)
			row.Messages = append(row.Messages, chat.Message{Raw: raw})
		}
		result.Prompt, err = template.Render(row)
		return result, err
	}
	row.Messages, err = chat.ParseMessages(fields.Get("messages"))
	if err != nil {
		return result, err
	}
	request := parse.RequestOf(row)
	request.Prefill = fields.Get("continue_final_message") == true
	prompt, err := format.Render(request)
	if err != nil {
		return result, err
	}
	text := seen(c.Answer, template.Tokenizer(), format)
	result.Prompt = prompt.Text
	result.Whole, result.Bytes = readBy(prompt, text, len(text)+1), readBy(prompt, text, 1)
	for _, part := range prompt.NewParser(nil).Push(text[:len(text)/2]) {
		result.Early += len(part.Arguments)
	}
	result.Forced, err = isForced(prompt, text)
	return result, err
}

// seen returns what reaches the parser when a model writes a text: no control token that is not a marker's, and
// nothing after the token that ends the turn.
func seen(text string, t *tokenizer.Tokenizer, format *parse.Format) string {
	var kept strings.Builder
	at := 0
	for _, span := range t.FindControl(text) {
		kept.WriteString(text[at:span.Start])
		at = span.End
		ids, _ := t.Encode(text[span.Start:span.End], true) // it is one token
		if format.Ends(ids[0]) {
			return kept.String()
		}
		if format.Sees(ids[0]) {
			kept.WriteString(text[span.Start:span.End])
		}
	}
	return kept.String() + text[at:]
}

func readBy(prompt *parse.Prompt, text string, size int) readAnswer {
	parser := prompt.NewParser(nil)
	var parts []parse.Part
	for piece := range slices.Chunk([]byte(text), size) {
		parts = append(parts, parser.Push(string(piece))...)
	}
	read := readAnswer{Calls: [][2]string{}}
	for _, part := range append(parts, parser.End()...) {
		read.Reasoning += part.Reasoning
		read.Content += part.Content
		if part.Begin != nil {
			read.Calls = append(read.Calls, [2]string{part.Begin.Name})
		}
		if part.Arguments != "" {
			read.Calls[len(read.Calls)-1][1] += part.Arguments
		}
	}
	return read
}

func isForced(prompt *parse.Prompt, text string) (bool, error) {
	b := grammar.NewBuilder(context.Background(), nil)
	g, err := b.Build(prompt.Constrain(b, nil))
	if err != nil {
		return false, err
	}
	matcher := g.Start()
	for i := range len(text) {
		if matcher.Over() || !matcher.Allows(text[i:i+1]) {
			break
		}
		matcher.Take(text[i : i+1])
	}
	return matcher.Complete(), nil
}
