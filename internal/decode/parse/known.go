package parse

// This file has what a template cannot tell: the syntaxes of models whose templates print no calls or no reasoning,
// and the spellings that models use beside the one in their template.

const callHead = `{"name": "` + holeName + `", "arguments": `

// hermes is taught to a model that has no syntax of its own. The parser takes it from every model.
var hermes = &syntax{
	first:   "<tool_call>\n" + callHead,
	next:    "}\n</tool_call>\n<tool_call>\n" + callHead,
	closing: "}\n</tool_call>",
}

// hermesList is taken from every model too. Granite 3.1 writes it, though its template and vocabulary lack the tag.
var hermesList = listOf("<tool_call>", "</tool_call>")

// listOf is a JSON list of calls between two markers.
func listOf(start, end string) *syntax {
	return &syntax{first: start + "[" + callHead, next: "}, " + callHead, closing: "}]" + end}
}

const deepSeekHead = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" + holeName + "\n```json\n"

// knownSyntaxes are each taken from a model whose vocabulary or template has the sign.
var knownSyntaxes = []struct {
	sign string
	*syntax
	// taught says that this is the model's way to call, and not only a variant, if its template prints none.
	taught bool
}{
	{"<tool_call>", hermes, true},
	{"<|/tool_call|>", listOf("<|tool_call|>", "<|/tool_call|>"), true}, // Phi-4-mini
	{"<|tool_call|>", listOf("<|tool_call|>", ""), true},                // Granite 3
	{"<|/tool_call|>", listOf("functools", ""), false},
	{"[TOOL_CALLS]", listOf("[TOOL_CALLS]", ""), true},
	{"[ARGS]", &syntax{first: "[TOOL_CALLS]" + holeName + "[ARGS]"}, false},
	{"[CALL_ID]", &syntax{first: "[TOOL_CALLS]" + holeName + "[CALL_ID]" + holeID + "[ARGS]"}, false},
	{"<|python_tag|>", &syntax{first: "<|python_tag|>" + callHead, closing: "}"}, false},
	{"<|tool_call_start|>", &syntax{ // LFM2
		first: "<|tool_call_start|>[" + holeName + "(", next: "), " + holeName + "(", closing: ")]<|tool_call_end|>",
		keyed: &keyed{other: form{open: holeKey + "="}, separator: ", "},
	}, true},
	{"<｜tool▁calls▁begin｜>", &syntax{
		first:   "<｜tool▁calls▁begin｜>" + deepSeekHead,
		next:    "\n```<｜tool▁call▁end｜>\n" + deepSeekHead,
		closing: "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
	}, true},
	// In Harmony the recipient comes before or after the channel, and a content type may follow.
	{harmonySign, &syntax{
		first:       "<|channel|>" + holeWord + " to=functions." + holeName + holeSkip + "<|message|>",
		otherFirsts: []string{"to=functions." + holeName + holeSkip + "<|message|>"},
		closing:     "<|call|>",
	}, false},
}

const harmonySign = "<|channel|>"

// harmonyOpenings begin a message to the user.
var harmonyOpenings = []string{
	"<|channel|>final" + holeSkip + "<|message|>",
	"<|channel|>commentary<|message|>",
}

// harmonyType is a control token that the model writes where its template does not.
const harmonyType = "<|constrain|>"

// Harmony's template prints a call's recipient before the channel, but the models put it after, as in
// harmonyCall. A forced call may be written either way.
const (
	harmonyChannel = "<|channel|>commentary"
	harmonyCall    = harmonyChannel + " to=functions." + holeName + " " + harmonyType + "json<|message|>"
)

// thinkingSwitch is a template's variable, with the values that turn reasoning on and off.
type thinkingSwitch struct {
	name    string
	on, off any
}

// knownSwitches are given beside enable_thinking. The first is for templates that need no other.
var knownSwitches = []thinkingSwitch{
	{},
	{"thinking", true, false},
	{"skip_thinking", false, true},
	{"reasoning_effort", "high", "no_think"},
	{"reasoning_effort", "high", "minimal"},
}

// knownReasoning has the markers of reasoning, and any that ends the content after it. A model has the first of
// them whose closing marker is in its vocabulary or its template.
var knownReasoning = []struct{ open, close, contentEnd string }{
	{"Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"},
	{"<|inner_prefix|>", "<|inner_suffix|>", ""},
	{"[THINK]", "[/THINK]", ""},
	{"<think>", "</think>", ""},
}
