package corpus

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

// PromptDate is what templates take for today, so that a text gives the same tokens every day.
var PromptDate = time.Date(2025, time.January, 1, 12, 0, 0, 0, time.UTC)

// The keys of the forms that fine-tuning tools read. Within a list, the first that a row has counts.
var (
	conversationKeys = []string{"messages", "conversations", "conversation", "chat", "dialog", "dialogue"}
	promptKeys       = []string{"instruction", "prompt", "question", "query", "problem", "inputs"}
	idKeys           = []string{"input_ids", "token_ids", "tokens", "ids"}
	answerKeys       = []string{"output", "completion", "response", "chosen", "solution", "answer", "targets", "target"}
)

// piece is a text, a conversation, or token ids.
type piece struct {
	ids     []int32
	text    string
	request *chat.Request
	// prompt is that of a row of "prompt" and "completion" strings. Such a row has both text and request.
	prompt string
	// rest holds the members of the row that were not read.
	rest pyjson.Object
}

func noteRest(progress job.Progress, name string, rest pyjson.Object) {
	progress.Notef("%s: these keys of its rows are not read: %s", name, listKeys(rest))
}

// isChat reports whether the piece goes through a chat template. A prompt and its completion do
// not if the prompt has been through one already, as its control tokens show. t may be nil.
func (p piece) isChat(t *tokenizer.Tokenizer) bool {
	return p.request != nil && (t == nil || len(t.FindControl(p.prompt)) == 0)
}

// parseRow reads a row in any of the forms that docs/texts.md lists.
func parseRow(value any) (piece, error) {
	var object pyjson.Object
	switch value := value.(type) {
	case string:
		object = pyjson.Object{{Key: "text", Value: value}}
	case []any:
		object = pyjson.Object{{Key: "messages", Value: value}}
		if _, err := parseIDs("", value); err == nil {
			object[0].Key = idKeys[0]
		}
	case pyjson.Object:
		object = value
	default:
		return piece{}, errors.New(`a row must be an object, such as {"text": "..."}`)
	}
	row := NewFields(object)
	p, err := parseForm(row)
	p.text = strings.ReplaceAll(p.text, "\r\n", "\n")
	p.rest = row.Rest()
	return p, err
}

func parseForm(row *Fields) (piece, error) {
	conversation, answer := row.First(conversationKeys...), row.First(answerKeys...)
	prompted := row.First(promptKeys...) != "" || row.Has("input")
	switch {
	case conversation != "" && (!row.Has("text") || isList(Unquote(row.Peek(conversation)))):
		return parseConversation(row, conversation, answer)
	case row.Has("text"):
		return parseText(row, "text")
	case prompted && answer != "":
		return parseExchange(row, answer)
	case answer == "chosen" && isList(row.Peek(answer)):
		return parseConversation(row, answer, "")
	case answer == "chosen":
		return parseText(row, answer)
	case row.First("role", "from") != "":
		return piece{}, errors.New(`the row is one message: ` +
			`put each conversation's messages in a list under "messages"`)
	case row.Has("content") && !prompted:
		return parseText(row, "content")
	case row.First(idKeys...) != "":
		key := row.First(idKeys...)
		return parseIDs(key, Unquote(row.Take(key)))
	}
	return piece{}, fmt.Errorf(`a row must have "text", "messages", "conversations", "instruction" and "output", `+
		`"prompt" and "completion", or "input_ids", and this one has %s: rename its keys`, row.Keys())
}

// parseIDs reads tokens that no text spells, such as those of sound.
func parseIDs(key string, value any) (p piece, err error) {
	items, _ := value.([]any)
	if len(items) == 0 {
		return p, fmt.Errorf("%q must be a list of at least one token id", key)
	}
	for i, item := range items {
		spelled, _ := Spell(item)
		_, isText := item.(string)
		id, err := strconv.ParseUint(strings.TrimSuffix(spelled, ".0"), 10, 31)
		if err != nil || isText {
			return piece{}, fmt.Errorf("item %d of %q is %.40q, and must be a token id: "+
				"a whole number of 0 or more, without quotes", i+1, key, spelled)
		}
		p.ids = append(p.ids, int32(id))
	}
	return p, nil
}

func isList(value any) bool {
	_, ok := value.([]any)
	return ok
}

func parseText(row *Fields, key string) (piece, error) {
	text, err := row.Text(key)
	return piece{text: text}, err
}

// parseConversation reads a list of messages, and an answer beside it if the list lacks one.
func parseConversation(row *Fields, key, answer string) (piece, error) {
	turns, err := parseMessages(key, Unquote(row.Take(key)))
	if err != nil {
		return piece{}, err
	}
	if answer != "" && roleOf(turns[len(turns)-1]) != "assistant" {
		last, err := turnsOf(row, answer, "assistant")
		if err != nil {
			return piece{}, err
		}
		turns = append(turns, last...)
	}
	return complete(row, turns)
}

