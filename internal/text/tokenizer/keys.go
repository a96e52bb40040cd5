package tokenizer

// GGUF keys that llama.cpp defines.
const (
	keyName           = "general.name"
	keyArchitecture   = "general.architecture"
	keyModel          = "tokenizer.ggml.model"
	keyPre            = "tokenizer.ggml.pre"
	keyTokens         = "tokenizer.ggml.tokens"
	keyTypes          = "tokenizer.ggml.token_type"
	keyScores         = "tokenizer.ggml.scores"
	keyMerges         = "tokenizer.ggml.merges"
	keyBOS            = "tokenizer.ggml.bos_token_id"
	keyEOS            = "tokenizer.ggml.eos_token_id"
	keyEOT            = "tokenizer.ggml.eot_token_id"
	keyEOM            = "tokenizer.ggml.eom_token_id"
	keyUnknown        = "tokenizer.ggml.unknown_token_id"
	keyPadding        = "tokenizer.ggml.padding_token_id"
	keySeparator      = "tokenizer.ggml.seperator_token_id" // spelled so in the format
	keyMask           = "tokenizer.ggml.mask_token_id"
	keyAddBOS         = "tokenizer.ggml.add_bos_token"
	keyAddEOS         = "tokenizer.ggml.add_eos_token"
	keySpacePrefix    = "tokenizer.ggml.add_space_prefix"
	keyCollapseSpaces = "tokenizer.ggml.remove_extra_whitespaces"
	keyCharacterMap   = "tokenizer.ggml.precompiled_charsmap"
	keyPrepend        = "tokenizer.ggml.metaspace.prepend_scheme"
	keyNFC            = "tokenizer.ggml.normalizer.nfc"
	keyAddSeparator   = "tokenizer.ggml.add_sep_token"
	keyLowercase      = "tokenizer.ggml.normalizer.lowercase"
	keyStripAccents   = "tokenizer.ggml.normalizer.strip_accents"
	keyTemplate       = "tokenizer.chat_template"
	keyTemplates      = "tokenizer.chat_templates"
)

// GGUF keys that llama.cpp passes over. Each is written only where it says
// something that the keys above cannot.
const (
	keyStops        = "tokenizer.ggml.eos_token_ids" // Ollama's list of all stop ids
	keyIgnoreMerges = "tokenizer.zq.ignore_merges"
	keyTrainedSplit = "tokenizer.zq.trained_split" // see rule.trained and unigram.trained
	// keyNormalizesSpaces says that the normalizer, and not a later step, puts spaceMark for a space.
	keyNormalizesSpaces = "tokenizer.zq.normalizes_spaces"
	// keyDoublesSpace says that the normalizer only doubles a leading space, and that a later step puts one
	// before each stretch of text that has none. transformers 5 saves SentencePiece's leading space so.
	keyDoublesSpace = "tokenizer.zq.doubles_leading_space"

	// These list the tokens that have each flag.
	keyStripLeft   = "tokenizer.zq.lstrip_token_ids"
	keyStripRight  = "tokenizer.zq.rstrip_token_ids"
	keySingleWord  = "tokenizer.zq.single_word_token_ids"
	keyNormalized  = "tokenizer.zq.normalized_token_ids"
	keyAlsoAdded   = "tokenizer.zq.added_token_ids"
	keyUnmerged    = "tokenizer.zq.unmerged_token_ids"
	keyAlsoControl = "tokenizer.zq.control_token_ids"
)

// Values of keyModel.
const (
	modelByteLevel     = "gpt2"
	modelSentencePiece = "llama"
	modelWordPiece     = "bert"
	modelUnigram       = "t5"
	// These two are BPE over characters. Import writes only the first.
	modelGemma4     = "gemma4"
	modelWhitespace = "whitespace"
)

// Values of keyTypes. SentencePiece's model files number their pieces' types alike.
const (
	typeNormal int32 = iota + 1
	typeUnknown
	typeControl
	typeUserDefined
	typeUnused
	typeByte
)

// roleKeys maps the names that transformers gives special tokens to their keys.
var roleKeys = []struct{ role, key string }{
	{"bos", keyBOS}, {"eos", keyEOS}, {"unk", keyUnknown},
	{"pad", keyPadding}, {"sep", keySeparator}, {"mask", keyMask},
}
