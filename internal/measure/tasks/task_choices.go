package tasks

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/corpus"
)

const maxChoices = 64

// choices are those of one row.
type choices struct {
	texts []string
	// labels, if not nil, are the row's own names for them.
	labels []string
	// numbers is set if they are JSON numbers, so that a number as the answer could be one of them.
	numbers bool
	// framed is set for the data sets that are asked as "Question: ...\nAnswer:".
	framed bool
	// answer is not nil if the form of the choices tells the right one.
	answer *answerKey
}

var choiceKeys = []string{"choices", "endings", "options", "mc1_targets", "continuation"}

// columnForm is a data set that has a key for each choice.
type columnForm struct {
	keys, labels []string
	framed       bool
	// lastIsRight is set if the last key holds the right choice.
	lastIsRight bool
}

// choiceColumns are the forms of MMLU as a table, PIQA, Social IQa and SciQ.
var choiceColumns = []columnForm{
	{keys: strings.Split("abcdefghijklmnopqrstuvwxyz", "")},
	{keys: []string{"sol1", "sol2"}, framed: true},
	{keys: []string{"answer_a", "answer_b", "answer_c"}, labels: []string{"1", "2", "3"}, framed: true},
	{keys: []string{"distractor1", "distractor2", "distractor3", "correct_answer"}, framed: true, lastIsRight: true},
}

func (c columnForm) fits(row *corpus.Fields) bool { return row.Has(c.keys[:2]...) }

func parseChoices(row *corpus.Fields) (choices, error) {
	key := row.First(choiceKeys...)
	if key != "" {
		value := corpus.Unquote(row.Take(key))
		if object, ok := value.(pyjson.Object); ok {
			return labelledChoices(key, object)
		}
		return listedChoices(key, value)
	}
	for _, form := range choiceColumns {
		if !form.fits(row) {
			continue
		}
		c, err := columnChoices(row, form.keys)
		c.framed = form.framed
		if form.labels != nil {
			c.labels = form.labels[:len(c.texts)]
		}
		if form.lastIsRight && err == nil {
			c.answer = new(knownAnswer(len(c.texts) - 1))
			if len(c.texts) < len(form.keys) {
				err = fmt.Errorf("the row has no %q", form.keys[len(c.texts)])
			}
		}
		return c, err
	}
	return choices{}, fmt.Errorf(`a row needs "query" and "choices", or "context_options" and a "continuation", `+
		"and this one has %s: rename its keys", row.Keys())
}

// columnChoices reads a choice from each key. A table leaves the last ones blank in a row that has fewer.
func columnChoices(row *corpus.Fields, keys []string) (choices, error) {
	var values []any
	for _, key := range keys {
		values = append(values, row.Take(key))
	}
	for len(values) > 2 && (values[len(values)-1] == nil || values[len(values)-1] == "") {
		values = values[:len(values)-1]
	}
	return listedChoices(keys[0], values)
}

// listedChoices reads a list of strings or numbers, or AI2's list of objects with "text" and "label".
func listedChoices(key string, value any) (choices, error) {
	list, _ := value.([]any)
	if len(list) < 2 || len(list) > maxChoices {
		return choices{}, fmt.Errorf("%q must be a JSON list of 2 to %d choices", key, maxChoices)
	}
	var c choices
	for i, item := range list {
		if object, ok := item.(pyjson.Object); ok {
			fields := corpus.NewFields(object)
			label, _ := corpus.Spell(fields.Take("label"))
			c.labels = append(c.labels, strings.TrimSpace(label))
			c.framed = true
			item = fields.Take("text")
		}
		spelled, _ := corpus.Spell(item)
		spelled = strings.TrimSpace(spelled)
		if spelled == "" || c.labels != nil && len(c.labels) != i+1 {
			return choices{}, fmt.Errorf("choice %d is empty, or no text like the others: fill it in or take it out",
				i+1)
		}
		_, isString := item.(string)
		c.numbers = c.numbers || !isString
		c.texts = append(c.texts, spelled)
	}
	return c, nil
}

// labelledChoices reads ARC's lists of "text" and "label", TruthfulQA's "choices" and "labels",
// or an object from label to text.
func labelledChoices(key string, object pyjson.Object) (choices, error) {
	fields := corpus.NewFields(object)
	if fields.Has("choices", "labels") {
		return markedChoices(fields)
	}
	var texts, labels []any
	if fields.Has("text") {
		texts, _ = fields.Take("text").([]any)
		labels, _ = fields.Take("label").([]any)
	} else {
		for _, member := range fields.Rest() {
			texts = append(texts, member.Value)
			labels = append(labels, member.Key)
		}
	}
	c, err := listedChoices(key, texts)
	if err != nil {
		return choices{}, err
	}
	if len(labels) != len(texts) {
		return choices{}, fmt.Errorf(`%q must have as many of "label" as of "text"`, key)
	}
	c.labels, c.framed = nil, true
	for _, value := range labels {
		label, _ := corpus.Spell(value)
		label = strings.TrimSpace(label)
		if slices.Contains(c.labels, label) {
			return choices{}, fmt.Errorf("two choices have the label %.40q: give each its own", label)
		}
		c.labels = append(c.labels, label)
	}
	return c, nil
}

// markedChoices reads choices beside a list that has 1 for the right one.
func markedChoices(fields *corpus.Fields) (choices, error) {
	c, err := listedChoices("choices", fields.Take("choices"))
	if err != nil {
		return choices{}, err
	}
	marks, _ := fields.Take("labels").([]any)
	right := slices.Index(marks, any(int64(1)))
	if len(marks) != len(c.texts) || right < 0 || slices.Contains(marks[right+1:], any(int64(1))) {
		return choices{}, errors.New(`"labels" must have a number for each choice, and exactly one 1`)
	}
	c.framed = true
	c.answer = new(knownAnswer(right))
	return c, nil
}
