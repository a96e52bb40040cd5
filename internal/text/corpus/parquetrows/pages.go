package parquetrows

import (
	"bufio"
	"errors"
	"io"
	"sort"

	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"
)

const (
	// maxHeldBytes limits the dictionary and the largest page of all columns together, which are in memory at once.
	maxHeldBytes = 1 << 30
	// levelBytes is about what the library takes for a value that a page holds in a few bits.
	levelBytes = 8
)

// chunk is one column of a row group. As an io.ReaderAt it is the file without the column's
// empty pages, which pyarrow writes now and then and on which the library panics.
type chunk struct {
	source io.ReaderAt
	spans  []span
	// expanded is the size of all pages, and held what the column has in memory at most.
	expanded, held int64
}

// span is a run of pages: the bytes of the source from start to end, which the library finds at shown.
type span struct{ start, end, shown int64 }

// scanGroup reads the page headers of a row group, since the library allocates whatever they state.
func (r *Reader) scanGroup(group *format.RowGroup) ([]*chunk, error) {
	var chunks []*chunk
	var stored, expanded, held int64
	for i := range group.Columns {
		column := &group.Columns[i].MetaData
		start, length := column.DataPageOffset, column.TotalCompressedSize
		if column.DictionaryPageOffset != 0 {
			start = column.DictionaryPageOffset
		}
		if start < 0 || length < 0 || length > r.file.Size()-max(start, stored) {
			return nil, errors.New("a column lies beyond the end of the file")
		}
		c, err := scanChunk(r.source, start, start+length)
		if err != nil {
			return nil, err
		}
		chunks = append(chunks, c)
		stored += length
		expanded += c.expanded
		held += c.held
	}
	if held > maxHeldBytes {
		return nil, refuse("its pages take more than %d MiB at once: write it again with smaller row groups",
			maxHeldBytes>>20)
	}
	if expanded > r.limits.FreeBytes+r.limits.Expansion*stored {
		return nil, refuse("it expands to more than %d times its size: "+
			"if that is as it should be, write it without compression", r.limits.Expansion)
	}
	return chunks, nil
}

func scanChunk(source io.ReaderAt, at, end int64) (*chunk, error) {
	c := &chunk{source: source, spans: []span{{at, at, at}}}
	in := bufio.NewReaderSize(nil, 512)
	var largest int64
	for at < end {
		in.Reset(io.NewSectionReader(source, at, end-at))
		var header format.PageHeader
		protocol := new(thrift.CompactProtocol).NewReader(in)
		if err := thrift.NewDecoder(protocol).Decode(&header); err != nil {
			return nil, err
		}
		at += int64(protocol.BytesRead()) + int64(header.CompressedPageSize)
		if header.CompressedPageSize < 0 || header.UncompressedPageSize < 0 || at > end {
			return nil, errors.New("a page has an impossible size")
		}
		values := max(0, header.DataPageHeader.V.NumValues, header.DataPageHeaderV2.V.NumValues,
			header.DictionaryPageHeader.V.NumValues)
		size := int64(header.UncompressedPageSize) + levelBytes*int64(values)
		c.expanded += int64(header.UncompressedPageSize)
		last := &c.spans[len(c.spans)-1]
		switch {
		case header.Type == format.DictionaryPage:
			c.held += size
			last.end = at
		case values > 0:
			largest = max(largest, size)
			last.end = at
		default:
			c.spans = append(c.spans, span{at, at, last.shownEnd()})
		}
	}
	c.held += largest
	return c, nil
}

func (s span) shownEnd() int64 { return s.shown + s.end - s.start }

func (c *chunk) ReadAt(p []byte, offset int64) (int, error) {
	for done := 0; done < len(p); {
		at := offset + int64(done)
		i := sort.Search(len(c.spans), func(i int) bool { return c.spans[i].shownEnd() > at })
		if i == len(c.spans) {
			return done, io.EOF
		}
		s := c.spans[i]
		count := min(int64(len(p)-done), s.shownEnd()-at)
		n, err := c.source.ReadAt(p[done:][:count], s.start+at-s.shown)
		done += n
		if err != nil {
			return done, err
		}
	}
	return len(p), nil
}
