package tasks

import (
	"reflect"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func readTask(t *testing.T, name string, rows ...string) (Task, error) {
	t.Helper()
	return ReadTask(testenv.WriteFile(t, name, strings.Join(rows, "\n")), 0, nil)
}

// twoChoices is an item whose second choice is right.
func twoChoices(context, first, second string) Item {
	return Item{Contexts: []string{context, context}, Endings: []string{" " + first, " " + second}, Gold: 1}
}

func TestRowsAreReadWhole(t *testing.T) {
	for _, c := range []struct {
		want Item
		rows []string
	}{
		{twoChoices("Why?", "x", "y"), []string{
			`{"query": "Why?", "choices": ["x", "y"], "gold": 1}`,
			`{"question": "Why?", "subject": "a b c d e f g", "choices": ["x", "y"], "answer": 1.0}`,
			`{"Question": "Why?", "A": "x", "B": "y", "C": "", "Answer": "(b)"}`,
			`{"question": "Why?", "options": ["x", "y"], "answer": "B", "answer_index": 1, "_hint": "a b c d e f g"}`,
			`{"ctx": "Why?", "endings": "[\"x\", \"y\"]", "label": "1"}`,
			`{"question": "Why?", "choices": ["x", "y"], "answer": "y"}`,
			`{"question_stem": "Why?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}`,
		}},
		{twoChoices("It rained.\nWhy?", "x", "y"), []string{
			`{"question": "Why?", "context": "It rained.", "choices": ["x", "y"], "gold": 1}`,
			`{"article": "It rained.", "query": "Why?", "options": ["x", "y"], "answer": "B"}`,
			`{"query": "It rained.\nWhy?", "question": "Why?", "choices": ["x", "y"], "gold": [1]}`,
		}},
		{twoChoices("Question: Why?\nAnswer:", "x", "y"), []string{
			`{"query": "Question: Why?", "choices": ["x", "y"], "gold": 1}`,
			`{"id": "a", "question": "Why?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}`,
			`{"id": "a", "question": "Why?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}`,
			`{"question": {"stem": "Why?", "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]},
				"answerKey": "B"}`,
			`{"goal": "Why?", "sol1": "x", "sol2": "y", "label": 1}`,
			`{"question": "Why?", "answerA": "x", "answerB": "y", "label": "2"}`,
			`{"question": "Why?", "mc1_targets": {"choices": ["x", "y"], "labels": [0, 1]}}`,
			`{"question": "Why?", "options": {"A": "x", "B": "y"}, "answer": "y", "answer_idx": "B"}`,
		}},
		{twoChoices("It rained.\nQuestion: is it wet?\nAnswer:", "no", "yes"), []string{
			`{"passage": "It rained.", "question": "is it wet", "answer": true}`,
		}},
		{twoChoices("Sum?", "1", "7"), []string{
			`{"question": "Sum?", "choices": ["1", "7"], "answer": 1}`,
			`{"question": "Sum?", "choices": ["1", "7"], "answer": "7"}`,
			`{"question": "Sum?", "choices": [1, 7], "answer": 7}`,
		}},
		{Item{Contexts: []string{"So Al", "So Bo"}, Endings: []string{" won.", " won."}, Gold: 1}, []string{
			`{"context_options": ["So Al", "So Bo"], "continuation": "won.", "gold": 1}`,
			`{"sentence": "So _ won.", "option1": "Al", "option2": "Bo", "answer": "2"}`,
			`{"sentence": "So _ won.", "option1": "Al", "option2": "Bo", "answer": 2}`,
		}},
		{newItemWithGold("It rained.\nQuestion: Why?\nAnswer:", 3, "a", "b", "c", "d"), []string{
			`{"question": "Why?", "distractor3": "c", "distractor1": "a", "distractor2": "b", "correct_answer": "d",
				"support": "It rained."}`,
		}},
	} {
		for _, row := range c.rows {
			task, err := readTask(t, "task.jsonl", row)
			if err != nil || !reflect.DeepEqual(task, Task{Items: []Item{c.want}}) {
				t.Errorf("%s\ngives %+v, %v", row, task, err)
			}
		}
	}
}

func newItemWithGold(context string, gold int, endings ...string) Item {
	item := newItem([]string{context}, endings)
	item.Gold = gold
	return item
}

func TestHellaSwagFromTheHubEqualsItsSixLines(t *testing.T) {
	item := newItemWithGold("Tea: How to brew. Boil it.", 2, "a", "b", "c", "Pour.")
	want := Task{Items: []Item{item}, PerToken: true}
	for name, content := range map[string]string{
		"a.txt": "Tea: How to brew. Boil it.\r\n2\r\na\r\nb\r\nc\r\nPour.\r\n\r\n",
		"a.json": `[{"ind": 4, "activity_label": "Tea", "ctx_a": "[header] How to brew [title] Boil it.", "ctx_b": "",
			"ctx": "[header] How to brew [title] Boil it.", "endings": ["a", "b", "c", "[step] Pour."], "label": "2"}]`,
	} {
		if task, err := readTask(t, name, content); err != nil || !reflect.DeepEqual(task, want) {
			t.Errorf("%s gives %+v, %v", name, task, err)
		}
	}
}

func TestOtherRowsSettleADoubtfulAnswer(t *testing.T) {
	row := func(choices, answer string) string {
		return `{"question": "q", "choices": [` + choices + `], "answer": "` + answer + `"}`
	}
	digits, letters := row(`"1", "2", "3"`, "2"), row(`"B", "A", "O"`, "B")
	for _, c := range []struct {
		rows []string
		want int
	}{
		{[]string{digits, row(`"11", "12"`, "12")}, 1},
		{[]string{digits, row(`"x", "y"`, "0")}, 2},
		{[]string{letters, row(`"x", "y"`, "A")}, 1},
		{[]string{letters, row(`"x", "y"`, "x")}, 0},
	} {
		if task, err := readTask(t, "a.jsonl", c.rows...); err != nil || task.Items[0].Gold != c.want {
			t.Errorf("%q gives %+v, %v", c.rows, task, err)
		}
	}
	_, err := readTask(t, "a.jsonl", digits, row(`"11", "12"`, "12"), row(`"x", "y"`, "0"))
	testenv.WantError(t, err, "line 1", "ambiguous")
}

func TestDoubtfulRowsAreRefused(t *testing.T) {
	const start = `{"question": "q", "choices": ["1", "2", "3"], `
	for row, want := range map[string]string{
		start + `"answer": "2"}`:                                               "ambiguous",
		`{"question": "q", "choices": [1, 2, 3], "answer": 2}`:                 "ambiguous",
		start + `"gold": 0, "premise": "It rained on us all day."}`:            `"premise" holds a sentence`,
		start + `"gold": 0, "answer": "C"}`:                                    "different choices",
		start + `"gold": 3}`:                                                   "from 0 to 2",
		start + `"label": ""}`:                                                 "test split",
		start + `"label": -1}`:                                                 "test split",
		start + `"right": 0}`:                                                  `only "question", "choices", "right"`,
		`{"question": "q", "choices": ["a", ""], "gold": 0}`:                   "choice 2 is empty",
		`{"choices": ["a", "b"], "gold": 0}`:                                   "no text under",
		`{"question": "q", "answers": ["a", "b"], "gold": 0}`:                  `"answers"`,
		`{"sentence": "So.", "option1": "a", "option2": "b", "answer": "1"}`:   "one _",
		`{"sentence": "_ is.", "option1": "a", "option2": "b", "answer": "0"}`: "one of the labels",
	} {
		_, err := readTask(t, "a.jsonl", row)
		testenv.WantError(t, err, "a.jsonl: line 1", want)
	}
}

func TestRowsPastTheLimitAreCheckedToo(t *testing.T) {
	const counted = "question,A,B,answer\nq,x,y,1\nq,x,y,2\n"
	_, err := ReadTask(testenv.WriteFile(t, "a.csv", counted), 1, nil)
	testenv.WantError(t, err, "line 3", "from 0 to 1")
}

func FuzzQuestion(f *testing.F) {
	f.Add([]byte(`{"question": {"stem": "q", "choices": [{"text": "x", "label": "A"}, {"text": 2}]}, ` +
		`"answerKey": "A"}`))
	f.Add([]byte(`{"context": "c", "query": "q", "choices": {"text": ["1", "2"], "label": [1, 2]}, ` +
		`"gold": [1], "label": "1"}`))
	f.Add([]byte(`{"sentence": "_ is.", "option1": "a", "option2": "b", "answer": "1"}`))
	f.Add([]byte(`{"goal": "q", "answerA": "x", "answerB": "y", "label": "2"}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		value, _ := pyjson.Parse(data) // what is no JSON is no row
		var r taskReader
		if r.row(value, "here") != nil {
			return
		}
		item := r.task.Items[0]
		if len(item.Contexts) < 2 || len(item.Endings) != len(item.Contexts) ||
			item.Gold < 0 || item.Gold >= len(item.Endings) {
			t.Fatalf("the item is %+v", item)
		}
	})
}
