// Package reply answers a text: with a continuation, the next turn of a chat, an embedding
// or scores. It imports engine, language, answer, chat and sample.
package reply

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/sample"
	"github.com/zenlm/zq/job"
)

// Options says how to generate.
type Options struct {
	// Sampling goes before the model's own settings, and Defaults after them.
	Sampling, Defaults sample.Settings
	// Raw continues the text as it is, as a model without a chat template always does.
	Raw    bool
	System string
	// MaxTokens limits one reply, and Context the whole conversation; 0 means as
	// much as the model was trained on.
	MaxTokens, Context int
	// Stop are texts that end a reply, and are left out of it.
	Stop     []string
	Progress job.Progress
}

// Reply is one finished turn.
type Reply struct {
	Text         string  `json:"text"`
	Tokens       []int32 `json:"tokens"`
	PromptTokens int     `json:"prompt_tokens"`
	// FinishReason is "stop" for a stop token or text, and "length" for a limit.
	FinishReason string `json:"finish_reason"`
}

// Conversation keeps the history of a chat, and the model's cache of it.
type Conversation struct {
	Options
	language    *language.Language
	template    *chat.Template // nil when raw
	session     *engine.Session
	history     []chat.Message
	recommended sample.Settings
	size        int
}

// Start loads the model and begins an empty conversation.
func Start(ctx context.Context, m *engine.Model, o Options) (*Conversation, error) {
	c := &Conversation{Options: o, size: m.Spec.Vocabulary}
	c.recommended, _ = sample.Recommended(m.Source.Meta)
	var err error
	if c.language, err = language.Load(m.Source.Meta); err != nil {
		return nil, err
	}
	if !o.Raw {
		if c.template, err = c.language.Template(); err != nil {
			return nil, fmt.Errorf("%w (--raw needs no template)", err)
		}
		if c.template == nil {
			o.Progress.Notef("%s has no chat template, so the text is continued as it is", m.Source.Name)
		}
	}
	if c.template == nil && o.System != "" {
		return nil, fmt.Errorf("a system prompt needs a chat template: leave out --system, and put its text in the prompt")
	}
	if c.Context = m.Spec.Context; o.Context > 0 {
		if c.Context, err = m.ChunkLength(o.Context, o.Progress); err != nil {
			return nil, err
		}
	}
	c.Reset()
	c.session, err = m.NewSession(ctx)
	return c, err
}

// Reset forgets all but the system prompt.
func (c *Conversation) Reset() {
	c.history = nil
	if c.System != "" {
		c.history = []chat.Message{{Role: "system", Content: c.System}}
	}
}

// Close gives up the cache.
func (c *Conversation) Close() { c.session.Clear() }

// Chats reports whether there is a chat template in use.
func (c *Conversation) Chats() bool { return c.template != nil }

// Say answers text, and gives each piece of the answer to emit as it comes. Raw
// texts have no history. After an error the history is as it was.
func (c *Conversation) Say(ctx context.Context, text string, emit func(piece string) error) (Reply, error) {
	if !c.Chats() {
		return c.Continue(ctx, text, emit)
	}
	messages := append(slices.Clip(c.history), chat.Message{Role: "user", Content: text})
	reply, err := c.Answer(ctx, messages, emit)
	if err == nil {
		c.history = append(messages, chat.Message{Role: "assistant", Content: reply.Text})
	}
	return reply, err
}

// Continue goes on from text as it is, apart from the history.
func (c *Conversation) Continue(ctx context.Context, text string, emit func(piece string) error) (Reply, error) {
	prompt, err := c.language.Prompt(text, true)
	if err != nil {
		return Reply{}, err
	}
	return c.generate(ctx, prompt, false, emit)
}

// Answer takes the next turn after messages, apart from the history.
func (c *Conversation) Answer(ctx context.Context, messages []chat.Message, emit func(piece string) error) (Reply, error) {
	if !c.Chats() {
		return Reply{}, fmt.Errorf("%w: give it a text to continue", chat.ErrNoTemplate)
	}
	prompt, err := c.template.Tokens(chat.Request{Messages: messages, AddGenerationPrompt: true, PlainContent: true})
	if err != nil {
		return Reply{}, err
	}
	return c.generate(ctx, prompt, true, emit)
}

// Logits returns those of the token after text. They stay valid until the next call.
func (c *Conversation) Logits(ctx context.Context, text string) ([]float32, error) {
	prompt, err := c.language.Prompt(text, true)
	if err != nil {
		return nil, err
	} else if len(prompt) > c.Context {
		return nil, fmt.Errorf("the text has %d tokens, and the context holds %d: shorten it", len(prompt), c.Context)
	}
	return c.session.Next(ctx, prompt)
}

func (c *Conversation) generate(ctx context.Context, sequence []int32, isTurn bool, emit func(string) error) (Reply, error) {
	reply := Reply{Tokens: []int32{}, PromptTokens: len(sequence), FinishReason: "length"}
	room := c.Context - len(sequence)
	if room <= 0 {
		return reply, fmt.Errorf("the prompt has %d tokens, which leaves no room in a context of %d: shorten it or raise --ctx", len(sequence), c.Context)
	}
	if c.MaxTokens > 0 {
		room = min(room, c.MaxTokens)
	}
	chain, err := sample.NewChain(c.Sampling.Over(c.recommended, c.Defaults), c.language.Tokenizer, c.size)
	if err != nil {
		return reply, err
	}
	sampler := chain.NewSampler(0)
	var text strings.Builder
	write := func(parts []answer.Part) error {
		for _, part := range parts {
			if text.Len() == 0 && isTurn { // SentencePiece starts an answer with a space
				part.Content = strings.TrimLeft(part.Content, " ")
			}
			text.WriteString(part.Content)
			if err := emit(part.Content); err != nil {
				return err
			}
		}
		return nil
	}
	parser := answer.NewParser(c.Stop)
	stream := c.language.Tokenizer.NewStream()
	for len(reply.Tokens) < room && parser.Stopped == "" {
		logits, err := c.session.Next(ctx, sequence)
		if err != nil {
			return reply, err
		}
		token, err := sampler.Draw(logits, sequence)
		if err != nil {
			return reply, err
		}
		sampler.Accept(token)
		if c.language.Tokenizer.IsStop(token) {
			reply.FinishReason = "stop"
			break
		}
		sequence, reply.Tokens = append(sequence, token), append(reply.Tokens, token)
		if c.language.Tokenizer.IsControl(token) { // a marker, not text
			continue
		}
		if err := write(parser.Push(stream.Push(token))); err != nil {
			return reply, err
		}
	}
	err = write(append(parser.Push(stream.Flush()), parser.End()...))
	if reply.Text = text.String(); parser.Stopped != "" {
		reply.FinishReason = "stop"
	}
	return reply, err
}
