// Package jinja runs Jinja templates as transformers does, within limits. A template is parsed into a tree, which is
// evaluated on values that behave as Python's do.
package jinja

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// Limits on a template and on one rendering of it.
const (
	MaxSourceBytes = 1 << 20
	MaxOutputBytes = 64 << 20
	MaxSteps       = 5_000_000 // turns of loops and calls of macros
	MaxTime        = 10 * time.Second

	maxDepth      = 100      // of blocks, brackets, macro calls and values
	maxStack      = 10_000   // expressions under way at once, as in a long chain of operators
	maxRange      = 100_000  // as in Jinja's sandbox
	maxValueBytes = 64 << 20 // one value
	maxMadeBytes  = 1 << 30  // all values together, garbage included
)

// ErrRunaway marks a rendering that was stopped for its steps or its time.
var ErrRunaway = errors.New("it does not come to an end")

// Program is a compiled template. It is safe for concurrent use.
type Program struct {
	body     block
	maxSteps int
}

// Compile parses a template.
func Compile(source string) (program *Program, err error) {
	if len(source) > MaxSourceBytes {
		return nil, fmt.Errorf("it has %d bytes, more than the limit of %d", len(source), MaxSourceBytes)
	}
	segments, err := scan(source)
	if err != nil {
		return nil, err
	}
	p := &parser{segments: segments}
	if err := attempt(func() { program = &Program{p.template(), MaxSteps} }); err != nil {
		return nil, fmt.Errorf("line %d: %w", p.line, err)
	}
	return program, nil
}

// Run renders the template. Variables hold the kinds of value that pyjson.Parse returns, or int, and are not changed.
// now is the time that strftime_now tells.
func (p *Program) Run(variables pyjson.Object, now time.Time) (string, error) {
	r := &run{out: new(strings.Builder), maxSteps: p.maxSteps, deadline: time.Now().Add(MaxTime), now: now}
	top := &scope{run: r}
	for _, variable := range variables {
		if err := attempt(func() { top.set(variable.Key, fromJSON(variable.Value, 0)) }); err != nil {
			return "", fmt.Errorf("%s: %w", variable.Key, err)
		}
	}
	if err := attempt(func() { p.body.execute(top) }); err != nil {
		return "", err
	}
	return r.out.String(), nil
}

// failure carries an error up through the recursion of the parser or the evaluator, as Python's exceptions would.
type failure struct{ err error }

// fault returns what to panic with to end the present attempt.
func fault(format string, args ...any) failure { return failure{fmt.Errorf(format, args...)} }

func attempt(work func()) (err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.err
		default:
			panic(cause)
		}
	}()
	work()
	return nil
}
