package atomicfile

import (
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func start(t *testing.T, path, content string) *File {
	t.Helper()
	file, err := Create(path, int64(len(content)))
	testenv.Must(t, err)
	t.Cleanup(file.Abort)
	_, err = file.Write([]byte(content))
	testenv.Must(t, err)
	return file
}

func wantContent(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func wantFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	testenv.Must(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		t.Errorf("the folder holds %q, want %q", got, want)
	}
}

func TestOlderFileSurvivesUntilCommit(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "out")
	testenv.Must(t, os.WriteFile(path, []byte("old"), 0o600))

	aborted := start(t, path, "aborted")
	aborted.Abort()
	testenv.WantError(t, aborted.Commit(), "closed")
	wantFiles(t, dir, "out")

	file := start(t, path, "new")
	wantContent(t, path, "old")
	testenv.Must(t, file.Commit())
	file.Abort()
	wantContent(t, path, "new")
	wantFiles(t, dir, "out")
	info, err := os.Stat(path)
	testenv.Must(t, err)
	if runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 {
		t.Errorf("a private file became %v", info.Mode())
	}
}

func TestFailedWriteCannotBeCommitted(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "out")
	testenv.Must(t, os.WriteFile(path, []byte("old"), 0o644))
	file := start(t, path, "half")
	// A read-only handle fails writes as a full disk does, and still syncs.
	readOnly, err := os.Open(file.temp.Name())
	testenv.Must(t, err)
	testenv.Must(t, file.temp.Close())
	file.temp = readOnly
	_, err = file.Write([]byte("rest"))
	testenv.WantError(t, err, path+":")
	testenv.WantError(t, file.Commit(), path+":")
	wantContent(t, path, "old")
	wantFiles(t, dir, "out")
}

func TestSweepsDeadRunsAndSparesLiveOnes(t *testing.T) {
	dir := t.TempDir()
	if _, known := freeSpace(dir); !known {
		t.Skip("this system cannot tell a dead run's file from a live one's")
	}
	path := filepath.Join(dir, "out")
	testenv.Must(t, os.WriteFile(path+".zq-notes.tmp", nil, 0o644))
	live := start(t, path, "live")
	killed := start(t, path, "killed")
	testenv.Must(t, killed.temp.Close()) // all that the death of a process does

	testenv.Must(t, start(t, path, "third").Commit())
	testenv.Must(t, live.Commit())
	wantContent(t, path, "live")
	wantFiles(t, dir, "out", "out.zq-notes.tmp")
}

func TestChecksFirst(t *testing.T) {
	dir := t.TempDir()
	testenv.WantError(t, Check(0, ""), "no name")
	testenv.WantError(t, Check(0, dir), "is a folder")
	testenv.WantError(t, Check(0, filepath.Join(dir, "new")+"/"), "is a folder")
	testenv.WantError(t, Check(0, filepath.Join(dir, "absent", "out")), "does not exist")
	if _, known := freeSpace(dir); known {
		testenv.WantError(t, Check(math.MaxInt64, filepath.Join(dir, "out")), "free")
	}
	testenv.Must(t, Check(1, filepath.Join(dir, strings.Repeat("é", 125))))
	wantFiles(t, dir)
}

func TestWritesThroughALink(t *testing.T) {
	target, link := filepath.Join(t.TempDir(), "target"), filepath.Join(t.TempDir(), "link")
	testenv.Must(t, os.WriteFile(target, []byte("old"), 0o644))
	if err := os.Symlink(target, link); err != nil {
		t.Skipf("links cannot be made here: %v", err)
	}
	testenv.Must(t, start(t, link, "new").Commit())
	wantContent(t, target, "new")
}
