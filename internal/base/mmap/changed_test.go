//go:build unix

package mmap

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestReadGivesTheOldBytesOrAnError(t *testing.T) {
	old, other := strings.Repeat("a", 1<<16), bytes.Repeat([]byte("b"), 1<<16)
	past := time.Unix(1e9, 0)
	for name, c := range map[string]struct {
		change func(path string) error
		fails  bool
	}{
		"cut short":    {func(path string) error { return os.Truncate(path, 10) }, true},
		"written over": {func(path string) error { return os.WriteFile(path, other, 0o644) }, true},
		"written over with the same size and mtime": {func(path string) error {
			return errors.Join(os.WriteFile(path, other, 0o644), os.Chtimes(path, past, past))
		}, true},
		"replaced by a rename": {func(path string) error {
			return errors.Join(os.WriteFile(path+".new", other, 0o644), os.Rename(path+".new", path))
		}, false},
		"moved":          {func(path string) error { return os.Rename(path, path+".old") }, false},
		"removed":        {os.Remove, false},
		"linked":         {func(path string) error { return os.Link(path, path+".link") }, false},
		"made read-only": {func(path string) error { return os.Chmod(path, 0o444) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			path := testenv.WriteFile(t, "weights", old)
			testenv.Must(t, os.Chtimes(path, past, past))
			f, err := Open(path)
			testenv.Must(t, err)
			defer func() { testenv.Must(t, f.Close()) }()
			time.Sleep(20 * time.Millisecond) // a file system's clock may be coarse
			testenv.Must(t, c.change(path))
			for range 2 {
				var got string
				err := Holding(f.Bytes()[100:]).Read(func() error {
					got = string(f.Bytes())
					return nil
				})
				if errors.Is(err, filestamp.ErrChanged) != c.fails || !c.fails && (err != nil || got != old) {
					t.Errorf("read %.8q, with the error %v", got, err)
				}
				part := make([]byte, 100)
				err = f.CopyPart(part, f.Bytes()[5000:5100])
				if errors.Is(err, filestamp.ErrChanged) != c.fails || !c.fails && string(part) != old[:100] {
					t.Errorf("copied %.8q, with the error %v", part, err)
				}
			}
		})
	}
}

func TestOrdinaryMemoryIsInNoFile(t *testing.T) {
	f, err := Open(testenv.WriteFile(t, "weights", "abc"))
	testenv.Must(t, err)
	defer func() { testenv.Must(t, f.Close()) }()
	if Holding([]byte("abc")) != nil || Holding(nil) != nil || Holding(f.Bytes()) != f {
		t.Error("Holding names the wrong file")
	}
}
