// Package prompt is a model's side of text: its tokenizer and its chat template
// together.
package prompt

import (
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

// Language turns text into one model's tokens.
type Language struct {
	Tokenizer *tokenizer.Tokenizer
	// Pooling says whether the model predicts, embeds or ranks.
	Pooling arch.Pooling
	// See, if not nil, reads the images of a text. Chunks then grow to hold a conversation with some, up to Longest.
	See     corpus.See
	Longest int
	meta    *gguf.Metadata
}

// Load reads a model's tokenizer, which stops at the end of a turn of the chat template that meta has now.
func Load(meta *gguf.Metadata) (*Language, error) {
	t, err := tokenizer.Load(meta)
	if err != nil {
		return nil, err
	}
	l := &Language{Tokenizer: t, Pooling: arch.PoolingOf(meta), meta: meta}
	if l.Pooling != arch.NoPooling {
		return l, nil
	}
	// Plain text needs no template, so one that fails is reported where it is used.
	if marker, found, _ := l.TurnEnd(); found {
		l.Tokenizer = t.WithStop(marker)
	}
	return l, nil
}

// Template returns the chat template, or nil if the model has none.
func (l *Language) Template() (*chat.Template, error) {
	template, err := chat.Load(l.meta, l.Tokenizer)
	if errors.Is(err, chat.ErrNoTemplate) {
		return nil, nil
	}
	return template, err
}

// Prompt tokenizes text as the start of a sequence: with one BOS, if the model wants it.
// For a model that embeds it is the whole sequence, and gets its EOS too.
func (l *Language) Prompt(text string, parseSpecial bool) ([]int32, error) {
	ids, err := l.Tokenizer.Encode(text, parseSpecial)
	if err != nil {
		return nil, err
	}
	if bos, added := l.Tokenizer.BOS(); added && (len(ids) == 0 || ids[0] != bos) {
		ids = append([]int32{bos}, ids...)
	}
	eos, added := l.Tokenizer.EOS()
	if added && l.Pooling != arch.NoPooling && (len(ids) == 0 || ids[len(ids)-1] != eos) {
		ids = append(ids, eos)
	}
	return ids, nil
}

// Chunks cuts a text into at most limit chunks (0 for all) of the given length.
// Plain text needs no template, so a broken one is only a warning here.
func (l *Language) Chunks(text corpus.Text, length, limit int, progress job.Progress) (*corpus.Reader, error) {
	template, err := l.Template()
	if err != nil {
		progress.Warnf("going on without the chat template: %v", err)
	}
	o := corpus.Options{
		Context: length, MaxChunks: limit, Tokenizer: l.Tokenizer, Template: template, Progress: progress,
		See: l.See, Longest: l.Longest,
	}
	if l.Pooling != arch.NoPooling {
		o.Frame, err = l.frame(length)
		if err != nil {
			return nil, err
		}
	}
	return corpus.Open(text, o)
}

// Fingerprint identifies what the token ids mean. Importance matrices store it, so
// a change to how it is made needs a new prefix.
func (l *Language) Fingerprint() string {
	hash := sha256.New()
	for id := range int32(l.Tokenizer.Size()) {
		piece := l.Tokenizer.Piece(id)
		if l.Tokenizer.IsAdded(id) {
			piece = []byte(l.Tokenizer.Content(id))
		}
		if len(piece) > 0 {
			_, _ = fmt.Fprintf(hash, "%d %d %s\n", id, len(piece), piece) // a hash cannot fail
		}
	}
	return fmt.Sprintf("sha256:%x", hash.Sum(nil))
}
