// Package parquetrows reads the rows of a Parquet file as the values that pyjson.Parse gives for the
// same rows in JSON, a page of each column at a time.
package parquetrows

import (
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go"
)

// Limits bound what a file may ask of the reader.
type Limits struct {
	// RowBytes limits the values of one row.
	RowBytes int
	// A row group may expand to FreeBytes, plus Expansion times its size in the file.
	FreeBytes, Expansion int64
}

// Reader gives the rows of a file in order.
type Reader struct {
	name   string
	limits Limits
	source io.ReaderAt
	file   *parquet.File
	root   *node
	// group is the index of the next row group, and left counts the unread rows of the present one.
	group     int
	left, row int64
	// budget is what remains of RowBytes for the present row.
	budget int
}

// Open reads a file's footer.
func Open(source io.ReaderAt, size int64, name string, limits Limits) (_ *Reader, err error) {
	r := &Reader{name: name, limits: limits, source: source}
	defer r.explain(&err)
	r.file, err = parquet.OpenFile(source, size,
		parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true), parquet.FileCompressionCodecs(codecs...))
	if err != nil {
		return nil, err
	}
	r.root, err = newNode(r.file.Root(), nil)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// refusal is the error for a file that may be sound, but that is not read.
type refusal string

func (r refusal) Error() string { return string(r) }

func refuse(format string, args ...any) error { return refusal(fmt.Sprintf(format, args...)) }

// errEnd stands for the end of the rows, since the library also gives io.EOF for a file that is cut short.
var errEnd = errors.New("no more rows")

// explain names the file in an error, and turns the library's panic on a damaged file into one.
func (r *Reader) explain(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%v", cause)
	}
	_, refused := errors.AsType[refusal](*err)
	switch {
	case *err == nil:
	case errors.Is(*err, errEnd):
		*err = io.EOF
	case refused:
		*err = fmt.Errorf("%s: %w", r.name, *err)
	default:
		*err = fmt.Errorf("%s is no Parquet file, or is damaged or cut short (%s): fetch it again",
			r.name, (*err).Error())
	}
}

// Place says where the last row is.
func (r *Reader) Place() string { return fmt.Sprintf("row %d", r.row) }

// Next returns the next row as a pyjson.Object, and at the end io.EOF.
func (r *Reader) Next() (_ any, err error) {
	defer r.explain(&err)
	for r.left <= 0 {
		if err := r.nextGroup(); err != nil {
			return nil, err
		}
	}
	r.left--
	r.row++
	r.budget = r.limits.RowBytes
	return r.readOne(r.root)
}

func (r *Reader) nextGroup() error {
	for _, column := range r.root.columns {
		_, more, err := column.peek()
		if err != nil {
			return err
		}
		if more {
			return errors.New("a column has more rows than its row group")
		}
	}
	if r.group == len(r.file.RowGroups()) {
		return errEnd
	}
	group, described := r.file.RowGroups()[r.group], &r.file.Metadata().RowGroups[r.group]
	r.group++
	if group.NumRows() == 0 {
		return nil
	}
	chunks, err := r.scanGroup(described)
	if err != nil {
		return err
	}
	for _, column := range r.root.columns {
		stored := group.ColumnChunks()[column.index].(*parquet.FileColumnChunk)
		column.start(stored.PagesFrom(chunks[column.index]))
	}
	r.left = group.NumRows()
	return nil
}

// Close gives the library its buffers back.
func (r *Reader) Close() error {
	for _, column := range r.root.columns {
		column.start(nil)
	}
	return nil
}

// cursor walks the values of one column in a row group.
type cursor struct {
	index  int
	pages  parquet.Pages
	page   parquet.Page
	values parquet.ValueReader
	buffer [32]parquet.Value
	ahead  []parquet.Value
}

// start moves to the first of some pages, which may be nil.
func (c *cursor) start(pages parquet.Pages) {
	parquet.Release(c.page)
	if c.pages != nil {
		_ = c.pages.Close() // they were only read
	}
	*c = cursor{index: c.index, pages: pages}
}

// peek returns the next value, whose bytes are valid until the one after it is asked for.
func (c *cursor) peek() (value parquet.Value, more bool, err error) {
	for len(c.ahead) == 0 && c.pages != nil {
		if err := c.fill(); err != nil {
			return parquet.Value{}, false, err
		}
	}
	if len(c.ahead) == 0 {
		return parquet.Value{}, false, nil
	}
	return c.ahead[0], true, nil
}

func (c *cursor) fill() error {
	if c.values != nil {
		n, err := c.values.ReadValues(c.buffer[:])
		c.ahead = c.buffer[:n]
		switch {
		case errors.Is(err, io.EOF):
			c.values = nil
			return nil
		case err == nil && n == 0:
			return io.ErrNoProgress
		}
		return err
	}
	parquet.Release(c.page)
	c.page = nil
	page, err := c.pages.ReadPage()
	if errors.Is(err, io.EOF) {
		c.start(nil)
		return nil
	} else if err != nil {
		return err
	}
	c.page, c.values = page, page.Values()
	return nil
}

// need is peek for a value that must be there.
func (c *cursor) need() (parquet.Value, error) {
	value, more, err := c.peek()
	if err == nil && !more {
		err = errors.New("a column has fewer rows than its row group")
	}
	return value, err
}

func (c *cursor) take() (parquet.Value, error) {
	value, err := c.need()
	if err == nil {
		c.ahead = c.ahead[1:]
	}
	return value, err
}
