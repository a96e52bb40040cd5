package tokenizer

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/job"
)

// ImportOptions configures Import.
type ImportOptions struct {
	// Rows is the number of embedding rows, to which the vocabulary is padded or cut;
	// 0 leaves its size alone.
	Rows int
	// Pre, if not empty, names the split rule in place of the checkpoint's own.
	Pre string
	// OverBase says that the folder is an adapter's, and that the keys hold the tokenizer of its base.
	// Whatever the folder lacks stays the base's.
	OverBase bool
	// Pooled says that the model embeds or ranks, so that the token which ends its texts
	// must be the EOS, whichever one ends a reply.
	Pooled bool
	// TurnEnd, if not nil, is given the keys as they stand, and returns the token with which their
	// chat template ends a turn, if there is one. That becomes a stop token.
	TurnEnd  func(*gguf.Metadata) (int32, bool)
	Progress job.Progress
}

// SourceFiles reports whether Import reads a repository's file, named with slashes.
func SourceFiles(name string) bool {
	switch name {
	case "tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json", "merges.txt",
		tekkenName, tiktokenName, fairseqModelName,
		"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
		"generation_config.json", "config.json", "chat_template.jinja", "chat_template.json":
		return true
	}
	return path.Dir(name) == templateFolder && path.Ext(name) == ".jinja"
}

// importer gathers a folder's tokenizer.
type importer struct {
	ImportOptions
	dir    string
	config configs
	base   *base // nil without OverBase

	model   string // a value of keyModel
	entries []entry
	ids     map[string]int32 // the inverse of entries
	merges  []string         // "left right", by rank

	// How a byte-level vocabulary cuts text.
	rule            *rule
	nfc, wholeWords bool
	trainedSplit    bool
	// Where a SentencePiece vocabulary puts a leading space.
	spacePrefix bool
	prepend     string
	// normalizesSpaces is the value of keyNormalizesSpaces.
	normalizesSpaces bool
	// doublesSpace is the value of keyDoublesSpace.
	doublesSpace bool
	// How a Unigram vocabulary normalizes.
	characterMap   []byte
	collapseSpaces bool
	// How a WordPiece vocabulary normalizes.
	lowercase, stripAccents bool

	roles          map[string]int32 // by the names in roleKeys
	stops          []int32          // the EOS token first
	addBOS, addEOS bool
	addSeparator   bool
	templates      map[string]string // by name
}

// entry is one token. The zero value is a gap among the ids.
type entry struct {
	text  string
	kind  int32
	score float32
	flags flag
	// notNormalized is set once a file has said so of an added token.
	notNormalized bool
}

// Import reads the tokenizer and chat templates of a checkpoint folder into the
// tokenizer.* keys of meta. After an error meta is unchanged.
func Import(dir string, meta *gguf.Metadata, o ImportOptions) error {
	if o.Rows < 0 || o.Rows > MaxTokens {
		return fmt.Errorf("the embedding has %d rows, and a vocabulary may have up to %d tokens", o.Rows, MaxTokens)
	}
	o.Pre = strings.ToLower(strings.TrimSpace(o.Pre))
	if r := ruleNamed(o.Pre); o.Pre != "" && (r == nil || r.alphabet != bytesAsCharacters) {
		return fmt.Errorf("--tokenizer-pre %q is not a known byte-level split rule: choose one of %s",
			o.Pre, ruleNames())
	}
	im := &importer{ImportOptions: o, dir: dir, ids: map[string]int32{}, roles: map[string]int32{}}
	if o.OverBase {
		im.base = newBase(meta)
	}
	if err := im.readConfigs(); err != nil {
		return err
	}
	file, err := im.readVocabulary()
	if err != nil {
		return err
	}
	if err := im.addTokens(file); err != nil {
		return err
	}
	if err := im.assignRoles(file); err != nil {
		return err
	}
	if err := im.readTemplates(); err != nil {
		return err
	}
	im.inherit()
	if err := im.fitRows(); err != nil {
		return err
	}
	im.settleAdded()
	if im.model == modelGemma4 {
		im.settleGemma4()
	}
	im.stopAtTurnEnd()
	im.warnOfLimits()
	if o.OverBase {
		im.writeOverBase()
	} else {
		im.write(meta)
	}
	// A base that lends its vocabulary may come from llama.cpp's converter, and then its name is all that tells.
	if !im.borrowsVocabulary() {
		FitName(meta)
	}
	return nil
}

