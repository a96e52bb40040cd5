package tokenizer

import (
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func wantKey(t *testing.T, meta *gguf.Metadata, key string, want any) {
	t.Helper()
	if got, _ := meta.Get(key); !reflect.DeepEqual(got, want) {
		t.Errorf("%s is %v, want %v", key, got, want)
	}
}

func wantSame(t *testing.T, got, want *gguf.Metadata) {
	t.Helper()
	if !slices.Equal(got.Keys(), want.Keys()) {
		t.Errorf("got the keys %q, want %q", got.Keys(), want.Keys())
	}
	for _, key := range want.Keys() {
		value, _ := want.Get(key)
		wantKey(t, got, key, value)
	}
}

const qwen2Regex = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|` +
	`\s*[\r\n]+|\s+(?!\S)|\s+`

func TestChoosesRuleFromSteps(t *testing.T) {
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false}
	sequence := func(steps ...object) object { return object{"type": "Sequence", "pretokenizers": steps} }
	isolate := func(pattern string) object {
		return object{"type": "Split", "pattern": object{"Regex": pattern}, "behavior": "Isolated"}
	}
	digits := object{"type": "Digits", "individual_digits": true}
	llama3 := strings.Replace(qwen2Regex, `|\p{N}|`, `|\p{N}{1,3}|`, 1)
	for want, steps := range map[string]object{
		"gpt-2": byteLevel, "smollm": sequence(digits, byteLevel), "qwen2": splitBy(qwen2Regex),
		"llama-bpe": splitBy(llama3), "dbrx": splitBy(llama3), "tekken": splitBy(patternTekken),
		"falcon": sequence(object{"type": "Punctuation", "behavior": "Contiguous"}, byteLevel,
			object{"type": "Digits"}, isolate("[0-9][0-9][0-9]")),
		"deepseek-coder": sequence(isolate("[\r\n]"), isolate(`\s?\p{L}+`), isolate(`\s?\p{P}+`),
			isolate("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"), digits,
			object{"type": "ByteLevel", "use_regex": false}),
	} {
		f, file := byteLevelFolder()
		file["pre_tokenizer"] = steps
		file["model"].(object)["ignore_merges"] = want == "llama-bpe" || want == "tekken"
		wantKey(t, f.load(t, ImportOptions{}).meta, keyPre, want)
	}
}

func TestCheckpointKeepsTheSplitThatLlamaCppOnlyApproaches(t *testing.T) {
	f, file := byteLevelFolder()
	file["pre_tokenizer"] = splitBy(trainedKimi)
	file["model"].(object)["vocab"].(object)["oA"] = 300
	file["model"].(object)["merges"] = []string{"o A"}
	tok := f.load(t, ImportOptions{})
	wantKey(t, tok.meta, keyPre, "kimi-k2")
	wantIDs(t, tok.Tokenizer, "oA", false, 'o', 'A')
	tok.meta.Delete(keyTrainedSplit)
	wantIDs(t, reload(t, tok.meta), "oA", false, 300)
}

func TestImportPrefersRulesThatOlderRuntimesKnow(t *testing.T) {
	f, file := byteLevelFolder()
	file["pre_tokenizer"] = splitBy(patternGPT4o)
	file["model"].(object)["ignore_merges"] = true
	wantKey(t, f.load(t, ImportOptions{}).meta, keyPre, "gpt-4o")
	file["pre_tokenizer"] = splitBy(patternTekkenNum3)
	if warnings := f.load(t, ImportOptions{}).warnings; !strings.Contains(warnings, "tekken-num3 is new") {
		t.Errorf("the warnings are %q", warnings)
	}
}

func TestRefusesUnknownRule(t *testing.T) {
	f, file := byteLevelFolder()
	file["pre_tokenizer"] = splitBy(strings.Replace(qwen2Regex, `'d)`, `'d|'em)`, 1))
	result, err := f.try(t, ImportOptions{})
	testenv.WantError(t, err, "tokenizer.json", "--tokenizer-pre qwen2")
	if keys := result.meta.Keys(); len(keys) > 0 {
		t.Errorf("a failed import set %q", keys)
	}
	wantKey(t, f.load(t, ImportOptions{Pre: "Qwen2"}).meta, keyPre, "qwen2")
	_, err = f.try(t, ImportOptions{Pre: "qwen"})
	testenv.WantError(t, err, `"qwen"`, "llama-bpe")

	file["pre_tokenizer"], file["normalizer"] = splitBy(qwen2Regex), object{"type": "Lowercase"}
	_, err = f.try(t, ImportOptions{})
	testenv.WantError(t, err, "Lowercase", "--tokenizer-pre qwen2")
}

