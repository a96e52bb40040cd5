package tokenizer

import (
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// The ids and texts that are wanted here are those of the tokenizers library. The conformance tests try
// every combination of flags against it.

func reload(t testing.TB, meta *gguf.Metadata) *Tokenizer {
	t.Helper()
	tok, err := Load(meta)
	testenv.Must(t, err)
	return tok
}

func wantBothWays(t *testing.T, tok *Tokenizer, text string, ids ...int32) {
	t.Helper()
	wantIDs(t, tok, text, true, ids...)
	if got := tok.DecodeText(ids); got != text {
		t.Errorf("%v decodes to %q, want %q", ids, got, text)
	}
	testenv.Must(t, tok.CheckPrinting())
}

// withAdded is byteLevelFolder with more added tokens, whose ids start at byteLevelSize.
func withAdded(tokens ...object) (folder, object) {
	f, file := byteLevelFolder()
	for i, token := range tokens {
		token["id"] = byteLevelSize + i
	}
	file["added_tokens"] = append(file["added_tokens"].([]object), tokens...)
	return f, file
}

func TestAddedRunsOfSpacesDecodeAsSpaces(t *testing.T) {
	const run = 267
	f := sentencePieceFolder(false, object{"id": run, "content": "▁▁", "normalized": false})
	model := f["tokenizer.json"].(object)["model"].(object)
	// No merge makes this one, so only its own spelling does.
	tok := f.load(t, ImportOptions{}).Tokenizer
	wantBothWays(t, tok, "a  b", idA, idSpace, idSpace, idB)
	wantIDs(t, tok, "a▁▁b", false, idA, run, idB)

	model["vocab"].(object)["▁▁"], model["merges"] = run, []string{"▁ ▁"}
	wantBothWays(t, f.load(t, ImportOptions{}).Tokenizer, "a  b", idA, run, idB)

	f, _ = withAdded(object{"content": "café"}, object{"content": "ĠĠ"})
	wantBothWays(t, f.load(t, ImportOptions{}).Tokenizer, "café   a", byteLevelSize, idSpaces, ' ', 'a')
}

func TestFilesOfTheFirstReleaseDecodeSpaces(t *testing.T) {
	tok := loadFile(t, "testdata/added-spaces-version1.gguf")
	ids, err := tok.Encode("a    b", false)
	if text := tok.Decode(ids); err != nil || !slices.Contains(ids, 3) || text != "a    b" {
		t.Errorf("got %v, %v, which decodes to %q", ids, err, text)
	}
	testenv.WantError(t, tok.CheckPrinting(), "llama.cpp prints token 3", "▁▁▁▁")
}

func TestOriginalCatchesAWrongPiece(t *testing.T) {
	f := sentencePieceFolder(false, object{"id": 267, "content": "▁▁", "normalized": false})
	original, err := ReadOriginal(f.write(t))
	testenv.Must(t, err)
	tok := f.load(t, ImportOptions{}).Tokenizer
	testenv.Must(t, original.CheckPieces(tok))
	tok.tokens[267] = "__"
	testenv.WantError(t, original.CheckPieces(tok), "token 267", `"__"`, `"  "`)
}

func TestSingleWordTokenStaysOutOfWords(t *testing.T) {
	f, _ := withAdded(object{"content": "ab", "single_word": true})
	wantBothWays(t, f.load(t, ImportOptions{}).Tokenizer, "ab.cab ab_ ab",
		byteLevelSize, '.', 'c', 'a', 'b', ' ', 'a', 'b', '_', ' ', byteLevelSize)
}

func TestNormalizedTokensAreMatchedInNormalizedText(t *testing.T) {
	f, file := withAdded(
		object{"content": "é1", "normalized": true}, object{"content": "é2", "normalized": false},
		object{"content": "x<think>", "normalized": true},
	)
	file["normalizer"] = object{"type": "NFC"}
	wantIDs(t, f.load(t, ImportOptions{}).Tokenizer, "e\u03011e\u03012x<think>", false,
		byteLevelSize, 0xc3, 0xa9, '2', 'x', idThink)

	// The normalizer puts a space before the token too.
	tok := sentencePieceFolder(true, object{"id": 267, "content": "b.b", "normalized": true}).load(t, ImportOptions{})
	wantBothWays(t, tok.Tokenizer, "b.ba b.b", 267, idA, 267)
	wantBothWays(t, tok.Tokenizer, "ab.b", idSpaceAB, idDot, idB)
}

func TestALeadingSpaceThatThePreTokenizerAddsIsNoPartOfAnAddedToken(t *testing.T) {
	const word = 267
	f := sentencePieceFolder(false, object{"id": word, "content": "b.b", "normalized": true})
	file := f["tokenizer.json"].(object)
	normalizer := file["normalizer"].(object)
	doubling := object{"type": "Replace", "pattern": object{"Regex": `\A▁`}, "content": "▁▁"}
	normalizer["normalizers"] = append(normalizer["normalizers"].([]object), doubling)
	file["pre_tokenizer"] = object{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": false}
	tok := f.load(t, ImportOptions{}).Tokenizer
	wantBothWays(t, tok, "ab b.b ab", idSpaceAB, idSpace, word, idSpaceAB)
	wantIDs(t, tok, "b.bab", false, word, idSpaceAB)
	wantIDs(t, tok, " b.b", false, idSpace, idSpace, word)
}

func TestMessagesCannotSpellANormalizedControlToken(t *testing.T) {
	const marker = 267
	f := sentencePieceFolder(true, object{"id": marker, "content": "<a▁b>", "normalized": true, "special": true})
	tok := f.load(t, ImportOptions{})
	const text = "a <a▁b> <a▁b> <a b> <a▁b>"
	count := func(ids []int32, err error) int {
		testenv.Must(t, err)
		return len(slices.DeleteFunc(ids, func(id int32) bool { return id != marker }))
	}
	spans := tok.FindControl(text)
	got := []int{
		len(spans), count(tok.Encode(text, true)), count(tok.Encode(text, false)),
		count(tok.EncodeExcept(text, nil)), count(tok.EncodeExcept(text, spans[1:2])),
	}
	if want := []int{3, 4, 0, 3, 2}; !slices.Equal(got, want) {
		t.Errorf("the counts of the marker are %v, want %v", got, want)
	}
}

// The ids are those of llama.cpp.
func TestFilesOfLlamaCppStripSpaceByTheirName(t *testing.T) {
	const endOfText, user = 267, 268
	meta := sentencePieceFolder(false,
		object{"id": endOfText, "content": "<|endoftext|>"}, object{"id": user, "content": "<|user|>"},
	).load(t, ImportOptions{}).meta
	const text, newline = "<|user|>\na<|endoftext|>\n", 3 + '\n'
	wantIDs(t, reload(t, meta), text, true, user, newline, idA, endOfText, newline)
	meta.Set(keyName, "Phi-3-mini")
	wantIDs(t, reload(t, meta), text, true, user, idA, endOfText, newline)

	f, _ := withAdded(object{"content": "<mask>", "special": true})
	wantIDs(t, f.load(t, ImportOptions{Pre: "gpt-2"}).Tokenizer, "a <mask>", true, 'a', ' ', byteLevelSize)
	wantIDs(t, f.load(t, ImportOptions{Pre: "jina-v2-de"}).Tokenizer, "a <mask>", true, 'a', byteLevelSize)
}

func TestStopsFollowLlamaCppsSpellings(t *testing.T) {
	for _, c := range []struct{ stops, others []string }{
		{list("<turn|>", "<｜end▁of▁sentence｜>", "<|end|>", "[e~[", "</s>", "<|fim_pad|>"), list("<|fim_prefix|>")},
		{list("<|return|>", "<|call|>"), list("<|end|>")}, // Harmony
		{list("<end_of_turn>"), list("<s>", "</s>")},      // Gemma's HTML tags
	} {
		var tokens []object
		for _, content := range slices.Concat(c.stops, c.others) {
			tokens = append(tokens, object{"content": content})
		}
		f, _ := withAdded(tokens...)
		tok := f.load(t, ImportOptions{})
		for i, token := range tokens {
			if got := tok.IsStop(int32(byteLevelSize + i)); got != (i < len(c.stops)) {
				t.Errorf("beside %q, whether %q stops is %v", c.stops[0], token["content"], got)
			}
		}
	}
}

func TestAdapterWithoutAVocabularyKeepsTheAddedTokensOfItsBase(t *testing.T) {
	byteLevel, _ := withAdded(object{"content": "café"})
	normal := object{"id": 267, "content": "b.b", "normalized": true}
	prepending := sentencePieceFolder(true, normal)
	for _, c := range []struct {
		base   folder
		config object
		text   string
		ids    []int32
	}{
		{byteLevel, object{}, "café", []int32{byteLevelSize}},
		{prepending, object{}, "b.ba b.b", []int32{267, idA, 267}},
		{prepending, object{"added_tokens_decoder": object{"267": normal}}, "b.ba b.b", []int32{267, idA, 267}},
	} {
		meta := c.base.load(t, ImportOptions{}).meta
		adapter := folder{"tokenizer_config.json": c.config}.write(t)
		testenv.Must(t, Import(adapter, meta, ImportOptions{OverBase: true}))
		wantBothWays(t, reload(t, meta), c.text, c.ids...)
	}
}

func TestStopIDThatIsNoNumberIsRefused(t *testing.T) {
	f, _ := byteLevelFolder()
	for _, ids := range []any{"261", []any{262, "261"}, 261.5} {
		f["generation_config.json"] = object{"eos_token_id": ids}
		_, err := f.try(t, ImportOptions{})
		testenv.WantError(t, err, "generation_config.json", "eos_token_id", "261")
	}
}
