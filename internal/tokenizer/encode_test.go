package tokenizer

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testenv"
)

func loadVocabulary(t testing.TB, name string) *Tokenizer {
	t.Helper()
	file, err := gguf.Open(testenv.Data(t, "vocab/ggml-vocab-"+name+".gguf"))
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

func TestLlamaCppVectors(t *testing.T) {
	for _, name := range []string{"gpt-2", "falcon", "starcoder", "deepseek-coder", "llama-spm", "phi-3", "qwen2", "llama-bpe"} {
		t.Run(name, func(t *testing.T) {
			tok := loadVocabulary(t, name)
			const separator = "\n__ggml_vocab_test__\n"
			inputs := strings.Split(strings.TrimSuffix(readData(t, "vocab/ggml-vocab-"+name+".gguf.inp"), separator), separator)
			outputs := strings.Split(strings.TrimSuffix(readData(t, "vocab/ggml-vocab-"+name+".gguf.out"), "\n"), "\n")
			if len(inputs) != len(outputs) {
				t.Fatalf("%d inputs and %d outputs", len(inputs), len(outputs))
			}
			for i, input := range inputs {
				ids, err := tok.Encode(input, false)
				if want := "[" + strings.TrimSpace(outputs[i]) + "]"; err != nil || fmt.Sprint(ids) != want {
					t.Errorf("%q gives %v, %v; want %s", input, ids, err, want)
				}
				if text := tok.Decode(ids); text != input && text != " "+input {
					t.Errorf("%q decodes to %q", input, text)
				}
			}
		})
	}
}

// awkwardText joins fragments that lie at the edges of the split rules.
func awkwardText() *rapid.Generator[string] {
	fragment := rapid.SampledFrom([]string{
		" ", " ", "\n", "\r", "\t", ",", ".", "。", "，", "、", "/", "'", "'s", "$", "a", "b", "ab", "hello", "HE", "1", "234", "²", "३",
		"中", "・", "ア", "e\u0301", "\u0958", "\u00a0", "😀", "\xff", "\xe4\xb8", "▁", "<think>", "[END]", "a b", "<s>",
	})
	return rapid.Map(rapid.SliceOfN(fragment, 0, 30), func(parts []string) string { return strings.Join(parts, "") })
}

// smallTokenizers has one tokenizer for each split rule, and a SentencePiece one.
func smallTokenizers(t testing.TB) map[string]*Tokenizer {
	f, file := byteLevelFolder()
	file["added_tokens"] = append(file["added_tokens"].([]object), object{"id": byteLevelSize, "content": "a b", "lstrip": true, "rstrip": true})
	all := map[string]*Tokenizer{}
	for _, r := range rules {
		file["normalizer"] = nil
		if r.nfc {
			file["normalizer"] = object{"type": "NFC"}
		}
		all[r.names[0]] = f.load(t, ImportOptions{Pre: r.names[0]}).Tokenizer
	}
	all["sentencepiece"] = folder{"tokenizer.model": modelProto(sentencePieces(), 2), "added_tokens.json": object{"hello": 267}}.load(t, ImportOptions{}).Tokenizer
	return all
}

// Words are compared, not ids, so that the proof does not rest on a vocabulary's merges.
func TestCutsLeaveWordsUnchanged(t *testing.T) {
	for name, tok := range smallTokenizers(t) {
		m, ok := tok.model.(*byteLevel)
		if !ok {
			continue
		}
		rapid.Check(t, func(t *rapid.T) {
			words := func(text string) (list []string) {
				if m.nfc {
					text = compose(text)
				}
				if err := m.splitter.split(text, func(word string) { list = append(list, word) }); err != nil {
					t.Fatal(err)
				}
				return list
			}
			text := awkwardText().Draw(t, "text")
			for at := range len(text) {
				if tok.canCut(text, at) && !slices.Equal(append(words(text[:at]), words(text[at:])...), words(text)) {
					t.Fatalf("%s: cutting %q from %q changes the words", name, text[:at], text[at:])
				}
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

// Quadratic time would take far longer than the limit for one of these runs.
func TestLongRunsTakeLinearTime(t *testing.T) {
	const count = 50_000
	all := smallTokenizers(t)
	for _, name := range []string{"smollm", "qwen2", "gpt-4o", "deepseek-coder", "sentencepiece"} {
		tok := all[name]
		for _, unit := range []string{" ", "l", "A", "\n", "7", "中", "\u0301", "$", "ab"} {
			text, start := strings.Repeat(unit, count)+"x", time.Now()
			ids, err := tok.Encode(text, false)
			if took := time.Since(start); took > 3*time.Second {
				t.Errorf("%s takes %v for a run of %q", name, took, unit)
			}
			if got := tok.Decode(ids); err != nil || got != text && got != " "+text {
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

func TestS6StreamGivesWholeCharacters(t *testing.T) {
	f, _ := byteLevelFolder()
	s := f.load(t, ImportOptions{}).NewStream()
	var got []string
	for _, id := range []int32{0xe4, 0xb8, 0xad, 0xff, 0xe4, idHe, -1, 0xf0} {
		got = append(got, s.Push(id))
	}
	if want := []string{"", "", "中", "\ufffd", "", "\ufffdhe", "", "", "\ufffd"}; !slices.Equal(append(got, s.Flush()), want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestI7SameVocabularyNamesTheDifference(t *testing.T) {
	f, file := byteLevelFolder()
	a := f.load(t, ImportOptions{})
	if err := SameVocabulary(a.Tokenizer, f.load(t, ImportOptions{}).Tokenizer); err != nil {
		t.Error(err)
	}
	testenv.WantError(t, SameVocabulary(a.Tokenizer, f.load(t, ImportOptions{Rows: 300}).Tokenizer), "264", "300")
	file["added_tokens"].([]object)[2]["content"] = "<muse>"
	testenv.WantError(t, SameVocabulary(a.Tokenizer, f.load(t, ImportOptions{}).Tokenizer), "263", `"<think>"`, `"<muse>"`)
}

func TestLoadRefusesBrokenMetadata(t *testing.T) {
	f, _ := byteLevelFolder()
	good := f.load(t, ImportOptions{}).meta
	for key, value := range map[string]any{keyModel: "t5", keyPre: "novel", keyTokens: "x", keyTypes: []int32{1}, keyMerges: []string{"he"}} {
		meta := good.Clone()
		meta.Set(key, value)
		_, err := Load(meta)
		testenv.WantError(t, err, key)
	}
}

func FuzzEncode(f *testing.F) {
	files, _ := byteLevelFolder()
	tok := files.load(f, ImportOptions{Pre: "tekken"})
	f.Add("hello  <think>[END] \xff中")
	f.Fuzz(func(t *testing.T, text string) {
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
