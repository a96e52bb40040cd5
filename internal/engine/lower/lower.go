// Package lower turns part of a block's graph into a list of steps for a back end, and gives their
// values buffers. A back end chooses which patterns to fuse. One that it misses is slow, but not wrong.
//
// The steps depend on the graph alone, and never on the batch.
package lower

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
)

// Part says what to compute.
type Part struct {
	Block *graph.Block
	// Given are the values that exist already. The first, if any, is rows that the caller provides.
	Given []*graph.Node
	// Wanted are the values that must exist at the end.
	Wanted []*graph.Node
	// Visible values are not fused away, if they are needed at all.
	Visible []*graph.Node
	// InPlace lets the steps write over the first of Given.
	InPlace bool
}

// Whole is the part that takes the stream through a block, in place.
func Whole(b *graph.Block) Part {
	p := Part{Block: b, Wanted: []*graph.Node{b.Output}}
	if b.Input != nil {
		p.Given, p.InPlace = []*graph.Node{b.Input}, true
	}
	return p
}

// Step is one kernel of a back end.
type Step[K fmt.Stringer] struct {
	Kernel K
	Reads  []*graph.Node
	// Writes are the values that it begins. It may go on adding to one of its Reads.
	Writes []Write
}

// Write is a value's beginning.
type Write struct {
	Node *graph.Node
	// From, if not nil, is the value that it starts as, and that the kernel then changes.
	From *graph.Node
	// Buffer is the value's, or TakenOver.
	Buffer int
}

// TakenOver is the Buffer of a value that lies where its From did, because no later step needs that.
const TakenOver = -1

// Program is the steps in order.
type Program[K fmt.Stringer] struct {
	Part
	Steps   []Step[K]
	Buffers int

	// By node ID: the first step that has the value, and the last that needs it.
	first, last []int
}

// Builder collects a Program.
type Builder[K fmt.Stringer] struct {
	Patterns
	program Program[K]
	done    []bool
	lower   func(n *graph.Node)
}

// NewBuilder returns one that calls lower for each value that must exist. lower must Emit the step that writes it.
func NewBuilder[K fmt.Stringer](p Part, lower func(n *graph.Node)) *Builder[K] {
	b := &Builder[K]{Patterns: newPatterns(p), program: Program[K]{Part: p}, lower: lower}
	b.done = slices.Clone(b.given)
	return b
}

// Done reports whether the steps so far have made a value.
func (b *Builder[K]) Done(n *graph.Node) bool { return b.done[n.ID] }

// Need makes sure that some values exist. It passes over nil.
func (b *Builder[K]) Need(nodes ...*graph.Node) {
	for _, n := range nodes {
		if n != nil && !b.done[n.ID] {
			b.lower(n)
		}
	}
}

// Emit adds a step, after those for what it reads.
func (b *Builder[K]) Emit(kernel K, reads []*graph.Node, writes ...Write) {
	reads = slices.DeleteFunc(slices.Clone(reads), func(n *graph.Node) bool { return n == nil })
	b.Need(reads...)
	for _, w := range writes {
		b.Need(w.From)
	}
	for _, w := range writes {
		b.done[w.Node.ID] = true
	}
	b.program.Steps = append(b.program.Steps, Step[K]{kernel, reads, writes})
}

// Finish assigns the buffers. One is used again as soon as its value is not needed.
func (b *Builder[K]) Finish() *Program[K] {
	p := &b.program
	p.findLifetimes()
	const none = -2
	held := slices.Repeat([]int{none}, len(p.Block.Nodes))
	if p.InPlace {
		held[p.Given[0].ID] = TakenOver
	}
	var free []int
	for i, step := range p.Steps {
		for j := range step.Writes {
			w := &step.Writes[j]
			switch {
			case w.From != nil && p.last[w.From.ID] == i && held[w.From.ID] != none &&
				!slices.Contains(step.Reads, w.From):
				w.Buffer = TakenOver
				held[w.Node.ID], held[w.From.ID] = held[w.From.ID], none
				continue
			case len(free) > 0:
				w.Buffer, free = free[len(free)-1], free[:len(free)-1]
			default:
				w.Buffer = p.Buffers
				p.Buffers++
			}
			held[w.Node.ID] = w.Buffer
		}
		for id, buffer := range held {
			if buffer >= 0 && p.last[id] <= i {
				free = append(free, buffer)
				held[id] = none
			}
		}
	}
	return p
}

func (p *Program[K]) findLifetimes() {
	p.first = slices.Repeat([]int{len(p.Steps)}, len(p.Block.Nodes))
	p.last = make([]int, len(p.Block.Nodes))
	for _, n := range p.Given {
		p.first[n.ID] = 0
	}
	for i, step := range p.Steps {
		for _, n := range step.Reads {
			p.last[n.ID] = i
		}
		for _, w := range step.Writes {
			p.first[w.Node.ID], p.last[w.Node.ID] = i, i
			if w.From != nil {
				p.last[w.From.ID] = i
			}
		}
	}
	for _, n := range p.Wanted {
		p.last[n.ID] = len(p.Steps)
	}
}

// LiveAfter returns the values that exist after a step, and that are needed later.
func (p *Program[K]) LiveAfter(step int) []*graph.Node {
	var live []*graph.Node
	for _, n := range p.Block.Nodes {
		if p.first[n.ID] <= step && p.last[n.ID] > step {
			live = append(live, n)
		}
	}
	return live
}

// String returns a line for each step, with a note of the values that it must copy.
func (p *Program[K]) String() string {
	var text strings.Builder
	for _, step := range p.Steps {
		text.WriteString(step.Kernel.String())
		for _, w := range step.Writes {
			if w.From != nil && w.Buffer != TakenOver {
				fmt.Fprintf(&text, " (copies %s)", w.From)
			}
		}
		text.WriteString("\n")
	}
	return text.String()
}

// Describe returns the text of a kernel that covers some nodes. It passes over nil.
func Describe(kernel string, nodes ...*graph.Node) string {
	words := []string{kernel + ":"}
	for _, n := range nodes {
		if n != nil {
			words = append(words, n.String())
		}
	}
	return strings.Join(words, " ")
}
