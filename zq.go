// Package zq runs a language model in the calling process: it generates, chats, calls tools, embeds and ranks.
// The jobs that make and measure models are in the packages convert, imatrix, quantize, eval,
// bench and release, and a server for many clients is in serve.
package zq

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/quant/onload"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// ErrClosed is the error of a call on a Model after Close.
var ErrClosed = errors.New("the model is closed: open it again")

// Options says how to open a model.
type Options struct {
	job.Settings
	// Quantization, if not "", is a named mix such as "Q4_K_M" that a model in floats is
	// rounded to first. The result is kept beside the downloads.
	Quantization string
	// Context is the most tokens of a prompt and its answer; 0 means what the model was trained on.
	Context int
	// KVType is "f32", "f16" or "q8_0"; "" means f16 for a quantized model, and else f32.
	KVType string
	// Truncate makes Embed and Rerank cut a text that is longer than the model reads. Otherwise that is an error.
	Truncate bool
}

// GenerateOptions says how to answer. The zero value of each field turns it off, so the zero
// GenerateOptions takes the likeliest tokens until the model stops or the context is full.
type GenerateOptions struct {
	MaxTokens int
	// The steps of sampling come in llama.cpp's order. RepeatPenalty looks 64 tokens back.
	Temperature, TopP, MinP, RepeatPenalty float64
	TopK                                   int
	// Seed makes sampling repeatable; nil means a random one.
	Seed *uint64
	// Stop are texts that end the answer, and are left out of it.
	Stop []string
	// Schema, if not nil, is a JSON Schema. An answer that is not cut short is then JSON that fits it.
	Schema json.RawMessage
	// Raw makes Generate continue the prompt as it is, without the chat template.
	Raw bool
	// ModelSampling takes each setting that is left at zero from the model's general.sampling keys, and else from
	// llama.cpp's defaults, as "zq run" does.
	ModelSampling bool
	// A model's reasoning is no part of the answer. OnReasoning, if not nil, is given its pieces. RawReasoning
	// leaves it in the answer instead, with its markers.
	OnReasoning  func(piece string) `json:"-"`
	RawReasoning bool
}

// Message is one turn of a chat. Role is "system", "user" or "assistant".
type Message struct{ Role, Content string }

// Model is an open model. It is safe for concurrent use: calls take turns, a piece at a time.
type Model struct {
	turn    chan struct{} // full while a call uses the fields below
	engine  *engine.Model // nil once closed
	options reply.Options
	// language never changes, so it needs no turn.
	language *prompt.Language
	// A model has one of these. idle holds the cache of the last answer, and is nil while that is in use.
	idle       *reply.Conversation
	summarizer *reply.Summarizer
}