// parseExchange reads a prompt and its answer, each a string or a list of messages.
func parseExchange(row *Fields, answer string) (piece, error) {
	keys := row.Present(promptKeys...)
	if len(keys) > 1 {
		return piece{}, fmt.Errorf("the row has both %q and %q, and either could be its prompt: take one out",
			keys[0], keys[1])
	}
	key := append(keys, "input")[0]
	history, err := parseHistory(Unquote(row.Take("history")))
	if err != nil {
		return piece{}, err
	}
	asked, err := promptTurns(row, key)
	if err != nil {
		return piece{}, err
	}
	answered, err := turnsOf(row, answer, "assistant")
	if err != nil {
		return piece{}, err
	}
	turns := slices.Concat(history, asked, answered)
	if role := roleOf(answered[0]); role == "system" || role == "user" {
		turns = answered // preference data repeats the prompt in each answer
	}
	p, err := complete(row, turns)
	if err != nil {
		return piece{}, err
	}
	_, promptIsText := row.Peek("prompt").(string)
	if promptIsText && answer == "completion" && len(p.request.Messages) == 2 {
		p.prompt = p.request.Messages[0].Content
		p.text = p.prompt + p.request.Messages[1].Content
	}
	return p, nil
}

// promptTurns joins a prompt with its "input" and "context". An instruction comes before its
// material, and a question after it.
func promptTurns(row *Fields, key string) ([]pyjson.Object, error) {
	if isList(row.Peek(key)) {
		return turnsOf(row, key, "user")
	}
	order := slices.Compact([]string{"context", key, "input"})
	if key == "instruction" {
		order = []string{key, "input", "context"}
	}
	var parts []string
	for _, key := range order {
		part, err := row.Text(key)
		if err != nil {
			return nil, err
		}
		if strings.TrimSpace(part) != "" {
			parts = append(parts, part)
		}
	}
	return []pyjson.Object{turn("user", strings.Join(parts, "\n\n"))}, nil
}

// turnsOf reads a list of messages, one message, or the text of one in the given role.
func turnsOf(row *Fields, key, role string) ([]pyjson.Object, error) {
	switch value := row.Take(key).(type) {
	case []any:
		return parseMessages(key, value)
	case pyjson.Object:
		return parseMessages(key, []any{value})
	}
	text, err := row.Text(key)
	return []pyjson.Object{turn(role, text)}, err
}

// parseHistory reads the earlier exchanges of an Alpaca row.
func parseHistory(value any) ([]pyjson.Object, error) {
	errForm := errors.New(`"history" must be a list of pairs of a prompt and its answer`)
	pairs, ok := value.([]any)
	if !ok && value != nil && value != "" {
		return nil, errForm
	}
	var turns []pyjson.Object
	for _, item := range pairs {
		pair, _ := item.([]any)
		if len(pair) != 2 {
			return nil, errForm
		}
		for i, role := range []string{"user", "assistant"} {
			text, ok := Spell(pair[i])
			if !ok {
				return nil, errForm
			}
			turns = append(turns, turn(role, text))
		}
	}
	return turns, nil
}

// complete adds what a row has beside its turns: a system prompt, tools and the template's variables.
func complete(row *Fields, turns []pyjson.Object) (piece, error) {
	if roleOf(turns[0]) != "system" {
		system, err := row.Text(row.First("system", "system_prompt", "system_message"))
		if err != nil {
			return piece{}, err
		}
		if strings.TrimSpace(system) != "" {
			turns = slices.Insert(turns, 0, turn("system", system))
		}
	}
	values := make([]any, len(turns))
	for i, turn := range turns {
		values[i] = turn
	}
	messages, err := chat.ParseMessages(values)
	if err != nil {
		return piece{}, err
	}
	tools, err := parseTools(row)
	if err != nil {
		return piece{}, err
	}
	variables, _ := Unquote(row.Take("chat_template_kwargs")).(pyjson.Object)
	return piece{request: &chat.Request{Messages: messages, Tools: tools, Variables: variables, Now: PromptDate}}, nil
}

// parseTools returns nil for a row without tools.
func parseTools(row *Fields) ([]any, error) {
	key := row.First("tools", "functions")
	list, err := optionalList(key, row.Take(key))
	if err != nil {
		return nil, err
	}
	var tools []any
	for i, item := range list {
		tool, ok := Unquote(item).(pyjson.Object)
		if !ok {
			return nil, fmt.Errorf("tool %d must be an object", i+1)
		}
		if tool.Get("name") != nil && tool.Get("type") == nil {
			tool = asFunction(tool)
		}
		tools = append(tools, tool)
	}
	return tools, nil
}

// optionalList reads a list, which may be a string of JSON, or absent or blank.
func optionalList(key string, value any) ([]any, error) {
	text, isText := value.(string)
	if value == nil || isText && slices.Contains([]string{"", "null"}, strings.TrimSpace(text)) {
		return nil, nil
	}
	list, ok := Unquote(value).([]any)
	if !ok {
		return nil, fmt.Errorf("%q must be a list, or a string that holds one as JSON", key)
	}
	return list, nil
}

// asFunction wraps a bare tool or call in the way that templates expect.
func asFunction(function pyjson.Object) pyjson.Object {
	return pyjson.Object{{Key: "type", Value: "function"}, {Key: "function", Value: function}}
}
