package api

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/parse"
)

// maxTools limits the tools of one request.
const maxTools = 2048

// tool is a tool that the client runs. To the model each is a function, whatever its kind is in the protocol.
type tool struct {
	decode.Tool
	// kind is OpenAI's type of tool, such as function, custom or apply_patch.
	kind string
	toolName
	// hidden tools are deferred until a message brings them in, or were taken away by one.
	hidden bool
}

// toolName is the client's name for a tool. The model sees the plain name, unless another namespace has taken it.
type toolName struct{ namespace, name string }

// toolset is the tools of a request.
type toolset struct {
	tools []*tool
	// hosted has the type of each tool that the protocol's own service would run.
	hosted []field
	// searched is set if the service was to search the deferred tools. The model is then shown them all.
	searched bool
}

// find returns nil for a tool that is not on offer.
func (s *toolset) find(name toolName) *tool {
	for _, t := range s.tools {
		if t.toolName == name {
			return t
		}
	}
	return nil
}

// called returns the tool that the model knows by a name.
func (s *toolset) called(name string) *tool {
	for _, t := range s.tools {
		if t.Name == name {
			return t
		}
	}
	return &tool{kind: "function", toolName: toolName{name: name}}
}

// shownName returns the name that the model knows a tool by.
func (s *toolset) shownName(name toolName) string {
	if t := s.find(name); t != nil {
		return t.Name
	}
	return name.name
}

var noParameters = pyjson.Object{{Key: "type", Value: "object"}, {Key: "properties", Value: pyjson.Object{}}}

// add offers a tool, in place of any of the same name. It reads the options that all kinds of definition share.
func (s *toolset) add(f *fields, kind string, name toolName, description string, parameters any) *tool {
	s.tools = slices.DeleteFunc(s.tools, func(t *tool) bool { return t.toolName == name })
	if len(s.tools) == maxTools {
		f.self.fail("is past the limit of %d tools", maxTools)
	}
	shown := name.name
	if slices.ContainsFunc(s.tools, func(t *tool) bool { return t.Name == shown }) {
		shown = cmp.Or(name.namespace, "functions") + "__" + name.name
	}
	if examples := f.get("input_examples"); !examples.empty() {
		description += "\nExamples of its arguments: " + examples.json()
	}
	if schema := f.get("output_schema"); !schema.empty() {
		description += "\nThe schema of its result: " + schema.json()
	}
	if callers := f.get("allowed_callers"); !callers.empty() && !slices.Contains(callers.texts(), "direct") {
		callers.refuse("this server runs no code that could call the tool: allow direct calls")
	}
	t := &tool{Tool: parse.NewTool(shown, description, parameters), kind: kind, toolName: name}
	t.Strict = f.get("strict").is(false)
	t.hidden = f.get("defer_loading").is(false)
	s.tools = append(s.tools, t)
	return t
}

// maxNameBytes limits the name of a tool or a namespace.
const maxNameBytes = 256

func (v field) toolName() string {
	name := v.needed()
	if len(name) > maxNameBytes {
		v.fail("is longer than %d bytes", maxNameBytes)
	}
	return name
}

// addFunction reads a function. Its description follows a preface, which may be "".
func (s *toolset) addFunction(f *fields, schemaKey, namespace, preface string) *tool {
	var parameters any = noParameters
	if schema := f.get(schemaKey); schema.must(schema.isObject(), "a JSON Schema") {
		parameters = schema.parsed()
	}
	name := toolName{namespace, f.get("name").toolName()}
	return s.add(f, "function", name, preface+f.get("description").text(), parameters)
}

// addCustom reads a tool whose input is free text, or follows a grammar. It becomes a function of one string.
func (s *toolset) addCustom(f *fields, namespace, preface string) {
	description := preface + f.get("description").text() + "\nGive the whole text as the argument " + customKey + "."
	pattern := ""
	if format := f.get("format").object(); format.get("type").oneOf("text", "grammar") == "grammar" {
		if format.has("grammar") { // A chat has it one level further down.
			format = format.get("grammar").object()
		}
		syntax := format.get("syntax").oneOf("lark", "regex")
		definition := format.get("definition")
		pattern = definition.needed()
		description += " It must follow this " + syntax + " grammar:\n" + pattern
		if syntax == "lark" {
			var err error
			pattern, err = larkPattern(pattern)
			if err != nil {
				definition.fail("cannot be enforced: %v", err)
			}
			definition.charge(len(pattern) / valueBytes) // A short grammar may give a long pattern.
		}
	}
	t := s.add(f, "custom", toolName{namespace, f.get("name").toolName()}, description, customSchema())
	if pattern != "" { // The model reads the grammar as it was written, and is held to the pattern.
		t.Parameters = customSchema(pyjson.Member{Key: "pattern", Value: "^(?:" + pattern + ")$"})
		t.Strict = true
	}
}

// customKey is the one argument of a custom tool.
const customKey = "input"

func customSchema(more ...pyjson.Member) pyjson.Object {
	input := append(pyjson.Object{{Key: "type", Value: "string"}}, more...)
	return pyjson.Object{
		{Key: "type", Value: "object"},
		{Key: "properties", Value: pyjson.Object{{Key: customKey, Value: input}}},
		{Key: "required", Value: []any{customKey}},
	}
}

