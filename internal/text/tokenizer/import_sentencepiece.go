package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// modelFile is what matters of SentencePiece's ModelProto.
type modelFile struct {
	pieces                 []entry
	algorithm              uint64
	spacePrefix, collapses bool
	characterMap           []byte
}

const algorithmUnigram, algorithmBPE = 1, 2

const modelFileName = "tokenizer.model"

// field is one field of a protocol buffer: a number, or the bytes of a string or message.
type field struct {
	tag    protowire.Number
	number uint64
	bytes  []byte
}

func eachField(data []byte, visit func(field) error) error {
	for len(data) > 0 {
		tag, kind, size := protowire.ConsumeTag(data)
		if size < 0 {
			return protowire.ParseError(size)
		}
		data = data[size:]
		f := field{tag: tag}
		switch kind {
		case protowire.VarintType:
			f.number, size = protowire.ConsumeVarint(data)
		case protowire.BytesType:
			f.bytes, size = protowire.ConsumeBytes(data)
		case protowire.Fixed32Type:
			var bits uint32
			bits, size = protowire.ConsumeFixed32(data)
			f.number = uint64(bits)
		default:
			size = protowire.ConsumeFieldValue(tag, kind, data)
		}
		if size < 0 {
			return protowire.ParseError(size)
		}
		if err := visit(f); err != nil {
			return err
		}
		data = data[size:]
	}
	return nil
}

func parseModelFile(data []byte) (*modelFile, error) {
	m := &modelFile{algorithm: algorithmUnigram, spacePrefix: true, collapses: true}
	err := eachField(data, func(outer field) error {
		// Fields 1 to 3 are a piece, the trainer's settings and the normalizer's.
		if outer.tag > 3 {
			return nil
		}
		if outer.tag == 1 {
			if len(m.pieces) == MaxTokens {
				return fmt.Errorf("more than %d pieces", MaxTokens)
			}
			m.pieces = append(m.pieces, entry{kind: typeNormal})
		}
		return eachField(outer.bytes, func(f field) error {
			switch last := len(m.pieces) - 1; [2]protowire.Number{outer.tag, f.tag} {
			case [2]protowire.Number{1, 1}:
				m.pieces[last].text = string(f.bytes)
			case [2]protowire.Number{1, 2}:
				m.pieces[last].score = math.Float32frombits(uint32(f.number))
			case [2]protowire.Number{1, 3}:
				if f.number < uint64(typeNormal) || f.number > uint64(typeByte) {
					return fmt.Errorf("piece %d has type %d", last, f.number)
				}
				m.pieces[last].kind = int32(f.number)
			case [2]protowire.Number{2, 3}:
				m.algorithm = f.number
			case [2]protowire.Number{3, 2}:
				m.characterMap = f.bytes
			case [2]protowire.Number{3, 3}:
				m.spacePrefix = f.number != 0
			case [2]protowire.Number{3, 4}:
				m.collapses = f.number != 0
			}
			return nil
		})
	})
	if err == nil && len(m.pieces) == 0 {
		err = errors.New("no pieces")
	}
	return m, err
}

