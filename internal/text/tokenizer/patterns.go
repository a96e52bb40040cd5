package tokenizer

// The patterns of the split rules. They are those of the models' tokenizer.json files and of llama.cpp.
// Characters beyond ASCII are written as escapes, since an editor that normalizes them would move the ranges.
const (
	contractions = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	lead         = `[^\r\n\p{L}\p{N}]?` // the space or sign that a word may start with
	upper        = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
	lower        = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
	signs        = ` ?[^\s\p{L}\p{N}]+`
	blanks       = `\s*[\r\n]+|\s+(?!\S)|\s+`
	// afterNumbers and afterNumbersSlash are how most patterns end.
	afterNumbers      = `|` + signs + `[\r\n]*|` + blanks
	afterNumbersSlash = `|` + signs + `[\r\n/]*|` + blanks

	plainWords = contractions + `|` + lead + `\p{L}+`
	// A cased word ends where a capital follows a small letter.
	casedWords           = lead + upper + `*` + lower + `+|` + lead + upper + `+` + lower + `*`
	casedContractedWords = lead + upper + `*` + lower + `+` + contractions + `?|` +
		lead + upper + `+` + lower + `*` + contractions + `?`
	// caselessWords is what llama.cpp makes of casedContractedWords, since it reads \p{Lu} and \p{Ll} as \p{L}.
	caselessWords = lead + `[\p{L}\p{M}]+` + contractions + `?`

	patternGPT2   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+|` + signs + `|\s+(?!\S)|\s+`
	patternQwen2  = plainWords + `|\p{N}` + afterNumbers
	patternQwen35 = contractions + `|` + lead + `[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|` + blanks
	patternLlama3 = plainWords + `|\p{N}{1,3}` + afterNumbers
	patternSeed   = plainWords + `|\p{N}| ?[^\s\p{L}\p{N}\r\n]+|` + blanks
	patternTekken = casedWords + `|\p{N}` + afterNumbersSlash
	patternGPT4o  = casedContractedWords + `|\p{N}{1,3}` + afterNumbersSlash
	patternLines  = `[^\n]+|[\n]+`
	patternBloom  = ` ?[^(\s|` + bloomStops + `)]+`
	bloomStops    = ".,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c"
	marksAndSigns = `[\p{P}\$\+<=>\^~\|` + "`]+"

	exaoneWords      = `(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+`
	patternExaoneMoE = contractions + `|` + lead + exaoneWords + `|\p{N}|` + signs + `[\r\n/]?|` + blanks
	horizonLetter    = `(?:\p{L}|\p{M}|\u200C|\u200D)`
	patternHorizon   = contractions + `|` + lead + horizonLetter + `+|\p{N}{1,3}` + afterNumbers

	jais2Words  = plainWords + `|\p{N}{1,3}|` + signs + `[\r\n]*|`
	jais2Blanks = `\s*[\r\n]+|\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|\s{16}(?!\S)|` +
		`\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s{1}`
)

// These cut a number into groups of three digits, counted from its end.
const (
	thousandsTekken   = `\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}`
	patternTekkenNum3 = casedWords + `|` + thousandsTekken + afterNumbersSlash
	thousandsOfWord   = `\d{1,3}(?=(?:\d{3})*\b)`
	afterThousands    = `(?<=\p{N})(?=(?:\p{N}{3})*(?!\p{N}))`
	beforeThousands   = `(?=(?:[0-9]{3})+(?![0-9]))`
)

// DeepSeek's patterns, and those that borrow from them.
const (
	hanAndKana       = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
	eastAsian        = "\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff"
	deepSeekSigns    = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f"
	trailingBlanks   = `\s+$`
	deepSeek3Words   = `[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_` + "`" + `{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+`
	symbols          = `| ?[\p{P}\p{S}]+[\r\n]*|` + blanks
	patternDeepSeek3 = deepSeek3Words + symbols
	patternSpark     = deepSeek3Words + `| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+`

	// deepSeekLetters has the letters of the scripts that have capitals.
	deepSeekLetters = `\s?[A-Za-z` +
		"\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373" +
		"\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481" +
		"\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf" +
		"\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d" +
		"\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4" +
		"\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107" +
		"\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f" +
		"\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d" +
		"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17" +
		"\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb" +
		"\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]+"

	youtuScripts = "[\uac00-\ud7a3\u3131-\u318e]+|" +
		"[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|" +
		"[\u3105-\u312f]+|" + hanAndKana
	afmoeScripts = "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf" +
		"\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)

// Kimi keeps Han characters apart from other letters. llama.cpp has its own ranges for them, and ignores case.
const (
	kimiHan = "[\u4e00-\u9fff\u3400-\u4dbf\U00020000-\U0002a6df\U0002a700-\U0002ebef\uf900-\ufaff" +
		"\U0002f800-\U0002fa1f]"
	patternKimi = kimiHan + `+|` + lead + `[\p{L}-` + kimiHan + `]+` + contractions + `?|\p{N}{1,3}` + afterNumbers

	kimiUpper   = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiLower   = `[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	trainedKimi = `[\p{Han}]+|` + lead + kimiUpper + `*` + kimiLower + `+` + contractions + `?|` +
		lead + kimiUpper + `+` + kimiLower + `*` + contractions + `?|\p{N}{1,3}` + afterNumbers
)
