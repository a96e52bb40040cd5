package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// tokenizerFile is tokenizer.json.
type tokenizerFile struct {
	AddedTokens   []addedToken `json:"added_tokens"`
	Normalizer    *step        `json:"normalizer"`
	PreTokenizer  *step        `json:"pre_tokenizer"`
	PostProcessor *step        `json:"post_processor"`
	Decoder       *step        `json:"decoder"`
	Model         struct {
		Type string `json:"type"`
		// Vocab is an object of ids for BPE, and has other shapes for other types.
		Vocab        any    `json:"vocab"`
		Merges       []any  `json:"merges"`
		Unknown      string `json:"unk_token"`
		UnknownID    *int   `json:"unk_id"`
		ByteFallback bool   `json:"byte_fallback"`
		IgnoreMerges bool   `json:"ignore_merges"`
		WordPrefix   string `json:"continuing_subword_prefix"`
		WordSuffix   string `json:"end_of_word_suffix"`
	} `json:"model"`
}

// step is a normalizer, pre-tokenizer, post-processor or decoder, or a sequence of them.
type step struct {
	Type          string  `json:"type"`
	Normalizers   []*step `json:"normalizers"`
	PreTokenizers []*step `json:"pretokenizers"`
	Processors    []*step `json:"processors"`
	Decoders      []*step `json:"decoders"`

	Pattern          struct{ Regex, String string } `json:"pattern"`
	Content          string                         `json:"content"`
	Behavior         string                         `json:"behavior"`
	Invert           bool                           `json:"invert"`
	IndividualDigits bool                           `json:"individual_digits"`
	UseRegex         *bool                          `json:"use_regex"`
	AddPrefixSpace   *bool                          `json:"add_prefix_space"`
	PrependScheme    string                         `json:"prepend_scheme"`
	Split            *bool                          `json:"split"`
	CharacterMap     string                         `json:"precompiled_charsmap"`
	Lowercase        *bool                          `json:"lowercase"`
	StripAccents     *bool                          `json:"strip_accents"`
	Single           []templateItem                 `json:"single"`
	Pair             []templateItem                 `json:"pair"`
	// Class and Separator are a token and its id.
	Class     []json.RawMessage `json:"cls"`
	Separator []json.RawMessage `json:"sep"`
}

// templateItem is a special token, or else the place of a text.
type templateItem struct {
	SpecialToken struct{ ID string }
}

// flat returns the steps in the order that they run.
func (s *step) flat() []*step {
	if s == nil {
		return nil
	}
	if s.Type != "Sequence" {
		return []*step{s}
	}
	var steps []*step
	for _, inner := range slices.Concat(s.Normalizers, s.PreTokenizers, s.Processors, s.Decoders) {
		steps = append(steps, inner.flat()...)
	}
	return steps
}

func (im *importer) useTokenizerFile(file *tokenizerFile) error {
	const name = "tokenizer.json"
	model := &file.Model
	if model.Type == "WordPiece" || model.Type == "" && model.WordPrefix == continuation {
		return im.useWordPieceFile(file)
	}
	if _, isList := model.Vocab.([]any); model.Type == "Unigram" || model.Type == "" && isList {
		return im.useUnigramFile(file)
	}
	if kind := cmp.Or(model.Type, "BPE"); kind != "BPE" {
		return fmt.Errorf("%s: the model is %q, and zq reads only BPE, Unigram and WordPiece",
			im.path(name), kind)
	}
	if model.WordPrefix != "" || model.WordSuffix != "" {
		return fmt.Errorf("%s: the model marks parts of words with %q, which GGUF cannot express",
			im.path(name), model.WordPrefix+model.WordSuffix)
	}
	vocab, _ := model.Vocab.(map[string]any)
	if err := im.putVocab(vocab, name); err != nil {
		return err
	}
	byteLevel := slices.ContainsFunc(file.PreTokenizer.flat(), func(s *step) bool { return s.Type == "ByteLevel" })
	for rank, item := range model.Merges {
		left, right, ok := mergeParts(item)
		if !ok {
			return fmt.Errorf("%s: merge %d is not a pair of tokens", im.path(name), rank)
		}
		if err := im.addMerge(left, right); err != nil {
			return fmt.Errorf("%s: merge %d: %w", im.path(name), rank, err)
		}
	}
	if !byteLevel {
		return im.useSentencePieceFile(file)
	}
	im.model, im.wholeWords = modelByteLevel, model.IgnoreMerges
	var patterns []string
	im.nfc, patterns = file.splitting()
	if err := im.chooseRule(patterns, name); err != nil {
		return err
	}
	im.warnOfTekken()
	return nil
}

