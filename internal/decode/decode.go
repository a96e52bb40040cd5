// Package decode is the one decoder: all that lies between a request for text and a model's logits. It makes the
// prompt, settles the sampling, holds the constraints, decides when an answer ends, and takes the answer apart into
// reasoning, content and tool calls. The command line, the library, the server and the evaluation all go through
// it, so they give the same answer to the same request.
//
// It runs no model. A Decoder turns a Request into a Plan, and each Sequence of the Plan is fed logits: by the
// server's scheduler, or by Plan.Run from one session.
package decode

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// ChatML is a template for a model that has none.
const ChatML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
	"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

// Decoder is one model's side of decoding. It is safe for concurrent use.
type Decoder struct {
	Language *prompt.Language
	// See makes the soft tokens of a request's images. It must be set before such a request.
	See func(ctx context.Context, files []*picture.File) (*vision.Seen, error)
	// size is the number of logits, which may be more than the tokenizer has tokens.
	size     int
	sampling sample.Settings
	// suppressed are the tokens that the model must never write, such as those that stand for an image.
	suppressed []int32
	// unusable has an error for each of the model's own settings that is out of range.
	unusable []error

	// These are made on first use, since plain text needs no template, and a broken one must not keep it out.
	chat  func() (*chatFormat, error)
	plain func() *vocabulary
}

// chatFormat is what a chat needs beyond plain text.
type chatFormat struct {
	*parse.Format
	template *chat.Template
	// stops end a turn where the model may have no token for that.
	stops      []string
	vocabulary *vocabulary
}

// New reads the tokenizer and the settings of a model with so many logits. The given sampling settings, which are
// those of a command's flags, go before the model's own.
func New(meta *gguf.Metadata, size int, sampling sample.Settings) (*Decoder, error) {
	l, err := prompt.Load(meta)
	if err != nil {
		return nil, err
	}
	recommended, unusable := sample.Recommended(meta)
	d := &Decoder{Language: l, unusable: unusable, size: size, sampling: sampling.Over(recommended)}
	suppressed, _ := meta.Ints("tokenizer.ggml.suppress_tokens")
	d.suppressed = slices.DeleteFunc(slices.Clone(suppressed), func(token int32) bool { return !d.has([]int32{token}) })
	d.chat = sync.OnceValues(d.learnChat)
	d.plain = sync.OnceValue(func() *vocabulary {
		return d.newVocabulary(l.Tokenizer.IsStop, func(int32) bool { return false })
	})
	return d, nil
}

func (d *Decoder) learnChat() (*chatFormat, error) {
	template, err := d.Language.Template()
	if err != nil {
		return nil, err
	}
	if template == nil {
		return nil, chat.ErrNoTemplate
	}
	f := &chatFormat{Format: parse.Learn(template), template: template}
	if template.Source() == ChatML {
		f.stops = []string{"<|im_end|>"}
	}
	f.vocabulary = d.newVocabulary(f.Ends, f.Sees)
	return f, nil
}

// Warn names the general.sampling keys that are out of range, and so are not used.
func (d *Decoder) Warn(progress job.Progress, model string) {
	for _, err := range d.unusable {
		progress.Warnf("a sampling setting of %s is not used: %v", model, err)
	}
}

// Template returns the chat template. For a model that has none, the error is chat.ErrNoTemplate.
func (d *Decoder) Template() (*chat.Template, error) {
	f, err := d.chat()
	if err != nil {
		return nil, err
	}
	return f.template, nil
}

// Sampling returns the settings for a request: its own, then the flags, then the model's general.sampling keys,
// and last the defaults of its protocol.
func (d *Decoder) Sampling(r Request) sample.Settings { return r.Over(d.sampling, r.Defaults) }

// RequestError is a fault of a request, and not of the model.
type RequestError struct {
	// Field is the name that OpenAI's protocol gives to the faulty part.
	Field string
	Err   error
}

func (e *RequestError) Error() string { return e.Err.Error() }

func (e *RequestError) Unwrap() error { return e.Err }

func invalid(field, format string, args ...any) error {
	return &RequestError{field, fmt.Errorf(format, args...)}
}

// TooLongError is the cause in the RequestError for a prompt that does not fit the context.
type TooLongError struct {
	// Tokens is 0 if the prompt was too long to be worth counting.
	Tokens, Context int
}

// Count says how many tokens the prompt has.
func (e *TooLongError) Count() string {
	if e.Tokens == 0 {
		return fmt.Sprint("over ", e.Context)
	}
	return fmt.Sprint(e.Tokens)
}

func (e *TooLongError) Error() string {
	return fmt.Sprintf("the prompt has %s tokens, which leaves no room in a context of %d", e.Count(), e.Context)
}
