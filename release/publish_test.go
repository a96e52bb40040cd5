package release

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// quick returns the options of a release that takes little time.
func quick(t *testing.T, types ...string) Options {
	o := options(t)
	o.Types, o.Method, o.Chunks, o.Shards, o.Evaluation.Chunks = types, "rtn", 2, 1, 1
	return o
}

// contents returns every file below a folder, by its relative path.
func contents(t testenv.Failer, folder string) map[string]string {
	files := map[string]string{}
	err := filepath.WalkDir(folder, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return nil // a folder that is not there has no files
		}
		data, err := os.ReadFile(path)
		files[filepath.ToSlash(path[len(folder)+1:])] = string(data)
		return err
	})
	testenv.Must(t, err)
	return files
}

func put(t testenv.Failer, path, content string) {
	testenv.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	testenv.Must(t, os.WriteFile(path, []byte(content), 0o644))
}

// refuses checks that a run fails and leaves the folder as it was.
func refuses(t *testing.T, o Options, parts ...string) {
	t.Helper()
	before := contents(t, o.Folder)
	_, err := Run(t.Context(), o)
	testenv.WantError(t, err, parts...)
	if !maps.Equal(contents(t, o.Folder), before) {
		t.Error("the folder has changed")
	}
}

func TestOthersFilesAreNotWrittenOver(t *testing.T) {
	for _, name := range []string{cardName, sumsName, "tiny-llama-Q8_0.gguf", "tiny-llama-Q8_0-00002-of-00003.gguf"} {
		o := quick(t, "Q8_0")
		o.Prepare = true
		release(t, o)
		put(t, filepath.Join(o.Folder, name), "mine")
		o.Prepare = false
		refuses(t, o, name, "another folder")
	}
}

func TestAFileThatHasChangedSinceIsNotWrittenOver(t *testing.T) {
	o := quick(t, "Q8_0")
	release(t, o)
	for name, content := range contents(t, o.Folder) {
		if strings.HasSuffix(name, ".gguf") || name == sumsName || name == manifestName {
			put(t, filepath.Join(o.Folder, name), content+"\n")
			refuses(t, o, "has changed since")
			put(t, filepath.Join(o.Folder, name), content)
		}
	}
	release(t, o)
}

func TestAnEditedCardIsKeptAndTheNewOneOffered(t *testing.T) {
	o := quick(t, "Q8_0")
	release(t, o)
	put(t, filepath.Join(o.Folder, cardName), "my own words")
	for _, added := range []string{"Q4_0", "Q5_0"} {
		o.Types = append(o.Types, added)
		release(t, o)
		sums(t, o.Folder)
		offered := contents(t, o.Folder+".zq-work")[cardName+".new"]
		card := contents(t, o.Folder)[cardName]
		if card != "my own words" || !strings.Contains(offered, strings.ReplaceAll(added, "_", `\_`)) {
			t.Errorf("the card is %q, and the one offered %q", card, offered)
		}
	}
}

func TestADroppedTypeMovesToTheWorkAndTheSourceStays(t *testing.T) {
	o := quick(t, "F16", "Q8_0")
	release(t, o)
	first := contents(t, o.Folder)
	var notes string
	o.Progress = func(e job.Event) { notes += e.Message }

	o.Model, o.Name = filepath.Join(o.Folder, "tiny-llama-F16.gguf"), "tiny-llama"
	refuses(t, o, "is the same file as the input")
	o.Types = []string{"Q4_0"}
	release(t, o)
	o.Chunks = 1 // other inputs clear the work
	release(t, o)
	if contents(t, o.Folder)["tiny-llama-F16.gguf"] != first["tiny-llama-F16.gguf"] {
		t.Error("the source is gone")
	}
	if contents(t, o.Folder+".zq-work")["earlier/tiny-llama-Q8_0.gguf"] != first["tiny-llama-Q8_0.gguf"] {
		t.Error("the dropped type is gone")
	}
	if !strings.Contains(notes, "tiny-llama-Q8_0.gguf is no part of this release") {
		t.Errorf("the notes are %q", notes)
	}
}

func TestADroppedTypeComesBackWithoutBeingMadeAgain(t *testing.T) {
	o := quick(t, "Q4_0", "Q8_0")
	release(t, o)
	want, fewer := sums(t, o.Folder), o
	fewer.Types = o.Types[:1]
	release(t, fewer)
	if !release(t, o).Quants[1].Reused || sums(t, o.Folder) != want {
		t.Error("it is made again, or the release differs")
	}
}

func TestARivalInTheFolderIsNotReplaced(t *testing.T) {
	o := quick(t, "Q8_0")
	o.Evaluation.Rivals = []string{release(t, o).Quants[0].Path}
	o.Chunks = 1
	refuses(t, o, "is the same file as the input")
}

