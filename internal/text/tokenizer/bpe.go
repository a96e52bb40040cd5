package tokenizer

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dlclark/regexp2/v2"
	"golang.org/x/text/unicode/norm"

	"github.com/zenlm/zq/gguf"
)

// bpe is what the two kinds of vocabulary with a list of merges share: the text is cut into
// words by a rule, and the parts of each word are merged by rank.
type bpe struct {
	rule     *rule
	splitter splitter
	nfc      bool
	merges   map[[2]int32]mergeResult
	// pairs has the bytes that are adjacent within some token, if words may span a separator.
	pairs *pairSet
}

type mergeResult struct{ id, rank int32 }

func loadBPE(meta *gguf.Metadata, t *Tokenizer) (model, error) {
	pre, _ := meta.String(keyPre)
	if kind, _ := meta.String(keyModel); kind == modelGemma4 {
		pre = ruleGemma4
	}
	r := ruleNamed(cmp.Or(pre, "default"))
	if r == nil {
		return borrow(meta, t, fmt.Errorf("%s is %q, a split rule that zq does not know; it knows %s",
			keyPre, pre, ruleNames()))
	}
	patterns := r.patterns
	if boolOr(meta, keyTrainedSplit, false) {
		patterns = r.ownPatterns()
	}
	split, err := newSplitter(patterns, regexp2.DefaultMatchTimeout)
	if err != nil {
		return nil, err
	}
	ids := make(map[string]int32, len(t.tokens))
	for id, token := range t.tokens {
		ids[token] = int32(id)
	}
	shared := bpe{rule: r, splitter: split, nfc: boolOr(meta, keyNFC, false)}
	if err := shared.readMerges(meta, t, ids); err != nil {
		return nil, err
	}
	t.addBOS = r.addBOS
	if r.alphabet == bytesAsCharacters {
		return newByteLevel(meta, t, shared, ids), nil
	}
	return newCharacterLevel(meta, t, shared, ids), nil
}

func (m *bpe) readMerges(meta *gguf.Metadata, t *Tokenizer, ids map[string]int32) error {
	merges, ok := meta.Strings(keyMerges)
	if !ok {
		return fmt.Errorf("the tokenizer is BPE, but %s is missing: convert the model again", keyMerges)
	}
	m.merges = make(map[[2]int32]mergeResult, len(merges))
	for rank, merge := range merges {
		// The first token may itself start with a space.
		space := strings.IndexByte(merge[min(1, len(merge)):], ' ') + 1
		if space == 0 {
			return fmt.Errorf("item %d of %s is %q, not two tokens with a space between", rank, keyMerges, merge)
		}
		left, right := merge[:space], merge[space+1:]
		pair, id := [2]int32{lookup(ids, left), lookup(ids, right)}, lookup(ids, left+right)
		_, seen := m.merges[pair]
		if !seen && min(pair[0], pair[1], id) != none && t.types[id] != typeControl {
			m.merges[pair] = mergeResult{id, int32(rank)}
		}
	}
	return nil
}

// findPairs fills m.pairs, given the text of each token.
func (m *bpe) findPairs(tokens []string, piece func(string) []byte) {
	if m.rule.spans == "" {
		return
	}
	m.pairs = new(pairSet)
	for _, token := range tokens {
		m.pairs.addAll(string(piece(token)))
	}
}

func (m *bpe) pair(left, right symbol) (int32, float32) {
	if result, ok := m.merges[[2]int32{left.id, right.id}]; ok {
		return result.id, float32(result.rank)
	}
	return none, 0
}

// spans reports whether a word may run across the separator that starts with a byte.
func (m *bpe) spans(separator byte) bool { return strings.IndexByte(m.rule.spans, separator) >= 0 }

func (m *bpe) normalize(text string) string {
	if m.nfc {
		text = compose(text)
	}
	if m.rule.rewrite != nil {
		text = m.rule.rewrite(text)
	}
	return text
}

// compose returns text in NFC, without the grapheme joiners that package norm puts
// into runs of more than 30 marks.
func compose(text string) string {
	if norm.NFC.QuickSpanString(text) == len(text) {
		return text
	}
	parts := strings.Split(text, norm.GraphemeJoiner)
	for i, part := range parts {
		parts[i] = strings.ReplaceAll(norm.NFC.String(part), norm.GraphemeJoiner, "")
	}
	return strings.Join(parts, norm.GraphemeJoiner)
}

func lookup(ids map[string]int32, token string) int32 {
	if id, ok := ids[token]; ok {
		return id
	}
	return none
}

func boolOr(meta *gguf.Metadata, key string, otherwise bool) bool {
	if value, ok := meta.Bool(key); ok {
		return value
	}
	return otherwise
}