func customArguments(input string) string { return dump(pyjson.Object{{Key: customKey, Value: input}}) }

// customInput returns the text in a call of a custom tool. If the model wrote something else, the client gets that.
func customInput(arguments string) string {
	var parsed map[string]string
	if json.Unmarshal([]byte(arguments), &parsed) != nil || len(parsed) != 1 {
		return arguments
	}
	for _, input := range parsed {
		arguments = input
	}
	return arguments
}

// addHosted notes a tool that cannot be offered.
func (s *toolset) addHosted(f *fields) {
	s.hosted = append(s.hosted, f.get("type"))
	f.dismiss()
}

// addOpenAI reads a tool of the Responses API.
func (s *toolset) addOpenAI(f *fields, namespace, preface string) {
	switch kind := f.get("type").text(); {
	case kind == "function":
		s.addFunction(f, "parameters", namespace, preface)
	case kind == "custom":
		s.addCustom(f, namespace, preface)
	case kind == "namespace" && namespace == "":
		s.addNamespace(f)
	case kind == "tool_search" && f.get("execution").text() == "client":
		parameters := cmp.Or[any](f.get("parameters").parsed(), anyObject)
		s.add(f, kind, toolName{name: kind}, f.get("description").text(), parameters)
	case kind == "tool_search":
		s.searched = true
		f.dismiss()
	case strings.HasPrefix(kind, "web_search"):
		// Codex offers it in every request. The model may always choose not to search, and here it never does.
		f.dismiss()
	case kind == "shell":
		environment := f.get("environment").object()
		environment.get("type").oneOf("local")
		description := builtins[kind].description
		if skills := environment.get("skills"); !skills.empty() {
			description += " These skills are folders there, each with instructions in SKILL.md: " + skills.json()
		}
		s.add(f, kind, toolName{name: kind}, description, builtins[kind].schema())
	case kind == "local_shell" || kind == "apply_patch":
		s.add(f, kind, toolName{name: kind}, builtins[kind].description, builtins[kind].schema())
	default:
		s.addHosted(f)
	}
}

// addNamespace describes the namespace once, with its first tool.
func (s *toolset) addNamespace(f *fields) {
	namespace, preface := f.get("name").toolName(), f.get("description").text()
	if preface != "" {
		preface = "This is the first tool of " + namespace + ": " + preface + "\n"
	}
	for inner := range f.get("tools").objects() {
		s.addOpenAI(inner, namespace, preface)
		preface = ""
	}
}

// addChat reads a tool of a chat, in the form that OpenAI and Ollama share.
func (s *toolset) addChat(f *fields) {
	switch f.get("type").text() {
	case "function", "":
		t := s.addFunction(f.get("function").object(), "parameters", "", "")
		// The template sees the client's own keys in their order, as it would under transformers.
		t.Definition, _ = f.self.parsed().(pyjson.Object)
	case "custom":
		s.addCustom(f.get("custom").object(), "", "")
	default:
		s.addHosted(f)
	}
}

// choose reads OpenAI's tool_choice, in the forms of chats and of responses.
func (s *toolset) choose(v field, r *decode.Request) {
	if v.isText() {
		mode := v.oneOf("none", "auto", "required", "any")
		r.NoCalls, r.MustCall = mode == "none", mode == "required" || mode == "any"
		return
	}
	if !v.given() {
		return
	}
	choice := v.object()
	if choice.get("type").text() != "allowed_tools" {
		r.MustCall, r.Only = true, s.chosen(choice)
		return
	}
	if choice.has("allowed_tools") {
		choice = choice.get("allowed_tools").object()
	}
	r.MustCall = choice.get("mode").oneOf("auto", "required") == "required"
	r.Allowed = []string{}
	for allowed := range choice.get("tools").objects() {
		r.Allowed = append(r.Allowed, s.chosen(allowed))
	}
}

// chosen returns the model's name for the tool that a choice refers to, which is then shown even if it is deferred.
func (s *toolset) chosen(f *fields) string {
	name := toolName{name: f.get("type").text()}
	if kind := cmp.Or(name.name, "function"); kind == "function" || kind == "custom" {
		named := f
		if f.has(kind) {
			named = f.get(kind).object()
		}
		name = toolName{named.get("namespace").text(), named.get("name").needed()}
	}
	t := s.find(name)
	if t == nil && name.namespace == "" {
		t = s.called(name.name)
	}
	if t == nil || t.Name == "" {
		f.self.fail("asks for %.60q, which is not among the tools that this server can offer the model", name.name)
		return ""
	}
	t.hidden = false
	return t.Name
}

// offer gives a request the tools. A hosted one is refused, unless the choice of tool rules it out anyway.
func (s *toolset) offer(r *decode.Request) {
	for _, t := range s.tools {
		if !t.hidden || s.searched {
			r.Tools = append(r.Tools, t.Tool)
		}
	}
	if s.hosted != nil && !r.NoCalls && r.Only == "" && r.Allowed == nil {
		kind := s.hosted[0]
		kind.fail("is %.60q, a tool that this server cannot run or describe: offer it as a function", kind.text())
	}
}
