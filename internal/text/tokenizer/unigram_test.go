package tokenizer

import (
	"encoding/base64"
	"encoding/binary"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// smallMap replaces X with "a", and X followed by an acute accent with "b".
func smallMap() []byte {
	const hasValue, isValue = 1 << 8, 1 << 31
	units := make([]uint32, 5*256)
	units[0] = 256 << 10
	at := uint32(256)
	for i, label := range []byte("X\u0301") {
		node := at ^ uint32(label)
		at += 256
		units[node] = (node^at)<<10 | uint32(label)
		if i != 1 {
			units[node] |= hasValue
			units[at] = isValue | uint32(i)
		}
	}
	data := binary.LittleEndian.AppendUint32(nil, uint32(4*len(units)))
	for _, unit := range units {
		data = binary.LittleEndian.AppendUint32(data, unit)
	}
	return append(data, "a\x00b\x00"...)
}

// Ids in unigramFolder.
const uniStart, uniEnd, uniUnknown, uniSpace, uniB, uniSpaceA, uniAB, uniBB = 0, 1, 2, 3, 5, 6, 7, 8

func unigramFolder() (folder, object) {
	marker, text := func(id string) object { return object{"SpecialToken": object{"id": id}} }, object{}
	file := object{
		"normalizer": object{
			"type": "Precompiled", "precompiled_charsmap": base64.StdEncoding.EncodeToString(smallMap()),
		},
		"pre_tokenizer": object{
			"type": "Sequence", "pretokenizers": []object{{"type": "WhitespaceSplit"}, {"type": "Metaspace"}},
		},
		"post_processor": object{
			"type": "TemplateProcessing", "single": []object{marker("<s>"), text, marker("</s>")},
			"pair": []object{marker("<s>"), text, marker("</s>"), marker("</s>"), text, marker("</s>")},
		},
		"model": object{"unk_id": uniUnknown, "vocab": [][]any{
			{"<s>", 0}, {"</s>", 0}, {"<unk>", 0}, {"▁", -1}, {"a", -3}, {"b", -5}, {"▁a", -2}, {"ab", -2}, {"bb", -1},
		}},
	}
	return folder{"tokenizer.json": file}, file
}

func TestUnigramTakesTheLikeliestTokens(t *testing.T) {
	files, _ := unigramFolder()
	tok := files.load(t, ImportOptions{Pooled: true})
	wantIDs(t, tok.Tokenizer, "ab", false, uniSpace, uniAB)
	wantIDs(t, tok.Tokenizer, "  abb \n a ", false, uniSpaceA, uniBB, uniSpaceA)
	wantIDs(t, tok.Tokenizer, "a中文\xffb", false, uniSpaceA, uniUnknown, uniB)
	wantIDs(t, tok.Tokenizer, "<s>a</s>b", true, uniStart, uniSpaceA, uniEnd, uniSpace, uniB)
	if id, added := tok.Separator(); id != uniEnd || !added {
		t.Errorf("the separator is %d (%v)", id, added)
	}
	long := slices.Repeat([]int32{uniSpaceA, uniBB}, window)
	wantIDs(t, tok.Tokenizer, strings.Repeat("abb\t", window), false, long...)
}

func TestCharacterMapFollowsTheLibraryThatTheFileCameFrom(t *testing.T) {
	files, _ := unigramFolder()
	tok := files.load(t, ImportOptions{})
	wantIDs(t, tok.Tokenizer, "X X\u0301", false, uniSpaceA, uniSpaceA)
	tok.meta.Delete(keyTrainedSplit)
	converted, err := Load(tok.meta)
	testenv.Must(t, err)
	wantIDs(t, converted, "X X\u0301", false, uniSpaceA, uniSpace, uniB)
}

func TestUnigramThatGGUFCannotHoldIsRefused(t *testing.T) {
	for want, change := range map[string]func(file, model object){
		"byte fallback": func(_, model object) { model["byte_fallback"] = true },
		"unk_id":        func(_, model object) { model["unk_id"] = nil },
		"item 0":        func(_, model object) { model["vocab"] = []any{"a"} },
		`"Lowercase"`:   func(file, _ object) { file["normalizer"] = object{"type": "Lowercase"} },
		"no Metaspace":  func(file, _ object) { file["pre_tokenizer"] = nil },
		"cut short":     func(file, _ object) { file["normalizer"].(object)["precompiled_charsmap"] = "AAQAAAAA" },
	} {
		files, file := unigramFolder()
		change(file, file["model"].(object))
		_, err := files.try(t, ImportOptions{})
		testenv.WantError(t, err, want)
	}
}

func TestGemma4KeepsItsMergesAndGuardsItsPrintedMarkers(t *testing.T) {
	const idChannel = idDot + 1
	files := sentencePieceFolder(false, object{"id": idChannel, "content": "<|channel>", "special": true})
	files["config.json"] = object{"model_type": "gemma4_text"}
	tok := files.load(t, ImportOptions{})
	model, _ := tok.meta.String(keyModel)
	types, _ := tok.meta.Ints(keyTypes)
	if model != modelGemma4 || types[idChannel] != typeUserDefined || !tok.IsControl(idChannel) {
		t.Errorf("the model is %q, and the marker has the type %d", model, types[idChannel])
	}
	wantIDs(t, tok.Tokenizer, "ab ab<|channel>\n", true, idAB, idSpaceAB, idChannel, 3+'\n')
}

func FuzzUnigram(f *testing.F) {
	files, _ := unigramFolder()
	imported := files.load(f, ImportOptions{}).meta
	f.Add(smallMap(), "X\u0301 abb\xff", uint8(7))
	f.Fuzz(func(t *testing.T, characters []byte, text string, settings uint8) {
		meta := imported.Clone()
		meta.Set(keyCharacterMap, characters)
		for i, key := range []string{keyTrainedSplit, keyCollapseSpaces, keySpacePrefix} {
			meta.Set(key, settings>>i&1 != 0)
		}
		tok, err := Load(meta)
		if err != nil {
			return
		}
		ids, err := tok.Encode(text, true)
		if err != nil || slices.ContainsFunc(ids, func(id int32) bool { return !tok.has(id) }) {
			t.Fatalf("got %v, %v", ids, err)
		}
	})
}

func FuzzImportUnigram(f *testing.F) {
	_, file := unigramFolder()
	delete(file, "normalizer")
	f.Add(false, marshal(f, file))
	f.Add(true, modelProto(slices.Delete(sentencePieces(), 3, 259), algorithmUnigram))
	f.Fuzz(func(t *testing.T, fairseq bool, content string) {
		files := folder{"tokenizer.json": content}
		if fairseq {
			files = folder{fairseqModelName: content}
		}
		meta := new(gguf.Metadata)
		if Import(files.write(t), meta, ImportOptions{Rows: 16}) != nil {
			return
		}
		tok, err := Load(meta)
		testenv.Must(t, err)
		ids, err := tok.Encode("ab <s>é", true)
		if err != nil || slices.ContainsFunc(ids, func(id int32) bool { return !tok.has(id) }) {
			t.Fatalf("got %v, %v", ids, err)
		}
	})
}