func (im *importer) path(name string) string { return filepath.Join(im.dir, name) }

// readJSON decodes a file that may be absent, and reports whether it was there.
func (im *importer) readJSON(name string, v any) (bool, error) {
	err := pyjson.ReadFile(im.path(name), v)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// readText returns a text file that may be absent, with line ends as Python reads them.
func (im *importer) readText(name string, limit int64) (string, bool, error) {
	text, err := pyjson.ReadText(im.path(name), limit)
	if errors.Is(err, fs.ErrNotExist) {
		return "", false, nil
	}
	return text, err == nil, err
}

// readList is readText for a file of tokens or merges. An empty one is what a failed download leaves.
func (im *importer) readList(name string) (string, bool, error) {
	text, found, err := im.readText(name, pyjson.MaxBytes)
	if found && strings.TrimSpace(text) == "" {
		return "", false, fmt.Errorf("%s is empty: fetch it again", im.path(name))
	}
	return text, found, err
}

// readVocabulary reads the base tokens from the best source that the folder has,
// and returns tokenizer.json if it has that.
func (im *importer) readVocabulary() (*tokenizerFile, error) {
	file := new(tokenizerFile)
	if found, err := im.readJSON("tokenizer.json", file); found {
		return file, im.useTokenizerFile(file)
	} else if err != nil {
		return nil, err
	}
	for _, use := range []func() (bool, error){
		im.useTekken, im.useTiktoken, im.useVocabAndMerges, im.useModelFile, im.useFairseqModel, im.useWordList,
	} {
		if found, err := use(); found || err != nil {
			return nil, err
		}
	}
	if im.useBaseVocabulary() {
		return nil, nil
	}
	return nil, fmt.Errorf("%s has no tokenizer: copy tokenizer.json, tokenizer.model, %s, %s, "+
		"vocab.txt, or vocab.json and merges.txt from the base model", im.dir, tekkenName, tiktokenName)
}

// put gives an id its token, in place of any other.
func (im *importer) put(id int, e entry, file string) error {
	if id < 0 || id >= MaxTokens {
		return fmt.Errorf("%s: token %q has id %d, outside 0 to %d", im.path(file), e.text, id, MaxTokens-1)
	}
	if id >= len(im.entries) {
		im.entries = append(im.entries, make([]entry, id+1-len(im.entries))...)
	}
	if old := im.entries[id]; old.kind != 0 {
		delete(im.ids, old.text)
	}
	im.entries[id], im.ids[e.text] = e, int32(id)
	return nil
}

// putPiece gives the next id to a token, which must be new.
func (im *importer) putPiece(e entry, file string) error {
	if other, seen := im.ids[e.text]; seen {
		return fmt.Errorf("%s: pieces %d and %d are both %.80q", im.path(file), other, len(im.entries), e.text)
	}
	return im.put(len(im.entries), e, file)
}

// fitRows makes the vocabulary as long as the embedding, and fills its gaps.
func (im *importer) fitRows() error {
	if im.Rows > 0 && len(im.entries) > im.Rows {
		if err := im.cutExcess(); err != nil {
			return err
		}
	}
	im.entries = append(im.entries, make([]entry, max(0, im.Rows-len(im.entries)))...)
	for id, e := range im.entries {
		if e.text != "" {
			continue
		}
		// llama.cpp aborts on two tokens of one spelling.
		name := fmt.Sprintf("[PAD%d]", id)
		for lookup(im.ids, name) != none {
			name += "_"
		}
		im.entries[id] = entry{text: name, kind: typeUnused, score: -10000}
	}
	return nil
}

// cutExcess drops the tokens that have no embedding row, unless the model needs one.
func (im *importer) cutExcess() error {
	excess := fmt.Sprintf("the tokenizer has %d tokens but the embedding has %d rows", len(im.entries), im.Rows)
	var names []string
	for id := im.Rows; id < len(im.entries); id++ {
		e := im.entries[id]
		if e.kind == 0 {
			continue
		}
		if need := im.need(int32(id)); need != "" {
			return fmt.Errorf("%s, and token %d, %q, is %s: "+
				"resize the model's embeddings, or use the tokenizer that it was trained with",
				excess, id, e.text, need)
		}
		if len(names) < 8 {
			names = append(names, fmt.Sprintf("%q", e.text))
		} else if len(names) == 8 {
			names = append(names, "and more")
		}
		delete(im.ids, e.text)
	}
	im.Progress.Warnf("%s: leaving out ids %d to %d (%s)",
		excess, im.Rows, len(im.entries)-1, strings.Join(names, ", "))
	im.entries = im.entries[:im.Rows]
	maps.DeleteFunc(im.roles, func(_ string, id int32) bool { return int(id) >= im.Rows })
	im.merges = slices.DeleteFunc(im.merges, func(merge string) bool {
		return lookup(im.ids, strings.Replace(merge, " ", "", 1)) == none
	})
	return nil
}

// need says why the model cannot do without a token, or returns "".
func (im *importer) need(id int32) string {
	e := im.entries[id]
	if slices.Contains(im.stops, id) {
		return "a stop token"
	}
	if im.model == modelUnigram && lookup(im.roles, "unk") == id {
		return "what unknown characters become"
	}
	if im.addBOS && lookup(im.roles, "bos") == id {
		return "put before every text"
	}
	for _, source := range im.templates {
		used := e.kind != typeNormal && strings.Contains(source, e.text)
		for role, roleID := range im.roles {
			used = used || roleID == id && strings.Contains(source, role+"_token")
		}
		if used {
			return "used by the chat template"
		}
	}
	return ""
}

// warnOfLimits says where llama.cpp will not do as the checkpoint does.
func (im *importer) warnOfLimits() {
	if im.rule != nil && im.rule.recent {
		im.Progress.Warnf("the split rule %s is new: older builds of llama.cpp, such as b9222, refuse it", im.Pre)
	}
	im.warnOfStops()
}

func (im *importer) write(meta *gguf.Metadata) {
	tokens := make([]string, len(im.entries))
	types := make([]int32, len(im.entries))
	scores := make([]float32, len(im.entries))
	for id, e := range im.entries {
		tokens[id], types[id], scores[id] = e.text, e.kind, e.score
	}
	meta.Set(keyModel, im.model)
	meta.Set(keyPre, im.Pre)
	meta.Set(keyTokens, tokens)
	meta.Set(keyTypes, types)
	switch im.model {
	case modelWordPiece:
		im.writeWordPiece(meta, tokens)
	case modelByteLevel:
		meta.Set(keyMerges, append([]string{}, im.merges...))
		if im.nfc {
			meta.Set(keyNFC, true)
		}
		if im.wholeWords != im.rule.wholeWords {
			meta.Set(keyIgnoreMerges, im.wholeWords)
		}
		if im.trainedSplit {
			meta.Set(keyTrainedSplit, true)
		}
	case modelGemma4:
		meta.Delete(keyPre) // the model implies it
		meta.Set(keyScores, scores)
		meta.Set(keyMerges, append([]string{}, im.merges...))
		meta.Set(keySpacePrefix, false)
	case modelUnigram:
		meta.Set(keyScores, scores)
		meta.Set(keySpacePrefix, im.spacePrefix)
		meta.Set(keyCollapseSpaces, im.collapseSpaces)
		meta.Set(keyTrainedSplit, im.trainedSplit)
		if len(im.characterMap) > 0 {
			meta.Set(keyCharacterMap, im.characterMap)
		}
	default:
		meta.Set(keyScores, scores)
		meta.Set(keySpacePrefix, im.spacePrefix)
		if im.spacePrefix && im.prepend != "" {
			meta.Set(keyPrepend, im.prepend)
		}
	}
	im.writeFlags(meta)
	im.writeRoles(meta)
	im.writeStops(meta)
	im.writeTemplates(meta)
}
