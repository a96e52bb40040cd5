package tasks

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/corpus"
)

// question is a row of a task. It has one context or one ending, and several of the other.
type question struct {
	contexts, endings []string
	answer            answerKey
	perToken          bool
}

// parseQuestion reads a row in any of the forms that docs/evaluation.md lists. The prompts of the
// well-known data sets are put together as lm-evaluation-harness does.
func parseQuestion(value any) (question, error) {
	object, ok := value.(pyjson.Object)
	if !ok {
		return question{}, errors.New(`a row must be an object with "query", "choices" and "gold"`)
	}
	row := corpus.NewFields(flatten(object))
	parse := parseMultipleChoice
	switch {
	case row.Has("context_options"):
		parse = parseSchema
	case row.Has("sentence", "option1", "option2"):
		parse = parseWinoGrande
	case row.Has("activity_label", "ctx", "endings"):
		parse = parseHellaSwag
	case row.Has("passage", "question") && row.First(choiceKeys...) == "" && isYesOrNo(row):
		parse = parseBoolQ
	}
	q, err := parse(row)
	if err != nil {
		return question{}, err
	}
	return q, checkRest(row)
}

// flatten moves up what AI2's own files keep inside "question".
func flatten(object pyjson.Object) pyjson.Object {
	inner, ok := object.Get("question").(pyjson.Object)
	if !ok {
		return object
	}
	outer := slices.DeleteFunc(slices.Clone(object), func(m pyjson.Member) bool { return m.Key == "question" })
	return append(outer, inner...)
}

// text takes a string without the space around it.
func text(row *corpus.Fields, key string) (string, error) {
	value, err := row.Text(key)
	return strings.TrimSpace(value), err
}

// parseSchema reads WinoGrande as llm-foundry has it.
func parseSchema(row *corpus.Fields) (question, error) {
	options, err := listedChoices("context_options", corpus.Unquote(row.Take("context_options")))
	if err != nil {
		return question{}, err
	}
	ending, err := text(row, "continuation")
	if err != nil || ending == "" {
		return question{}, errors.New(`"context_options" need a string of "continuation"`)
	}
	answer, err := parseAnswer(row, options)
	return question{contexts: options.texts, endings: []string{ending}, answer: answer}, err
}

func parseWinoGrande(row *corpus.Fields) (question, error) {
	sentence, err := text(row, "sentence")
	if err != nil {
		return question{}, err
	}
	before, after, _ := strings.Cut(sentence, "_")
	after = strings.TrimSpace(after)
	if after == "" || strings.Contains(after, "_") {
		return question{}, errors.New(`"sentence" must have one _ for the option, and text after it`)
	}
	options, err := columnChoices(row, []string{"option1", "option2"})
	if err != nil {
		return question{}, err
	}
	options.labels = []string{"1", "2"}
	answer, err := parseAnswer(row, options)
	contexts := []string{before + options.texts[0], before + options.texts[1]}
	return question{contexts: contexts, endings: []string{after}, answer: answer}, err
}

var wikiHowTag = regexp.MustCompile(`\[.*?\]`)

// untag takes out the tags that HellaSwag has from WikiHow.
func untag(text string) string {
	text = strings.ReplaceAll(text, " [title]", ". ")
	text = wikiHowTag.ReplaceAllString(text, "")
	return strings.TrimSpace(strings.ReplaceAll(text, "  ", " "))
}

func parseHellaSwag(row *corpus.Fields) (question, error) {
	activity, err := text(row, "activity_label")
	if err != nil {
		return question{}, err
	}
	context, err := text(row, "ctx")
	if err != nil {
		return question{}, err
	}
	endings, err := listedChoices("endings", corpus.Unquote(row.Take("endings")))
	if err != nil {
		return question{}, err
	}
	q := question{contexts: []string{untag(activity + ": " + context)}, perToken: true}
	for _, ending := range endings.texts {
		q.endings = append(q.endings, untag(ending))
	}
	q.answer, err = parseAnswer(row, endings)
	return q, err
}

// truthOf returns 0 for no and 1 for yes, or noChoice.
func truthOf(row *corpus.Fields) int {
	spelled, _ := corpus.Spell(row.Peek(row.First("answer", "label")))
	found := slices.Index([]string{"false", "true", "no", "yes", "0", "1"}, strings.ToLower(strings.TrimSpace(spelled)))
	if found < 0 {
		return noChoice
	}
	return found % 2
}