func TestNormalizerAndWholeWordsFollowTheFile(t *testing.T) {
	f, file := byteLevelFolder()
	file["pre_tokenizer"] = splitBy(qwen2Regex)
	model := file["model"].(object)
	model["merges"] = testMerges[:3]
	wantIDs(t, f.load(t, ImportOptions{}).Tokenizer, "hello\ne\u0301", false, idHell, 'o', '\n', 'e', 0xcc, 0x81)
	file["normalizer"], model["ignore_merges"] = object{"type": "NFC"}, true
	tok := f.load(t, ImportOptions{})
	wantIDs(t, tok.Tokenizer, "hello\ne\u0301", false, idHello, '\n', 0xc3, 0xa9)
	tok.meta.Delete(keyNFC) // as in llama.cpp's files of Qwen, whose vectors are not normalized
	wantIDs(t, reload(t, tok.meta), "e\u0301", false, 'e', 0xcc, 0x81)
}

func TestMergesInAnyForm(t *testing.T) {
	f, file := byteLevelFolder()
	want := f.load(t, ImportOptions{})
	wantIDs(t, want.Tokenizer, "hello   he", false, idHello, idSpaces, ' ', idHe)
	var pairs [][]string
	for _, merge := range testMerges {
		pairs = append(pairs, strings.Fields(merge))
	}
	file["model"].(object)["merges"] = pairs
	wantSame(t, f.load(t, ImportOptions{}).meta, want.meta)

	wantSame(t, folder{
		"vocab.json":              file["model"].(object)["vocab"],
		"merges.txt":              "\ufeff#version: 0.2\r\n" + strings.Join(testMerges, "\r\n") + "\r\n\r\n",
		"added_tokens.json":       object{"<|im_start|>": idStart, "[END]": idEnd, "<think>": idThink},
		"special_tokens_map.json": object{"eos_token": object{"content": "[END]"}},
	}.load(t, ImportOptions{}).meta, want.meta)
}

func TestTypesAddedTokens(t *testing.T) {
	f, _ := byteLevelFolder()
	f["tokenizer_config.json"] = object{
		"added_tokens_decoder": object{"262": object{"content": "[END]", "special": false}},
	}
	tok := f.load(t, ImportOptions{})
	if types, _ := tok.meta.Ints(keyTypes); !slices.Equal(types[idSpaces:], []int32{1, 3, 3, 4}) {
		t.Errorf("the types end in %v", types[idSpaces:])
	}
	wantIDs(t, tok.Tokenizer, "<|im_start|>he<think>[END]", true, idStart, idHe, idThink, idEnd)
	wantIDs(t, tok.Tokenizer, "<think>[END]", false, idThink, '[', 'E', 'N', 'D', ']')
}

func TestAddedTokensStripSpace(t *testing.T) {
	f, file := byteLevelFolder()
	added := file["added_tokens"].([]object)
	added[1]["rstrip"], added[2]["lstrip"] = true, true
	wantIDs(t, f.load(t, ImportOptions{}).Tokenizer, "a [END] \nb <think> ", true, 'a', ' ', idEnd, 'b', idThink, ' ')
}

