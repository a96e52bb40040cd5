package kld

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

const (
	// MinContext is the shortest chunk in which a token is scored.
	MinContext = 3
	// chatContext is the length at which a conversation is cut, unless another is asked for.
	chatContext = 4096
)

// ErrImagesInChunks is wrapped by the error for a text with images that is to be cut into chunks.
var ErrImagesInChunks = errors.New("only answers about images are scored, and not chunks: " +
	"give a text of conversations alone, without --chunk-chats")

// Sample is a chunk or a conversation.
type Sample struct {
	Tokens []int32
	// Scored are the positions whose next token is predicted, in order. There is at least one.
	Scored    []int32
	uncounted int // of those, at the start
}

// secondHalf is llama-perplexity's protocol.
func secondHalf(tokens []int32) Sample {
	return Sample{Tokens: tokens, Scored: between(len(tokens)/2, len(tokens)-1)}
}

func between(first, end int) (positions []int32) {
	for position := first; position < end; position++ {
		positions = append(positions, int32(position))
	}
	return positions
}

func (s Sample) everywhere() Sample {
	return Sample{s.Tokens, append(between(0, int(s.Scored[0])), s.Scored...), int(s.Scored[0])}
}

// Samples is one text's, to be read once.
type Samples struct {
	Name           string
	Count, Context int
	// Chats says that each is a conversation, of which the assistant's turns are scored.
	Chats bool

	// reader and release, which frees what is kept of a pipe, may be nil.
	reader  *corpus.Reader
	release func()
	held    []Sample
	see     corpus.See // holds the images
}

// Reading says how to cut a text up.
type Reading struct {
	// Context and MaxChunks are 0 for the default length, and for all.
	Context, MaxChunks int
	// ChunkChats treats conversations as any other text.
	ChunkChats bool
	// See, if not nil, reads the images that conversations name.
	See      corpus.See
	Progress job.Progress
}

// Open tokenizes a text for a model.
func Open(m *engine.Model, text corpus.Text, o Reading) (*Samples, error) {
	lang, err := prompt.Load(m.Source.Meta)
	if err != nil {
		return nil, err
	}
	s := &Samples{Name: text.Name(), see: o.See}
	s.Context, err = m.ChunkLength(o.Context, o.Progress)
	if err != nil {
		return nil, err
	}
	if s.Context < MinContext {
		return nil, fmt.Errorf("a context of %d tokens leaves none to score: use --ctx %d or more",
			s.Context, MinContext)
	}
	// A pipe is read once to see whether it holds conversations, and then again.
	text, s.release, err = text.Literal().Keep()
	if err != nil {
		return nil, err
	}
	if err := s.read(m, lang, text, o); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Samples) read(m *engine.Model, lang *prompt.Language, text corpus.Text, o Reading) error {
	template, _ := lang.Template() // Chunks warns of a broken one
	if template != nil && !o.ChunkChats && m.HeadName() != "" {
		options := corpus.ChatOptions{
			Limit: o.MaxChunks, Tokenizer: lang.Tokenizer, Template: template, See: o.See, Progress: o.Progress,
		}
		conversations, err := corpus.Conversations(text, options)
		if err == nil {
			s.Chats = true
			if o.Context == 0 {
				s.Context = min(chatContext, m.Spec.Context)
			}
			return s.addChats(conversations, template, lang.Tokenizer)
		}
		if !errors.Is(err, corpus.ErrNotChats) {
			return err
		}
	}
	if o.See != nil {
		lang.See = func([]*picture.File) (*chat.Images, error) { return nil, ErrImagesInChunks }
	}
	reader, err := lang.Chunks(text, s.Context, o.MaxChunks, o.Progress)
	if err != nil {
		return err
	}
	s.reader, s.Count = reader, reader.Chunks()
	return nil
}

func (s *Samples) addChats(conversations []chat.Request, template *chat.Template, t *tokenizer.Tokenizer) error {
	format := parse.Learn(template)
	for row, conversation := range conversations {
		whole := parse.RequestOf(conversation)
		for i, message := range whole.Messages {
			if message.Role != "assistant" || i == 0 {
				continue
			}
			before, after := whole, whole
			before.Messages, after.Messages, after.NoOpening = whole.Messages[:i], whole.Messages[:i+1], true
			prompt, promptErr := format.Render(before)
			answered, err := format.Render(after)
			err = cmp.Or(promptErr, err)
			if err != nil {
				return fmt.Errorf("%s: conversation %d: %w", s.Name, row+1, err)
			}
			s.addTurn(prompt.Tokens, answered.Tokens, t)
		}
	}
	s.Count = len(s.held)
	if s.Count == 0 {
		return fmt.Errorf("%s has no turn of the assistant within %d tokens: "+
			"give other conversations, or a larger --ctx", s.Name, s.Context)
	}
	return nil
}

// addTurn scores what tokens has past the prompt, up to its last stop token. The turn goes on
// the last sample, unless the template has rewritten the earlier ones.
func (s *Samples) addTurn(prompt, tokens []int32, t *tokenizer.Tokenizer) {
	first, end := max(1, shared(prompt, tokens)), len(tokens)
	for last := end - 1; last >= first; last-- {
		if t.IsStop(tokens[last]) {
			end = last + 1
			break
		}
	}
	own := Sample{Tokens: tokens[:min(end, s.Context)], Scored: between(first-1, min(end, s.Context)-1)}
	if last := len(s.held) - 1; own.Scored == nil {
		return
	} else if last >= 0 && len(s.held[last].Tokens) <= first &&
		shared(s.held[last].Tokens, own.Tokens) == len(s.held[last].Tokens) {
		own.Scored, s.held = slices.Concat(s.held[last].Scored, own.Scored), s.held[:last]
	}
	s.held = append(s.held, own)
}

func shared(a, b []int32) (count int) {
	for count < min(len(a), len(b)) && a[count] == b[count] {
		count++
	}
	return count
}

// Peek returns the next samples, up to a count, and leaves them to be read.
func (s *Samples) Peek(count int) ([]Sample, error) {
	if missing := count - len(s.held); missing > 0 && s.reader != nil {
		chunks, err := s.reader.Next(missing)
		if err != nil {
			return nil, err
		}
		for _, tokens := range chunks {
			s.held = append(s.held, secondHalf(tokens))
		}
	}
	return s.held[:min(count, len(s.held))], nil
}

func (s *Samples) next() ([]Sample, error) {
	length := s.Context
	if s.Chats {
		length = min(length, 512)
	}
	group, err := s.Peek(engine.SweepChunks(length))
	s.held = s.held[len(group):]
	return slices.Clone(group), err
}

// Close releases the text's file.
func (s *Samples) Close() {
	if s.reader != nil {
		_ = s.reader.Close() // it was only read
	}
	if s.release != nil {
		s.release()
	}
}
