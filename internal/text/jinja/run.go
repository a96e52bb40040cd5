package jinja

import (
	"strings"
	"time"
)

// run is one rendering, with what it has used of its limits.
//
// A value is charged for when it is made, without the values that it holds. So one may share its parts or hold itself,
// and whatever walks through a value minds the depth, the size and the clock.
type run struct {
	out                        *strings.Builder
	now, deadline              time.Time
	maxSteps                   int
	steps, ticks, calls, stack int
	printedBytes, madeBytes    int
}

// tick precedes each piece of work that may be as slow as one pass over a large value.
func (r *run) tick() {
	const ticksPerLook = 32
	r.ticks++
	if r.ticks%ticksPerLook == 0 && time.Now().After(r.deadline) {
		panic(fault("%w within %v", ErrRunaway, MaxTime))
	}
}

func (r *run) step() {
	r.tick()
	r.steps++
	if r.steps > r.maxSteps {
		panic(fault("%w within %d turns of loops and calls of macros", ErrRunaway, r.maxSteps))
	}
}

// descend precedes each part of a value that is walked through.
func (r *run) descend(depth int) {
	r.tick()
	if depth > maxDepth {
		panic(fault("it nests values more than %d deep", maxDepth))
	}
}

func (r *run) print(text string) {
	r.printedBytes += len(text)
	if r.printedBytes > MaxOutputBytes {
		panic(fault("it prints more than %d MiB", MaxOutputBytes>>20))
	}
	r.out.WriteString(text)
}

// capture returns what some work prints.
func (r *run) capture(work func()) string {
	outer := r.out
	r.out = new(strings.Builder)
	work()
	text := r.out.String()
	r.out = outer
	return text
}

// recurse runs a macro or a level of a recursive loop, and returns what it prints.
func (r *run) recurse(work func()) string {
	r.step()
	r.calls++
	if r.calls > maxDepth {
		panic(fault("its macros recurse more than %d deep", maxDepth))
	}
	text := r.capture(work)
	r.calls--
	return text
}

// About so many bytes go to an item of a list, and to an entry of a mapping or a variable.
const itemBytes, entryBytes = 32, 128

var tooLarge = fault("it builds a value of more than %d MiB", maxValueBytes>>20)

// reserve charges for count things of size bytes, before they are made.
func (r *run) reserve(count, size int) {
	if size > 0 && count > maxValueBytes/size {
		panic(tooLarge)
	}
	r.madeBytes += max(0, count) * size
	if r.madeBytes > maxMadeBytes {
		panic(fault("it builds more than %d MiB of values", maxMadeBytes>>20))
	}
}

// text charges for a new string.
func (r *run) text(s string) string {
	r.reserve(len(s), 1)
	return s
}

// sequence charges for a new list or the like.
func (r *run) sequence(kind listKind, items []any) *list {
	r.reserve(len(items)+1, itemBytes)
	return &list{kind, items}
}

// scope has the variables of the template, of a turn of a loop, or of a call.
type scope struct {
	*run
	outer     *scope
	variables map[string]any
}

func (s *scope) inner() *scope { return &scope{run: s.run, outer: s} }

func (s *scope) set(name string, value any) {
	if s.variables == nil {
		s.variables = map[string]any{}
	}
	s.variables[name] = value
}

func (s *scope) get(name string) any {
	for ; s != nil; s = s.outer {
		if value, ok := s.variables[name]; ok {
			return value
		}
	}
	if f := globals[name]; f != nil {
		return f
	}
	return undefined{}
}

// keep charges for the variables that a macro keeps alive.
func (s *scope) keep() {
	for own := s; own.outer != nil; own = own.outer {
		s.reserve(len(own.variables)+1, entryBytes)
	}
}

// evaluate is the only way into an expression, so that none escapes the limits.
func (s *scope) evaluate(e expression) any {
	s.tick()
	s.stack++
	if s.stack > maxStack {
		panic(fault("its expressions are nested or chained more than %d deep", maxStack))
	}
	value := e.value(s)
	s.stack--
	return value
}
