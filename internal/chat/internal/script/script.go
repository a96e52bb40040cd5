// Package script runs Jinja templates as transformers does, within limits.
//
// The engine, ardanlabs/jinja, has no limits, and departs from Python in how it
// prints, slices and scopes. It has no hooks either. So a template is first
// translated into one that calls this package's functions at those points; their
// names, which templates may not use, start with zq_. It imports pyjson.
package script

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/ardanlabs/jinja"

	"github.com/zenlm/zq/internal/pyjson"
)

// Limits on a template and on one rendering of it.
const (
	MaxSourceBytes = 1 << 20
	MaxOutputBytes = 64 << 20
	MaxSteps       = 5_000_000 // turns of loops and calls of macros
	MaxTime        = 10 * time.Second

	maxDepth      = 100      // of blocks, brackets, macro calls and values
	maxTagTokens  = 2048     // bounds the engine's recursion over one expression
	maxRange      = 100_000  // as in Jinja's sandbox
	maxValueBytes = 64 << 20 // one value, with all that it holds
	maxMadeBytes  = 1 << 30  // all values together, garbage included
)

const reserved = "zq_"

// ErrRunaway marks a rendering that was stopped for its steps or its time.
var ErrRunaway = errors.New("it does not come to an end")

// Program is a compiled template. It is safe for concurrent use.
type Program struct {
	template *jinja.Template
	strings  []jinja.Value // the template's text and string literals
	maxSteps int
}

// Compile translates and parses a template.
func Compile(source string) (*Program, error) {
	if len(source) > MaxSourceBytes {
		return nil, fmt.Errorf("it has %d bytes, more than the limit of %d", len(source), MaxSourceBytes)
	}
	var t translator
	translated, err := t.translate(source)
	if err != nil {
		return nil, err
	}
	template, err := jinja.Compile(translated)
	if err != nil {
		return nil, err
	}
	return &Program{template, t.strings, MaxSteps}, nil
}

// Run renders the template. Variables hold the kinds of value that pyjson.Parse
// returns, or int; now is the time that strftime_now tells.
func (p *Program) Run(variables pyjson.Object, now time.Time) (text string, err error) {
	defer func() {
		// The engine panics on some operands of the wrong kind.
		if cause := recover(); cause != nil {
			text, err = "", fmt.Errorf("an operation is not valid: %v", cause)
		}
	}()
	r := &run{maxSteps: p.maxSteps, deadline: time.Now().Add(MaxTime), now: now, namespaces: map[*jinja.Dict]bool{}}
	values := map[string]jinja.Value{reserved + "strings": jinja.NewList(p.strings)}
	for name, f := range globals {
		values[name] = r.bind(name, f)
	}
	for _, variable := range variables {
		if strings.HasPrefix(variable.Key, reserved) {
			return "", fmt.Errorf("the variable name %q is reserved", variable.Key)
		}
		if values[variable.Key], err = fromJSON(variable.Value, 0); err != nil {
			return "", fmt.Errorf("%s: %w", variable.Key, err)
		}
	}
	for name, f := range hooks {
		values[reserved+name] = r.bind(name, f)
	}
	for name, f := range filters {
		values[reserved+"filter_"+name] = r.bind(name, f)
	}
	return p.template.RenderValues(values)
}
