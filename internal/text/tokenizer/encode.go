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
	// afterDoubling is within text whose leading space the normalizer has doubled: see keyDoublesSpace.
	afterDoubling
)

// work is the state of tokenizing one text.
type work struct {
	ids []int32
	at  place
	// control says where in the text a control token counts. If it is nil, all do, and so does
	// text that only the normalizer makes one of.
	control func(Span) bool
	// alwaysPrefix puts SentencePiece's leading space wherever llama.cpp does.
	alwaysPrefix bool
	// normalized says that the model gets text which its normalize has returned.
	normalized bool
	words      wordCache
	merger     merger
}

// Encode returns the ids of text, without BOS or EOS. The spelling of a control
// token becomes that token only if parseSpecial is set; a user-defined token's
// always does. Bytes that are not UTF-8 become byte tokens.
func (t *Tokenizer) Encode(text string, parseSpecial bool) ([]int32, error) {
	w := work{ids: []int32{}, control: nowhere}
	if parseSpecial {
		w.control = nil
	}
	return w.result(t.encode(&w, text))
}

func everywhere(Span) bool { return true }
func nowhere(Span) bool    { return false }

// EncodeExcept is Encode with control tokens parsed, but for those that overlap one
// of the plain spans, which must be in order and apart.
func (t *Tokenizer) EncodeExcept(text string, plain []Span) ([]int32, error) {
	w := work{ids: []int32{}, control: func(token Span) bool {
		i := sort.Search(len(plain), func(i int) bool { return plain[i].End > token.Start })
		return i == len(plain) || plain[i].Start >= token.End
	}}
	return w.result(t.encode(&w, text))
}

func (w *work) result(err error) ([]int32, error) {
	if err != nil {
		return nil, err
	}
	return w.ids, nil
}

func (t *Tokenizer) encode(w *work, text string) error {
	control := w.control
	if control == nil {
		control = everywhere
	}
	between := func(rest Span) error {
		for rest.Start < rest.End {
			size := t.nextCut(text[rest.Start:rest.End], window)
			if size > window+MaxRun {
				return errLongRun
			}
			if err := t.encodeWindow(w, text, Span{rest.Start, rest.Start + size}); err != nil {
				return err
			}
			rest.Start += size
		}
		return nil
	}
	return t.partition(&t.added.raw, text, control, between, func(id int32) {
		w.ids, w.at = append(w.ids, id), afterSpecial
	})
}

// encodeWindow appends the ids of a part of text that holds no added token of the first pass.
func (t *Tokenizer) encodeWindow(w *work, text string, part Span) error {
	w.normalized = !t.added.normal.empty()
	if !w.normalized {
		return t.encodePlain(w, text[part.Start:part.End])
	}
	// A space that the normalizer puts first goes before the whole part, and not after each token in it.
	prefix, afterToken := "", afterSpecial
	if t.normalPrefix != "" {
		if w.at != afterText {
			prefix = t.normalPrefix
		}
		w.at, afterToken = afterText, afterText
	}
	if t.doublesSpace && !w.alwaysPrefix {
		if w.at == atStart || w.at == afterSpecial {
			prefix = t.prefixOf(text[part.Start:part.End])
			w.at = afterDoubling
		}
		afterToken = afterDoubling
	}
	control := everywhere
	if w.control != nil {
		control = t.controlsOnceNormalized(text, part, len(prefix), w.control)
	}
	normal := prefix + t.model.normalize(text[part.Start:part.End])
	between := func(rest Span) error { return t.encodePlain(w, normal[rest.Start:rest.End]) }
	return t.partition(&t.added.normal, normal, control, between, func(id int32) {
		w.ids, w.at = append(w.ids, id), afterToken
	})
}

func (t *Tokenizer) encodePlain(w *work, text string) error {
	at := w.at
	w.at = afterText
	return t.model.encode(w, text, at)
}

var errLongRun = fmt.Errorf("the text runs for more than %d MiB without the end of a word: is it a text file?",
	MaxRun>>20)

// nextCut returns the first place from on at which text can be cut, or its length.
func (t *Tokenizer) nextCut(text string, from int) int {
	for at := from; at < len(text); at++ {
		if t.canCut(text, at) {
			return at
		}
	}
	return len(text)
}

// separators are the characters before which a text may be cut.
const separators = " \t\n,.。，、"

// canCut reports whether text[:at] and text[at:] give the ids of text, whatever
// follows it. That holds between a letter or digit and a separator: a split rule ends
// a word there unless its spans say otherwise, none looks back past it, none looks ahead
// from a letter, and NFC neither joins the two nor turns the letter into a mark.
func (t *Tokenizer) canCut(text string, at int) bool {
	after, _ := utf8.DecodeRuneInString(text[at:])
	if after == utf8.RuneError || !strings.ContainsRune(separators, after) {
		return false
	}
	before, size := utf8.DecodeLastRuneInString(text[:at])
	return (unicode.IsLetter(before) || unicode.IsNumber(before)) &&
		norm.NFC.IsNormalString(text[at-size:at]) &&
		!t.added.joined.has(text[at-1], text[at]) &&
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
	e.work.control = nowhere
	if e.ParseControl {
		e.work.control = nil
	}
	err := e.t.encode(&e.work, string(e.pending[:count]))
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
