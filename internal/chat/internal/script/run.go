package script

import (
	"errors"
	"fmt"
	"time"

	"github.com/ardanlabs/jinja"
)

// run holds what one rendering has used of its limits.
//
// Every value that a template builds passes through weigh, so none is large or deep.
// Only a namespace can change, and nothing may hold one, so none holds itself.
type run struct {
	now, deadline           time.Time
	maxSteps                int
	steps, calls, depth     int
	printedBytes, madeBytes int
	namespaces              map[*jinja.Dict]bool
}

// arguments are those of one call.
type arguments struct {
	list  []jinja.Value
	named map[string]jinja.Value
}

// get returns an argument given by position or by name, or Undefined.
func (a arguments) get(position int, name string) jinja.Value {
	if position < len(a.list) {
		return a.list[position]
	}
	if value, ok := a.named[name]; ok {
		return value
	}
	return undefined
}

type function func(*run, arguments) (jinja.Value, error)

var undefined = jinja.Undefined()

func absent(v jinja.Value) bool { return v.IsUndefined() || v.IsNone() }

func (r *run) bind(name string, f function) jinja.Value {
	return jinja.NewCallable(name, func(list []jinja.Value, named map[string]jinja.Value) (jinja.Value, error) {
		if r.calls++; r.calls%16 == 0 && time.Now().After(r.deadline) {
			return undefined, fmt.Errorf("%w within %v", ErrRunaway, MaxTime)
		}
		return f(r, arguments{list, named})
	})
}

// hooks are called by translated templates alone, so their arguments are all there.
var hooks = map[string]function{
	"print": (*run).output, "step": (*run).step, "enter": (*run).enter, "leave": (*run).leave, "store": (*run).store,
	"made":    func(r *run, a arguments) (jinja.Value, error) { return r.made(a.list[0]) },
	"iterate": (*run).iterate, "iterable": iterable, "unpack": (*run).unpack,
	"get": get, "attribute": attribute, "slice": (*run).slice, "method": (*run).method,
	"add": (*run).add, "concat": (*run).concat, "multiply": (*run).multiply, "remainder": (*run).remainder, "quotient": quotient,
}

func (r *run) output(a arguments) (jinja.Value, error) {
	text := str(a.list[0])
	if r.printedBytes += len(text); r.printedBytes > MaxOutputBytes {
		return undefined, fmt.Errorf("it prints more than %d MiB", MaxOutputBytes>>20)
	}
	return jinja.NewString(text), nil
}

func (r *run) step(arguments) (jinja.Value, error) {
	if r.steps++; r.steps > r.maxSteps {
		return undefined, fmt.Errorf("%w within %d turns of loops and calls of macros", ErrRunaway, r.maxSteps)
	}
	return undefined, nil
}

func (r *run) enter(a arguments) (jinja.Value, error) {
	if r.depth++; r.depth > maxDepth {
		return undefined, fmt.Errorf("its macros recurse more than %d deep", maxDepth)
	}
	return r.step(a)
}

func (r *run) leave(arguments) (jinja.Value, error) {
	r.depth--
	return undefined, nil
}

// store checks the assignment of a value to a field of a namespace.
func (r *run) store(a arguments) (jinja.Value, error) {
	if !r.isNamespace(a.list[0]) {
		return undefined, errors.New("it sets an attribute of something that is not a namespace")
	}
	if r.isNamespace(a.list[1]) {
		return undefined, errNestedNamespace
	}
	room := maxValueBytes
	return a.list[1], r.weigh(a.list[0], 0, &room)
}

func (r *run) isNamespace(v jinja.Value) bool { return v.IsDict() && r.namespaces[v.AsDict()] }

var (
	errNestedNamespace = errors.New("it puts a namespace inside another value")
	errTooLarge        = fmt.Errorf("it builds a value of more than %d MiB", maxValueBytes>>20)
)

// itemBytes is about what a list or dictionary spends on each item.
const itemBytes = 32

// reserve charges for count things of size bytes, before they are made.
func (r *run) reserve(count, size int) error {
	if size > 0 && count > maxValueBytes/size {
		return errTooLarge
	}
	if r.madeBytes += max(0, count) * size; r.madeBytes > maxMadeBytes {
		return fmt.Errorf("it builds more than %d MiB of values", maxMadeBytes>>20)
	}
	return nil
}

// made checks and charges for a new value.
func (r *run) made(v jinja.Value) (jinja.Value, error) {
	room := maxValueBytes
	if err := r.weigh(v, 0, &room); err != nil {
		return undefined, err
	}
	// What a container holds was charged when it was made.
	switch {
	case v.IsList():
		return v, r.reserve(v.AsList().Len(), itemBytes)
	case v.IsDict():
		return v, r.reserve(v.AsDict().Len(), 4*itemBytes)
	}
	return v, r.reserve(maxValueBytes-room-itemBytes, 1)
}

// weigh takes the size of v, with shared parts counted each time, from room.
func (r *run) weigh(v jinja.Value, depth int, room *int) error {
	*room -= itemBytes
	var items []jinja.Value
	switch {
	case depth > maxDepth:
		return fmt.Errorf("it nests values more than %d deep", maxDepth)
	case depth > 0 && r.isNamespace(v):
		return errNestedNamespace
	case v.IsString():
		*room -= len(v.AsString())
	case v.IsList():
		items = v.AsList().Items
	case v.IsDict():
		for key, item := range v.AsDict().Data {
			*room -= len(key)
			items = append(items, item)
		}
	}
	if *room < 0 {
		return errTooLarge
	}
	for _, item := range items {
		if err := r.weigh(item, depth+1, room); err != nil {
			return err
		}
	}
	return nil
}

// text returns a new string, charged for.
func (r *run) text(s string) (jinja.Value, error) { return jinja.NewString(s), r.reserve(len(s), 1) }
