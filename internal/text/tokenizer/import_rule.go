package tokenizer

import (
	"fmt"
	"slices"
	"strings"
)

// chooseRule finds the split rule that does what a file's patterns do.
func (im *importer) chooseRule(patterns []string, file string) error {
	im.rule = fittingRule(patterns, im.wholeWords)
	switch {
	case im.Pre != "":
		im.rule = ruleNamed(im.Pre)
	case im.rule != nil:
		im.Pre = im.rule.names[0]
	default:
		nearest := nearestRule(patterns)
		return fmt.Errorf("%s: the split rule %.400q is not one that zq and llama.cpp both know. The nearest is %s: "+
			"pass --tokenizer-pre %s to use it, though some text will then get other tokens than in training",
			im.path(file), patterns, nearest, nearest)
	}
	im.trainedSplit = im.rule.trained != nil && slices.Equal(im.rule.trained, patterns)
	return nil
}

// fittingRule returns the first byte-level rule with the given patterns, or nil. A later one is better
// if it alone treats whole words alike, unless older builds of llama.cpp would refuse it.
func fittingRule(patterns []string, wholeWords bool) *rule {
	var best *rule
	for i := range rules {
		r := &rules[i]
		if r.alphabet != bytesAsCharacters || !slices.Equal(r.ownPatterns(), patterns) {
			continue
		}
		if best == nil || best.wholeWords != wholeWords && r.wholeWords == wholeWords && !r.recent {
			best = r
		}
	}
	return best
}

// normalizerStep starts the description of a normalizer that no rule has.
const normalizerStep = "normalizer "

// splitting returns whether the file's steps bring text to NFC, and the patterns that then cut it.
func (file *tokenizerFile) splitting() (nfc bool, patterns []string) {
	for _, s := range file.Normalizer.flat() {
		if s.Type == "NFC" {
			nfc = true
		} else {
			patterns = append(patterns, normalizerStep+s.Type)
		}
	}
	for _, s := range file.PreTokenizer.flat() {
		// GPT-2's pattern has already set runs of digits apart.
		if s.Type != "Digits" || s.IndividualDigits || !slices.Contains(patterns, patternGPT2) {
			patterns = append(patterns, s.patterns()...)
		}
	}
	return nfc, patterns
}

// respell brings patterns that differ only in spelling to that of the table.
var respell = strings.NewReplacer(
	"\r", `\r`, "\n", `\n`, `\p{N}{1}`, `\p{N}`,
	`(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])`, contractions,
	`'(?i:[sdmt]|ll|ve|re)`, contractions,
	`]?+`, `]?`, `]++`, `]+`, `\s*[\r\n]|`, `\s*[\r\n]+|`, `|[`+bloomStops+`])`, `|`+bloomStops+`)`,
)

// patterns returns what a pre-tokenizer does as patterns of a rule. What no pattern
// can do comes back as a description, which matches no rule.
func (s *step) patterns() []string {
	switch s.Type {
	case "ByteLevel":
		var patterns []string
		if s.AddPrefixSpace != nil && *s.AddPrefixSpace {
			patterns = append(patterns, "add_prefix_space")
		}
		if s.UseRegex == nil || *s.UseRegex {
			patterns = append(patterns, patternGPT2)
		}
		return patterns
	case "Digits":
		if s.IndividualDigits {
			return []string{`\p{N}`}
		}
		return []string{`\p{N}+`}
	case "Punctuation":
		if s.Behavior == "Contiguous" {
			return []string{marksAndSigns}
		}
	case "Split":
		pattern := respell.Replace(s.Pattern.Regex)
		// Keeping only the matches is the same for a pattern that leaves no gaps.
		keepsMatches := s.Behavior == "Removed" && s.Invert && strings.HasSuffix(pattern, `|\s+`)
		if pattern != "" && (s.Behavior == "Isolated" || keepsMatches) {
			return []string{pattern}
		}
		return []string{"Split " + s.Behavior + " " + pattern + s.Pattern.String}
	}
	return []string{strings.TrimSpace(s.Type + " " + s.Behavior)}
}

// nearestRule names the rule whose patterns take the fewest edits to reach.
func nearestRule(patterns []string) string {
	// No rule has a normalizer, and its name would only draw the choice toward longer rules.
	patterns = slices.DeleteFunc(slices.Clone(patterns), func(pattern string) bool {
		return strings.HasPrefix(pattern, normalizerStep)
	})
	text := strings.Join(patterns, "\n")
	text = text[:min(len(text), 2000)]
	best, least := "", 0
	for _, r := range rules {
		distance := editDistance(text, strings.Join(r.ownPatterns(), "\n"))
		if r.alphabet == bytesAsCharacters && (best == "" || distance < least) {
			best, least = r.names[0], distance
		}
	}
	return best
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
