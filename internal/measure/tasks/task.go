// Package tasks tries a model at what people use it for: multiple-choice tasks, tool calls, and
// the checks that catch a broken release.
package tasks

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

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

// newItem repeats whichever of contexts and endings there is one of.
func newItem(contexts, endings []string) Item {
	var item Item
	for i := range max(len(contexts), len(endings)) {
		item.Contexts = append(item.Contexts, contexts[i%len(contexts)])
		item.Endings = append(item.Endings, " "+endings[i%len(endings)])
	}
	return item
}

// ReadTask returns at most limit items (0 for all) of a data set, or of HellaSwag's six lines each.
// It checks all of them, since the later ones may show that the first are counted from 1.
func ReadTask(path string, limit int, progress job.Progress) (Task, error) {
	r := taskReader{limit: limit}
	if err := corpus.Visit(path, progress, corpus.Visitor{Row: r.row, Line: r.line}); err != nil {
		return Task{}, err
	}
	if r.task.Items == nil || r.lines != nil {
		return Task{}, fmt.Errorf("%s has no task, or ends within one", path)
	}
	for _, d := range r.doubts {
		gold, err := d.answer.settle(r.shown)
		if err != nil {
			return Task{}, fmt.Errorf("%s: %w", d.place, err)
		}
		r.task.Items[d.item].Gold = gold
	}
	return r.task, nil
}

type taskReader struct {
	task  Task
	limit int
	// lines are those of a HellaSwag item that is not yet whole.
	lines []string
	// shown is how the rows that leave no doubt spell their answers.
	shown  readings
	doubts []doubt
}

// doubt is an item whose answer the row alone does not settle.
type doubt struct {
	item   int
	place  string
	answer answerKey
}

// add reports whether the item is within the limit.
func (r *taskReader) add(item Item, perToken bool) (kept bool, err error) {
	if r.task.Items != nil && perToken != r.task.PerToken {
		return false, errors.New("HellaSwag is scored in its own way: give it and other tasks in separate files")
	}
	r.task.PerToken = perToken
	if r.limit > 0 && len(r.task.Items) == r.limit {
		return false, nil
	}
	r.task.Items = append(r.task.Items, item)
	return true, nil
}

func (r *taskReader) line(line string) error {
	const label, firstEnding, end = 1, 2, 6
	r.lines = append(r.lines, line)
	if len(r.lines) <= label {
		return nil
	}
	gold, err := strconv.Atoi(r.lines[label])
	if err != nil || gold < 0 || gold >= end-firstEnding {
		return errors.New("HellaSwag's label, from 0 to 3, belongs here; any other task must be JSON, CSV or Parquet")
	}
	if len(r.lines) < end {
		return nil
	}
	item := newItem(r.lines[:label], r.lines[firstEnding:])
	item.Gold = gold
	r.lines = nil
	_, err = r.add(item, true)
	return err
}

func (r *taskReader) row(value any, place string) error {
	q, err := parseQuestion(value)
	if err != nil {
		return err
	}
	item := newItem(q.contexts, q.endings)
	gold, certain := q.answer.certain()
	item.Gold = gold
	kept, err := r.add(item, q.perToken)
	if certain {
		r.shown.learn(q.answer)
	} else if kept {
		r.doubts = append(r.doubts, doubt{len(r.task.Items) - 1, place, q.answer})
	}
	return err
}
