// Package tokenizer turns text into token ids and back, from the tokenizer.* keys
// of a GGUF file, and makes those keys from a checkpoint folder.
package tokenizer

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
)

// MaxTokens limits the size of a vocabulary.
const MaxTokens = 1 << 22

// none stands for an absent token.
const none int32 = -1

// Tokenizer is a vocabulary with its rules. It is safe for concurrent use.
type Tokenizer struct {
	tokens         []string // as the file spells them
	types          []int32
	flags          tokenFlags
	model          model
	added          *added
	roles          map[string]int32 // by the names in roleKeys and infillRoles
	stops          []int32          // sorted
	addBOS, addEOS bool
	addSeparator   bool
	// leadingSpace says that the model puts a space before a text.
	leadingSpace bool
	// normalPrefix is that space if the normalizer puts it there, and so before normalized added tokens too.
	normalPrefix string
	// doublesSpace is the value of keyDoublesSpace. There is then no normalPrefix.
	doublesSpace bool
}

// model is one kind of vocabulary. It sees only the text between added tokens.
type model interface {
	// normalize returns the text in which normalized added tokens are looked for. encode takes either form.
	normalize(text string) string
	// encode appends the ids of text to w.ids.
	encode(w *work, text string, at place) error
	// piece returns the bytes that an ordinary token stands for.
	piece(token string) []byte
	// addedPiece is piece for a user-defined token.
	addedPiece(token string) []byte
	// joins reports whether a token may span two adjacent bytes of text. It is asked
	// only about the places that canCut lets through.
	joins(before, after byte) bool
}

// models holds the loader of each value of keyModel.
var models = map[string]func(*gguf.Metadata, *Tokenizer) (model, error){
	modelByteLevel:     loadBPE,
	modelGemma4:        loadBPE,
	modelWhitespace:    loadBPE,
	modelSentencePiece: loadSentencePiece,
	modelWordPiece:     loadWordPiece,
	modelUnigram:       loadUnigram,
}

// Load builds the tokenizer that a model's metadata describes.
func Load(meta *gguf.Metadata) (*Tokenizer, error) {
	name, ok := meta.String(keyModel)
	if !ok {
		return nil, fmt.Errorf("the model has no tokenizer: %s is missing", keyModel)
	}
	load := models[name]
	if load == nil {
		load = func(meta *gguf.Metadata, t *Tokenizer) (model, error) {
			return borrow(meta, t, fmt.Errorf("%s is %q: "+
				"zq tokenizes only with BPE (%q), SentencePiece (%q), Unigram (%q) and WordPiece (%q)",
				keyModel, name, modelByteLevel, modelSentencePiece, modelUnigram, modelWordPiece))
		}
	}
	t := &Tokenizer{roles: map[string]int32{}, flags: readFlags(meta)}
	if err := t.loadTokens(meta); err != nil {
		return nil, err
	}
	for _, entry := range roleKeys {
		if id := t.idOf(meta, entry.key); id != none {
			t.roles[entry.role] = id
		}
	}
	var err error
	t.model, err = load(meta, t)
	if err != nil {
		return nil, err
	}
	t.addBOS = boolOr(meta, keyAddBOS, t.addBOS)
	if m, ok := t.model.(*characterLevel); ok && m.rule == ruleNamed(ruleGemma4) {
		t.addBOS = true // as in llama.cpp, because early files say otherwise by mistake
	}
	t.addEOS = t.addEOS || boolOr(meta, keyAddEOS, false)
	// In a WordPiece file the key means the one separator that is also the EOS.
	t.addSeparator = name != modelWordPiece && boolOr(meta, keyAddSeparator, false)
	t.loadStops(meta)
	t.loadAdded(meta)
	return t, nil
}

// idOf returns the token that a key names, or none.
func (t *Tokenizer) idOf(meta *gguf.Metadata, key string) int32 {
	if id, ok := meta.Int(key); ok && id >= 0 && id < len(t.tokens) {
		return int32(id)
	}
	return none
}

func (t *Tokenizer) loadTokens(meta *gguf.Metadata) error {
	t.tokens, _ = meta.Strings(keyTokens)
	if len(t.tokens) == 0 || len(t.tokens) > MaxTokens {
		return fmt.Errorf("%s must list 1 to %d strings, and has %d", keyTokens, MaxTokens, len(t.tokens))
	}
	if _, present := meta.Get(keyTypes); !present {
		t.types = slices.Repeat([]int32{typeNormal}, len(t.tokens))
		return nil
	}
	types, _ := meta.Ints(keyTypes)
	if len(types) < len(t.tokens) {
		return fmt.Errorf("%s has %d integers for %d tokens", keyTypes, len(types), len(t.tokens))
	}
	t.types = slices.Clone(types[:len(t.tokens)])
	for id := range t.flags {
		if t.has(id) && t.flags.has(id, alsoControl) {
			t.types[id] = typeControl
		}
	}
	return nil
}

func (t *Tokenizer) has(id int32) bool { return id >= 0 && int(id) < len(t.tokens) }

// Size returns the number of tokens.
func (t *Tokenizer) Size() int { return len(t.tokens) }

// BOS returns the id that begins a sequence, or -1, and whether the model expects
// it before every text.
func (t *Tokenizer) BOS() (id int32, added bool) {
	id, ok := t.Role("bos")
	return id, ok && t.addBOS
}

// EOS is BOS for the id that ends a text which is embedded or ranked.
func (t *Tokenizer) EOS() (id int32, added bool) {
	id, ok := t.Role("eos")
	return id, ok && t.addEOS
}

// Separator is BOS for the id that follows the EOS of a ranker's query, as in RoBERTa.
func (t *Tokenizer) Separator() (id int32, added bool) {
	id, ok := t.Role("sep")
	return id, ok && t.addSeparator
}

// Role returns the id of the "bos", "eos", "unk", "pad", "sep" or "mask" token, or of "fim_pre",
// "fim_suf", "fim_mid", "fim_pad", "fim_rep" or "fim_sep" for filling in the middle, or -1 and false.
func (t *Tokenizer) Role(name string) (int32, bool) {
	if id, ok := t.roles[name]; ok {
		return id, true
	}
	return none, false
}

// SameVocabulary returns an error that names the first difference in what the ids
// of a and b mean. Converters may spell the same text in different ways.
func SameVocabulary(a, b *Tokenizer) error {
	if a.Size() != b.Size() {
		return fmt.Errorf("the vocabularies differ: one has %d tokens and the other %d", a.Size(), b.Size())
	}
	for id := range int32(a.Size()) {
		if a.tokens[id] != b.tokens[id] && !bytes.Equal(a.Piece(id), b.Piece(id)) {
			return fmt.Errorf("the vocabularies differ: token %d is %q in one and %q in the other",
				id, a.tokens[id], b.tokens[id])
		}
	}
	return nil
}
