package prompt

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

const startMarker, endMarker = "<|endoftext|>", "<|im_end|>"

// pooledLanguage has a tokenizer in which each digit and each capital is a token.
func pooledLanguage(t *testing.T, pooling arch.Pooling, keys map[string]any) *Language {
	t.Helper()
	meta := &gguf.Metadata{}
	options := tokenizer.ImportOptions{Rows: testmodel.Tokens, Pooled: true}
	testenv.Must(t, tokenizer.Import(testmodel.Write(t, testmodel.Options{Layers: 1}), meta, options))
	meta.Set("tokenizer.ggml.add_bos_token", true)
	meta.Set("tokenizer.ggml.add_eos_token", true)
	for key, value := range keys {
		meta.Set(key, value)
	}
	l, err := Load(meta)
	testenv.Must(t, err)
	l.Pooling = pooling
	return l
}

func encoded(t testenv.Failer, l *Language, text string) []int32 {
	ids, err := l.Tokenizer.Encode(text, true)
	testenv.Must(t, err)
	return ids
}

func pairOf(t testenv.Failer, l *Language, limit int, how Truncation, query, document string) ([]int32, error) {
	inputs, err := l.Inputs(limit, how)
	testenv.Must(t, err)
	pair, err := inputs.Pairs(query)
	testenv.Must(t, err)
	return pair(document)
}

func TestACutTextKeepsItsMarkers(t *testing.T) {
	left := map[string]any{"tokenizer.truncation.side": "left"}
	for name, c := range map[string]struct {
		keys map[string]any
		how  Truncation
		want string
	}{
		"the end goes":            {nil, Truncation{Allowed: true}, "0123"},
		"the model's side":        {left, Truncation{Allowed: true}, "6789"},
		"the request's side wins": {left, Truncation{Allowed: true, Side: arch.CutRight}, "0123"},
		"a lower limit":           {nil, Truncation{Allowed: true, Tokens: 3}, "0"},
		"no higher limit":         {nil, Truncation{Allowed: true, Tokens: 100}, "0123"},
	} {
		l := pooledLanguage(t, arch.Mean, c.keys)
		inputs, err := l.Inputs(6, c.how)
		testenv.Must(t, err)
		got, err := inputs.Text("0123456789")
		if want := encoded(t, l, startMarker+c.want+endMarker); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %v, %v, want %v", name, got, err, want)
		}
	}
}

func TestALimitThatLeavesNoTextIsRefused(t *testing.T) {
	_, err := pairOf(t, pooledLanguage(t, arch.Rank, nil), 4, Truncation{Allowed: true}, "ABC", "0123")
	testenv.WantError(t, err, "3 markers", "allow 5 or more")
}

// The reference takes one token at a time from the longer text, as transformers' manual describes longest_first.
func TestAPairIsCutLongestFirst(t *testing.T) {
	l := pooledLanguage(t, arch.Rank, nil)
	rapid.Check(t, func(t *rapid.T) {
		query := rapid.StringMatching("[A-Z]{1,30}").Draw(t, "query")
		document := rapid.StringMatching("[0-9]{1,30}").Draw(t, "document")
		limit := rapid.IntRange(5, 64).Draw(t, "limit")
		q, d := len(query), len(document)

		_, err := pairOf(t, l, limit, Truncation{}, query, document)
		tooLong, refused := errors.AsType[*TooLongError](err)
		if refused != (q+d+3 > limit) || refused && *tooLong != (TooLongError{q + d + 3, limit}) {
			t.Fatalf("without truncation: %v", err)
		}

		for q+d+3 > limit {
			if q > d || q == d && len(query) <= len(document) {
				q--
			} else {
				d--
			}
		}
		got, err := pairOf(t, l, limit, Truncation{Allowed: true}, query, document)
		want := encoded(t, l, startMarker+query[:q]+endMarker+document[:d]+endMarker)
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("got %v, %v, want %v", got, err, want)
		}
	})
}

func TestAFilledTemplateLosesItsDocumentsEnd(t *testing.T) {
	const template = "<|im_start|>Q: {query}\nD: {document}<|im_end|>A"
	l := pooledLanguage(t, arch.Rank, map[string]any{rankingKey: template})
	filled := func(query, document string) []int32 {
		return encoded(t, l, strings.NewReplacer("{query}", query, "{document}", document).Replace(template))
	}
	// The space before each text merges with its first word.
	const query, document = "theABCDEF", "the0123456789"
	for name, c := range map[string]struct {
		how                     Truncation
		keptQuery, keptDocument string
		spare                   int
	}{
		"it fits":                 {Truncation{}, query, document, 0},
		"the query stays":         {Truncation{Allowed: true}, query, "the0", 0},
		"the query leaves none":   {Truncation{Allowed: true}, "theA", "the0", 0},
		"each part has its limit": {Truncation{QueryTokens: 2, DocumentTokens: 4}, "theA", "the012", 50},
	} {
		want := filled(c.keptQuery, c.keptDocument)
		got, err := pairOf(t, l, len(want)+c.spare, c.how, query, document)
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: got %v, %v, want %v", name, got, err, want)
		}
	}
}

func TestDamagedLengthKeysAreRefused(t *testing.T) {
	for key, value := range map[string]any{"max_length": "long", "side": "middle", "strategy": "any"} {
		key = "tokenizer.truncation." + key
		_, err := pooledLanguage(t, arch.Mean, map[string]any{key: value}).MaxLength(512)
		testenv.WantError(t, err, key, "zq edit")
	}
}