// Open loads a GGUF file, a checkpoint folder or a hub id.
func Open(ctx context.Context, name string, o Options) (*Model, error) {
	cache, err := engine.ParseCacheType(o.KVType)
	err = cmp.Or(err, usageerr.NotNegative("the context", o.Context),
		usageerr.NotNegative("the thread count", o.Threads))
	if err != nil {
		return nil, err
	}
	src, err := onload.Open(ctx, name, onload.Recipe{Mix: o.Quantization}, o.Settings)
	if err != nil {
		return nil, err
	}
	m := &Model{turn: make(chan struct{}, 1), options: reply.Options{Context: o.Context, Progress: o.Progress}}
	m.engine, err = engine.New(ctx, src, o.Settings)
	if err != nil {
		_ = src.Close() // it was only read
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	m.engine.UseCache(cache)
	if m.engine.HeadName() == "" {
		options := reply.SummaryOptions{Context: o.Context, Truncate: o.Truncate, Progress: o.Progress}
		m.summarizer, err = reply.NewSummarizer(ctx, m.engine, options)
	} else if o.Truncate {
		err = usageerr.Errorf("%s embeds no texts, so it has no use for the option to truncate them", name)
	} else {
		m.idle, err = reply.Start(ctx, m.engine, m.options)
	}
	m.options.Progress = nil
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	if m.summarizer != nil {
		m.language = m.summarizer.Language
	} else {
		m.language = m.idle.Language()
	}
	return m, nil
}

// Close frees the model, once a piece under way is done. Unfinished answers end with ErrClosed.
func (m *Model) Close() error {
	if m.enter(context.Background()) != nil {
		return nil
	}
	defer m.leave()
	closing := m.engine
	m.engine, m.idle, m.summarizer = nil, nil, nil
	closing.Close()
	return closing.Source.Close()
}

func (m *Model) enter(ctx context.Context) error {
	select {
	case m.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	if m.engine == nil {
		m.leave()
		return ErrClosed
	}
	return nil
}

func (m *Model) leave() { <-m.turn }

// Generate answers a prompt, as a user's turn if the model has a chat template. The pieces are
// whole characters. An error is the last value. Leaving the loop stops the work.
func (m *Model) Generate(ctx context.Context, prompt string, o GenerateOptions) iter.Seq2[string, error] {
	return m.pieces(ctx, o, func(c *reply.Conversation) (decode.Request, error) {
		if o.Raw || !c.Chats() {
			return decode.Request{Prompts: []decode.Prompt{{Text: prompt}}}, nil
		}
		return decode.Request{Messages: []decode.Message{{Role: "user", Content: prompt}}}, nil
	})
}

// Chat is Generate for the assistant's turn after some messages. Pass all of them each time:
// only what follows the part shared with the last call is computed. Complete also takes tools.
func (m *Model) Chat(ctx context.Context, messages []Message, o GenerateOptions) iter.Seq2[string, error] {
	var turns []decode.Message
	for _, message := range messages {
		turns = append(turns, decode.Message{Role: message.Role, Content: message.Content})
	}
	return m.pieces(ctx, o, func(*reply.Conversation) (r decode.Request, err error) {
		if len(turns) == 0 || o.Raw {
			return r, usageerr.Errorf("a chat takes at least one message, and cannot be raw")
		}
		for i, turn := range turns {
			if !slices.Contains([]string{"system", "user", "assistant"}, turn.Role) {
				return r, usageerr.Errorf("message %d has the role %q: give system, user or assistant", i+1, turn.Role)
			}
		}
		return decode.Request{Messages: turns}, nil
	})
}

// question returns a request's prompt or messages, which may depend on whether the model chats.
type question func(*reply.Conversation) (decode.Request, error)

var errLeft = errors.New("the caller left the loop")

func (m *Model) pieces(ctx context.Context, o GenerateOptions, ask question) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		if _, err := m.answer(ctx, o, ask, yield); err != nil && !errors.Is(err, errLeft) {
			yield("", err)
		}
	}
}

func (m *Model) answer(
	ctx context.Context, o GenerateOptions, ask question, yield func(string, error) bool,
) (whole reply.Reply, err error) {
	sampling := sample.Plain{
		Temperature: o.Temperature, TopK: o.TopK, TopP: o.TopP, MinP: o.MinP, RepeatPenalty: o.RepeatPenalty,
		Seed: o.Seed, ModelSampling: o.ModelSampling,
	}.Settings()
	err = cmp.Or(usageerr.Mark(sampling.Check()), usageerr.NotNegative("the limit of tokens", o.MaxTokens))
	if err != nil {
		return whole, err
	}
	if err := m.enter(ctx); err != nil {
		return whole, err
	}
	defer m.leave()
	if m.summarizer != nil {
		return whole, fmt.Errorf("%s embeds or ranks texts, and generates none: use a language model",
			m.engine.Source.Name)
	}
	c := m.idle
	m.idle = nil
	if c == nil {
		c, err = reply.Start(ctx, m.engine, m.options)
		if err != nil {
			return whole, err
		}
	}
	defer m.keep(c)
	request, err := ask(c)
	if err == nil && o.Schema != nil {
		request.ConstraintField = "the schema"
		request.Schema, err = parseSchema(request.ConstraintField, o.Schema)
	}
	if err != nil {
		return whole, err
	}
	c.Sampling, c.MaxTokens, c.Stop, c.RawReasoning = sampling, o.MaxTokens, o.Stop, o.RawReasoning
	return c.Ask(ctx, request, func(piece reply.Piece) error {
		wanted := m.aside(func() bool {
			if piece.Reasoning != "" && o.OnReasoning != nil {
				o.OnReasoning(piece.Reasoning)
			}
			return piece.Text == "" || yield(piece.Text, nil)
		})
		if !wanted {
			return errLeft
		} else if m.engine == nil {
			return ErrClosed
		}
		return ctx.Err()
	})
}

// aside releases the model while the caller's code runs, since that code may itself use the model.
func (m *Model) aside(code func() bool) bool {
	m.leave()
	defer func() { m.turn <- struct{}{} }()
	return code()
}

func (m *Model) keep(c *reply.Conversation) {
	if m.engine == nil {
		return
	} else if m.idle != nil {
		m.idle.Close()
	}
	m.idle = c
}
