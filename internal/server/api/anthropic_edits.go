package api

import (
	"cmp"
	"slices"

	"github.com/zenlm/zq/internal/decode"
)

// clearing is Anthropic's edit that drops the results of old calls, once a conversation has grown.
type clearing struct {
	// It is done past afterTokens, or if that is 0 past afterCalls, and only if it saves atLeast so many tokens.
	afterTokens, afterCalls, atLeast int
	// keep is how many of the last calls stay. Those of the spared tools stay too.
	keep   int
	spared []string
	// The arguments go as well, for all tools or for those named.
	allInputs bool
	inputs    []string
}

// amount reads an object with a unit and a number.
func (v field) amount(units ...string) (unit string, value *int) {
	f := v.object()
	return f.get("type").oneOf(units...), f.get("value").integer(0, unbounded)
}

func (c *conversation) addEdit(f *fields) {
	switch f.get("type").oneOf("clear_thinking_20251015", "clear_tool_uses_20250919") {
	case "clear_thinking_20251015":
		keep := f.get("keep")
		if keep.isText() {
			keep.oneOf("all")
		} else if unit, turns := keep.amount("thinking_turns", "all"); unit != "all" {
			forgetReasoning(c.Messages, *cmp.Or(turns, new(1)))
		}
	case "clear_tool_uses_20250919":
		c.clearing = f.clearing()
	}
}

func (f *fields) clearing() *clearing {
	c := &clearing{afterTokens: 100_000, spared: f.get("exclude_tools").texts()}
	if unit, value := f.get("trigger").amount("input_tokens", "tool_uses"); unit == "tool_uses" {
		c.afterTokens, c.afterCalls = 0, orZero(value)
	} else if value != nil {
		c.afterTokens = *value
	}
	_, keep := f.get("keep").amount("tool_uses")
	_, atLeast := f.get("clear_at_least").amount("input_tokens")
	c.keep, c.atLeast = *cmp.Or(keep, new(3)), orZero(atLeast)
	if inputs := f.get("clear_tool_inputs"); inputs.isList() {
		c.inputs = inputs.texts()
	} else {
		c.allInputs = inputs.is(false)
	}
	slices.Sort(c.spared)
	slices.Sort(c.inputs)
	return c
}

// apply edits a request, if its time has come. The receiver may be nil.
func (c *clearing) apply(x *exchange, r *decode.Request) error {
	if c == nil {
		return nil
	}
	calls := 0
	for _, m := range r.Messages {
		calls += len(m.Calls)
	}
	before, _, err := x.measure(*r)
	if err != nil || before <= c.afterTokens || calls <= c.afterCalls {
		return err
	}
	edited := *r
	edited.Messages = c.cleared(r.Messages, calls-c.keep)
	after, _, err := x.measure(edited)
	if err == nil && (c.atLeast == 0 || before-after >= c.atLeast) {
		*r = edited
	}
	return err
}

// cleared returns a copy without the results of so many of the first calls.
func (c *clearing) cleared(messages []decode.Message, count int) []decode.Message {
	messages = slices.Clone(messages)
	old := map[string]bool{}
	for i := range messages {
		m := &messages[i]
		m.Calls = slices.Clone(m.Calls)
		for j := range m.Calls {
			call := &m.Calls[j]
			_, spared := slices.BinarySearch(c.spared, call.Name)
			_, named := slices.BinarySearch(c.inputs, call.Name)
			old[call.ID] = count > 0 && !spared
			count--
			if old[call.ID] && (c.allInputs || named) {
				call.Arguments = "{}"
			}
		}
		if m.Role == "tool" && old[m.CallID] {
			m.Content = "[This result was cleared to save room.]"
		}
	}
	return messages
}
