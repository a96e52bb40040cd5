package corpus

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// maxColumns limits a table, whose every row takes memory for each column.
const maxColumns = 4096

// tableRows reads CSV or TSV whose first line names the columns. Every value is a string.
type tableRows struct {
	name    string
	reader  *csv.Reader
	budget  *io.LimitedReader
	columns []string
	line    int
}

// newTableRows takes the separator from the line of names, which starts head: spreadsheets use
// semicolons where the comma is the decimal mark.
func newTableRows(in io.Reader, name string, head []byte, usual rune) *tableRows {
	t := &tableRows{name: name, budget: &io.LimitedReader{R: in}}
	t.reader = csv.NewReader(t.budget)
	t.reader.FieldsPerRecord = -1 // a blank line may have any number
	t.reader.Comma = usual
	header, _, _ := bytes.Cut(bytes.TrimSpace(head), []byte("\n"))
	for _, separator := range []rune{usual, ',', ';', '\t'} {
		if bytes.ContainsRune(header, separator) {
			t.reader.Comma = separator
			break
		}
	}
	t.reader.TrimLeadingSpace = t.reader.Comma != '\t' && bytes.Contains(header, []byte(string(t.reader.Comma)+" "))
	return t
}

func (t *tableRows) Place() string { return fmt.Sprintf("line %d", t.line) }

func (t *tableRows) Next() (any, error) {
	if t.columns == nil {
		if err := t.readHeader(); err != nil {
			return nil, err
		}
	}
	cells, err := t.cells()
	if err != nil {
		return nil, err
	}
	if len(cells) != len(t.columns) {
		return nil, fmt.Errorf("%s: line %d has %d cells, and the first line names %d columns: "+
			"quote a text that holds %q, and take out any title",
			t.name, t.line, len(cells), len(t.columns), t.reader.Comma)
	}
	var row pyjson.Object
	for i, cell := range cells {
		if t.columns[i] != "" { // pandas leaves its index without a name
			row = append(row, pyjson.Member{Key: t.columns[i], Value: cell})
		}
	}
	return row, nil
}

func (t *tableRows) readHeader() error {
	columns, err := t.cells()
	if err != nil {
		return err
	}
	if len(columns) > maxColumns {
		return fmt.Errorf("%s has %d columns, more than the limit of %d", t.name, len(columns), maxColumns)
	}
	for i, column := range columns {
		if column != "" && slices.Contains(columns[:i], column) {
			return fmt.Errorf("%s has two columns %.40q: its first line must give each a name of its own",
				t.name, column)
		}
	}
	t.columns = columns
	return nil
}

// cells returns the next record. It passes over empty ones, which spreadsheets leave, and the line of
// names where it comes again, as in files that were joined.
func (t *tableRows) cells() ([]string, error) {
	for {
		t.budget.N = maxRowBytes
		cells, err := t.reader.Read()
		if t.budget.N == 0 {
			return nil, fmt.Errorf("%s: the row after line %d is longer than %d MiB", t.name, t.line, maxRowBytes>>20)
		}
		if fault, ok := errors.AsType[*csv.ParseError](err); ok {
			return nil, fmt.Errorf("%s: line %d: %w: put such a text in quotes, and double those within it",
				t.name, fault.Line, fault.Err)
		}
		if err != nil {
			return nil, err
		}
		t.line, _ = t.reader.FieldPos(0)
		filled := slices.ContainsFunc(cells, func(cell string) bool { return strings.TrimSpace(cell) != "" })
		if filled && !slices.Equal(cells, t.columns) {
			return cells, nil
		}
	}
}
