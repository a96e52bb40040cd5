package mmap

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
)

func TestReleaseDropsPagesAndKeepsTheContent(t *testing.T) {
	path, content := filepath.Join(t.TempDir(), "weights"), bytes.Repeat([]byte("0123456"), 1<<18)
	if err := os.WriteFile(path, content, 0o444); err != nil {
		t.Fatal(err)
	}
	file, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	resident := func() string {
		maps, _ := os.ReadFile("/proc/self/smaps")
		match := regexp.MustCompile(`(?s)/weights\n.*?\nRss: +(\d+)`).FindSubmatch(maps)
		if match == nil {
			t.Skip("/proc/self/smaps does not show the mapping")
		}
		return string(match[1])
	}
	for range 2 {
		if !bytes.Equal(file.Bytes(), content) || resident() == "0" {
			t.Fatal("the file does not read back into memory")
		}
		Release()
		if resident() != "0" {
			t.Errorf("%s kB are still resident", resident())
		}
	}
	if err := file.Close(); err != nil || slices.Contains(open.files, file) {
		t.Errorf("a closed file would still be released: %v", err)
	}
}
