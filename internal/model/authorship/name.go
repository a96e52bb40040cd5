package authorship

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// Name is a model's name taken apart by GGUF's naming convention: OWNER/BASENAME-SIZE-FINETUNE-VERSION.
type Name struct {
	Owner, Whole                           string
	Basename, SizeLabel, Finetune, Version string
}

// kind is what a word of a name, between two dashes, says.
type kind int

const (
	plainWord kind = iota
	baseWord
	sizeWord
	finetuneWord
	versionWord
	typeWord
)

var (
	versionSpelling  = regexp.MustCompile(`(?i)^(v|iter)?\d+(\.\d+)*$`)
	typeSpelling     = regexp.MustCompile(`(?i)^(i?q\d(_\w)*|b?fp?(16|32))$`)
	finetuneSpelling = regexp.MustCompile(`(?i)^(chat|instruct|vision|lora)$`)
	sizeInWords      = regexp.MustCompile(`(?i)^(small|mini|medium|large|x?xl)$`)
	// The groups are a prefix for active parameters or experts, the number, its unit, and a tenth as in 7b1.
	sizeInDigits = regexp.MustCompile(`(?i)^(a|\d+x)?(\d+(?:[._]\d+)?)([kmbt])(\d?)$`)
)

// ParseName reads a hub id or a folder's name. The number of parameters tells a size from a context's length.
func ParseName(id string, parameters int64) (n Name) {
	n.Whole = id
	if strings.Contains(id, " ") { // a title follows no convention
		return n
	}
	if owner, rest, owned := strings.Cut(id, "/"); owned {
		n.Whole = rest
		if !strings.HasPrefix(owner, ".") {
			n.Owner = owner
		}
	}
	words := strings.FieldsFunc(n.Whole, func(r rune) bool { return r == '-' })
	kinds := make([]kind, len(words))
	for i := range words {
		words[i], kinds[i] = classify(words[i], i == 0, parameters)
	}
	preferDigits(words, kinds)
	markBasename(words, kinds)
	of := func(wanted kind) string {
		var own []string
		for i, word := range words {
			if kinds[i] == wanted && (wanted != sizeWord || !slices.Contains(own, word)) {
				own = append(own, word)
			}
		}
		return strings.Join(own, "-")
	}
	n.SizeLabel, n.Finetune, n.Version = of(sizeWord), of(finetuneWord), of(versionWord)
	if n.SizeLabel+n.Finetune+n.Version != "" { // otherwise it may be any name at all
		n.Basename = of(baseWord)
	}
	return n
}

func classify(word string, first bool, parameters int64) (string, kind) {
	switch {
	case versionSpelling.MatchString(word):
		return word, versionWord
	case typeSpelling.MatchString(word):
		return word, typeWord
	case first:
		return word, plainWord
	case sizeInWords.MatchString(word):
		return word, sizeWord
	case finetuneSpelling.MatchString(word):
		return word, finetuneWord
	}
	parts := sizeInDigits.FindStringSubmatch(word)
	if parts == nil {
		return word, plainWord
	}
	prefix, number, unit := parts[1], strings.ReplaceAll(parts[2], "_", "."), strings.ToUpper(parts[3])
	if parts[4] != "" {
		number += "." + parts[4]
	}
	size, err := strconv.ParseFloat(number, 64)
	size *= math.Pow(1000, float64(1+strings.Index(units, unit)))
	if prefix == "" && err == nil && math.Abs(size-float64(parameters)) > float64(parameters)*7/8 {
		return number + strings.ToLower(unit), finetuneWord // such as 128k
	}
	return prefix + number + unit, sizeWord
}

// preferDigits makes "mini" an ordinary word where a number gives the size too.
func preferDigits(words []string, kinds []kind) {
	var inDigits bool
	for i, word := range words {
		inDigits = inDigits || kinds[i] == sizeWord && !sizeInWords.MatchString(word)
	}
	for i, word := range words {
		if inDigits && sizeInWords.MatchString(word) {
			kinds[i] = plainWord
		}
	}
}

// markBasename gives it the opening words and their versions, as in Llama-3.1, unless a version ends the whole name.
// Plain words after it name the fine-tune.
func markBasename(words []string, kinds []kind) {
	end := 0
	for end < len(words) &&
		(kinds[end] == versionWord || kinds[end] == plainWord && unicode.IsLetter([]rune(words[end])[0])) {
		end++
	}
	if end == len(words) {
		for end > 0 && kinds[end-1] == versionWord {
			end--
		}
	}
	for i := range kinds {
		if i < end {
			kinds[i] = baseWord
		} else if kinds[i] == plainWord {
			kinds[i] = finetuneWord
		}
	}
}

var lowerCaseRun = regexp.MustCompile(`\p{Ll}+`)

// title writes a name as words, and capitalizes those that are neither acronyms nor numbers.
func title(name string) string {
	words := strings.Fields(strings.ReplaceAll(name, "-", " "))
	for i, word := range words {
		isNumber := unicode.IsDigit([]rune(word)[0]) || word[0] == 'v' && versionSpelling.MatchString(word)
		if word == strings.ToLower(word) && !isNumber {
			words[i] = lowerCaseRun.ReplaceAllStringFunc(word, func(run string) string {
				letters := []rune(run)
				return string(unicode.ToUpper(letters[0])) + string(letters[1:])
			})
		}
	}
	return strings.Join(words, " ")
}

const units = "KMBT"

// SizeLabel names a model's size by its parameters, and a mixture's also by those that a token uses: 30B-A3.3B.
func SizeLabel(parameters, active int64) string {
	if active < parameters {
		return countLabel(parameters) + "-A" + countLabel(active)
	}
	return countLabel(parameters)
}

// countLabel gives a count two digits or more: 135M, 1.7B.
func countLabel(parameters int64) string {
	size, unit := float64(parameters)/1000, 0
	for size > 1000 && unit < len(units)-1 {
		size, unit = size/1000, unit+1
	}
	if size < 9.5 {
		return fmt.Sprintf("%.1f%c", size, units[unit])
	}
	return fmt.Sprintf("%.0f%c", size, units[unit])
}
