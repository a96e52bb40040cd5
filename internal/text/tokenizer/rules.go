package tokenizer

import (
	"slices"
	"strings"
	"unicode"
)

// rule is how a BPE vocabulary cuts text into words before merging.
type rule struct {
	// names are the rule's values of keyPre. Import writes the first.
	names []string
	// patterns apply in turn, each cutting every piece into its matches and the gaps
	// between them. They must keep the promises that canCut lists.
	patterns []string
	// trained has the checkpoints' own patterns, where llama.cpp only comes close to them.
	// They apply to the files that have keyTrainedSplit.
	trained []string
	// rewrite, if not nil, changes the text before it is cut.
	rewrite func(string) string
	// spans has the separators of canCut that a word may run across.
	spans    string
	alphabet alphabet
	// nfc is what Import assumes of a folder without tokenizer.json. A GGUF is normalized only if it has keyNFC.
	nfc bool
	// wholeWords takes a word that is a token without merging, and addBOS is the default of keyAddBOS.
	wholeWords, addBOS bool
	// wholeNewlines is wholeWords for runs of newlines alone.
	wholeNewlines bool
	// markLines starts each line with a space, as a Metaspace pre-tokenizer does.
	markLines bool
	// recent says that older builds of llama.cpp, such as b9222, refuse the rule's first name.
	recent bool
}

// alphabet is how a BPE vocabulary spells text.
type alphabet uint8

const (
	bytesAsCharacters alphabet = iota // as GPT-2 does
	markedCharacters                  // as it is, but for spaceMark in place of a space
	plainCharacters
)

// ruleGemma4 is the rule of every file whose keyModel is modelGemma4.
const ruleGemma4 = "gemma4"

func list(items ...string) []string { return items }

