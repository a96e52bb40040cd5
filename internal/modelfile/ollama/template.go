package ollama

import (
	"slices"
	"strings"
)

// composer writes a Go template from what a prober finds. The template goes through the messages, and before
// each part prints the joint from the last one, which it keeps in $was.
type composer struct {
	*prober
	// tools says that the template offers them, and keepsThinking that it shows reasoning to the model again.
	tools, keepsThinking bool
	// failed says that some joint of an ordinary conversation could not be written.
	failed bool
}

// branch is a condition, and the field of a setting that it decides.
type branch struct {
	condition string
	field     *bool
}

// everywhere returns a joint under every setting.
func (c *composer) everywhere(before, after part) fragment {
	s := setting{recent: true}
	var branches []branch
	if after != end {
		branches = append(branches, branch{"$recent", &s.recent})
	}
	if c.tools {
		branches = append(branches, branch{"$.Tools", &s.tools})
	}
	if c.reasons {
		branches = append(branches, branch{"$unthinking", &s.unthinking})
	}
	branches = append(branches, branch{"$.System", &s.system})
	var descend func(left []branch) fragment
	descend = func(left []branch) fragment {
		if len(left) == 0 {
			return c.under(before, after, s)
		}
		*left[0].field = true
		yes := descend(left[1:])
		*left[0].field = false
		return choose(left[0].condition, yes, descend(left[1:]))
	}
	return descend(branches)
}

func (c *composer) under(before, after part, s setting) fragment {
	if after == assistant && s.recent && !c.tools && before != thinking { // the model is to go on from that text
		after = end
	}
	if before == thinking || after == thinking {
		s.recent, s.unthinking = true, false
	}
	f, ok := c.joint(before, after, s)
	if ok {
		return f
	}
	c.failed = c.failed || after == end || after == user && (before == start || before == assistant)
	return literal("\n") // the template has no way to say it, as for two calls where it takes one
}

// enter returns the joint before a part, from any of those that may come before it.
func (c *composer) enter(after part, befores ...part) fragment {
	befores = slices.DeleteFunc(befores, func(p part) bool {
		return (p == call || p == result) && !c.tools || p == thinking && !c.keepsThinking
	})
	f := c.everywhere(befores[0], after)
	for _, before := range befores[1:] {
		f = choose(`eq $was "`+string(before)+`"`, c.everywhere(before, after), f)
	}
	return f
}

// write returns the code for one part.
func (c *composer) write(p part, body string, befores ...part) string {
	return c.enter(p, befores...).String() + body + `{{ $was = "` + string(p) + `" }}`
}

func (c *composer) assistantTurn() string {
	var code string
	if c.keepsThinking {
		code += "{{- if and .Thinking $recent }}" + c.write(thinking, "{{ .Thinking }}", user, result) + "{{ end }}\n"
	}
	condition := "true"
	if c.tools {
		condition = "or .Content (not .ToolCalls)"
	}
	// A client may cut off the start of a history, and the system message then still has to come first.
	code += `{{- if eq $was "start" }}` + c.everywhere(start, user).String() + `{{ $was = "user" }}{{ end }}` + "\n"
	code += "{{- if " + condition + " }}" + c.write(assistant, "{{ .Content }}", user, result, thinking) + "{{ end }}\n"
	if c.tools {
		body := c.body(call).String() + "{{ $name = .Function.Name }}"
		code += "{{- range .ToolCalls }}" + c.write(call, body, user, result, thinking, assistant, call) + "{{ end }}\n"
	}
	return code
}

// compose returns the template. callTag and the two of reasoning are what Ollama's parsers look for in an answer.
func (c *composer) compose(callTag, openTag, closeTag string) string {
	code := `{{- $was := "start" }}{{ $name := "" }}{{ $last := 0 }}` + "\n"
	if c.reasons {
		code += "{{- $unthinking := and .IsThinkSet (not .Think) }}\n"
	}
	code += `{{- range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}` + "\n" +
		"{{- range $i, $_ := .Messages }}{{ $recent := ge $i $last }}\n" +
		`{{- if eq .Role "user" }}` + c.write(user, "{{ .Content }}", assistant, start, user, call, result) + "\n" +
		`{{- else if eq .Role "assistant" }}` + "\n" + c.assistantTurn()
	if c.tools {
		code += `{{- else if eq .Role "tool" }}{{ $name = or .ToolName $name }}` +
			c.write(result, c.body(result).String(), call, result) + "\n"
	}
	code += "{{- end }}\n{{- end }}\n" +
		`{{- if and (ne $was "assistant") (ne $was "start") }}` + c.enter(end, user, result).String() + "{{ end }}"
	if strings.Contains(code, monthVariable) {
		code = nameMonth() + "\n" + code
	}
	// Ollama reads its parsers' markers from the first block on calls, and from the last on reasoning.
	if c.tools {
		code = "{{- if false }}{{ if .ToolCalls }}" + callTag + "{{ end }}{{ end }}" + code
	}
	if c.reasons {
		code += "\n{{- if false }}{{ range .Messages }}" + openTag + "{{ .Thinking }}" + closeTag + "{{ end }}{{ end }}"
	}
	return code
}
