// Package htmlpage lays out results for a browser: as one HTML file with nothing outside it, and as
// SVG and Markdown. All text that it is given stays text.
package htmlpage

import (
	_ "embed"
	"html/template"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// Page is sections under a title.
type Page struct {
	Title string
	// Headlines are what a reader has come for.
	Headlines []Headline
	Notes     []string
	Sections  []Section
}

// Headline is a finding.
type Headline struct {
	Text string
	Tone Tone
}

// Tone colours what its words already say. The zero value is plain.
type Tone string

// The tones.
const (
	Good Tone = "good"
	Bad  Tone = "bad"
)

// Section shows whichever of its parts it has.
type Section struct {
	Title, Note string
	Plot        *Plot
	Table       *Table
	Map         *Map
	Bars        []Bar
}

// Table has an l or an r in Alignment for each column.
type Table struct {
	Alignment string
	Header    []string
	Rows      [][]string
	// Tones, if not nil, has one for each row, and Shares, from 0 to 1, the length of a bar for each cell.
	Tones  []Tone
	Shares [][]float64
}

// Stacks reports whether the table is too wide for a phone, where each row then becomes a list.
func (t *Table) Stacks() bool { return t.Shares == nil && len(t.Header) > 3 }

// Map is a grid of labelled cells.
type Map struct {
	Columns []string
	Rows    []MapRow
	// Coldest and Hottest are the figures of a Heat of 0 and of 1, for the legend.
	Coldest, Hottest string
}

// MapRow has a cell for each column.
type MapRow struct {
	Name  string
	Cells []Cell
}

// Cell is shaded by its Heat, from 0 to 1.
type Cell struct {
	Text, Figure string
	Heat         float64
}

// Bar is a Share, from 0 to 1.
type Bar struct {
	Label, Figure string
	Share         float64
}

//go:embed page.html
var layout string

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"percent": func(share float64) int { return int(100*min(max(share, 0), 1) + 0.5) },
	"right":   func(t *Table, column int) bool { return t.Alignment[column] == 'r' },
	"phrases": phrases,
}).Parse(layout))

// phrases cuts a figure before its interval or its error, where a narrow column may break the line.
func phrases(figure string) []string {
	if at := strings.IndexAny(figure, "(±"); at > 0 {
		return []string{strings.TrimSpace(figure[:at]), figure[at:]}
	}
	return []string{figure}
}

func execute(name string, value any) string {
	var text strings.Builder
	if err := templates.ExecuteTemplate(&text, name, value); err != nil {
		panic(err) // the template and the types are fixed
	}
	return strings.Map(allowedInXML, text.String())
}

// allowedInXML replaces the characters that no escape can put in an SVG, and that HTML forbids too.
// Going through strings.Map also replaces bytes that are not UTF-8.
func allowedInXML(r rune) rune {
	if unicode.IsControl(r) && r != '\n' && r != '\t' || r == 0xfffe || r == 0xffff {
		return unicode.ReplacementChar
	}
	return r
}

// HTML returns the page.
func (p Page) HTML() string { return execute("page", p) }

var markup = regexp.MustCompile("[][\\\\`*_<>&|~#!$@:]")

// Literal keeps a text from being read as Markdown, and on one line.
func Literal(text string) string {
	return markup.ReplaceAllString(strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) {
			return ' '
		}
		return r
	}, text), `\$0`)
}

// Markdown returns the table.
func (t *Table) Markdown() string {
	var text strings.Builder
	for i, row := range slices.Concat([][]string{t.Header}, t.Rows) {
		for _, cell := range row {
			text.WriteString("| " + Literal(cell) + " ")
		}
		text.WriteString("|\n")
		if i == 0 {
			text.WriteString(strings.NewReplacer("l", "|---", "r", "|--:").Replace(t.Alignment) + "|\n")
		}
	}
	return text.String()
}

// Markdown returns the page's headlines, tables and notes.
func (p Page) Markdown() string {
	var text strings.Builder
	for _, headline := range p.Headlines {
		text.WriteString("**" + Literal(headline.Text) + "**\n\n")
	}
	for _, s := range p.Sections {
		if s.Table != nil {
			text.WriteString("### " + Literal(s.Title) + "\n\n" + s.Table.Markdown() + "\n")
		}
	}
	for _, note := range p.Notes {
		text.WriteString(Literal(note) + "\n\n")
	}
	return text.String()
}
