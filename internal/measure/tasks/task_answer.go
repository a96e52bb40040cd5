package tasks

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/text/corpus"
)

// reading is a way in which a string can name a choice.
type reading int

const (
	byIndex  reading = iota // "2" is the third choice
	byLetter                // "C" is
	byText                  // "2" is the choice that says 2
	readingCount
)

// readings is a set of them.
type readings [readingCount]bool

const noChoice = -1

// answerKey is what a row says of its right choice.
type answerKey struct {
	// key and spelled are for messages.
	key, spelled string
	// choices has what each reading makes of the answer, or noChoice.
	choices [readingCount]int
	// telling is set if the answer might have been a text, and so shows how the file spells its answers.
	telling bool
}

func knownAnswer(choice int) answerKey {
	return answerKey{choices: [readingCount]int{choice, noChoice, noChoice}}
}

// candidates returns the distinct choices that the answer can mean.
func (a answerKey) candidates() []int {
	found := slices.Compact(slices.Sorted(slices.Values(a.choices[:])))
	return slices.DeleteFunc(found, func(choice int) bool { return choice == noChoice })
}

func (a answerKey) certain() (choice int, ok bool) {
	found := a.candidates()
	return found[0], len(found) == 1
}

// learn adds the reading of an answer that has only one.
func (r *readings) learn(a answerKey) {
	var fitting []int
	for way, choice := range a.choices {
		if choice != noChoice {
			fitting = append(fitting, way)
		}
	}
	if a.telling && len(fitting) == 1 {
		r[fitting[0]] = true
	}
}

// settle reads a doubtful answer as all other rows of the file are read, if they agree.
func (a answerKey) settle(shown readings) (int, error) {
	way := slices.Index(shown[:], true)
	if way >= 0 && !slices.Contains(shown[way+1:], true) && a.choices[way] != noChoice {
		return a.choices[way], nil
	}
	found := a.candidates()
	return 0, fmt.Errorf("%q is %.40q, which is ambiguous: as a place or as a choice's text it could be "+
		`choice %d or %d, counting from 0; give the right one as a number under "answer_index"`,
		a.key, a.spelled, found[0], found[1])
}

var (
	indexKeys  = []string{"answer_index", "gold_index", "correct_index"}
	answerKeys = []string{"gold", "label", "answer_key", "answer_idx", "answer", "correct_answer", "target"}
)

// parseAnswer reads the keys that name the right choice, which must agree.
func parseAnswer(row *corpus.Fields, c choices) (answerKey, error) {
	keys := slices.Concat(row.Present(indexKeys...), row.Present(answerKeys...))
	if len(keys) == 0 {
		return answerKey{}, fmt.Errorf(`the row has no "gold", "label" or "answer", only %s`, row.Keys())
	}
	best, err := readAnswer(keys[0], row.Take(keys[0]), c)
	if err != nil {
		return answerKey{}, err
	}
	for _, key := range keys[1:] {
		other, err := readAnswer(key, row.Take(key), c)
		if err != nil {
			continue // beside a key that names the choice, it is something else, such as a worked answer
		}
		best.telling = false
		for way, choice := range best.choices {
			if !slices.Contains(other.choices[:], choice) {
				best.choices[way] = noChoice
			}
		}
		if len(best.candidates()) == 0 {
			return answerKey{}, fmt.Errorf("%q and %q name different choices: take one out", best.key, key)
		}
	}
	return best, nil
}

func readAnswer(key string, value any, c choices) (answerKey, error) {
	if list, ok := value.([]any); ok && len(list) == 1 {
		value = list[0]
	}
	// pandas writes whole numbers in this way once a column has a gap.
	if number, ok := value.(float64); ok && number == math.Round(number) && math.Abs(number) < math.MaxInt32 {
		value = int64(number)
	}
	spelled, ok := corpus.Spell(value)
	spelled = strings.TrimSpace(spelled)
	if ok && (spelled == "" || spelled == "-1" && !slices.Contains(c.texts, spelled)) {
		return answerKey{}, errors.New("the row has no answer, as is usual in a test split: use the validation split")
	}
	_, isWhole := value.(int64)
	onlyIndex := slices.Contains(indexKeys, key)
	a := answerKey{key: key, spelled: spelled, choices: [readingCount]int{noChoice, noChoice, noChoice}}

	// A row's own labels, as ARC's "1" to "4", leave no doubt.
	label := slices.IndexFunc(c.labels, func(label string) bool { return strings.EqualFold(label, spelled) })
	if label >= 0 && !onlyIndex {
		a.choices[byLetter] = label
		return a, nil
	}
	index, err := strconv.Atoi(spelled)
	if err == nil && !onlyIndex && slices.Contains(c.labels, "1") {
		return answerKey{}, fmt.Errorf("%q is %.40q, and must be one of the labels %q", key, spelled, c.labels)
	}
	if err == nil && index >= 0 && index < len(c.texts) {
		a.choices[byIndex] = index
	}
	letter := strings.ToUpper(strings.Trim(spelled, "().:"))
	if len(letter) == 1 && letter[0] >= 'A' && int(letter[0]-'A') < min(len(c.texts), 26) {
		a.choices[byLetter] = int(letter[0] - 'A')
	}
	// A JSON number among strings is an index, as in MMLU.
	if !onlyIndex && (!isWhole || c.numbers) {
		a.choices[byText] = slices.Index(c.texts, spelled)
		a.telling = true
	}
	if len(a.candidates()) == 0 {
		return answerKey{}, fmt.Errorf("%q is %.40q, and must be a number from 0 to %d, a letter, or a choice's text",
			key, spelled, len(c.texts)-1)
	}
	return a, nil
}