func TestFitsVocabularyToRows(t *testing.T) {
	f, _ := byteLevelFolder()
	padded := f.load(t, ImportOptions{Rows: 320})
	if padded.Size() != 320 || padded.tokens[319] != "[PAD319]" || padded.types[byteLevelSize] != 5 ||
		padded.Piece(319) != nil {
		t.Errorf("padded with %q of types %v", padded.tokens[byteLevelSize:], padded.types[byteLevelSize:])
	}
	cut := f.load(t, ImportOptions{Rows: idThink})
	if cut.Size() != idThink || !strings.Contains(cut.warnings, `"<think>"`) {
		t.Errorf("%d tokens, and the warnings %q", cut.Size(), cut.warnings)
	}
	_, err := f.try(t, ImportOptions{Rows: idEnd})
	testenv.WantError(t, err, "264 tokens", "262 rows", `"[END]"`, "stop token")
	f["chat_template.jinja"] = "<think>"
	_, err = f.try(t, ImportOptions{Rows: idThink})
	testenv.WantError(t, err, `"<think>"`, "chat template")
}

func TestKeepsEveryStop(t *testing.T) {
	f, _ := byteLevelFolder()
	f["generation_config.json"] = object{"eos_token_id": []int{idStart, idEnd}}
	tok := f.load(t, ImportOptions{})
	wantKey(t, tok.meta, keyEOS, uint32(idEnd))
	wantKey(t, tok.meta, keyEOT, uint32(idStart))
	if !tok.IsStop(idStart) || !tok.IsStop(idEnd) || tok.IsStop(idThink) {
		t.Errorf("the stops are %v", tok.stops)
	}
	f["generation_config.json"] = object{"eos_token_id": []int{idStart, 7, 9, 999}}
	tok = f.load(t, ImportOptions{})
	wantKey(t, tok.meta, keyEOM, uint32(7))
	if !tok.IsStop(9) || !strings.Contains(tok.warnings, "token 9") || !strings.Contains(tok.warnings, "999") {
		t.Errorf("the stops are %v, and the warnings %q", tok.stops, tok.warnings)
	}
}

func TestFindsBOSInPostProcessor(t *testing.T) {
	f, file := byteLevelFolder()
	f["config.json"] = object{"bos_token_id": idStart}
	if id, added := f.load(t, ImportOptions{}).BOS(); id != idStart || added {
		t.Errorf("without a post-processor BOS is %d, %v", id, added)
	}
	file["post_processor"] = object{"type": "Sequence", "processors": []object{{"type": "ByteLevel"}, {
		"type":   "TemplateProcessing",
		"single": []object{{"SpecialToken": object{"id": "<|im_start|>"}}, {"Sequence": object{"id": "A"}}},
	}}}
	if id, added := f.load(t, ImportOptions{}).BOS(); id != idStart || !added {
		t.Errorf("with a post-processor BOS is %d, %v", id, added)
	}
}

func TestReadsTemplatesFromEveryPlace(t *testing.T) {
	inline := func(template any) object { return object{"eos_token": "[END]", "chat_template": template} }
	named := []object{{"name": "default", "template": "A\nB"}, {"name": "tool_use", "template": "T"}}
	for name, c := range map[string]struct {
		files        folder
		tools, warns bool
	}{
		"inline": {files: folder{"tokenizer_config.json": inline("A\nB")}},
		"json":   {files: folder{"chat_template.json": inline("A\nB")}},
		"list":   {files: folder{"tokenizer_config.json": inline(named)}, tools: true},
		"jinja": {files: folder{
			"chat_template.jinja": "\ufeffA\r\nB", "additional_chat_templates/tool_use.jinja": "T",
		}, tools: true},
		"equal":  {files: folder{"chat_template.jinja": "A\nB", "tokenizer_config.json": inline("A\nB")}},
		"differ": {files: folder{"chat_template.jinja": "A\nB", "tokenizer_config.json": inline("old")}, warns: true},
	} {
		t.Run(name, func(t *testing.T) {
			f, _ := byteLevelFolder()
			maps.Copy(f, c.files)
			tok := f.load(t, ImportOptions{})
			wantKey(t, tok.meta, keyTemplate, "A\nB")
			if c.tools {
				wantKey(t, tok.meta, keyTemplate+".tool_use", "T")
				wantKey(t, tok.meta, keyTemplates, []string{"tool_use"})
			}
			if strings.Contains(tok.warnings, "using that of chat_template.jinja") != c.warns {
				t.Errorf("the warnings are %q", tok.warnings)
			}
			for file := range f {
				if !SourceFiles(file) {
					t.Errorf("SourceFiles leaves out %s", file)
				}
			}
		})
	}
}

