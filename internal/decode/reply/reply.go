// Package reply answers a text on a session of its own: with a continuation, the next turn of a chat, an embedding
// or scores. It serves one user, where the server has many. Both leave generation to package decode.
package reply

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// Options says how to generate.
type Options struct {
	// Sampling goes before the model's own settings, and those before llama.cpp's defaults.
	Sampling sample.Settings
	// Raw continues the text as it is, as a model without a chat template always does.
	Raw bool
	// RawReasoning leaves reasoning in the text, with its markers.
	RawReasoning bool
	System       string
	// MaxTokens limits one reply, and Context the whole conversation; 0 means as
	// much as the model was trained on.
	MaxTokens, Context int
	// Stop are texts that end a reply, and are left out of it.
	Stop []string
	// DraftTokens, if not 0, is how many tokens the model's MTP head guesses at a time. That changes no reply.
	DraftTokens int
	// DraftFile, if not "", has that head.
	DraftFile string
	Progress  job.Progress
}

// Reply is one finished turn.
type Reply struct {
	Text      string `json:"text"`
	Reasoning string `json:"reasoning,omitempty"`
	// Tokens are those of both, without the stop token.
	Tokens       []int32 `json:"tokens"`
	PromptTokens int     `json:"prompt_tokens"`
	// FinishReason is "stop" for a stop token or text, and "length" for a limit. With tools it may
	// be "tool_calls", and after ErrStopped it is "interrupted".
	FinishReason string        `json:"finish_reason"`
	Calls        []decode.Call `json:"-"`
	// Usage has the counts, and the PromptTime and OutputTime.
	Usage decode.Usage `json:"-"`
}

// ErrStopped ends a reply without an error if it is the cause of its context's end. The reply keeps what it has.
var ErrStopped = errors.New("the answer was stopped")

const interrupted = "interrupted"

// Piece is the next of a reply. It has at most one of its fields, and neither for a token that is no text yet.
type Piece struct{ Text, Reasoning string }

// Emit is given each piece as it comes. Its error ends the reply.
type Emit func(Piece) error

// Conversation keeps the history of a chat, and the model's cache of it.
type Conversation struct {
	Options
	decoder *decode.Decoder
	session *engine.Session
	// source is the session, or else speculation on it.
	source  decode.Session
	chats   bool
	history []decode.Message
	// images are those of the history, and then those that Attach has for the next turn.
	images   []*picture.File
	attached string
}

// Start loads the model and begins an empty conversation.
func Start(ctx context.Context, m *engine.Model, o Options) (*Conversation, error) {
	decoder, err := decode.New(m.Source.Meta, m.Spec.Vocabulary, sample.Settings{})
	if err != nil {
		return nil, err
	}
	decoder.Warn(o.Progress, m.Source.Name)
	decoder.See = m.See
	c := &Conversation{Options: o, decoder: decoder}
	if !o.Raw {
		_, err := decoder.Template()
		c.chats = err == nil
		if errors.Is(err, chat.ErrNoTemplate) {
			o.Progress.Notef("%s has no chat template, so the text is continued as it is", m.Source.Name)
		} else if err != nil {
			return nil, fmt.Errorf("%w (--raw needs no template)", err)
		}
	}
	if !c.chats && o.System != "" {
		return nil, errors.New("a system prompt needs a chat template: " +
			"leave out --system, and put its text in the prompt")
	}
	c.Context = m.Spec.Context
	if o.Context > 0 {
		c.Context, err = m.ChunkLength(o.Context, o.Progress)
		if err != nil {
			return nil, err
		}
	}
	c.Reset()
	if o.DraftFile != "" {
		err = m.UseDraftFile(ctx, o.DraftFile, job.Settings{})
	} else if o.DraftTokens > 0 {
		err = m.UseDraft()
	}
	if err != nil {
		return nil, err
	}
	c.session, err = m.NewSession(ctx)
	if err != nil {
		return nil, err
	}
	c.session.KeepOnlyWindow()
	c.source = c.session
	if o.DraftTokens > 0 {
		c.source = &engine.Speculation{Session: c.session, Tokens: o.DraftTokens}
	}
	return c, nil
}

// Reset forgets all but the system prompt.
func (c *Conversation) Reset() {
	c.history, c.images, c.attached = nil, nil, ""
	if c.System != "" {
		c.history = []decode.Message{{Role: "system", Content: c.System}}
	}
}

// Close gives up the cache.
func (c *Conversation) Close() { c.session.Clear() }

// Chats reports whether there is a chat template in use.
func (c *Conversation) Chats() bool { return c.chats }