// rules lists the split rules by their llama.cpp names. Of those that fit a
// checkpoint equally, Import takes the first.
var rules = []rule{
	{
		names: list("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "exaone4", "gigachat", "granite-docling",
			"roberta-bpe", "jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code", "a.x-4.0",
			"mellum", "modern-bert"),
		patterns: list(patternGPT2),
	},
	{
		names:    list("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"),
		patterns: list(`\p{N}`, patternGPT2),
	},
	{names: list("qwen2", "deepseek-r1-qwen"), patterns: list(patternQwen2), nfc: true},
	{
		names: list("stablelm2", "hunyuan", "megrez", "kormo", "f2llmv2", "domyn-edge", "solar-open", "grok-2",
			"bailingmoe", "bailingmoe2", "llada-moe"),
		patterns: list(patternQwen2),
	},
	{names: list("qwen35"), patterns: list(patternQwen35), nfc: true},
	{
		names:    list("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0", "jina-v5-nano"),
		patterns: list(patternLlama3), wholeWords: true, addBOS: true,
	},
	{names: list("dbrx", "smaug-bpe", "chatglm-bpe"), patterns: list(patternLlama3)},
	{names: list("glm4", "glm5"), patterns: list(patternLlama3), wholeWords: true},
	{names: list("tekken", "pixtral"), patterns: list(patternTekken), wholeWords: true, addBOS: true},
	{names: list("tekken-num3"), patterns: list(patternTekkenNum3), wholeWords: true, addBOS: true, recent: true},
	{
		names: list("nemotron-3.5-embed"), patterns: list(patternTekken), wholeWords: true, addBOS: true, recent: true,
		rewrite: strings.NewReplacer("[\u200c", "[", "<\u200c", "<").Replace,
	},
	{names: list("gpt-4o", "llama4", "minimax-m2", "kanana2", "talkie"), patterns: list(patternGPT4o)},
	{names: list("inkling2", "granite-embed-multi-97m"), patterns: list(patternGPT4o), wholeWords: true, recent: true},
	{names: list("seed-coder"), patterns: list(patternSeed), nfc: true},
	{names: list("falcon"), patterns: list(marksAndSigns, patternGPT2, `[0-9][0-9][0-9]`)},
	{
		names:    list("deepseek-coder"),
		patterns: list(`[\r\n]`, `\s?\p{L}+`, `\s?\p{P}+`, "["+eastAsian+"]+", `\p{N}`),
	},
	{
		// llama.cpp finds no white space in these classes, and keeps digits together.
		names: list("deepseek-llm"),
		patterns: list(`[\r\n]`, deepSeekLetters, `\s?[`+deepSeekSigns+"\u3001\u3002]+", trailingBlanks,
			"["+eastAsian+`-[\s]]+`, `\p{N}+`),
		trained: list(`[\r\n]`, deepSeekLetters, `\s?[`+deepSeekSigns+"\u3000-\u3002]+", trailingBlanks,
			"["+eastAsian+"]+", `\p{N}`),
		spans: " \t",
	},
	{
		names:    list("deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"),
		patterns: list(`\p{N}{1,3}`, hanAndKana, patternDeepSeek3),
	},
	{names: list("spark2_5"), patterns: list(`\p{N}{1,3}`, hanAndKana, patternSpark, `\p{N}`), recent: true},
	{
		names:    list("flint"),
		patterns: list(`\p{N}{1,3}`, hanAndKana, caselessWords+symbols),
		trained:  list(`\p{N}{1,3}`, hanAndKana, casedContractedWords+symbols),
		recent:   true,
	},
	{
		names:      list("youtu"),
		patterns:   list(youtuScripts, caselessWords+`|\p{N}`+afterNumbersSlash),
		trained:    list(youtuScripts, casedContractedWords+`|\p{N}`+afterNumbersSlash),
		wholeWords: true,
	},
	{
		names:    list("tiny_aya", "cohere2moe"),
		patterns: list(afterThousands, caselessWords+`|\p{N}{1,3}`+afterNumbersSlash),
		trained:  list(thousandsOfWord, patternGPT4o),
	},
	{names: list("afmoe"), patterns: list(afterThousands, afmoeScripts, patternDeepSeek3)},
	{names: list("kimi-k2"), patterns: list(patternKimi), trained: list(trainedKimi)},
	{names: list("jais-2"), patterns: list(jais2Words + jais2Blanks)},
	{
		names: list("minicpm5"), patterns: list(`\p{N}{1,3}`, plainWords+`|\p{N}+`+afterNumbers),
		wholeWords: true, recent: true,
	},
	{names: list("ufakzeka"), patterns: list(lead + `\p{L}+|\p{N}` + afterNumbers), recent: true},
	{names: list("k2-horizon"), patterns: list(patternHorizon), recent: true},
	{names: list("laguna"), patterns: list(patternLines, patternQwen2), recent: true},
	{names: list("exaone-moe"), patterns: list(patternExaoneMoE), spans: " "},
	{names: list("bloom", "poro-chat", "gpt3-finnish"), patterns: list(patternBloom)},
	{names: list("viking"), patterns: list(patternBloom, `\p{N}`)},
	{
		names: list("chameleon"),
		patterns: list(`<sentinel:[0-9]+>`, `IMGIMG[A-I]{1,4}Z`, `[\t\n]|    |  `, `\p{N}`,
			`[\p{P}!-/:-@\[-`+"`{-~]", patternGPT2),
		addBOS: true,
	},
	{names: list("superbpe"), patterns: list(`\p{N}+`, beforeThousands), spans: separators},
	{
		names: list("zonos3"), patterns: list(`\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)`),
		spans: separators, recent: true,
	},
	// What llama.cpp does with a file that names no rule.
	{names: list("default"), patterns: list(`[\p{P}\$\+<=>\^~\|]+`, patternGPT2, `\p{N}+`, `[0-9][0-9][0-9]`)},

	// The vocabularies of the remaining rules are not byte-level. Import writes only the first.
	{
		names: list(ruleGemma4, "granite-embed-multi-311m"), patterns: list(patternLines),
		alphabet: markedCharacters, wholeNewlines: true, addBOS: true, spans: separators,
	},
	{
		names: list("sarvam-moe", "domyn-small"), patterns: list(patternLines),
		alphabet: markedCharacters, spans: separators,
	},
	{
		names: list("mmbert"), patterns: list(patternLines, spaceMark+`[^`+spaceMark+`]*`),
		alphabet: markedCharacters, wholeNewlines: true, markLines: true, spans: separators,
	},
	{
		names: list("soprano"), patterns: list(`\p{N}`, `\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+`),
		alphabet: plainCharacters, rewrite: lowerAndCollapse,
	},
	{names: list("whitespace"), patterns: list(`\S+`), alphabet: plainCharacters, spans: separators},
}

// lowerAndCollapse returns text in lower case, with one space for each run of white space.
func lowerAndCollapse(text string) string {
	inBlanks := false
	return strings.Map(func(r rune) rune {
		afterBlank := inBlanks
		inBlanks = unicode.IsSpace(r)
		switch {
		case !inBlanks:
			return r
		case afterBlank:
			return -1
		}
		return ' '
	}, lowercase(text))
}

// lowercase follows Unicode's full mapping, in which one letter becomes two characters.
func lowercase(text string) string {
	return strings.ToLower(strings.ReplaceAll(text, "İ", "i\u0307"))
}

func ruleNamed(name string) *rule {
	for i := range rules {
		if slices.Contains(rules[i].names, name) {
			return &rules[i]
		}
	}
	return nil
}

// ownPatterns returns the patterns as a checkpoint has them.
func (r *rule) ownPatterns() []string {
	if r.trained != nil {
		return r.trained
	}
	return r.patterns
}

// ruleNames lists the first name of each byte-level rule, for messages.
func ruleNames() string {
	var names []string
	for _, r := range rules {
		if r.alphabet == bytesAsCharacters {
			names = append(names, r.names[0])
		}
	}
	return strings.Join(names, ", ")
}
