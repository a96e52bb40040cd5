package kvdisk

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"
)

// Share is the blocks of one model.
type Share struct {
	Model    string    `json:"model"`
	Blocks   int       `json:"blocks"`
	Tokens   int       `json:"tokens"`
	Bytes    int64     `json:"bytes"`
	LastUsed time.Time `json:"last_used"`
}

// List sums up the blocks by their label. Those that cannot be read have none.
func (s *Store) List() []Share {
	byLabel := map[string]Share{}
	entries, _ := s.scan()
	for _, e := range entries {
		b, err := s.describe(e.path)
		if err != nil {
			b = Block{}
		}
		if b.Snapshot { // its page has counted them
			b.Tokens = nil
		}
		sum := byLabel[b.Label]
		byLabel[b.Label] = Share{b.Label, sum.Blocks + 1, sum.Tokens + len(b.Tokens), sum.Bytes + e.bytes, e.used}
	}
	shares := slices.AppendSeq([]Share{}, maps.Values(byLabel))
	slices.SortFunc(shares, func(a, b Share) int { return cmp.Compare(a.Model, b.Model) })
	return shares
}

// Verification has the paths of the blocks that fail their checksum.
type Verification struct {
	Blocks  int      `json:"blocks"`
	Damaged []string `json:"damaged"`
}

// Verify reads every block, and with remove deletes the damaged ones.
func (s *Store) Verify(ctx context.Context, remove bool) (Verification, error) {
	v := Verification{Damaged: []string{}}
	entries, _ := s.scan()
	var page []byte
	for _, e := range entries {
		if err := ctx.Err(); err != nil {
			return v, err
		}
		switch err := s.verify(e, &page); {
		case errors.Is(err, errDamaged):
			v.Damaged = append(v.Damaged, e.path)
			if remove {
				_ = e.remove() // it is listed as damaged either way
			}
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, errNewer):
			continue
		case err != nil:
			return v, err
		}
		v.Blocks++
	}
	return v, nil
}

func (s *Store) verify(e entry, page *[]byte) error {
	b, err := s.describe(e.path)
	if err != nil {
		return err
	}
	file, err := os.Open(e.path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	size := max(0, int(e.bytes)-len(b.front(0, 0)))
	*page = slices.Grow((*page)[:0], size)[:size]
	return readWhole(file, b, *page)
}
