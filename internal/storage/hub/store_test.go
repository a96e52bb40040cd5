package hub

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

// sharedCache writes a cache as huggingface_hub does with its shared store.
type sharedCache struct {
	t    testenv.Failer
	root string
}

func needLinks(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the shared store needs symbolic links")
	}
}

func (c sharedCache) path(parts ...string) string {
	path := filepath.Join(append([]string{c.root}, parts...)...)
	testenv.Must(c.t, os.MkdirAll(filepath.Dir(path), 0o777))
	return path
}

func (c sharedCache) publish(xetHash string, content []byte) {
	testenv.Must(c.t, os.WriteFile(c.path("blobs", sharedMarker), []byte("1\n"), 0o666))
	testenv.Must(c.t, os.WriteFile(c.path("blobs", xetHash[:2], xetHash), content, 0o666))
}

// add gives a repository's folder a file, and returns its path in the snapshot.
func (c sharedCache) add(folder, name, content string, inManifest bool) string {
	hash := fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
	c.publish(hash, []byte(content))
	if inManifest {
		manifest := c.path("blobs", hash[:2], hash+".refs")
		lines := fmt.Appendf(readSmall(manifest, maxManifestBytes), "%s/blobs/%s\n", folder, hash)
		testenv.Must(c.t, os.WriteFile(manifest, lines, 0o666))
	}
	_ = os.Symlink("../../blobs/"+hash[:2]+"/"+hash, c.path(folder, "blobs", hash)) // an equal file may have made it
	path := c.path(folder, "snapshots", testCommit, name)
	testenv.Must(c.t, os.Symlink("../../blobs/"+hash, path))
	return path
}

func TestDeleteFreesSharedFilesWithTheirLastUser(t *testing.T) {
	needLinks(t)
	parent := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		root, err := os.MkdirTemp(parent, "")
		testenv.Must(t, err)
		c, settings := sharedCache{t, root}, job.Hub{CacheDir: root}
		type file struct{ repository, tag, path, content string }
		var files []file
		contents := rapid.SampledFrom([]string{"a", "bb", "cccc"})
		for _, repository := range []string{"o/x", "o/y", "o/z"} {
			for _, tag := range []string{"Q4_0", "Q8_0"} {
				content := contents.Draw(t, "content")
				path := c.add(id{name: repository}.folder(), "m-"+tag+".gguf", content, true)
				files = append(files, file{repository, tag, path, content})
			}
		}
		used := func() (bytes int64) {
			for _, content := range []string{"a", "bb", "cccc"} {
				if slices.ContainsFunc(files, func(f file) bool { return f.content == content }) {
					bytes += int64(len(content))
				}
			}
			return bytes
		}
		for len(files) > 0 {
			list, err := List(settings)
			testenv.Must(t, err)
			var total int64
			for _, stored := range list {
				total += stored.Bytes - stored.Repeated
			}
			before := used()
			if total != before {
				t.Fatalf("the list is %+v, want %d bytes in all", list, before)
			}

			victim, whole := rapid.SampledFrom(files).Draw(t, "victim"), rapid.Bool().Draw(t, "whole")
			name := victim.repository
			if !whole {
				name += ":" + victim.tag
			}
			files = slices.DeleteFunc(files, func(f file) bool { return f == victim || whole && f.repository == name })
			if freed, err := Delete(t.Context(), name, settings); err != nil || freed != before-used() {
				t.Fatalf("deleting %s freed %d (%v), want %d", name, freed, err, before-used())
			}
			for _, f := range files {
				if got, err := os.ReadFile(f.path); string(got) != f.content {
					t.Fatalf("deleting %s broke %s: %v", name, f.path, err)
				}
			}
		}
		if list, _ := List(settings); len(list) > 0 {
			t.Fatalf("%+v is left", list)
		}
	})
}

func TestDeleteKeepsWhatNoManifestKnowsToBeUsed(t *testing.T) {
	needLinks(t)
	c := sharedCache{t, t.TempDir()}
	settings := job.Hub{CacheDir: c.root}
	own := c.add("models--o--x", "m.gguf", "weights", true)
	copied := c.add("datasets--o--copy", "m.gguf", "weights", false)
	borrowed := c.path("models--o--borrower", "snapshots", testCommit, "m.gguf")
	testenv.Must(t, os.Symlink(own, borrowed))

	for _, name := range []string{"o/x", "o/x:m", "o/x@" + testCommit} {
		_, err := Delete(t.Context(), name, settings)
		testenv.WantError(t, err, "models--o--borrower", "delete that first")
	}
	for _, name := range []string{"o/borrower", "o/x"} {
		if freed, err := Delete(t.Context(), name, settings); err != nil || freed != 0 {
			t.Errorf("deleting %s freed %d: %v", name, freed, err)
		}
	}
	if got := string(testenv.ReadFile(t, copied)); got != "weights" {
		t.Errorf("the data set holds %q", got)
	}
}

func TestDeletingARevisionLeavesNoRecordOfIt(t *testing.T) {
	h := newTestHub(t)
	h.fetch(t, h.open(t), configName, weightsName)
	h.mutex.Lock()
	h.commit = strings.Repeat("2", 40)
	h.mutex.Unlock()
	r := h.repo(t, testID+"@refs/pr/1")
	testenv.Must(t, r.open(t.Context()))
	h.fetch(t, r, configName)

	_, err := Delete(t.Context(), testID+"@main", h.settings)
	testenv.Must(t, err)
	want := []string{
		"blobs/" + configBlob, "refs/refs/pr/1",
		"snapshots/" + h.commit + "/" + configName, "trees/" + h.commit + ".json",
	}
	if got := filesIn(r.cache.dir); !slices.Equal(got, want) {
		t.Errorf("%q is left, want %q", got, want)
	}
}

func TestASharedFileIsLinkedAndNotDownloaded(t *testing.T) {
	needLinks(t)
	for name, c := range map[string]struct {
		damaged, disabled bool
		requests          int
	}{"sound": {}, "damaged": {damaged: true, requests: 1}, "disabled": {disabled: true, requests: 1}} {
		h := newTestHub(t)
		h.settings.NoSharedBlobs = c.disabled
		payload := slices.Clone(h.files[weightsName])
		if c.damaged {
			payload[0]++
		}
		sharedCache{t, h.settings.CacheDir}.publish(testXetHash, payload)
		r := h.open(t)
		h.fetch(t, r, weightsName)
		manifest := string(readSmall(r.cache.shared().payload(testXetHash)+".refs", 1000))
		listed := manifest == "models--owner--model/blobs/"+r.files[weightsName].SHA256+"\n"
		if got := len(h.seen(weightsName)); got != c.requests || listed != (got == 0) {
			t.Errorf("%s: %d requests, and the manifest %q", name, got, manifest)
		}
	}
}
