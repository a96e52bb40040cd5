// Package chat turns a conversation into a model's prompt, through the Jinja
// template in its metadata, as transformers' apply_chat_template does.
package chat

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/jinja"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

const (
	keyTemplate     = "tokenizer.chat_template"
	keyToolTemplate = keyTemplate + ".tool_use"
)

// ErrNoTemplate is Load's error for a model without a chat template.
var ErrNoTemplate = errors.New("the model has no chat template")

// ErrRunaway is wrapped by the error for a template that was stopped because it ran too long.
var ErrRunaway = jinja.ErrRunaway

// ErrTooLong is the error for a prompt that is far past its MaxTokens.
var ErrTooLong = errors.New("the prompt is too long")

// Template is a model's chat template. It is safe for concurrent use.
type Template struct {
	tokenizer *tokenizer.Tokenizer
	source    string
	program   *jinja.Program
	// withTools, if not nil, gives the template for requests with tools.
	withTools func() (*jinja.Program, error)
}

// Request is a conversation to render. Values of type any are of the kinds that
// pyjson.Parse returns, so that objects keep their order.
type Request struct {
	Messages []Message
	// Images, if not nil, are those whose marks the messages have.
	Images *Images
	// Tools holds the JSON schemas of the tools on offer; nil means none.
	Tools []any
	// AddGenerationPrompt ends the prompt with the opening of the assistant's turn.
	AddGenerationPrompt bool
	// Variables are further values for the template, such as enable_thinking.
	Variables pyjson.Object
	// Now is the time that strftime_now tells; the zero value means the present.
	Now time.Time
	// PlainContent makes Tokens keep spellings of control tokens within messages and
	// tools as text, so that what a user types cannot end a turn or start another.
	PlainContent bool
	// Rewrite, if not nil, has the last word on the rendered text.
	Rewrite func(string) string
	// Tail follows the rendered text, and counts as the content of a message.
	Tail string
	// MaxTokens, if not 0, lets a prompt with more be refused before it is tokenized.
	MaxTokens int
}

// Load compiles the chat template in a model's metadata.
func Load(meta *gguf.Metadata, tok *tokenizer.Tokenizer) (*Template, error) {
	source, _ := meta.String(keyTemplate)
	if strings.TrimSpace(source) == "" {
		return nil, ErrNoTemplate
	}
	program, err := compile(keyTemplate, source)
	if err != nil {
		return nil, err
	}
	t := &Template{tokenizer: tok, source: source, program: program}
	if source, ok := meta.String(keyToolTemplate); ok {
		t.source += source
		t.withTools = sync.OnceValues(func() (*jinja.Program, error) { return compile(keyToolTemplate, source) })
	}
	return t, nil
}

func compile(key, source string) (*jinja.Program, error) {
	program, err := jinja.Compile(source)
	if err != nil {
		return nil, fmt.Errorf("the chat template (%s) cannot be read: %w", key, err)
	}
	return program, nil
}

// Source returns the Jinja of the template, and of any for tools.
func (t *Template) Source() string { return t.source }

// Tokenizer returns the model's tokenizer.
func (t *Template) Tokenizer() *tokenizer.Tokenizer { return t.tokenizer }

// Render returns the prompt as text.
func (t *Template) Render(request Request) (string, error) {
	return t.render(request, messageValues(request.Messages))
}

func (t *Template) render(request Request, messages []any) (string, error) {
	if len(messages) == 0 {
		return "", errors.New("the conversation has no messages")
	}
	program := t.program
	var tools any
	if request.Tools != nil {
		tools = request.Tools
		if t.withTools != nil {
			var err error
			program, err = t.withTools()
			if err != nil {
				return "", err
			}
		}
	}
	variables := pyjson.Object{
		{Key: "messages"}, {Key: "tools", Value: tools}, {Key: "documents"},
		{Key: "add_generation_prompt", Value: request.AddGenerationPrompt},
	}
	for _, role := range []string{"bos", "eos", "unk", "pad", "sep", "mask"} {
		if id, ok := t.tokenizer.Role(role); ok {
			variables = append(variables, pyjson.Member{Key: role + "_token", Value: string(t.tokenizer.Piece(id))})
		}
	}
	if request.Now.IsZero() {
		request.Now = time.Now()
	}
	run := func(messages []any) (string, error) {
		variables[0].Value = messages
		return program.Run(append(variables, request.Variables...), request.Now)
	}
	var text string
	var err error
	if request.Images == nil {
		text, err = run(messages)
	} else {
		text, err = request.Images.render(messages, run)
	}
	if err != nil {
		return "", fmt.Errorf("the chat template failed: %w", err)
	}
	if request.Rewrite != nil {
		text = request.Rewrite(text)
	}
	return text + request.Tail, nil
}

// Tokens returns the prompt as ids. Where the model expects BOS they start with
// exactly one, whether or not the template prints it.
func (t *Template) Tokens(request Request) ([]int32, error) {
	_, ids, err := t.Prompt(request)
	return ids, err
}

// Prompt returns what Render and Tokens do. Its text has one token for each run of an image's soft tokens.
func (t *Template) Prompt(request Request) (text string, ids []int32, err error) {
	if request.Now.IsZero() {
		request.Now = time.Now()
	}
	text, err = t.Render(request)
	if err != nil {
		return "", nil, err
	}
	if request.MaxTokens > 0 && t.tokenizer.Exceeds(text, request.MaxTokens) {
		return "", nil, ErrTooLong
	}
	var plain []tokenizer.Span
	if request.PlainContent {
		plain, err = t.findPlain(request, text)
		if err != nil {
			return "", nil, err
		}
	}
	if request.Images == nil {
		ids, err = t.tokenizer.EncodeExcept(text, plain)
	} else {
		ids, err = request.Images.encode(t.tokenizer, text, plain)
		text = imageMark.ReplaceAllLiteralString(text, request.Images.Token)
	}
	if err != nil {
		return "", nil, err
	}
	if bos, added := t.tokenizer.BOS(); added && (len(ids) == 0 || ids[0] != bos) {
		ids = append([]int32{bos}, ids...)
	}
	return text, ids, nil
}