// readModelFile returns a SentencePiece model, or nil if the folder has none of that name.
func (im *importer) readModelFile(name string) (*modelFile, error) {
	path := im.path(name)
	data, err := pyjson.ReadBytes(path, pyjson.MaxBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	m, err := parseModelFile(data)
	if err != nil {
		return nil, fmt.Errorf("%s is not a whole SentencePiece model (%w): "+
			"download it again, or add tokenizer.json", path, err)
	}
	if m.algorithm != algorithmUnigram && m.algorithm != algorithmBPE {
		return nil, fmt.Errorf("%s is a SentencePiece model of type %d, and zq reads only Unigram (1) and BPE (2)",
			path, m.algorithm)
	}
	return m, nil
}

// useModelFile takes the vocabulary from tokenizer.model alone, if the folder has it.
func (im *importer) useModelFile() (bool, error) {
	m, err := im.readModelFile(modelFileName)
	if m == nil {
		return false, err
	}
	if m.algorithm == algorithmUnigram {
		im.addBOS = true
		return true, im.useUnigramModel(m, modelFileName)
	}
	for _, piece := range m.pieces {
		if err := im.putPiece(piece, modelFileName); err != nil {
			return true, err
		}
	}
	if m.collapses || len(m.characterMap) > 0 {
		im.Progress.Warnf("tokenizer.model normalizes characters or collapses spaces, which GGUF cannot express: " +
			"text is tokenized as it stands")
	}
	im.spacePrefix, im.addBOS = m.spacePrefix, true
	if legacy := im.config.tokenizer.Legacy; legacy != nil && !*legacy {
		im.prepend = prependFirst
	}
	im.finishSentencePiece(true)
	return true, nil
}

// useSentencePieceFile completes a tokenizer.json whose tokens and merges are read.
func (im *importer) useSentencePieceFile(file *tokenizerFile) error {
	marksSpaces, doubles := false, false
	for _, s := range slices.Concat(file.Normalizer.flat(), file.PreTokenizer.flat()) {
		switch {
		case s.Type == "Prepend":
			im.spacePrefix = true
		case s.Type == "Replace" && s.Pattern.String == " " && s.Content == spaceMark:
			marksSpaces, im.normalizesSpaces = true, true
		case s.Type == "Replace" && s.Pattern.Regex == `\A`+spaceMark && s.Content == spaceMark+spaceMark:
			doubles = true
		case s.Type == "Metaspace":
			marksSpaces = true
			if s.PrependScheme != "never" && (s.AddPrefixSpace == nil || *s.AddPrefixSpace) && !im.spacePrefix {
				im.spacePrefix = true
				im.doublesSpace = doubles
				if !doubles {
					im.prepend = cmp.Or(s.PrependScheme, prependAlways)
				}
			}
		case s.Type == "Split" && s.Pattern.String == " " && marksSpaces:
			// No space is left to split at.
		case im.Pre == "":
			return fmt.Errorf("%s: the tokenizer is not byte-level, and its %q step is no part of SentencePiece: "+
				"pass --tokenizer-pre default to leave the step out", im.path("tokenizer.json"), s.Type)
		}
	}
	if !marksSpaces && !file.Model.ByteFallback {
		return fmt.Errorf("%s: the tokenizer is BPE, but neither byte-level nor SentencePiece, "+
			"and GGUF has no other kind",
			im.path("tokenizer.json"))
	}
	if im.isGemma4() {
		im.startGemma4()
		return nil
	}
	im.scorePieces()
	if id, ok := im.ids[file.Model.Unknown]; ok {
		im.entries[id].kind = typeUnknown
	}
	im.finishSentencePiece(false)
	return nil
}

// scorePieces takes scores and types from tokenizer.model where that holds the same
// pieces. Otherwise a piece scores by the rank of the first merge that makes it.
func (im *importer) scorePieces() {
	merges := im.merges
	im.merges = nil
	// tokenizer.json suffices, so a tokenizer.model that cannot be read is passed over.
	sameText := func(a, b entry) bool { return a.text == b.text }
	m, _ := im.readModelFile(modelFileName)
	if m != nil && m.algorithm == algorithmBPE && slices.EqualFunc(m.pieces, im.entries, sameText) {
		im.entries = m.pieces
		return
	}
	for id := range im.entries {
		e := &im.entries[id]
		e.score = -float32(len(merges))
		if _, isByte := parseByteToken(e.text); isByte {
			e.kind = typeByte
		}
	}
	for rank, merge := range slices.Backward(merges) {
		im.entries[im.ids[strings.Replace(merge, " ", "", 1)]].score = -float32(rank)
	}
}

// finishSentencePiece applies the settings that transformers lays over the files' own.
func (im *importer) finishSentencePiece(fromModelFile bool) {
	im.model, im.Pre = modelSentencePiece, "default"
	config := &im.config.tokenizer
	// For a Llama model, transformers rebuilds the steps from tokenizer_config.json.
	rebuilt := im.config.model.Type == "llama" && strings.HasPrefix(config.Class, "LlamaTokenizer")
	if rebuilt {
		im.prepend, im.normalizesSpaces, im.doublesSpace = prependFirst, false, false
		if config.Legacy != nil && *config.Legacy {
			im.prepend = prependAlways
		}
	}
	if (rebuilt || fromModelFile) && config.AddPrefixSpace != nil {
		im.spacePrefix = *config.AddPrefixSpace
	}
	if lookup(im.ids, "<0x0A>") == none {
		im.Progress.Warnf("the vocabulary has no byte tokens: " +
			"zq reads each character that it lacks as the unknown token, and llama.cpp may stop at one")
	}
}