func TestReadsFoldersAsSaved(t *testing.T) {
	f, file := byteLevelFolder()
	want := f.load(t, ImportOptions{}).meta
	blobs := folder{
		"tokenizer.json": "\ufeff" + strings.ReplaceAll(marshal(t, file), "\n", "\r\n"),
		"tokenizer_config.json": `{"eos_token": "[END]", "bos_token": null, "chat_template": null, ` +
			`"add_bos_token": null, ` +
			`"added_tokens_decoder": null, "model_max_length": Infinity}`,
		"generation_config.json":  `{"temperature": NaN, "eos_token_id": null, "pad_token_id": -1}`,
		"special_tokens_map.json": "null",
	}
	wantSame(t, blobs.load(t, ImportOptions{}).meta, want)
	stored, links := blobs.write(t), t.TempDir()
	for name := range blobs {
		if err := os.Symlink(filepath.Join(stored, name), filepath.Join(links, name)); err != nil {
			t.Skipf("this system makes no links: %v", err)
		}
	}
	got := new(gguf.Metadata)
	if err := Import(links, got, ImportOptions{}); err != nil {
		t.Fatal(err)
	}
	wantSame(t, got, want)
}

func TestSentencePieceFromEitherFile(t *testing.T) {
	vocab := object{}
	for id, piece := range sentencePieces() {
		vocab[piece.text] = id
	}
	file := object{
		"normalizer": object{"type": "Sequence", "normalizers": []object{
			{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": object{"String": " "}, "content": "▁"},
		}},
		"model": object{
			"vocab": vocab, "merges": []string{"a b", "▁ ab", "b a", "b ."},
			"unk_token": "<unk>", "byte_fallback": true,
		},
	}
	for _, f := range []folder{{"tokenizer.model": modelProto(sentencePieces(), 2)}, {"tokenizer.json": file}} {
		tok := f.load(t, ImportOptions{})
		wantIDs(t, tok.Tokenizer, "bab.é", false, idSpace, idB, idAB, idDot, 3+0xc3, 3+0xa9)
		wantIDs(t, tok.Tokenizer, " ab</s>a", true, idSpace, idSpaceAB, 2, idSpace, idA)
		if !tok.IsStop(2) || tok.types[0] != typeUnknown || tok.types[3] != typeByte || tok.warnings != "" {
			t.Errorf("stops %v, types %v, warnings %q", tok.stops, tok.types[:4], tok.warnings)
		}
	}
	file["normalizer"], file["pre_tokenizer"] = nil, object{"type": "Metaspace", "prepend_scheme": "first"}
	tok := folder{"tokenizer.json": file}.load(t, ImportOptions{})
	wantIDs(t, tok.Tokenizer, " ab</s>a", true, idSpaceAB, 2, idA)
	encoder := tok.NewEncoder()
	ids, err := encoder.Push(nil, []byte(" ab"))
	if err == nil {
		ids, err = encoder.Flush(ids)
	}
	if err != nil || !slices.Equal(ids, []int32{idSpace, idSpaceAB}) {
		t.Errorf("the Encoder gives %v, %v, without llama.cpp's leading space", ids, err)
	}
}

func TestImportNamesWhatIsWrong(t *testing.T) {
	proto := modelProto(sentencePieces(), 2)
	for want, f := range map[string]folder{
		"has no tokenizer":          {},
		"not a whole SentencePiece": {"tokenizer.model": proto[:len(proto)/2+1]},
		"byte fallback":             {"tokenizer.model": modelProto(sentencePieces(), 1)},
		"of type 3":                 {"tokenizer.model": modelProto(sentencePieces(), 3)},
		"git lfs pull":              {"tokenizer.model": "version https://git-lfs.github.com/spec/v1\n"},
		`"WordLevel"`:               {"tokenizer.json": `{"model": {"type": "WordLevel"}}`},
		"tokenizer.json: line 2":    {"tokenizer.json": "{\n\"model\": {"},
		"both have id 0":            {"vocab.json": `{"a": 0, "b": 0}`, "merges.txt": "#version"},
		"has id 2000000000":         {"vocab.json": `{"a": 2000000000}`, "merges.txt": "#version"},
		"merges.txt: line 2":        {"vocab.json": `{"a": 0}`, "merges.txt": "\na a"},
		"chat_template must be":     {"tokenizer.model": proto, "chat_template.json": `{"chat_template": 3}`},
	} {
		_, err := f.try(t, ImportOptions{})
		testenv.WantError(t, err, want)
	}
}

func FuzzImport(f *testing.F) {
	f.Add(true, modelProto(sentencePieces()[255:], 2))
	f.Add(false, `{"added_tokens":[{"id":4,"content":"<s>"}],"pre_tokenizer":{"type":"ByteLevel"},`+
		`"model":{"vocab":{"a":0,"aa":1},"merges":["a a"]}}`)
	f.Fuzz(func(t *testing.T, proto bool, content string) {
		files := folder{"tokenizer.json": content}
		if proto {
			files = folder{"tokenizer.model": content}
		}
		meta := new(gguf.Metadata)
		if Import(files.write(t), meta, ImportOptions{Rows: 16}) != nil {
			return
		}
		tok, err := Load(meta)
		if err != nil {
			t.Fatalf("Load refuses what Import wrote: %v", err)
		}
		ids, err := tok.Encode("aa <s>é", true)
		if err != nil || slices.ContainsFunc(ids, func(id int32) bool { return !tok.has(id) }) {
			t.Fatalf("got %v, %v", ids, err)
		}
	})
}

func TestEmptyTemplateFileIsNamed(t *testing.T) {
	f, _ := byteLevelFolder()
	f["chat_template.jinja"] = ""
	if warnings := f.load(t, ImportOptions{}).warnings; !strings.Contains(warnings, "chat_template.jinja is empty") {
		t.Errorf("the warnings are %q", warnings)
	}
}

func TestWordListMayHaveSpaceAtItsLineEnds(t *testing.T) {
	tok := folder{"vocab.txt": "[UNK] \r\n[CLS] \r\n[SEP] \r\ntide \r\n##s \r\n\r\n"}.load(t, ImportOptions{})
	wantIDs(t, tok.Tokenizer, "tides", false, 3, 4)
	if tok.Size() != 5 {
		t.Errorf("it has %d tokens, want 5", tok.Size())
	}
}

func TestEmptyListsAreRefused(t *testing.T) {
	_, err := folder{"vocab.txt": ""}.try(t, ImportOptions{Rows: 10})
	testenv.WantError(t, err, "vocab.txt is empty")
	_, err = folder{"vocab.json": object{"a": 0, "aa": 1}, "merges.txt": ""}.try(t, ImportOptions{})
	testenv.WantError(t, err, "merges.txt is empty")
}

func TestAddedTokenWithoutAnIDIsRefused(t *testing.T) {
	f, _ := byteLevelFolder()
	f["added_tokens.json"] = object{"<tool>": nil}
	_, err := f.try(t, ImportOptions{})
	testenv.WantError(t, err, "added_tokens.json", `"<tool>" has no id`)
}
