package tokenizer

import (
	"fmt"
	"sort"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// MaxRun limits the bytes of text in which no letter or digit is followed by a
// space, tab, line end, comma or full stop. Such a run is tokenized in one piece.
const MaxRun = 16 << 20

// window is the amount of text that is tokenized at a time, where it can be cut.
const window = 32 << 10

// place says what comes before a stretch of text.
type place uint8

const (
	atStart place = iota
	afterSpecial
	afterText
)

// work is the state of tokenizing one text.
type work struct {
	ids []int32
	at  place
	// last is the special token before the next text, when at is afterSpecial.
	last int32
	// alwaysPrefix puts SentencePiece's leading space wherever llama.cpp does.
	alwaysPrefix bool
	words        wordCache
	merger       merger
}

// Encode returns the ids of text, without BOS or EOS. The spelling of a control
// token becomes that token only if parseSpecial is set; a user-defined token's
// always does. Bytes that are not UTF-8 become byte tokens.
func (t *Tokenizer) Encode(text string, parseSpecial bool) ([]int32, error) {
	if parseSpecial {
		return t.EncodeExcept(text, nil)
	}
	w := work{ids: []int32{}}
	return w.result(t.encode(&w, text, nowhere))
}

// EncodeExcept is Encode with control tokens parsed, but for those that overlap one
// of the plain spans, which must be in order and apart.
func (t *Tokenizer) EncodeExcept(text string, plain []Span) ([]int32, error) {
	w := work{ids: []int32{}}
	return w.result(t.encode(&w, text, func(token Span) bool {
		i := sort.Search(len(plain), func(i int) bool { return plain[i].End > token.Start })
		return i == len(plain) || plain[i].Start >= token.End
	}))
}

func (w *work) result(err error) ([]int32, error) {
	if err != nil {
		return nil, err
	}
	return w.ids, nil
}

func (t *Tokenizer) encode(w *work, text string, control func(Span) bool) error {
	for from := 0; from < len(text); {
		span, id := t.nextSpecial(text, from, control)
		between := text[from:span.Start]
		if w.at == afterSpecial && t.specials.stripRight[w.last] {
			between = strings.TrimLeftFunc(between, unicode.IsSpace)
		}
		if t.specials.stripLeft[id] {
			between = strings.TrimRightFunc(between, unicode.IsSpace)
		}
		for between != "" {
			end := t.nextCut(between, window)
			if end > window+MaxRun {
				return errLongRun
			}
			if err := t.model.encode(w, between[:end], w.at); err != nil {
				return err
			}
			between, w.at = between[end:], afterText
		}
		if id != none {
			w.ids, w.at, w.last = append(w.ids, id), afterSpecial, id
		}
		from = span.End
	}
	return nil
}

var errLongRun = fmt.Errorf("the text runs for more than %d MiB without the end of a word: is it a text file?", MaxRun>>20)

// nextCut returns the first place from on at which text can be cut, or its length.
func (t *Tokenizer) nextCut(text string, from int) int {
	for at := from; at < len(text); at++ {
		if t.canCut(text, at) {
			return at
		}
	}
	return len(text)
}

// canCut reports whether text[:at] and text[at:] give the ids of text, whatever
// follows it. That holds between a letter or digit and one of a few separators:
// every split rule ends a word there, none looks back, none looks ahead from a
// letter, and NFC neither joins the two nor turns the letter into a mark.
func (t *Tokenizer) canCut(text string, at int) bool {
	switch after, _ := utf8.DecodeRuneInString(text[at:]); after {
	case ' ', '\t', '\n', ',', '.', '。', '，', '、':
	default:
		return false
	}
	before, size := utf8.DecodeLastRuneInString(text[:at])
	return (unicode.IsLetter(before) || unicode.IsNumber(before)) &&
		norm.NFC.IsNormalString(text[at-size:at]) &&
		!t.specials.pairs.has(text[at-1], text[at]) &&
		!t.model.joins(text[at-1], text[at])
}

// Encoder tokenizes a text that arrives in pieces, in memory that does not grow
// with it. The ids are those of Encode, except that
// a SentencePiece vocabulary gets its leading space wherever llama.cpp puts one, so
// that a text which itself starts with a space falls into the same chunks there.
type Encoder struct {
	// ParseControl turns the spelling of a control token into that token.
	ParseControl bool

	t       *Tokenizer
	work    work
	pending []byte
}

// NewEncoder returns an Encoder at the start of a text.
func (t *Tokenizer) NewEncoder() *Encoder {
	return &Encoder{t: t, work: work{alwaysPrefix: true}}
}

// Push takes more bytes, and appends to ids those that later text cannot change.
func (e *Encoder) Push(ids []int32, text []byte) ([]int32, error) {
	// Older bytes held no cut, unless at a character that was then incomplete.
	from := max(0, len(e.pending)-2*utf8.UTFMax)
	e.pending = append(e.pending, text...)
	tail := string(e.pending[from:])
	for at := len(tail) - 1; at > 0; at-- {
		if e.t.canCut(tail, at) {
			return e.take(ids, from+at)
		}
	}
	if len(e.pending) > MaxRun {
		return ids, errLongRun
	}
	return ids, nil
}

// Flush ends the text and appends its last ids. The Encoder then starts a new text.
func (e *Encoder) Flush(ids []int32) ([]int32, error) {
	ids, err := e.take(ids, len(e.pending))
	e.work.at = atStart
	return ids, err
}

func (e *Encoder) take(ids []int32, count int) ([]int32, error) {
	e.work.ids = ids
	err := e.t.encode(&e.work, string(e.pending[:count]), func(Span) bool { return e.ParseControl })
	e.pending = e.pending[:copy(e.pending, e.pending[count:])]
	ids, e.work.ids = e.work.ids, nil
	return ids, err
}

// wordCache remembers the ids of short words. It is emptied when full.
type wordCache struct {
	spans map[string]Span // into ids
	ids   []int32
}

const (
	maxCachedWords     = 1 << 15
	maxCachedWordBytes = 64
)

// word appends the ids of one word, calling merge for a word not seen lately.
func (w *work) word(word string, merge func(*work, string)) {
	c := &w.words
	if span, ok := c.spans[word]; ok {
		w.ids = append(w.ids, c.ids[span.Start:span.End]...)
		return
	}
	first := len(w.ids)
	merge(w, word)
	if len(word) > maxCachedWordBytes {
		return
	}
	if c.spans == nil || len(c.spans) == maxCachedWords {
		c.spans, c.ids = map[string]Span{}, c.ids[:0]
	}
	start := len(c.ids)
	c.ids = append(c.ids, w.ids[first:]...)
	// The copy lets go of the text around the word.
	c.spans[strings.Clone(word)] = Span{start, len(c.ids)}
}
