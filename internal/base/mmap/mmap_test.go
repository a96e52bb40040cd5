package mmap

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestShowsTheWholeFile(t *testing.T) {
	for _, content := range []string{"", "x", strings.Repeat("0123456", 3000)} {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(content), 0o444); err != nil {
			t.Fatal(err)
		}
		file, err := Open(path)
		if err != nil {
			t.Fatal(err)
		}
		if string(file.Bytes()) != content {
			t.Errorf("a file of %d bytes maps as %d other ones", len(content), len(file.Bytes()))
		}
		if err := errors.Join(file.Close(), file.Close()); err != nil || file.Bytes() != nil {
			t.Errorf("closing twice: %v", err)
		}
	}
}

func TestRefusesWhatIsNoFile(t *testing.T) {
	dir := t.TempDir()
	if _, err := Open(dir); err == nil || !strings.Contains(err.Error(), "is a folder") {
		t.Errorf("a folder: %v", err)
	}
	if _, err := Open(filepath.Join(dir, "absent")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file: %v", err)
	}
}
