package tokenizer

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// rankedTokens returns the 256 bytes, and then some more tokens.
func rankedTokens(more ...string) (tokens []string) {
	for b := range 256 {
		tokens = append(tokens, string([]byte{byte(b)}))
	}
	return append(tokens, more...)
}

func tiktokenFolder(tokens []string) folder {
	var lines strings.Builder
	for rank, token := range tokens {
		fmt.Fprintln(&lines, base64.StdEncoding.EncodeToString([]byte(token)), rank)
	}
	return folder{tiktokenName: lines.String(), "tokenizer_config.json": object{"tokenizer_class": "TikTokenTokenizer"}}
}

func tekkenOf(tokens []string, specials int) object {
	var vocab []object
	for rank, token := range tokens {
		vocab = append(vocab, object{"rank": rank, "token_bytes": base64.StdEncoding.EncodeToString([]byte(token))})
	}
	return object{"vocab": vocab, "config": object{
		"pattern": patternTekken, "default_vocab_size": specials + len(tokens), "default_num_special_tokens": specials,
	}}
}

// byRank is tiktoken's definition of a word's ids.
func byRank(tokens []string, word string) (ids []int32) {
	parts := strings.Split(word, "")
	if slices.Contains(tokens, word) {
		parts = []string{word}
	}
	for {
		at, least := -1, len(tokens)
		for i := range len(parts) - 1 {
			if rank := slices.Index(tokens, parts[i]+parts[i+1]); rank >= 0 && rank < least {
				at, least = i, rank
			}
		}
		if at < 0 {
			break
		}
		parts = slices.Replace(parts, at, at+2, parts[at]+parts[at+1])
	}
	for _, part := range parts {
		ids = append(ids, int32(slices.Index(tokens, part)))
	}
	return ids
}

// Random ranks put tokens before their own parts, and leave some with no merge at all.
func TestMergesFoundFromRanksGiveTheIDsOfTiktoken(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	word := func(longest int) string {
		letters := make([]byte, 2+random.IntN(longest-1))
		for i := range letters {
			letters[i] = "abc"[random.IntN(3)]
		}
		return string(letters)
	}
	for range 20 {
		tokens := rankedTokens()
		for range 80 {
			if token := word(5); !slices.Contains(tokens, token) {
				tokens = append(tokens, token)
			}
		}
		tok := tiktokenFolder(tokens).load(t, ImportOptions{})
		for range 100 {
			text := word(20)
			wantIDs(t, tok.Tokenizer, text, false, byRank(tokens, text)...)
		}
	}
}

func TestTekkenPutsSpecialTokensFirstAndLeavesOutSpareOnes(t *testing.T) {
	file := tekkenOf(rankedTokens("ab", "abc"), 30)
	file["config"].(object)["default_vocab_size"] = 30 + 257
	tok := folder{tekkenName: file}.load(t, ImportOptions{})
	wantIDs(t, tok.Tokenizer, "[INST]abc<SPECIAL_29>", true, 3, 30+256, 30+'c', 29)
	if bos, added := tok.BOS(); bos != 1 || !added || !tok.IsStop(2) || tok.Size() != 30+257 {
		t.Errorf("BOS is %d (%v) of %d tokens", bos, added, tok.Size())
	}
	file["special_tokens"] = []object{{"rank": 0, "token_str": "[THINK]"}}
	wantIDs(t, folder{tekkenName: file}.load(t, ImportOptions{}).Tokenizer, "[THINK]<SPECIAL_1>", true, 0, 1)
}

func TestTokenizerFileWithAnotherRuleThanTekkensIsPointedOut(t *testing.T) {
	files, _ := byteLevelFolder()
	files[tekkenName] = tekkenOf(rankedTokens(), 3)
	if warnings := files.load(t, ImportOptions{}).warnings; !strings.Contains(warnings, "--tokenizer-pre tekken") {
		t.Errorf("the warnings are %q", warnings)
	}
}

func TestDamagedRanksAreRefused(t *testing.T) {
	whole := tiktokenFolder(rankedTokens("ab"))[tiktokenName].(string)
	short := tekkenOf(rankedTokens(), 3)
	short["vocab"] = short["vocab"].([]object)[:100]
	for want, files := range map[string]folder{
		"line 258":                   {tiktokenName: whole + "YWJj 300\n"},
		"in base64":                  {tiktokenName: whole + "a!b 257\n"},
		"are both":                   {tiktokenName: whole + "YWI= 257\n"},
		"no token for the byte 0x01": {tiktokenName: "AA== 0\n"},
		"--tokenizer-pre":            {tiktokenName: whole},
		"but it lists 100":           {tekkenName: short},
	} {
		_, err := files.try(t, ImportOptions{})
		testenv.WantError(t, err, want)
	}
}

func FuzzImportRanks(f *testing.F) {
	files := tiktokenFolder(rankedTokens("ab", "abc", " a"))
	f.Add(false, files[tiktokenName].(string))
	f.Add(true, marshal(f, tekkenOf(rankedTokens("ab"), 3)))
	f.Fuzz(func(t *testing.T, tekken bool, content string) {
		files := folder{tiktokenName: content, "tokenizer_config.json": files["tokenizer_config.json"]}
		if tekken {
			files = folder{tekkenName: content}
		}
		meta := new(gguf.Metadata)
		if Import(files.write(t), meta, ImportOptions{}) != nil {
			return
		}
		tok, err := Load(meta)
		testenv.Must(t, err)
		const text = "abc ab é\n"
		ids, err := tok.Encode(text, false)
		if err != nil || slices.ContainsFunc(ids, func(id int32) bool { return !tok.has(id) }) {
			t.Fatalf("got %v, %v", ids, err)
		}
	})
}
