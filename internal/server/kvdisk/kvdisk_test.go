package kvdisk

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

const pageBytes = 1000

func chain(first int32, count int) (blocks []Block) {
	key := Root("fixture")
	for depth := range count {
		blocks = append(blocks, Block{Parent: key, Depth: depth, Tokens: []int32{first, int32(depth)}, Label: "model"})
		key = blocks[depth].Key()
	}
	return blocks
}

func pageOf(b Block) []byte {
	return bytes.Repeat([]byte{byte(b.Tokens[0]), byte(b.Depth)}, pageBytes/2)
}

func open(t *testing.T, dir string, blocks int) *Store {
	s, err := Open(dir, int64(blocks*(pageBytes+len(chain(0, 1)[0].front(0, 0)))))
	testenv.Must(t, err)
	return s
}

func save(t *testing.T, s *Store, blocks []Block) {
	now := time.Now()
	for _, b := range blocks {
		if err := s.Save(b, pageOf(b), now); err != nil {
			t.Error(err)
		}
	}
	time.Sleep(time.Millisecond)
}

// held returns how many leading blocks read back.
func held(s *Store, blocks []Block) int {
	page := make([]byte, pageBytes)
	return slices.IndexFunc(append(blocks, Block{Tokens: []int32{-1}}), func(b Block) bool {
		return s.Load(b, page) != nil || !bytes.Equal(page, pageOf(b))
	})
}

func TestTheNewestLeadingBlocksSurvive(t *testing.T) {
	s := open(t, t.TempDir(), 8)
	save(t, s, chain(1, 4))
	save(t, s, chain(2, 4))
	save(t, s, chain(1, 4)) // a use
	save(t, s, chain(3, 3))
	got := []int{held(s, chain(1, 4)), held(s, chain(2, 4)), held(s, chain(3, 3))}
	if got[0] != 4 || got[1] > 1 || got[2] != 3 {
		t.Errorf("the chains have %v blocks", got)
	}
	save(t, s, chain(4, 20))
	if _, total := s.scan(); held(s, chain(4, 20)) != 8 || total > s.budget {
		t.Errorf("%d blocks of the long one are held, in %d bytes", held(s, chain(4, 20)), total)
	}
}

func TestAnyDamageIsAMiss(t *testing.T) {
	s, b := open(t, t.TempDir(), 8), chain(1, 1)
	save(t, s, b)
	sound := testenv.ReadFile(t, s.path(b[0]))
	if info, _ := os.Stat(s.path(b[0])); runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 {
		t.Errorf("a block has the mode %v", info.Mode())
	}
	for at := 0; at < len(sound); at += 1 + at/100*50 {
		flipped := slices.Clone(sound)
		flipped[at] ^= 0x80
		for _, damaged := range [][]byte{flipped, sound[:at]} {
			testenv.Must(t, os.WriteFile(s.path(b[0]), damaged, 0o600))
			if v, _ := s.Verify(t.Context(), false); len(v.Damaged) != 1 || held(s, b) != 0 || s.Has(b[0]) {
				t.Fatalf("damage at byte %d goes unnoticed, or stays", at)
			}
		}
	}
}

func TestWritersShareAFolderAndItsBudget(t *testing.T) {
	dir := t.TempDir()
	var group sync.WaitGroup
	for writer := range int32(4) {
		s := open(t, dir, 10)
		group.Go(func() {
			for round := range int32(5) {
				save(t, s, chain(writer+round, 4))
			}
		})
	}
	group.Wait()
	s, _ := Existing(dir, 0)
	if v, err := s.Verify(t.Context(), false); err != nil || v.Blocks > 10 || v.Blocks < 5 || len(v.Damaged) > 0 {
		t.Errorf("got %+v, %v", v, err)
	}
}

func TestVersion1StillOpens(t *testing.T) {
	b := chain(7, 1)[0]
	page := make([]byte, pageBytes)
	file := testenv.ReadFile(t, filepath.Join("testdata", "version-1.kv"))
	err := readWhole(bytes.NewReader(file), b, page)
	if err != nil || !bytes.Equal(page, pageOf(b)) {
		t.Errorf("the block does not read back: %v", err)
	}
}

func TestVersion2StillOpens(t *testing.T) {
	b := chain(7, 1)[0]
	page, file := make([]byte, pageBytes), testenv.ReadFile(t, filepath.Join("testdata", "version-2.kv"))
	if readWhole(bytes.NewReader(file), b, page) == nil {
		t.Error("a snapshot passes for its page")
	}
	b.Snapshot = true
	if err := readWhole(bytes.NewReader(file), b, page); err != nil || !bytes.Equal(page, pageOf(b)) {
		t.Errorf("the snapshot does not read back: %v", err)
	}
}

func FuzzBlock(f *testing.F) {
	b := chain(7, 1)[0]
	f.Add(testenv.ReadFile(f, filepath.Join("testdata", "version-1.kv")))
	f.Fuzz(func(t *testing.T, file []byte) {
		page := make([]byte, pageBytes)
		if readWhole(bytes.NewReader(file), b, page) == nil && !bytes.Equal(page, pageOf(b)) {
			t.Error("another page passes")
		}
	})
}