func isYesOrNo(row *corpus.Fields) bool {
	fits := func(c columnForm) bool { return c.fits(row) }
	return truthOf(row) != noChoice && !slices.ContainsFunc(choiceColumns, fits)
}

func parseBoolQ(row *corpus.Fields) (question, error) {
	passage, err := text(row, "passage")
	if err != nil {
		return question{}, err
	}
	asked, err := text(row, "question")
	prompt := passage + "\nQuestion: " + strings.TrimSuffix(asked, "?") + "?\nAnswer:"
	return question{contexts: []string{prompt}, endings: []string{"no", "yes"}, answer: knownAnswer(truthOf(row))}, err
}

func parseMultipleChoice(row *corpus.Fields) (question, error) {
	c, err := parseChoices(row)
	if err != nil {
		return question{}, err
	}
	prompt, err := parsePrompt(row, c.framed)
	if err != nil {
		return question{}, err
	}
	q := question{contexts: []string{prompt}, endings: c.texts}
	if c.answer != nil {
		q.answer = *c.answer
		return q, nil
	}
	q.answer, err = parseAnswer(row, c)
	return q, err
}

// The keys of a prompt, in the order in which their texts are joined.
var (
	passageKeys  = []string{"instruction", "context", "ctx", "passage", "article", "paragraph", "story", "support"}
	questionKeys = []string{"question", "question_stem", "stem", "goal", "input"}
	// wholeKeys often hold the other parts once more, as a harness has put them together.
	wholeKeys = []string{"prompt", "query"}
)

// parsePrompt joins all parts of a prompt, a line each. If framed, the question is marked as one.
func parsePrompt(row *corpus.Fields, framed bool) (string, error) {
	var parts []string
	for _, key := range row.Present(slices.Concat(passageKeys, questionKeys, wholeKeys)...) {
		part, err := text(row, key)
		if err != nil {
			return "", err
		}
		if slices.Contains(wholeKeys, key) {
			parts = slices.DeleteFunc(parts, func(earlier string) bool { return strings.Contains(part, earlier) })
		}
		if part != "" && !slices.Contains(parts, part) {
			parts = append(parts, part)
		}
	}
	if len(parts) == 0 {
		return "", fmt.Errorf(`the row has no text under "query", "question" or "context", only %s`, row.Keys())
	}
	last := &parts[len(parts)-1]
	if framed && row.First("question", "stem", "goal") != "" && !strings.Contains(*last, "Question:") {
		*last = "Question: " + *last
	}
	if strings.HasPrefix(*last, "Question:") && !strings.HasSuffix(*last, "Answer:") {
		*last += "\nAnswer:"
	}
	return strings.Join(parts, "\n"), nil
}

// remarks are keys of which data sets make no prompt, though they hold sentences.
var remarks = []string{
	"explanation", "rationale", "solution", "reasoning", "cot_content", "note", "notes", "comment", "comments",
	"subject", "category", "topic", "title", "source", "src", "license", "meta", "metadata",
	"ctx_a", "ctx_b", "fact1", "fact2", "combinedfact", "formatted_question", "mc2_targets",
	"potential_reason", "question_concept",
}

// checkRest refuses a row with a sentence under a key that was not read, since it may be part of the question.
func checkRest(row *corpus.Fields) error {
	for _, key := range remarks {
		row.Take(key)
	}
	for _, member := range row.Rest() {
		if !strings.HasPrefix(member.Key, "_") && hasSentence(member.Value) {
			return fmt.Errorf("%.40q holds a sentence, and it is ambiguous whether that is part of the question: "+
				`rename it to "context" if it is, and start its name with _ if it is not`, member.Key)
		}
	}
	return nil
}

func hasSentence(value any) bool {
	const sentenceWords = 6
	if list, ok := value.([]any); ok {
		return slices.ContainsFunc(list, hasSentence)
	}
	text, _ := value.(string)
	// Two characters make a word in scripts without spaces.
	characters := 0
	for _, r := range text {
		if unicode.In(r, unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Thai) {
			characters++
		}
	}
	return len(strings.Fields(text))+characters/2 >= sentenceWords
}
