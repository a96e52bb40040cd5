package script

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
)

// translator rewrites a template for the engine. Its output is tags alone: text and
// string literals become items of zq_strings.
type translator struct {
	out     []string
	strings []jinja.Value
	blocks  []block

	tokens []token // what is left of the current tag
	depth  int     // of brackets within it
	// aliases replaces a loop's names within the loop's own condition.
	aliases map[string]string
	err     error // the first fault; after it, tokens is empty
}

// block is an open statement.
type block struct {
	keyword string
	line    int
	end     string // the translation of its end tag
	// For a loop, head indexes out at the for tag, and assigned lists what the body sets.
	head     int
	assigned []string
}

func (t *translator) translate(source string) (string, error) {
	segments, err := scan(source)
	if err != nil {
		return "", err
	}
	for _, s := range segments {
		t.tokens = s.tokens
		switch s.opener {
		case 0:
			t.emit("{{ zq_print(%s) }}", t.literal(s.text))
		case '{':
			t.emit("{{ zq_print(%s) }}", t.tuple())
		default:
			t.statement(s.line)
		}
		if len(t.tokens) > 0 {
			t.unexpected("the end of the tag")
		}
		if t.err != nil {
			return "", fmt.Errorf("line %d: %w", s.line, t.err)
		}
	}
	if len(t.blocks) > 0 {
		open := t.blocks[len(t.blocks)-1]
		return "", fmt.Errorf("line %d: %s has no end%[2]s", open.line, open.keyword)
	}
	return strings.Join(t.out, ""), nil
}

func (t *translator) emit(format string, args ...any) {
	t.out = append(t.out, fmt.Sprintf(format, args...))
}

func (t *translator) literal(text string) string {
	t.strings = append(t.strings, jinja.NewString(text))
	return fmt.Sprintf("zq_strings[%d]", len(t.strings)-1)
}

func (t *translator) statement(line int) {
	keyword := t.name()
	open := func(end string) {
		t.blocks = append(t.blocks, block{keyword: keyword, line: line, end: end, head: len(t.out)})
		if len(t.blocks) > maxDepth {
			t.fail("blocks are nested more than %d deep", maxDepth)
		}
	}
	switch keyword {
	case "if":
		open("{% endif %}")
		t.emit("{%% if %s %%}", t.tuple())
	case "elif":
		t.emit("{%% elif %s %%}", t.tuple())
	case "else", "break", "continue":
		t.emit("{%% %s %%}", keyword)
	case "for":
		open("{% endfor %}")
		t.loop()
	case "set":
		if assign := t.target(); t.accept("=") {
			t.emit("%s", assign(t.tuple()))
		} else {
			open("{% endset %}" + assign(t.postfix("zq_block", true)))
			t.emit("{%% set zq_block %%}")
		}
	case "filter":
		open("{% endset %}{{ zq_print(" + t.postfix(t.filter("zq_block"), true) + ") }}")
		t.emit("{%% set zq_block %%}")
	case "macro":
		open("{{ zq_leave() }}{% endmacro %}")
		name := t.name()
		names, defaults := t.parameters()
		t.emit("{%% macro %s(%s) %%}{{ zq_enter() }}%s", name, names, defaults)
	case "call":
		open("{{ zq_leave() }}{% endcall %}")
		names, defaults := "", ""
		if t.sees("(") {
			names, defaults = t.parameters()
		}
		t.emit("{%% call(%s) %s(%s) %%}{{ zq_enter() }}%s", names, t.name(), strings.Join(t.arguments(), ", "), defaults)
	case "generation":
		open("")
	default:
		t.closeBlock(keyword)
	}
	// Jinja lets a colon end a block's tag.
	t.accept(":")
}

func (t *translator) closeBlock(keyword string) {
	last := len(t.blocks) - 1
	if last < 0 || keyword != "end"+t.blocks[last].keyword {
		t.fail("the statement %q is unknown or out of place", keyword)
		return
	}
	b := t.blocks[last]
	t.blocks = t.blocks[:last]
	t.emit("%s", b.end)
	// In Jinja each turn of a loop starts from the variables outside it. The engine
	// keeps those of the turn before, so they are saved and set back.
	var save, restore strings.Builder
	for _, name := range b.assigned {
		fmt.Fprintf(&save, "{%% set zq_%d_%s = %[2]s %%}", last, name)
		fmt.Fprintf(&restore, "{%% set %[2]s = zq_%[1]d_%[2]s %%}", last, name)
	}
	if b.keyword == "for" {
		t.out[b.head] = save.String() + t.out[b.head] + restore.String()
	}
}

func (t *translator) loop() {
	parenthesized := t.accept("(")
	names := t.names()
	if parenthesized {
		t.expect(")")
	}
	t.expect("in")
	items, condition := t.binary(0), ""
	if t.accept("if") {
		t.aliases = map[string]string{}
		for i, name := range names {
			t.aliases[name] = part("zq_item", i, len(names))
		}
		condition = " if zq_step() or " + t.expression()
		t.aliases = nil
	}
	t.emit("{%% for zq_item in zq_iterate(%s)%s %%}", items, condition)
	t.emit("{{ zq_step() }}%s", unpack(names, "zq_item"))
}

// part is item i of a value that is unpacked into count names.
func part(value string, i, count int) string {
	if count == 1 {
		return value
	}
	return fmt.Sprintf("zq_unpack(%s, %d)[%d]", value, count, i)
}

func unpack(names []string, value string) string {
	var tags strings.Builder
	for i, name := range names {
		fmt.Fprintf(&tags, "{%% set %s = %s %%}", name, part(value, i, len(names)))
	}
	return tags.String()
}

// target reads the left side of a set, and returns what writes the assignment.
func (t *translator) target() func(value string) string {
	names := t.names()
	if len(names) == 1 && t.accept(".") {
		field := t.name()
		return func(value string) string {
			return fmt.Sprintf("{%% set %s.%s = zq_store(%[1]s, %[3]s) %%}", names[0], field, value)
		}
	}
	for i := len(t.blocks) - 1; i >= 0 && t.blocks[i].keyword != "macro"; i-- {
		if b := &t.blocks[i]; b.keyword == "for" {
			for _, name := range names {
				if !slices.Contains(b.assigned, name) {
					b.assigned = append(b.assigned, name)
				}
			}
			if len(b.assigned) > maxTagTokens {
				t.fail("a loop sets more than %d variables", maxTagTokens)
			}
			break
		}
	}
	return func(value string) string { return "{% set zq_value = " + value + " %}" + unpack(names, "zq_value") }
}

func (t *translator) names() []string {
	names := []string{t.name()}
	for t.accept(",") {
		names = append(names, t.name())
	}
	return names
}

// parameters reads a macro's parameters, and returns their names and the tags that
// give them their defaults.
func (t *translator) parameters() (names, defaults string) {
	t.expect("(")
	list := t.list(")", func() string {
		name := t.name()
		if t.accept("=") {
			defaults += fmt.Sprintf("{%% if %s is undefined %%}{%% set %[1]s = %s %%}{%% endif %%}", name, t.expression())
		}
		return name
	})
	return strings.Join(list, ", "), defaults
}