// Language returns the model's tokenizer and template.
func (c *Conversation) Language() *prompt.Language { return c.decoder.Language }

// Attach puts an image before the text of the next turn.
func (c *Conversation) Attach(ctx context.Context, path string) error {
	if !c.chats {
		return errors.New("images need a chat template, and this text is continued as it is: leave out --raw")
	}
	file, err := picture.ReadFile(path)
	if err == nil {
		_, err = c.decoder.See(ctx, []*picture.File{file})
	}
	if err == nil { // a damaged one would fail every later turn
		_, err = file.Decode()
	}
	if err != nil {
		return err
	}
	c.attached += chat.ImageMark(len(c.images))
	c.images = append(c.images, file)
	return nil
}

// Say answers text. Raw texts have no history. After an error the history is as it was, and so
// it is after a stop that came before any text.
func (c *Conversation) Say(ctx context.Context, text string, emit Emit) (Reply, error) {
	if !c.chats {
		return c.Continue(ctx, text, emit)
	}
	messages := append(slices.Clip(c.history), decode.Message{Role: "user", Content: c.attached + text})
	reply, err := c.Ask(ctx, decode.Request{Messages: messages, Images: c.images}, emit)
	if err == nil && (reply.FinishReason != interrupted || reply.Text != "") {
		c.attached = ""
		c.history = append(messages, decode.Message{Role: "assistant", Content: reply.Text, Reasoning: reply.Reasoning})
	}
	return reply, err
}

// Continue goes on from text as it is, apart from the history.
func (c *Conversation) Continue(ctx context.Context, text string, emit Emit) (Reply, error) {
	return c.Ask(ctx, decode.Request{Prompts: []decode.Prompt{{Text: text}}}, emit)
}

// Answer takes the next turn after messages, apart from the history.
func (c *Conversation) Answer(ctx context.Context, messages []decode.Message, emit Emit) (Reply, error) {
	return c.Ask(ctx, decode.Request{Messages: messages}, emit)
}

// Logits returns those of the token after text. They stay valid until the next call.
func (c *Conversation) Logits(ctx context.Context, text string) ([]float32, error) {
	prompt, err := c.decoder.Language.Prompt(text, true)
	if err != nil {
		return nil, err
	} else if len(prompt) > c.Context {
		return nil, fmt.Errorf("the text has %d tokens, and the context holds %d: shorten it", len(prompt), c.Context)
	}
	return c.source.Next(ctx, prompt)
}

// Ask answers a request under the conversation's options, apart from the history.
func (c *Conversation) Ask(ctx context.Context, r decode.Request, emit Emit) (Reply, error) {
	if r.Prompts == nil && !c.chats {
		return Reply{}, fmt.Errorf("%w: give it a text to continue", chat.ErrNoTemplate)
	}
	r.Sampling, r.Defaults = c.Sampling, sample.LlamaDefaults()
	r.MaxTokens, r.Stop, r.RawReasoning, r.ReturnTokens = c.MaxTokens, c.Stop, c.RawReasoning, true
	plan, err := c.decoder.Plan(ctx, r, c.Context)
	if _, tooLong := errors.AsType[*decode.TooLongError](err); tooLong {
		return Reply{}, fmt.Errorf("%w: shorten it or raise --ctx", err)
	}
	if err != nil {
		return Reply{}, err
	}
	tokens := []int32{}
	var joined decode.Joiner // Run returns nothing of an answer that is stopped
	var promptTime time.Duration
	began := time.Now()
	_, err = plan.Run(ctx, c.source, func(e decode.Event) error {
		joined.Add(e)
		if promptTime == 0 {
			promptTime = time.Since(began)
		}
		if e.Finish != "" {
			return nil
		}
		tokens = append(tokens, e.Tokens...)
		return emit(Piece{Text: e.Content, Reasoning: e.Reasoning})
	})
	whole := joined.Answer()
	if err != nil && errors.Is(context.Cause(ctx), ErrStopped) {
		whole.Finish, err = interrupted, nil
		whole.Usage = decode.Usage{Prompt: len(plan.Tokens[0]), Output: len(tokens)}
	}
	whole.Usage.PromptTime, whole.Usage.OutputTime = promptTime, time.Since(began)-promptTime
	return Reply{
		Text: whole.Content, Reasoning: whole.Reasoning, Tokens: tokens, PromptTokens: whole.Usage.Prompt,
		FinishReason: string(whole.Finish), Calls: whole.Calls, Usage: whole.Usage,
	}, err
}
