package hub

import (
	"bytes"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"io"
	"os"

	"github.com/zenlm/zq/internal/base/filestamp"
)

// Upload is a file to push. Its content is at Path, or else in Data, and must have that Size and SHA256.
type Upload struct {
	Name   string
	Path   string
	Data   []byte
	Size   int64
	SHA256 string
}

// outgoing is an Upload whose content has been checked.
type outgoing struct {
	Upload
	content io.ReaderAt
	// unchanged returns an error once the file has been written to.
	unchanged func() error
	// blobID is git's checksum, by which the hub lists a file that is not in LFS.
	blobID string
	// large says that the hub wants it in LFS.
	large bool
}

// maxPlainBytes bounds a file outside LFS, which travels in the commit itself. The hub's own limit is 10 MB.
const maxPlainBytes = 32 << 20

// openUpload reads all of a file, and reports each piece's length to advance. The caller closes the result.
func openUpload(ctx context.Context, u Upload, advance func(int64)) (*outgoing, error) {
	o := &outgoing{Upload: u, content: bytes.NewReader(u.Data), unchanged: func() error { return nil }}
	if u.Path != "" {
		stamps, err := filestamp.Take(u.Path)
		if err != nil {
			return nil, err
		}
		file, err := os.Open(u.Path)
		if err != nil {
			return nil, err
		}
		o.content, o.unchanged = file, stamps.Check
	}
	if err := o.check(ctx, advance); err != nil {
		o.close()
		return nil, err
	}
	return o, nil
}

func (o *outgoing) check(ctx context.Context, advance func(int64)) error {
	sum, blob := sha256.New(), sha1.New()
	_, _ = fmt.Fprintf(blob, "blob %d\x00", o.Size) // a hash takes everything
	var hashes io.Writer = sum
	if o.Size <= maxPlainBytes {
		hashes = io.MultiWriter(sum, blob)
	}
	const piece = 32 << 20
	for at := int64(0); at <= o.Size; at += piece {
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := io.Copy(hashes, io.NewSectionReader(o.content, at, piece))
		if err != nil {
			return err
		}
		advance(n)
	}
	if fmt.Sprintf("%x", sum.Sum(nil)) != o.SHA256 {
		return fmt.Errorf("%s %w", o.Path, ErrChecksum)
	}
	o.blobID = fmt.Sprintf("%x", blob.Sum(nil))
	return o.unchanged()
}

func (o *outgoing) close() {
	if file, ok := o.content.(io.Closer); ok {
		closeQuietly(file)
	}
}

// is reports whether the hub's entry has this content.
func (o *outgoing) is(e entry) bool {
	return e.Size == o.Size && (e.checksum() == o.SHA256 || e.checksum() == o.blobID)
}

// section is a part of a file on its way out. It keeps back its last bytes if the file has changed, since
// storage that took other bytes under this checksum would serve them for good.
type section struct {
	file     *outgoing
	at, end  int64
	progress func(at int64)
}

func (s *section) Read(p []byte) (int, error) {
	if s.at >= s.end {
		return 0, io.EOF
	}
	n, err := s.file.content.ReadAt(p[:min(int64(len(p)), s.end-s.at)], s.at)
	s.at += int64(n)
	if err != nil || s.at == s.end {
		if changed := s.file.unchanged(); changed != nil {
			return 0, changed
		}
	}
	s.progress(s.at)
	return n, err
}
