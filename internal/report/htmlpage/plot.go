package htmlpage

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"
	"strconv"
)

// Plot has points on a linear X axis and a logarithmic Y axis.
type Plot struct {
	XLabel, YLabel string
	Points         []Point
}

// Point is a Rival's, or one of a line.
type Point struct {
	Label string
	X, Y  float64
	Rival bool
}

// The frame, in the SVG's units.
const left, right, top, bottom = 70, 700, 20, 350

type mark struct {
	X, Y, LabelY int
	Label        string
	Rival, Ends  bool // Ends puts the label to the left
}

// Drawing is a plot in the SVG's units.
type Drawing struct {
	*Plot
	Marks, XTicks, YTicks []mark
	Line                  string
	Rivals                bool
}

// Draw is for the template.
func (p *Plot) Draw() Drawing {
	d := Drawing{Plot: p}
	points := slices.DeleteFunc(slices.Clone(p.Points), func(p Point) bool {
		return !(p.Y > 1e-12 && p.Y < 1e12 && p.X > 0)
	})
	if len(points) == 0 {
		return d
	}
	slices.SortStableFunc(points, func(a, b Point) int { return cmp.Compare(a.X, b.X) })
	byY := func(a, b Point) int { return cmp.Compare(a.Y, b.Y) }
	margin := max(points[len(points)-1].X-points[0].X, points[0].X/10) / 10
	x0, x1 := points[0].X-margin, points[len(points)-1].X+margin
	y0, y1 := slices.MinFunc(points, byY).Y/1.6, slices.MaxFunc(points, byY).Y*1.6
	x := func(v float64) int { return left + int((v-x0)/(x1-x0)*(right-left)) }
	y := func(v float64) int { return bottom - int(math.Log(v/y0)/math.Log(y1/y0)*(bottom-top)) }
	for v := range roundNumbers((x1-x0)/8, x1) {
		for tick := math.Ceil(x0/v) * v; tick <= x1; tick += v {
			d.XTicks = append(d.XTicks, mark{X: x(tick), Label: short(tick)})
		}
		break
	}
	for v := range roundNumbers(y0, y1) {
		d.YTicks = append(d.YTicks, mark{Y: y(v), Label: short(v)})
	}
	for _, point := range points {
		m := mark{X: x(point.X), Y: y(point.Y), LabelY: y(point.Y) - 8, Label: point.Label, Rival: point.Rival}
		m.Ends = m.X+7*len(m.Label) > right
		for slices.ContainsFunc(d.Marks, func(o mark) bool {
			return m.X-o.X < 7*(len(o.Label)+len(m.Label)/2) && max(o.LabelY-m.LabelY, m.LabelY-o.LabelY) < 13
		}) {
			m.LabelY += 13
		}
		d.Marks = append(d.Marks, m)
		d.Rivals = d.Rivals || m.Rival
		if !m.Rival {
			d.Line += fmt.Sprintf("%d,%d ", m.X, m.Y)
		}
	}
	return d
}

func short(v float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 6, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// roundNumbers gives 1, 2 and 5 times each power of ten, between two bounds.
func roundNumbers(least, most float64) iter.Seq[float64] {
	return func(yield func(float64) bool) {
		for power := int(math.Floor(math.Log10(least))); ; power++ {
			for _, digit := range []float64{1, 2, 5} {
				if v := digit * math.Pow10(power); v > most || v >= least && !yield(v) {
					return
				}
			}
		}
	}
}

// SVG returns the plot as a file.
func (p *Plot) SVG() string { return execute("plot", p) + "\n" }
