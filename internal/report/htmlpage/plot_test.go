package htmlpage

import (
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestEachPointIsDrawnWithinTheFrameAndInOrder(t *testing.T) {
	point := rapid.Custom(func(t *rapid.T) Point {
		return Point{
			Label: strings.Repeat("é", rapid.IntRange(1, 90).Draw(t, "letters")),
			X:     rapid.Float64Range(0.01, 1e6).Draw(t, "x"),
			Y:     rapid.OneOf(rapid.Just(0.0), rapid.Just(-1e-9), rapid.Float64Range(1e-8, 50)).Draw(t, "y"),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		plot := Plot{Points: rapid.SliceOfN(point, 1, 12).Draw(t, "points")}
		for _, d := range plot.Drawings() {
			if len(d.Marks) != len(plot.Points) {
				t.Fatalf("%d points are drawn", len(d.Marks))
			}
			for i, m := range d.Marks {
				inside := m.X >= d.Left && m.X <= d.Right && m.Y >= d.Top && m.Y <= d.Bottom
				if !inside || m.LabelX < 0 || m.labelEnd() > d.Width || i > 0 && m.X < d.Marks[i-1].X {
					t.Fatalf("%+v is misplaced", m)
				}
			}
		}
	})
}
