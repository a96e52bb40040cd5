// Package report writes the jobs' results for people to read.
package report

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/olekukonko/tablewriter"
	"github.com/olekukonko/tablewriter/renderer"
	"github.com/olekukonko/tablewriter/tw"
)

// Printable escapes what could steer a terminal or forge a line, since names and
// values come from other people's files.
func Printable(text string) string { return escape(text, "") }

// PrintableLines is Printable for text that may have lines and tabs.
func PrintableLines(text string) string { return escape(text, "\n\t") }

// JSON writes a result as one line, with what Printable escapes as \u sequences.
func JSON(result any) (string, error) {
	var encoded, line strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(result); err != nil {
		return "", err
	}
	for _, r := range encoded.String() {
		if steers(r) && r != '\n' { // the only bare newline is the last character
			fmt.Fprintf(&line, `\u%04x`, r)
		} else {
			line.WriteRune(r)
		}
	}
	return line.String(), nil
}

func steers(r rune) bool { return unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) }

func escape(text, kept string) string {
	var b strings.Builder
	for _, r := range text {
		if steers(r) && !strings.ContainsRune(kept, r) {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// page is a report under construction.
type page struct {
	strings.Builder
}

func (p *page) linef(format string, args ...any) {
	p.WriteString(Printable(fmt.Sprintf(format, args...)) + "\n")
}

// field writes a labelled line.
func (p *page) field(label, format string, args ...any) {
	p.linef("%-16s %s", label, fmt.Sprintf(format, args...))
}

// table writes rows under a header, and a blank line. alignment has an l or an r for each column.
func (p *page) table(alignment string, header []string, rows [][]string) {
	var columns tw.Alignment
	for _, side := range alignment {
		columns = append(columns, map[rune]tw.Align{'l': tw.AlignLeft, 'r': tw.AlignRight}[side])
	}
	var text strings.Builder
	t := tablewriter.NewTable(&text,
		tablewriter.WithRenderer(renderer.NewBlueprint(tw.Rendition{
			Borders: tw.BorderNone, Settings: tw.Settings{Separators: tw.SeparatorsNone, Lines: tw.LinesNone},
		})),
		tablewriter.WithHeaderAutoFormat(tw.Off), tablewriter.WithAlignment(columns),
		tablewriter.WithPadding(tw.Padding{Right: "  ", Overwrite: true}),
	)
	t.Header(header)
	for _, row := range rows {
		for i := range row {
			row[i] = Printable(row[i])
		}
		_ = t.Append(row) // rows of strings, written to memory, cannot fail
	}
	_ = t.Render()
	for line := range strings.Lines(text.String()) {
		p.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	p.WriteString("\n")
}

// grouped writes a count with commas.
func grouped[T int | int64](count T) string {
	digits := strconv.FormatInt(int64(count), 10)
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

// size writes bytes in decimal units, and exactly.
func size(bytes int64) string {
	value, units := float64(bytes)/1000, "kMGT"
	for value >= 999.95 && len(units) > 1 {
		value, units = value/1000, units[1:]
	}
	return fmt.Sprintf("%.4g %cB (%s bytes)", value, units[0], grouped(bytes))
}

func shape(dimensions []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(dimensions), "[]"), " ", " x ")
}

// estimate writes a figure with its standard error, if it has one.
func estimate(value float64, standardError *float64, decimals int) string {
	text := strconv.FormatFloat(value, 'f', decimals, 64)
	if standardError != nil {
		text += " ± " + strconv.FormatFloat(*standardError, 'f', decimals, 64)
	}
	return text
}
