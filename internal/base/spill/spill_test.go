package spill

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unsafe"
)

func TestSlicesComeBackAlignedAndLeaveNoFile(t *testing.T) {
	folder, random := t.TempDir(), rand.NewChaCha8([32]byte{1})
	store := NewStore(folder)
	part := store.NewPart()
	sizes := []int{1, 63, 64, 0, 65, 100_000}
	want, got := make([][]byte, len(sizes)), make([][]byte, len(sizes))
	for i, size := range sizes {
		want[i] = make([]byte, size)
		_, _ = random.Read(want[i])
		got[i] = slices.Clone(want[i])
		part.Take(&got[i])
		if got[i] != nil {
			t.Errorf("the slice of %d bytes is still on the heap", size)
		}
	}
	if err := part.Map(); err != nil {
		t.Fatal(err)
	}
	for i, data := range got {
		if !bytes.Equal(data, want[i]) || cap(data) != len(data) {
			t.Errorf("the slice of %d bytes came back changed, or reaches into the next", sizes[i])
		}
		if address := uintptr(unsafe.Pointer(unsafe.SliceData(data))); len(data) > 0 && address%alignment != 0 {
			t.Errorf("the slice of %d bytes starts at %#x", sizes[i], address)
		}
	}
	store.Close()
	store.remove(part.file) // as the collector does later
	if left, err := os.ReadDir(folder); err != nil || len(left) > 0 {
		t.Errorf("the folder holds %v: %v", left, err)
	}
}

func TestAFolderThatCannotBeWrittenIsNamed(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "missing")
	part, data := NewStore(folder).NewPart(), []byte{1}
	part.Take(&data)
	if err := part.Map(); err == nil || !strings.Contains(err.Error(), folder) {
		t.Errorf("the error is %v", err)
	}
}
