package softtoken

import (
	"slices"
	"sort"
)

// Layout has a sequence's runs in order, and is empty for a text. It holds their images.
type Layout []Placed

// Placed is a run within a sequence.
type Placed struct {
	*Run
	// First is the index of its first token.
	First int
	// Block, if above 1, says that the tokens go by squares of that side, as a tower's patches do.
	Block int

	time int // its position under M-RoPE
}

// End returns the index after the run's last token.
func (p Placed) End() int { return p.First + p.Tokens() }

// Patches returns the layout of a tile within a tower.
func Patches(grid Grid, block int) Layout { return Layout{{Run: &Run{Grid: grid}, Block: block}} }

// LayoutOf returns that of a whole sequence.
func LayoutOf(tokens []int32) (Layout, error) { return Layout(nil).Extend(0, tokens) }

// Extend returns the layout of a sequence whose first so many tokens are those that l has, and are followed by some
// others. It reuses the memory of l.
func (l Layout) Extend(kept int, tokens []int32) (Layout, error) {
	l = l[:l.before(kept)]
	at := 0
	if len(l) > 0 && l[len(l)-1].End() > kept {
		last := l[len(l)-1]
		at = min(len(tokens), last.End()-kept)
		if !slices.Equal(tokens[:at], last.IDs[kept-last.First:][:at]) {
			return l, ErrUnknown
		}
	}
	for at < len(tokens) {
		if !Is(tokens[at]) {
			at++
			continue
		}
		run, err := Find(tokens[at:])
		if err != nil {
			return l, err
		}
		l = append(l, Placed{Run: run, First: kept + at, time: l.Place(kept + at)[0]})
		at += run.Tokens()
	}
	return l, nil
}

// before returns the number of runs that begin before an index.
func (l Layout) before(index int) int {
	return sort.Search(len(l), func(i int) bool { return l[i].First >= index })
}

// Within returns the runs that have a token from first to end.
func (l Layout) Within(first, end int) Layout {
	start := sort.Search(len(l), func(i int) bool { return l[i].End() > first })
	if first >= end {
		return nil
	}
	return l[start:l.before(end)]
}

// Place returns a token's time, row and column under M-RoPE. A text's three are equal, and none is above the index.
// An image takes as many positions as its longer side has tokens.
func (l Layout) Place(index int) [3]int {
	count := l.before(index + 1)
	if count == 0 {
		return [3]int{index, index, index}
	}
	p := l[count-1]
	if index >= p.End() {
		position := p.time + max(p.Rows, p.Columns) + index - p.End()
		return [3]int{position, position, position}
	}
	side := max(p.Block, 1)
	square, within := (index-p.First)/(side*side), (index-p.First)%(side*side)
	row, column := square/(p.Columns/side)*side+within/side, square%(p.Columns/side)*side+within%side
	return [3]int{p.time, p.time + row, p.time + column}
}

// Cut returns where a pass that begins at first, and should end at end, can end. Tokens that see each other must be
// in one pass, so it ends before them, or else after them.
func (l Layout) Cut(first, end int) int {
	for _, p := range l.Within(max(first, end-1), end) {
		switch {
		case !p.Image.Together || p.End() == end:
		case p.First > first:
			return p.First
		default:
			return p.End()
		}
	}
	return end
}

// SightEnd returns the index after a token, or after its image if the tokens of that see each other.
func (l Layout) SightEnd(index int) int {
	if within := l.Within(index, index+1); len(within) > 0 && within[0].Image.Together {
		return within[0].End()
	}
	return index + 1
}
