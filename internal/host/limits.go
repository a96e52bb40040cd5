package host

import (
	"slices"
	"strings"
	"time"
)

// The limits on a request's ways to stop.
const maxStops, maxStopBytes, maxStopTokens = 32, 256, 256

// readLimits checks the ways in which a request ends its answers, and puts them in a model's terms.
func (p *plan) readLimits(m *loaded) error {
	if len(p.Stop) > maxStops || slices.ContainsFunc(p.Stop, func(s string) bool { return len(s) > maxStopBytes }) {
		return Invalid("stop", "a request may have %d stop strings of %d bytes each", maxStops, maxStopBytes)
	}
	p.Stop = slices.DeleteFunc(slices.Clone(p.Stop), func(s string) bool { return s == "" })
	if len(p.StopTokens) > maxStopTokens {
		return Invalid("stop_token_ids", "a request may have %d stop tokens", maxStopTokens)
	}
	if p.MaxTokens > 0 && p.MinTokens > p.MaxTokens {
		return Invalid("min_tokens", "min_tokens is %d, and the answer may have only %d", p.MinTokens, p.MaxTokens)
	}
	return m.knows("stop_token_ids", p.StopTokens)
}

// readBudget sets the tokens that end the reasoning once it has had its budget.
func (p *plan) readBudget(m *loaded) error {
	if p.ReasoningBudget == nil || p.chat == nil || p.chat.ReasoningEnd() == "" {
		return nil
	}
	b := &promptBuilder{model: m, limit: m.context}
	b.text(p.ReasoningBudgetMessage, false, false)
	b.text(p.chat.ReasoningEnd(), false, true)
	if b.err != nil {
		return Invalid("reasoning_budget_message", "reasoning_budget_message cannot be used: %v", b.err)
	}
	p.closing = b.tokens
	return nil
}

// forced returns the next token if the budget of reasoning dictates it.
func (c *choice) forced() (token int32, ok bool) {
	isSpent := c.closing != nil && c.parser.Reasoning() && c.usage.Reasoning >= *c.ReasoningBudget
	if len(c.dictated) == 0 && isSpent && !c.inCharacter {
		c.dictated = c.closing
	}
	if len(c.dictated) == 0 {
		return 0, false
	}
	token, c.dictated = c.dictated[0], c.dictated[1:]
	return token, true
}

// lines follows the lines of an answer, for the limits that editors set on a completion.
type lines struct {
	// indenting is set from the end of a line to the first character after the next one's indent.
	indenting bool
	indent    int
}

// withinLines returns the part of the next text that Indent and MaxTime leave, and whether the answer is cut there.
func (c *choice) withinLines(text string) (kept string, cut bool) {
	for i := 0; c.Indent > 0 && i < len(text); i++ {
		l := &c.lines
		switch {
		case l.indenting && (text[i] == ' ' || text[i] == '\t'):
			l.indent++
		case l.indenting && l.indent < c.Indent:
			return text[:i], true
		default:
			l.indenting, l.indent = text[i] == '\n', 0
		}
	}
	return text, c.MaxTime > 0 && strings.Contains(text, "\n") && time.Since(c.first) > c.MaxTime
}
