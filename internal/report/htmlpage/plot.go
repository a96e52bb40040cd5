package htmlpage

import (
	"cmp"
	"fmt"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Plot has points on a linear X axis and a logarithmic Y axis, which also shows 0.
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

// frame is a drawing's size in pixels. Text has fontSize in each, so a phone gets a drawing of its own,
// and not a wide one that has shrunk.
type frame struct {
	Class         string
	Width, Height int
}

var (
	wideFrame   = frame{"wide", 680, 400}
	narrowFrame = frame{"narrow", 340, 360}
	// A file has to serve both.
	fileFrame = frame{"", 460, 360}
)

const (
	// letterWidth and lineHeight are for the template's font of 13 pixels.
	letterWidth, lineHeight = 8, 14
	// smallest is the least Y that has a place on the axis. Smaller ones lie on its floor, with 0.
	smallest = 1e-9
)

type mark struct {
	X, Y, LabelX, LabelY int
	Label                string
	Rival                bool
}

func (m mark) labelEnd() int { return m.LabelX + letterWidth*utf8.RuneCountInString(m.Label) }

// Drawing is a plot in pixels.
type Drawing struct {
	*Plot
	frame
	Left, Right, Top, Bottom int
	// MiddleX and MiddleY are where the axes' labels go.
	MiddleX, MiddleY      int
	Marks, XTicks, YTicks []mark
	Line                  string
	Rivals                bool
}

// Drawings is for the template.
func (p *Plot) Drawings() []Drawing { return []Drawing{p.draw(wideFrame), p.draw(narrowFrame)} }

func (p *Plot) draw(f frame) Drawing {
	d := Drawing{Plot: p, frame: f, Left: 72, Right: f.Width - 12, Top: 20, Bottom: f.Height - 46}
	d.MiddleX, d.MiddleY = (d.Left+d.Right)/2, (d.Top+d.Bottom)/2
	points := slices.DeleteFunc(slices.Clone(p.Points), func(p Point) bool { return !(p.Y < 1e12 && p.X > 0) })
	if len(points) == 0 {
		return d
	}
	slices.SortStableFunc(points, func(a, b Point) int { return cmp.Compare(a.X, b.X) })
	x, y := d.xAxis(points), d.yAxis(points)
	for _, point := range points {
		m := mark{X: x(point.X), Y: y(point.Y), Label: point.Label, Rival: point.Rival}
		d.Marks = append(d.Marks, m)
		d.Rivals = d.Rivals || m.Rival
		if !m.Rival {
			d.Line += fmt.Sprintf("%d,%d ", m.X, m.Y)
		}
	}
	for i := range d.Marks {
		d.placeLabel(i)
	}
	return d
}

// xAxis adds the ticks, and returns a value's pixel. The points are sorted.
func (d *Drawing) xAxis(points []Point) func(float64) int {
	first, last := points[0].X, points[len(points)-1].X
	margin := max(last-first, first/10) / 10
	x0, x1 := first-margin, last+margin
	x := func(v float64) int { return d.Left + int((v-x0)/(x1-x0)*float64(d.Right-d.Left)) }
	const tickRoom = 56
	for step := range roundNumbers((x1-x0)*tickRoom/float64(d.Right-d.Left), math.Inf(1)) {
		for tick := math.Ceil(max(x0, 0)/step) * step; tick <= x1; tick += step {
			if x(tick)+letterWidth*len(short(tick))/2 <= d.Width {
				d.XTicks = append(d.XTicks, mark{X: x(tick), Label: short(tick)})
			}
		}
		break
	}
	return x
}

// yAxis does the same. A logarithm has no place for 0, so if a point needs one, it gets a row below the rest.
func (d *Drawing) yAxis(points []Point) func(float64) int {
	least, most, floor := math.Inf(1), 0.0, d.Bottom
	for _, point := range points {
		if point.Y >= smallest {
			least, most = min(least, point.Y), max(most, point.Y)
		} else if d.YTicks == nil {
			floor -= 2 * lineHeight
			d.YTicks = []mark{{Y: d.Bottom, Label: "0"}}
		}
	}
	y0, y1 := least/1.6, most*1.6
	y := func(v float64) int {
		if v < smallest {
			return d.Bottom
		}
		return floor - int(math.Log(v/y0)/math.Log(y1/y0)*float64(floor-d.Top))
	}
	if most == 0 {
		return y
	}
	crowded := y(y0)-y(2*y0) < lineHeight+2 // then only the powers of ten have room
	for v := range roundNumbers(y0, y1) {
		label := strconv.FormatFloat(v, 'g', 4, 64)
		if !crowded || strings.HasPrefix(strconv.FormatFloat(v, 'e', 0, 64), "1") {
			d.YTicks = append(d.YTicks, mark{Y: y(v), Label: label})
		}
	}
	return y
}

// placeLabel finds the nearest place for a mark's label that covers no mark and no earlier label.
func (d *Drawing) placeLabel(i int) {
	m := &d.Marks[i]
	// The end of a file's name has its type, and the start its folder.
	if letters, room := []rune(m.Label), (d.Right-d.Left)/letterWidth; len(letters) > room {
		m.Label = string(letters[:room/2-1]) + "…" + string(letters[len(letters)-room/2:])
	}
	width := letterWidth * utf8.RuneCountInString(m.Label)
	covers := func(other mark) bool {
		return m.LabelX < other.X+5 && other.X-5 < m.labelEnd() && other.Y+5 > m.LabelY-11 && other.Y-5 < m.LabelY+2
	}
	overlaps := func(other mark) bool {
		return m.LabelX < other.labelEnd() && other.LabelX < m.labelEnd() &&
			max(other.LabelY-m.LabelY, m.LabelY-other.LabelY) < lineHeight
	}
	for try := range 2 * d.Height / lineHeight {
		rows := (try + 1) / 2 // by turns below and above
		if try%2 == 0 {
			rows = -rows
		}
		m.LabelY = m.Y - 7 + rows*lineHeight
		for _, m.LabelX = range []int{m.X + 7, m.X - 7 - width, d.Left + 2} {
			inside := m.LabelX > d.Left && m.labelEnd() <= d.Width && m.LabelY >= lineHeight && m.LabelY < d.Bottom
			beside := m.labelEnd() >= m.X-7
			free := !slices.ContainsFunc(d.Marks, covers) && !slices.ContainsFunc(d.Marks[:i], overlaps)
			if inside && beside && free {
				return
			}
		}
	}
	m.LabelX, m.LabelY = min(m.X+7, d.Width-width), m.Y-7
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

// SVG returns the plot as a file. It is only as wide as it has to be, so that it stays legible on a phone.
func (p *Plot) SVG() string {
	const rivalsNote = 25 // the letters that the template may add
	f := fileFrame
	f.Width = max(f.Width, letterWidth*(len(p.XLabel)+rivalsNote)+80)
	return execute("plot", p.draw(f)) + "\n"
}
