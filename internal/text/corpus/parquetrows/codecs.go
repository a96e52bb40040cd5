package parquetrows

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/compress"
)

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

// readPage may fill less than dst, since the size of a version 2 page counts its levels too.
func readPage(dst []byte, in io.Reader) ([]byte, error) {
	page, err := io.ReadAll(io.LimitReader(in, int64(len(dst))+1))
	if len(page) > len(dst) {
		return nil, errLongPage
	}
	return dst[:copy(dst, page)], err
}
