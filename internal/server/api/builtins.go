package api

import (
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// builtin is a tool that the client runs, but does not describe, since the protocol's own models were trained on it.
// Any other model must be told. The arguments' names are the protocols'.
type builtin struct {
	description string
	// properties is the inside of that keyword's object, and required lists some of them between spaces.
	properties, required string
}

func (b builtin) schema() any {
	required := encode(strings.Fields(b.required))
	text := `{"type": "object", "properties": {` + b.properties + `}, "required": ` + required + `}`
	schema, _ := pyjson.Parse([]byte(text)) // A test parses each.
	return schema
}

const (
	stringType  = `{"type": "string"}`
	integerType = `{"type": "integer"}`
	stringsType = `{"type": "array", "items": {"type": "string"}}`
	pairType    = `{"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}`

	fileProperties = `"path": ` + stringType + `, "file_text": ` + stringType + `, "old_str": ` + stringType +
		`, "new_str": ` + stringType + `, "insert_line": ` + integerType + `, "insert_text": ` + stringType +
		`, "view_range": ` + pairType
	fileCommands = "view shows the file or folder at path, or the lines in view_range. create writes file_text. " +
		"str_replace changes old_str, which must occur once, to new_str. insert puts insert_text after insert_line."
)

// builtins are named by their type: OpenAI's as it is, and Anthropic's without its date.
var builtins = map[string]builtin{
	"shell": {
		"Runs shell commands on the user's machine, one after another, and returns their output.",
		`"commands": ` + stringsType + `, "timeout_ms": ` + integerType + `, "max_output_length": ` + integerType,
		"commands",
	},
	"local_shell": {
		"Runs a program on the user's machine, and returns its output. command has the program and its arguments.",
		`"command": ` + stringsType + `, "working_directory": ` + stringType + `, "timeout_ms": ` + integerType,
		"command",
	},
	"apply_patch": {
		"Creates, changes or deletes a file. In diff, a line of @@ begins each hunk, and each further line begins " +
			"with + to add it, - to remove it, or a space for context. A new file has only lines with +.",
		`"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": ` + stringType +
			`, "diff": ` + stringType,
		"type path",
	},
	"bash": {
		"Runs a command in a bash session that lasts between calls, and returns its output. restart begins a new one.",
		`"command": ` + stringType + `, "restart": {"type": "boolean"}`,
		"",
	},
	"text_editor": {
		"Reads and edits files. " + fileCommands,
		`"command": {"enum": ["view", "create", "str_replace", "insert"]}, ` + fileProperties,
		"command path",
	},
	"memory": {
		"Keeps notes between conversations, as files under /memories. " + fileCommands +
			" delete removes path, and rename moves old_path to new_path.",
		`"command": {"enum": ["view", "create", "str_replace", "insert", "delete", "rename"]}, ` + fileProperties +
			`, "old_path": ` + stringType + `, "new_path": ` + stringType,
		"command",
	},
	"wait": {
		"Waits until a call that is still running has a result.",
		`"timeout_seconds": ` + integerType,
		"",
	},
}
