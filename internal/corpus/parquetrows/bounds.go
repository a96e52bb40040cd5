package parquetrows

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"io"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/compress"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"
)

// maxHeldBytes limits the largest page and the dictionary of every column together, which are in memory at once.
const maxHeldBytes = 1 << 30

// levelBytes is about what the library takes for a value that a page holds in a few bits.
const levelBytes = 8

// checkPages reads the page headers of a row group, since the library allocates whatever they state.
func (r *Reader) checkPages(group *format.RowGroup) error {
	var stored, expanded, held int64
	in := bufio.NewReader(nil)
	for i := range group.Columns {
		chunk := &group.Columns[i].MetaData
		at := chunk.DataPageOffset
		if chunk.DictionaryPageOffset != 0 {
			at = chunk.DictionaryPageOffset
		}
		stored += chunk.TotalCompressedSize
		if at < 0 || chunk.TotalCompressedSize < 0 || chunk.TotalCompressedSize > r.file.Size()-at || stored > r.file.Size() {
			return errors.New("a column lies beyond the end of the file")
		}
		var largest int64
		for end := at + chunk.TotalCompressedSize; at < end; {
			in.Reset(io.NewSectionReader(r.source, at, end-at))
			header, length, err := readHeader(in)
			if err != nil {
				return err
			}
			at += length + int64(header.CompressedPageSize)
			expanded += int64(header.UncompressedPageSize)
			size := int64(header.UncompressedPageSize) + levelBytes*valuesOf(header)
			if header.Type == format.DictionaryPage {
				held += size
			} else {
				largest = max(largest, size)
			}
		}
		held += largest
	}
	if held > maxHeldBytes {
		return refuse("its pages take more than %d MiB at once: write it again with smaller row groups", maxHeldBytes>>20)
	}
	if expanded > r.limits.FreeBytes+r.limits.Expansion*stored {
		return refuse("it expands to more than %d times its size: if that is as it should be, write it without compression",
			r.limits.Expansion)
	}
	return nil
}

func readHeader(in io.Reader) (header *format.PageHeader, length int64, err error) {
	header = new(format.PageHeader)
	protocol := new(thrift.CompactProtocol).NewReader(in)
	if err := thrift.NewDecoder(protocol).Decode(header); err != nil {
		return nil, 0, err
	}
	if header.CompressedPageSize < 0 || header.UncompressedPageSize < 0 {
		return nil, 0, errors.New("a page has a negative size")
	}
	return header, int64(protocol.BytesRead()), nil
}

func valuesOf(h *format.PageHeader) int64 {
	return int64(max(0, h.DataPageHeader.V.NumValues, h.DataPageHeaderV2.V.NumValues, h.DictionaryPageHeader.V.NumValues))
}

// codecs stop at the size that a page's header states, where the library's own would go on.
// LZ4 needs none, since it cannot expand more than 255 times.
var codecs = []compress.Codec{
	bounded{&parquet.Snappy, decodeSnappy},
	bounded{&parquet.Zstd, decodeZstd},
	bounded{&parquet.Gzip, decodeGzip},
	bounded{&parquet.Brotli, decodeBrotli},
}

// bounded decodes into the buffer that the library has made for the stated size.
type bounded struct {
	compress.Codec
	decode func(dst, src []byte) ([]byte, error)
}

func (b bounded) Decode(dst, src []byte) ([]byte, error) { return b.decode(dst, src) }

var errLongPage = errors.New("a page is longer than its header says")

func decodeSnappy(dst, src []byte) ([]byte, error) {
	length, err := snappy.DecodedLen(src)
	if err != nil {
		return nil, err
	}
	if length > len(dst) {
		return nil, errLongPage
	}
	return snappy.Decode(dst, src)
}

func decodeZstd(dst, src []byte) ([]byte, error) {
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecodeAllCapLimit(true))
	if err != nil {
		return nil, err
	}
	defer decoder.Close()
	return decoder.DecodeAll(src, dst[:0])
}

func decodeGzip(dst, src []byte) ([]byte, error) {
	in, err := gzip.NewReader(bytes.NewReader(src))
	if err != nil {
		return nil, err
	}
	return readPage(dst, in)
}

func decodeBrotli(dst, src []byte) ([]byte, error) {
	return readPage(dst, brotli.NewReader(bytes.NewReader(src)))
}

// readPage reads on to the end of the stream, where its checksum is.
func readPage(dst []byte, in io.Reader) ([]byte, error) {
	if _, err := io.ReadFull(in, dst); err != nil {
		return nil, err
	}
	extra, err := io.Copy(io.Discard, io.LimitReader(in, 1))
	if extra > 0 {
		return nil, errLongPage
	}
	return dst, err
}
