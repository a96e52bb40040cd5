// Package trial tries a model at what people use it for: multiple-choice tasks, tool calls, and
// the checks that catch a broken release. It imports engine, source, language and the packages below those.
package trial

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/corpus"
	"github.com/zenlm/zq/internal/pyjson"
)

const maxChoices = 64

// Task is a file of questions.
type Task struct {
	Items []Item
	// PerToken ranks choices as llama-perplexity does for HellaSwag: by the mean log probability
	// of their tokens after those that all share. Otherwise it is lm-eval's sum over the endings.
	PerToken bool
}

// Item has a context and an ending for each choice.
type Item struct {
	Contexts, Endings []string
	Gold              int
}

// ReadTask returns at most limit items (0 for all) of JSON Lines, or of HellaSwag's six lines each.
func ReadTask(path string, limit int) (t Task, err error) {
	var lines []string
	err = corpus.Lines(path, func(line string) error {
		if t.Items == nil && lines == nil {
			t.PerToken = !strings.HasPrefix(line, "{")
		}
		if !t.PerToken {
			item, err := parseItem(line)
			t.Items = append(t.Items, item)
			return err
		}
		lines = append(lines, line)
		if gold, err := strconv.Atoi(line); len(lines) == 2 && (err != nil || gold < 0 || gold > 3) {
			return errors.New("HellaSwag's label, from 0 to 3, belongs here; any other task must be JSON Lines")
		}
		if len(lines) == 6 {
			gold, _ := strconv.Atoi(lines[1])
			t.Items, lines = append(t.Items, newItem([]string{lines[0]}, lines[2:], gold)), nil
		}
		return nil
	})
	if err == nil && (t.Items == nil || lines != nil) {
		err = fmt.Errorf("%s has no task, or ends within one", path)
	}
	if limit > 0 {
		t.Items = t.Items[:min(limit, len(t.Items))]
	}
	return t, err
}

// newItem repeats whichever of contexts and endings there is one of.
func newItem(contexts, endings []string, gold int) Item {
	item := Item{Gold: gold}
	for i := range max(len(contexts), len(endings)) {
		item.Contexts, item.Endings = append(item.Contexts, contexts[i%len(contexts)]), append(item.Endings, " "+endings[i%len(endings)])
	}
	return item
}

func parseItem(line string) (Item, error) {
	value, err := pyjson.Parse([]byte(line))
	row, _ := value.(pyjson.Object)
	first := func(keys string) any {
		for key := range strings.FieldsSeq(keys) {
			if row.Get(key) != nil {
				return row.Get(key)
			}
		}
		return nil
	}
	contexts, endings := texts(first("context_options query ctx context question")), texts(first("continuation choices endings"))
	count := max(len(contexts), len(endings))
	if err != nil || min(len(contexts), len(endings)) != 1 || count < 2 || count > maxChoices {
		return Item{}, errors.Join(err, fmt.Errorf(`a row needs "query" and 2 to %d "choices", or "context_options" and a "continuation"`, maxChoices))
	}
	label := strings.ToUpper(strings.TrimSpace(fmt.Sprint(first("gold label answer"))))
	gold, err := strconv.Atoi(label)
	if err != nil && len(label) == 1 {
		gold, err = int(label[0])-'A', nil
	}
	if err != nil || gold < 0 || gold >= count {
		return Item{}, fmt.Errorf(`"gold" must be a number from 0 to %d, or a letter`, count-1)
	}
	if strings.HasPrefix(contexts[0], "Question:") && !strings.HasSuffix(contexts[0], "Answer:") && len(contexts) == 1 {
		contexts[0] += "\nAnswer:"
	}
	return newItem(contexts, endings, gold), nil
}

// texts returns nil unless a value is a string or a list of them.
func texts(value any) (all []string) {
	items, isList := value.([]any)
	if !isList {
		items = []any{value}
	}
	for _, item := range items {
		text, _ := item.(string)
		if all = append(all, strings.TrimSpace(text)); strings.TrimSpace(text) == "" {
			return nil
		}
	}
	return all
}
