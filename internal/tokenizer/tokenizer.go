// Package tokenizer turns text into token ids and back, from the tokenizer.* keys
// of a GGUF file, and makes those keys from a checkpoint folder. It imports gguf,
// job, llamacpp and pyjson.
package tokenizer

import (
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
	model          model
	specials       specials
	roles          map[string]int32 // by the names in roleKeys
	stops          []int32          // sorted
	addBOS, addEOS bool
}

// model is one kind of vocabulary. It sees only the text between special tokens.
type model interface {
	// encode appends the ids of text to w.ids.
	encode(w *work, text string, at place) error
	// piece returns the bytes that an ordinary token stands for.
	piece(token string) []byte
	// joins reports whether a token may span two adjacent bytes of text. It is asked
	// only about the places that canCut lets through.
	joins(before, after byte) bool
}

// models holds the loader of each value of keyModel.
var models = map[string]func(*gguf.Metadata, *Tokenizer) (model, error){
	modelByteLevel:     loadByteLevel,
	modelSentencePiece: loadSentencePiece,
	modelWordPiece:     loadWordPiece,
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
			return borrow(meta, t, fmt.Errorf("%s is %q: zq tokenizes only with byte-level BPE (%q), SentencePiece (%q) and WordPiece (%q)", keyModel, name, modelByteLevel, modelSentencePiece, modelWordPiece))
		}
	}
	t := &Tokenizer{roles: map[string]int32{}}
	if err := t.loadTokens(meta); err != nil {
		return nil, err
	}
	for _, entry := range roleKeys {
		if id, ok := meta.Int(entry.key); ok && id >= 0 && id < len(t.tokens) {
			t.roles[entry.role] = int32(id)
		}
	}
	var err error
	if t.model, err = load(meta, t); err != nil {
		return nil, err
	}
	t.addBOS, t.addEOS = boolOr(meta, keyAddBOS, t.addBOS), t.addEOS || boolOr(meta, keyAddEOS, false)
	t.loadStops(meta)
	t.specials = newSpecials(meta, t.tokens, t.types)
	return t, nil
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
	return nil
}

func (t *Tokenizer) loadStops(meta *gguf.Metadata) {
	listed, _ := meta.Ints(keyStops)
	t.stops = append(t.stops, listed...)
	if id, ok := t.roles["eos"]; ok {
		t.stops = append(t.stops, id)
	}
	for _, key := range []string{keyEOT, keyEOM} {
		if id, ok := meta.Int(key); ok && id < len(t.tokens) {
			t.stops = append(t.stops, int32(id))
		}
	}
	for id, token := range t.tokens {
		if stopNames[token] {
			// Some converters leave these unmarked.
			t.types[id] = typeControl
			t.stops = append(t.stops, int32(id))
		}
	}
	t.stops = slices.DeleteFunc(t.stops, func(id int32) bool { return !t.has(id) })
	slices.Sort(t.stops)
	t.stops = slices.Compact(t.stops)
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

// Role returns the id of the "bos", "eos", "unk", "pad", "sep" or "mask" token,
// or -1 and false.
func (t *Tokenizer) Role(name string) (int32, bool) {
	if id, ok := t.roles[name]; ok {
		return id, true
	}
	return none, false
}

// IsStop reports whether a token ends generation.
func (t *Tokenizer) IsStop(id int32) bool {
	_, found := slices.BinarySearch(t.stops, id)
	return found
}

// IsControl reports whether a token is a marker, which plain text never encodes to.
func (t *Tokenizer) IsControl(id int32) bool { return t.has(id) && t.types[id] == typeControl }

// IsAdded reports whether a token is matched whole, before the text around it is split.
func (t *Tokenizer) IsAdded(id int32) bool {
	return t.IsControl(id) || t.has(id) && t.types[id] == typeUserDefined
}

// SameVocabulary returns an error that names the first difference in what the ids
// of a and b mean. Unused tokens may be spelled differently.
func SameVocabulary(a, b *Tokenizer) error {
	if a.Size() != b.Size() {
		return fmt.Errorf("the vocabularies differ: one has %d tokens and the other %d", a.Size(), b.Size())
	}
	for id := range a.tokens {
		if a.tokens[id] != b.tokens[id] && (a.types[id] != typeUnused || b.types[id] != typeUnused) {
			return fmt.Errorf("the vocabularies differ: token %d is %q in one and %q in the other", id, a.tokens[id], b.tokens[id])
		}
	}
	return nil
}
