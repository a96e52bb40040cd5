package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testhub"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/release"
)

// checkSums holds a repository's SHA256SUMS and its manifest to its files.
func checkSums(t *testing.T, files map[string][]byte) {
	t.Helper()
	var manifest struct{ Files, Edited []release.File }
	testenv.Must(t, json.Unmarshal(files["manifest.json"], &manifest))
	listed := append(manifest.Files, manifest.Edited...)
	for name, data := range files {
		sum := fmt.Sprintf("%x", sha256.Sum256(data))
		switch inManifest := slices.Contains(listed, release.File{Name: name, Bytes: int64(len(data)), SHA256: sum}); {
		case name == ".gitattributes" || name == "SHA256SUMS":
		case !strings.Contains(string(files["SHA256SUMS"]), sum+"  "+name+"\n"):
			t.Errorf("SHA256SUMS does not vouch for %s", name)
		case !inManifest && name != "manifest.json":
			t.Errorf("the manifest does not vouch for %s", name)
		}
	}
}

func TestPushSendsTheReleaseAndNothingElse(t *testing.T) {
	hub := testhub.New(16 << 10)
	defer hub.Close()
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1}))
	zq(t, "release model -o out --types Q8_0 --method rtn --chunks 1 --eval-chunks 1 --ctx 32").exits(0)
	made, err := os.ReadDir("out")
	testenv.Must(t, err)
	writeFile(t, "out/secrets.env", "KEY=1")
	writeFile(t, "out/other.gguf", "GGUF")
	sh := shell{env: map[string]string{"HF_ENDPOINT": hub.URL, "HF_HUB_OFFLINE": "", "HF_TOKEN": testhub.Token}}
	with := func(name, value string) shell {
		env := maps.Clone(sh.env)
		env[name] = value
		return shell{env: env}
	}
	with("HF_TOKEN", "").run(t, "push out owner/m").exits(exitError, "HF_TOKEN")
	with("HF_HUB_OFFLINE", "1").run(t, "push out owner/m").exits(exitError, "offline")
	sh.run(t, "push out m").exits(exitUsage, "OWNER/NAME")
	sh.run(t, "push out.zq-work owner/m").exits(exitError, "holds no release")
	if hub.Log().Requests > 0 {
		t.Error("a mistake has reached the hub")
	}
	with("HF_TOKEN", "hf_other").run(t, "push out owner/m").exits(exitError, "rejected the token")
	sh.run(t, "push out stranger/m").exits(exitError, "may write to stranger/m")
	sh.run(t, "push out owner/m --dry-run").exits(0).prints("to send    README.md", "nothing was changed")
	sh.run(t, "push out owner/m").exits(0).prints("sent       model-Q8_0.gguf", "private    "+hub.URL+"/owner/m")
	files := hub.Repository("owner/m").Files
	for _, entry := range made {
		if !slices.Equal(files[entry.Name()], testenv.ReadFile(t, "out/"+entry.Name())) {
			t.Errorf("the hub has another %s", entry.Name())
		}
	}
	if len(files) != len(made)+1 {
		t.Errorf("the hub has %q", slices.Sorted(maps.Keys(files)))
	}

	writeFile(t, "out/README.md", "\xff\xfe#\x00 \x00M\x00y\x00") // as PowerShell saves it
	var changed []string
	for _, file := range result[release.PushResult](sh.run(t, "push out owner/m --json")).Files {
		if file.Changed {
			changed = append(changed, file.Name)
		}
	}
	files = hub.Repository("owner/m").Files
	if !slices.Equal(changed, []string{"README.md", "manifest.json", "SHA256SUMS"}) ||
		string(files["README.md"]) != "# My" {
		t.Errorf("an edited card changes %q, and becomes %q", changed, files["README.md"])
	}
	checkSums(t, files)

	data := testenv.ReadFile(t, "out/model-Q8_0.gguf")
	data[len(data)-1] ^= 1
	writeFile(t, "out/model-Q8_0.gguf", string(data))
	sh.run(t, "push out owner/second").exits(exitError, "model-Q8_0.gguf", "not the file that was measured")
	manifest := string(testenv.ReadFile(t, "out/manifest.json"))
	writeFile(t, "out/manifest.json", strings.Replace(manifest, `"README.md"`, `"../model/config.json"`, 1))
	sh.run(t, "push out owner/second").exits(exitError, "not in that folder")
	writeFile(t, "out/manifest.json", manifest)
	testenv.Must(t, os.Remove("out/README.md"))
	sh.run(t, "push out owner/second").exits(exitError, "lacks a file")
	if os.Symlink("secrets.env", "out/README.md") == nil {
		sh.run(t, "push out owner/second").exits(exitError, "not an ordinary file")
	}
}
