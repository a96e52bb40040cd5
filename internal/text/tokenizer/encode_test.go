package tokenizer

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func loadVocabulary(t testing.TB, name string) *Tokenizer {
	t.Helper()
	return loadFile(t, testenv.Data(t, "vocab/ggml-vocab-"+name+".gguf"))
}

func loadFile(t testing.TB, path string) *Tokenizer {
	t.Helper()
	file, err := gguf.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })
	tok, err := Load(file.Metadata())
	if err != nil {
		t.Fatal(err)
	}
	return tok
}

func readData(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile(testenv.Data(t, name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// TestLlamaCppVectors takes every vocabulary that has vectors, so vocab/ may be all of llama.cpp's models/.
func TestLlamaCppVectors(t *testing.T) {
	paths, _ := filepath.Glob(filepath.Join(testenv.Data(t, "vocab"), "ggml-vocab-*.gguf.inp"))
	if len(paths) == 0 {
		t.Fatal("vocab/ has no vectors")
	}
	for _, path := range paths {
		path = strings.TrimSuffix(path, ".inp")
		t.Run(filepath.Base(path), func(t *testing.T) {
			tok := loadFile(t, testenv.Data(t, "vocab/"+filepath.Base(path)))
			testenv.Must(t, tok.CheckPrinting())
			items := func(extension, separator string) []string {
				text := string(testenv.ReadFile(t, path+extension))
				return strings.Split(strings.TrimSuffix(text, separator), separator)
			}
			inputs, outputs := items(".inp", "\n__ggml_vocab_test__\n"), items(".out", "\n")
			if len(inputs) != len(outputs) {
				t.Fatalf("%d inputs and %d outputs", len(inputs), len(outputs))
			}
			_, lossy := tok.model.(*wordPiece)
			for i, input := range inputs {
				ids, err := tok.Encode(input, false)
				if want := "[" + strings.TrimSpace(outputs[i]) + "]"; err != nil || fmt.Sprint(ids) != want {
					t.Errorf("%q gives %v, %v; want %s", input, ids, err, want)
				}
				if text := tok.DecodeText(ids); text != input && !lossy {
					t.Errorf("%q decodes to %q", input, text)
				}
			}
		})
	}
}

// awkwardText joins fragments that lie at the edges of the split rules.
func awkwardText() *rapid.Generator[string] {
	fragment := rapid.SampledFrom([]string{
		" ", " ", "\n", "\r", "\t", ",", ".", "。", "，", "、", "/", "'", "'s", "$",
		"a", "b", "ab", "hello", "HE", "1", "234", "²", "३",
		"中", "・", "ア", "e\u0301", "\u0958", "\u00a0", "😀", "\xff", "\xe4\xb8", "▁", "<think>", "[END]", "a b", "<s>",
		"é.", ".b", "ש", "々", "[\u200c", "12345", "_",
	})
	return rapid.Map(rapid.SliceOfN(fragment, 0, 30), func(parts []string) string { return strings.Join(parts, "") })
}

// denseTokenizer has a rule, added tokens with flags, and a merge for two thirds of all pairs of the
// characters in awkwardText, so that where a word ends shows in the ids.
func denseTokenizer(t testing.TB, r *rule) *Tokenizer {
	const sample = " \n\r\t,.。，、/'$abehlosHE1234²中ア▁éש"
	var tokens, common, merges []string
	if r.alphabet == bytesAsCharacters {
		for b, spelling := range runeOf {
			tokens = append(tokens, string(spelling))
			if strings.IndexByte(sample, byte(b)) >= 0 {
				common = append(common, string(spelling))
			}
		}
	} else {
		tokens = strings.Split(sample, "")
		common = tokens[1:]
	}
	for i, left := range common {
		for j, right := range common {
			if (i+j)%3 != 0 {
				tokens, merges = append(tokens, left+right), append(merges, left+" "+right)
			}
		}
	}
	types := slices.Repeat([]int32{typeNormal}, len(tokens))
	first := int32(len(tokens))
	meta := new(gguf.Metadata)
	meta.Set(keyModel, modelByteLevel)
	meta.Set(keyPre, r.names[0])
	meta.Set(keyTokens, append(tokens, "a b", "é.", ".b_"))
	meta.Set(keyTypes, append(types, typeUserDefined, typeUserDefined, typeUserDefined))
	meta.Set(keyMerges, merges)
	meta.Set(keyNFC, r.nfc)
	meta.Set(keyStripLeft, []int32{first})
	meta.Set(keyStripRight, []int32{first})
	meta.Set(keyNormalized, []int32{first + 1})
	meta.Set(keySingleWord, []int32{first + 2})
	return reload(t, meta)
}

// smallTokenizers has one tokenizer for each split rule, and two SentencePiece ones.
func smallTokenizers(t testing.TB) map[string]*Tokenizer {
	all := map[string]*Tokenizer{}
	for i := range rules {
		all[rules[i].names[0]] = denseTokenizer(t, &rules[i])
	}
	all["sentencepiece"] = folder{
		"tokenizer.model": modelProto(sentencePieces(), 2), "added_tokens.json": object{"hello": 267},
	}.load(t, ImportOptions{}).Tokenizer
	all["prepending"] = sentencePieceFolder(true,
		object{"id": 267, "content": "hello", "normalized": true, "single_word": true},
		object{"id": 268, "content": "1", "normalized": true},
	).load(t, ImportOptions{}).Tokenizer
	return all
}

// Words are compared, not ids, so that the proof does not rest on a vocabulary's merges.
func TestCutsLeaveWordsUnchanged(t *testing.T) {
	for _, r := range rules {
		if r.spans != "" {
			continue
		}
		// Nothing is added to this tokenizer, so it allows every cut.
		tok := &Tokenizer{added: new(added), model: &byteLevel{bpe: bpe{rule: &r, nfc: r.nfc}}}
		split, err := newSplitter(r.ownPatterns(), regexp2.DefaultMatchTimeout)
		testenv.Must(t, err)
		rapid.Check(t, func(t *rapid.T) {
			words := func(text string) []string { return wordsOf(t, split, tok.model.normalize(text)) }
			text := awkwardText().Draw(t, "text")
			for at := range len(text) {
				if tok.canCut(text, at) && !slices.Equal(append(words(text[:at]), words(text[at:])...), words(text)) {
					t.Fatalf("%s: cutting %q from %q changes the words", r.names[0], text[:at], text[at:])
				}
			}
		})
	}
}

func wordsOf(t testenv.Failer, s splitter, text string) (words []string) {
	testenv.Must(t, s.split(text, func(word string) { words = append(words, word) }))
	return words
}

func TestLinearFormsCutAsThePatternsDo(t *testing.T) {
	for _, pattern := range []string{
		trailingBlanks, jais2Words + jais2Blanks, patternExaoneMoE, patternHorizon, patternTekkenNum3,
		afterThousands, beforeThousands, thousandsOfWord,
	} {
		linear, err := newSplitter([]string{pattern}, regexp2.DefaultMatchTimeout)
		testenv.Must(t, err)
		literal := splitter{atMatches(regexp2.MustCompile(pattern))}
		rapid.Check(t, func(t *rapid.T) {
			text := awkwardText().Draw(t, "text")
			if pattern == trailingBlanks {
				text = strings.ReplaceAll(text, "\n", " ") // the pattern before it has cut those out
			}
			if got, want := wordsOf(t, linear, text), wordsOf(t, literal, text); !slices.Equal(got, want) {
				t.Fatalf("%s gives %q, want %q", pattern, got, want)
			}
		})
	}
}

func TestEncoderEqualsEncode(t *testing.T) {
	for name, tok := range smallTokenizers(t) {
		encoder := tok.NewEncoder()
		rapid.Check(t, func(t *rapid.T) {
			text := awkwardText().Draw(t, "text")
			want, err := tok.Encode(text, false)
			var got []int32
			for part := range slices.Chunk([]byte(text), rapid.IntRange(1, 9).Draw(t, "size")) {
				if err == nil {
					got, err = encoder.Push(got, part)
				}
			}
			if err == nil {
				got, err = encoder.Flush(got)
			}
			if err != nil || !slices.Equal(got, want) {
				t.Fatalf("%s: got %v, %v; want %v", name, got, err, want)
			}
		})
	}
}

func TestMergerEqualsPlainSearch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		word := rapid.StringMatching(`[ab]{0,24}`).Draw(t, "word")
		costs := rapid.MapOfN(rapid.StringMatching(`[ab]{2,4}`), rapid.IntRange(0, 4), 3, 12).Draw(t, "costs")
		want := strings.Split(word, "")
		for {
			best := -1
			for i := range len(want) - 1 {
				if cost, ok := costs[want[i]+want[i+1]]; ok && (best < 0 || cost < costs[want[best]+want[best+1]]) {
					best = i
				}
			}
			if best < 0 {
				break
			}
			want = slices.Replace(want, best, best+2, want[best]+want[best+1])
		}
		var m merger
		for i := range len(word) {
			m.add(0, i, i+1)
		}
		var got []string
		for _, s := range m.merge(func(left, right symbol) (int32, float32) {
			if cost, ok := costs[word[left.start:right.end]]; ok {
				return 0, float32(cost)
			}
			return none, 0
		}) {
			got = append(got, word[s.start:s.end])
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}

// A pattern that took quadratic time, or memory for each character, would not get through these runs.
func TestLongRunsComeBackWhole(t *testing.T) {
	const count = 100_000
	all := smallTokenizers(t)
	for name, units := range map[string][]string{
		"smollm": {" ", "7", "$"}, "qwen2": {" ", "\n", "l", "\u0301"}, "gpt-4o": {"A", "ab", "中"},
		"deepseek-coder": {" ", "中"}, "deepseek-llm": {" "}, "jais-2": {" "}, "exaone-moe": {"l", "l "},
		"k2-horizon": {"l"}, "tekken-num3": {"7"}, "tiny_aya": {"7"}, "superbpe": {"7"}, "sentencepiece": {" ", "ab"},
	} {
		for _, unit := range units {
			text := strings.Repeat(unit, count) + "x"
			ids, err := all[name].Encode(text, false)
			if err != nil || all[name].DecodeText(ids) != text {
				t.Errorf("%s changes a run of %q: %v", name, unit, err)
			}
		}
	}
}

func TestEndlessWordIsRefused(t *testing.T) {
	f, _ := byteLevelFolder()
	tok, word := f.load(t, ImportOptions{}), strings.Repeat("x", MaxRun+2*window)
	_, err := tok.Encode(word, false)
	testenv.WantError(t, err, "16 MiB")
	_, err = tok.NewEncoder().Push(nil, []byte(word))
	testenv.WantError(t, err, "16 MiB")
}

func TestEncodeExceptKeepsSpansAsText(t *testing.T) {
	f, _ := byteLevelFolder()
	tok := f.load(t, ImportOptions{})
	text := "[END]<think>[END][END]"
	spans := tok.FindControl(text)
	if want := []Span{{0, 5}, {12, 17}, {17, 22}}; !slices.Equal(spans, want) {
		t.Fatalf("found %v, want %v", spans, want)
	}
	got, err := tok.EncodeExcept(text, spans[1:2])
	if want := []int32{idEnd, idThink, '[', 'E', 'N', 'D', ']', idEnd}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestStreamGivesWholeCharacters(t *testing.T) {
	f, _ := byteLevelFolder()
	s := f.load(t, ImportOptions{}).NewStream()
	var got []string
	for _, id := range []int32{0xe4, 0xb8, 0xad, 0xff, 0xe4, idHe, -1, 0xf0} {
		got = append(got, s.Push(id))
	}
	want := []string{"", "", "中", "\ufffd", "", "\ufffdhe", "", "", "\ufffd"}
	if !slices.Equal(append(got, s.Flush()), want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSameVocabularyNamesTheDifference(t *testing.T) {
	f, file := byteLevelFolder()
	a := f.load(t, ImportOptions{})
	if err := SameVocabulary(a.Tokenizer, f.load(t, ImportOptions{}).Tokenizer); err != nil {
		t.Error(err)
	}
	testenv.WantError(t, SameVocabulary(a.Tokenizer, f.load(t, ImportOptions{Rows: 300}).Tokenizer), "264", "300")
	file["added_tokens"].([]object)[2]["content"] = "<muse>"
	b := f.load(t, ImportOptions{})
	testenv.WantError(t, SameVocabulary(a.Tokenizer, b.Tokenizer), "263", `"<think>"`, `"<muse>"`)
}

func TestLoadRefusesBrokenMetadata(t *testing.T) {
	f, _ := byteLevelFolder()
	good := f.load(t, ImportOptions{}).meta
	for key, value := range map[string]any{
		keyModel: "rwkv", keyPre: "novel", keyTokens: "x", keyTypes: []int32{1}, keyMerges: []string{"he"},
	} {
		meta := good.Clone()
		meta.Set(key, value)
		_, err := Load(meta)
		testenv.WantError(t, err, key)
	}
}

func FuzzEncode(f *testing.F) {
	files, _ := byteLevelFolder()
	var all []*Tokenizer
	for _, r := range rules {
		if r.alphabet == bytesAsCharacters && r.rewrite == nil {
			all = append(all, files.load(f, ImportOptions{Pre: r.names[0]}).Tokenizer)
		}
	}
	f.Add(uint8(8), "hello  <think>[END] \xff中")
	f.Fuzz(func(t *testing.T, rule uint8, text string) {
		tok := all[int(rule)%len(all)]
		ids, err := tok.Encode(text, true)
		var got []byte
		for _, id := range ids {
			got = append(got, tok.Piece(id)...)
		}
		if err != nil || string(got) != text || !utf8.ValidString(tok.Decode(ids)) {
			t.Fatalf("%q became %q, %v", text, got, err)
		}
	})
}

func BenchmarkEncode(b *testing.B) {
	for _, name := range []string{"gpt-2", "starcoder", "llama-spm"} {
		b.Run(name, func(b *testing.B) {
			tok, text := loadVocabulary(b, name), readData(b, "text/wiki.test.raw")
			b.SetBytes(int64(len(text)))
			for b.Loop() {
				if _, err := tok.Encode(text, false); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
