package tokenizer

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/job"
)

type object = map[string]any

// folder is a checkpoint by file name. A string is written as it is, and anything else as JSON.
type folder map[string]any

func (f folder) write(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range f {
		text, ok := content.(string)
		if !ok {
			text = marshal(t, content)
		}
		path := filepath.Join(dir, filepath.FromSlash(name))
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func marshal(t testing.TB, v any) string {
	t.Helper()
	data, err := json.MarshalIndent(v, "", " ")
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// imported is what Import and Load make of a folder.
type imported struct {
	*Tokenizer
	meta     *gguf.Metadata
	warnings string
}

func (f folder) try(t testing.TB, o ImportOptions) (imported, error) {
	t.Helper()
	result := imported{meta: new(gguf.Metadata)}
	o.Progress = func(e job.Event) { result.warnings += e.Message + "\n" }
	err := Import(f.write(t), result.meta, o)
	if err == nil {
		result.Tokenizer, err = Load(result.meta)
	}
	return result, err
}

func (f folder) load(t testing.TB, o ImportOptions) imported {
	t.Helper()
	result, err := f.try(t, o)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func wantIDs(t *testing.T, tok *Tokenizer, text string, parseSpecial bool, want ...int32) {
	t.Helper()
	if got, err := tok.Encode(text, parseSpecial); err != nil || !slices.Equal(got, want) {
		t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
	}
}

// Ids in byteLevelFolder after the 256 bytes.
const (
	idHe, idHell, idHello, idSpaces, idStart, idEnd, idThink = 256, 258, 259, 260, 261, 262, 263
	byteLevelSize                                            = 264
)

var testMerges = []string{"h e", "l l", "he ll", "hell o", "Ġ Ġ"}

// byteLevelFolder has GPT-2's split rule, a few merges, and ChatML's markers.
func byteLevelFolder() (folder, object) {
	vocab := object{}
	for b, r := range runeOf {
		vocab[string(r)] = b
	}
	for i, merge := range testMerges {
		vocab[strings.ReplaceAll(merge, " ", "")] = 256 + i
	}
	file := object{
		"added_tokens": []object{
			{"id": idStart, "content": "<|im_start|>", "special": true},
			{"id": idEnd, "content": "[END]", "special": true},
			{"id": idThink, "content": "<think>", "special": false},
		},
		"normalizer":    nil,
		"pre_tokenizer": object{"type": "ByteLevel", "add_prefix_space": false},
		"model":         object{"type": "BPE", "vocab": vocab, "merges": testMerges},
	}
	return folder{"tokenizer.json": file, "tokenizer_config.json": object{"eos_token": "[END]"}}, file
}

func splitBy(pattern string) object {
	return object{"type": "Sequence", "pretokenizers": []object{
		{"type": "Split", "pattern": object{"Regex": pattern}, "behavior": "Isolated"},
		{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
	}}
}

// Ids among sentencePieces.
const idAB, idSpaceAB, idSpace, idA, idB, idDot = 259, 260, 263, 264, 265, 266

func sentencePieces() []entry {
	pieces := []entry{
		{text: "<unk>", kind: typeUnknown}, {text: "<s>", kind: typeControl}, {text: "</s>", kind: typeControl},
	}
	for b := range 256 {
		pieces = append(pieces, entry{text: fmt.Sprintf("<0x%02X>", b), kind: typeByte})
	}
	for i, text := range []string{"ab", "▁ab", "ba", "b.", "▁", "a", "b", "."} {
		pieces = append(pieces, entry{text: text, kind: typeNormal, score: -float32(i)})
	}
	return pieces
}

func modelProto(pieces []entry, algorithm uint64) string {
	var out []byte
	number := func(tag protowire.Number, v uint64) []byte {
		return protowire.AppendVarint(protowire.AppendTag(nil, tag, protowire.VarintType), v)
	}
	nested := func(tag protowire.Number, data []byte) []byte {
		return protowire.AppendBytes(protowire.AppendTag(nil, tag, protowire.BytesType), data)
	}
	for _, p := range pieces {
		score := protowire.AppendFixed32(protowire.AppendTag(nil, 2, protowire.Fixed32Type), math.Float32bits(p.score))
		out = append(out, nested(1, slices.Concat(nested(1, []byte(p.text)), score, number(3, uint64(p.kind))))...)
	}
	return string(slices.Concat(out, nested(2, number(3, algorithm)), nested(3, number(4, 0))))
}

// sentencePieceFolder has sentencePieces in a tokenizer.json. Its normalizer marks spaces,
// as Gemma's does, and may put one first, as Llama 2's does.
func sentencePieceFolder(prepends bool, added ...object) folder {
	vocab := object{}
	for id, piece := range sentencePieces() {
		vocab[piece.text] = id
	}
	steps := []object{{"type": "Replace", "pattern": object{"String": " "}, "content": "▁"}}
	if prepends {
		steps = append(steps, object{"type": "Prepend", "prepend": "▁"})
	}
	merges := []string{"a b", "▁ ab", "b a", "b ."}
	return folder{"tokenizer.json": object{
		"added_tokens": added,
		"normalizer":   object{"type": "Sequence", "normalizers": steps},
		"model":        object{"vocab": vocab, "merges": merges, "unk_token": "<unk>", "byte_fallback": true},
		"decoder": object{"type": "Sequence", "decoders": []object{
			{"type": "Replace", "pattern": object{"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
		}},
	}}
}
