package corpus

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/pyjson"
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

func newTableRows(in io.Reader, name string, separator rune) *tableRows {
	t := &tableRows{name: name, budget: &io.LimitedReader{R: in}}
	t.reader = csv.NewReader(t.budget)
	t.reader.Comma = separator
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
			return fmt.Errorf("%s has two columns %.40q: its first line must give each a name of its own", t.name, column)
		}
	}
	t.columns = columns
	return nil
}

// cells returns the next record that is not empty, as spreadsheets leave some.
func (t *tableRows) cells() ([]string, error) {
	for {
		t.budget.N = maxRowBytes
		cells, err := t.reader.Read()
		if t.budget.N == 0 {
			return nil, fmt.Errorf("%s: the row after line %d is longer than %d MiB", t.name, t.line, maxRowBytes>>20)
		}
		if fault, ok := errors.AsType[*csv.ParseError](err); ok {
			return nil, fmt.Errorf("%s: line %d: %w: a table has a first line of names, and %q between its cells",
				t.name, fault.Line, fault.Err, t.reader.Comma)
		}
		if err != nil {
			return nil, err
		}
		t.line, _ = t.reader.FieldPos(0)
		if slices.ContainsFunc(cells, func(cell string) bool { return strings.TrimSpace(cell) != "" }) {
			return cells, nil
		}
	}
}