func (im *importer) putVocab(vocab map[string]any, file string) error {
	if len(vocab) == 0 {
		return fmt.Errorf("%s has no vocabulary of tokens and their ids", im.path(file))
	}
	im.entries, im.ids = make([]entry, len(vocab)), make(map[string]int32, len(vocab))
	for token, value := range vocab {
		id, ok := value.(float64)
		if !ok || id != float64(int32(id)) {
			return fmt.Errorf("%s: the id of token %q is not a whole number in range", im.path(file), token)
		}
		if at := int(id); at >= 0 && at < len(im.entries) && im.entries[at].kind != 0 {
			other := im.entries[at].text
			return fmt.Errorf("%s: tokens %q and %q both have id %d",
				im.path(file), min(token, other), max(token, other), at)
		}
		if err := im.put(int(id), entry{text: token, kind: typeNormal}, file); err != nil {
			return err
		}
	}
	return nil
}

// mergeParts reads a merge in either of its forms, "a b" and ["a", "b"].
func mergeParts(item any) (left, right string, ok bool) {
	if text, isText := item.(string); isText {
		return strings.Cut(text, " ")
	}
	pair, _ := item.([]any)
	if len(pair) != 2 {
		return "", "", false
	}
	left, _ = pair[0].(string)
	right, _ = pair[1].(string)
	return left, right, left != "" && right != ""
}

func (im *importer) addMerge(left, right string) error {
	if _, ok := im.ids[left+right]; !ok {
		return fmt.Errorf("%q and %q join to a token that is not in the vocabulary: are the files of one tokenizer?",
			left, right)
	}
	// Spaces are respelled before merging, so a merge that holds one never applies.
	if !strings.Contains(left, " ") && !strings.Contains(right, " ") {
		im.merges = append(im.merges, left+" "+right)
	}
	return nil
}

// useVocabAndMerges reads vocab.json and merges.txt, if the folder has them.
func (im *importer) useVocabAndMerges() (bool, error) {
	var vocab map[string]any
	if found, err := im.readJSON("vocab.json", &vocab); !found {
		return false, err
	}
	text, found, err := im.readList("merges.txt")
	if !found {
		return false, err
	}
	if err := im.putVocab(vocab, "vocab.json"); err != nil {
		return true, err
	}
	for i, line := range strings.Split(text, "\n") {
		parts := strings.Fields(line)
		if len(parts) == 0 || i == 0 && strings.HasPrefix(line, "#version") {
			continue
		}
		if len(parts) != 2 {
			return true, fmt.Errorf("%s: line %d: %.80q is not a pair of tokens", im.path("merges.txt"), i+1, line)
		}
		if err := im.addMerge(parts[0], parts[1]); err != nil {
			return true, fmt.Errorf("%s: line %d: %w", im.path("merges.txt"), i+1, err)
		}
	}
	// These files hold no split rule: it belongs to the tokenizer's class.
	if im.Pre == "" {
		switch class := strings.ToLower(cmp.Or(im.config.tokenizer.Class, im.config.model.Type, "gpt2")); {
		case strings.HasPrefix(class, "qwen"):
			im.Pre = "qwen2"
		case strings.HasPrefix(class, "gpt2"):
			im.Pre = "gpt-2"
		default:
			return true, fmt.Errorf("%s has no tokenizer.json to give the split rule of %q: "+
				"add that file, or name the rule with --tokenizer-pre (%s)", im.dir, class, ruleNames())
		}
	}
	im.model, im.rule = modelByteLevel, ruleNamed(im.Pre)
	im.nfc, im.wholeWords = im.rule.nfc, im.rule.wholeWords
	return true, nil
}