func TestAFailedGateLeavesTheEarlierRelease(t *testing.T) {
	o := quick(t, "Q4_0", "Q8_0")
	release(t, o)
	before := contents(t, o.Folder)
	o.Evaluation.MaxKLD = new(0.001)
	if r := release(t, o); r.Verdict != "fail" || r.Published || !maps.Equal(contents(t, o.Folder), before) {
		t.Errorf("the folder has changed, or the result is %+v", r)
	}
}

func TestABadlyDamagedFileIsNotPublishedUnlessAllowed(t *testing.T) {
	o := quick(t, "Q2_K")
	o.Model = testmodel.Write(t, testmodel.Fragile)
	r := release(t, o)
	failures := strings.Join(r.Quants[0].Evaluation.Failures, "")
	if r.Published || !strings.Contains(failures, "badly damaged") {
		t.Errorf("the failures are %q", failures)
	}
	if files := contents(t, o.Folder); len(files) > 0 {
		t.Errorf("a folder with no model has %d files", len(files))
	}
	o.AllowDamaged = true
	release(t, o)
	card := contents(t, o.Folder)[cardName]
	if !strings.Contains(card, "is badly damaged") || strings.Contains(card, "passed") {
		t.Errorf("the card is %q", card)
	}
}

func TestTheFolderStaysTheSameDirectory(t *testing.T) {
	o := quick(t, "Q8_0")
	testenv.Must(t, os.Mkdir(o.Folder, 0o750))
	t.Chdir(o.Folder)
	o.Folder = "."
	release(t, o)
	o.Types = []string{"Q4_0"}
	release(t, o)
	if !strings.Contains(sums(t, "."), "Q4_0") {
		t.Error("a shell in the folder does not see the release")
	}
}

func TestOnlyWorkersRunAtOnce(t *testing.T) {
	o := quick(t, "Q4_0", "Q8_0")
	for _, c := range []struct {
		first, second string
		refused       bool
	}{{"Q4_0", "Q8_0", false}, {"Q4_0", "Q4_0", true}, {"Q4_0", "", true}, {"", "Q4_0", true}, {"", "", true}} {
		o.Folder = filepath.Join(t.TempDir(), "out")
		first, second, tried := o, o, false
		first.Only, second.Only = c.first, c.second
		first.Progress = func(e job.Event) {
			if e.Message != "making Q4_0" {
				return
			}
			tried = true
			_, err := Run(t.Context(), second)
			if (err != nil) != c.refused || err != nil && !strings.Contains(err.Error(), "another run") {
				t.Errorf("%+v: the second run gives %v", c, err)
			}
		}
		release(t, first)
		if !tried {
			t.Errorf("%+v: the second run never began", c)
		}
	}
}

func TestAShardFromAnotherTextOrModelIsNotUsed(t *testing.T) {
	o := quick(t, "Q4_0")
	o.Shards, o.Calibration = 2, testenv.WriteFile(t, "text.txt", strings.Repeat("The right text. ", 50))
	release(t, o)
	want := sums(t, o.Folder)
	for _, late := range []imatrix.Options{
		{Model: o.Model, Text: testenv.WriteFile(t, "text.txt", strings.Repeat("Some other one. ", 50))},
		{Model: testmodel.Write(t, testmodel.Options{Layers: 1, Context: 128, Seed: 9}), Text: o.Calibration},
	} {
		o.Folder, o.Prepare = filepath.Join(t.TempDir(), "out"), true
		release(t, o)
		late.Chunks, late.Shard, late.Shards, late.Output = o.Chunks, 1, 2, o.Folder+".zq-work/imatrix-1-of-2.gguf"
		_, err := imatrix.Run(t.Context(), late)
		testenv.Must(t, err)
		o.Prepare = false
		release(t, o)
		if sums(t, o.Folder) != want {
			t.Errorf("the shard of %+v is used", late)
		}
	}
}

func TestAnInputThatIsReplacedDuringTheRunStopsIt(t *testing.T) {
	o := quick(t, "Q8_0")
	other := testmodel.Write(t, testmodel.Options{Layers: 1, Context: 128, Seed: 9})
	o.Progress = func(e job.Event) {
		if e.Message == "making Q8_0" {
			const weights = "model.safetensors"
			testenv.Must(t, os.Rename(filepath.Join(other, weights), filepath.Join(o.Model, weights)))
		}
	}
	refuses(t, o, "model.safetensors changed")
}

func TestTooManyShardsAreRefused(t *testing.T) {
	o := quick(t, "Q8_0")
	o.Shards = 2_000_000_000
	refuses(t, o, "--shards", "4096")
}
