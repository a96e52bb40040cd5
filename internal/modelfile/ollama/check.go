package ollama

import (
	"encoding/json"
	"strings"
	"text/template"
	"time"

	"github.com/zenlm/zq/internal/decode/parse"
)

type object = map[string]any

// values returns what Ollama gives a template for a conversation.
func values(parts []part, s setting) object {
	all := object{"System": "", "Tools": nil, "Think": !s.unthinking, "IsThinkSet": true}
	if s.system {
		all["System"] = systemMark
	}
	if s.tools {
		var tools []object
		for _, name := range []string{"zqtool0", "zqtool1", "zqtool2"} {
			function := object{"Name": name, "Description": "zqabout", "Parameters": json.RawMessage(parametersJSON)}
			tools = append(tools, object{"Function": function})
		}
		all["Tools"] = tools
	}
	var messages []object
	for _, m := range messagesOf(parts, s.system) {
		messages = append(messages, object{
			"Role": m.Role, "Content": m.Content, "Thinking": m.Reasoning, "ToolCalls": callsOf(m), "ToolName": "",
		})
	}
	all["Messages"] = messages
	return all
}

func callsOf(m parse.Message) (calls []object) {
	for _, c := range m.Calls {
		calls = append(calls, object{"Function": object{"Name": c.Name, "Arguments": json.RawMessage(c.Arguments)}})
	}
	return calls
}

// agrees runs a Go template on longer conversations than it was read from, and compares its prompts with the
// model's own template's. Ollama writes JSON compactly, so white space does not count where there are tools.
func (p *prober) agrees(code string, tools bool) bool {
	compiled, err := template.New("").Funcs(template.FuncMap{
		"currentDate": func() string { return p.now.Format(time.DateOnly) },
		"json": func(value any) (string, error) {
			text, err := json.Marshal(value)
			return string(text), err
		},
	}).Parse(code)
	if err != nil {
		return false
	}
	conversations := [][]part{{user}, {user, assistant, user, assistant, user}}
	alike := func(text string) string { return text }
	if tools {
		conversations = append(conversations, []part{user, call, result, assistant, user, call, result, call, result})
		alike = strings.NewReplacer(" ", "", "\n", "", "'", `"`).Replace
	}
	for _, parts := range conversations {
		for _, s := range []setting{{}, {system: true}, {unthinking: true}, {system: true, unthinking: true}} {
			var got strings.Builder
			s.tools = tools
			err := compiled.Execute(&got, values(parts, s))
			if err != nil || alike(got.String()) != alike(p.render(parts, s, 3)) {
				return false
			}
		}
	}
	return true
}
