package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestSplitMergeAndEditKeepTheTensors(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	zq(t, "convert model -o whole.gguf --verify").exits(0).prints("pass")
	for _, limit := range []string{"G", "0", "-1M", "4X"} {
		zq(t, "split whole.gguf --split-max-size="+limit).exits(exitUsage, "--split-max-size")
	}
	zq(t, "split whole.gguf --split-max-size 20K").exits(exitError, "token_embd.weight")
	for _, limit := range []string{"4000M", "45G"} {
		zq(t, "split whole.gguf -o one --split-max-size", limit).exits(0).prints("one-00001-of-00001.gguf")
	}
	shards := result[write.Written](zq(t, "split whole.gguf -o part --split-max-size 100K --json")).Paths
	for _, path := range shards {
		if size := len(testenv.ReadFile(t, path)); size > 100e3 || len(shards) < 4 {
			t.Errorf("%s, one of %d shards, has %d bytes", path, len(shards), size)
		}
	}
	zq(t, "merge -o joined.gguf", shards[2]).exits(0)
	if !bytes.Equal(testenv.ReadFile(t, "joined.gguf"), testenv.ReadFile(t, "whole.gguf")) {
		t.Error("the merged file is not the one that was split")
	}

	writeFile(t, "long.jinja", "\ufeff"+strings.Repeat("{# longer #}\r\n", 500)+"{{ messages[0].content }}")
	const changes = "--chat-template long.jinja --set general.name=Other --set llama.context_length=77"
	zq(t, "edit --in-place "+changes, shards[0]).exits(0)
	d := result[inspect.Difference](zq(t, "info --json whole.gguf", shards[0]))
	if len(d.Keys) != 3 || len(d.Tensors) != 0 || d.Equal != 21 {
		t.Errorf("the edit changed %d keys and %d tensors, and left %d", len(d.Keys), len(d.Tensors), d.Equal)
	}
	zq(t, "edit whole.gguf -o bad.gguf --set llama.block_count=5").exits(exitError, "would break the model")
	zq(t, "edit whole.gguf -o bad.gguf --set llama.block_count=many").exits(exitUsage, "uint32")
	zq(t, "edit whole.gguf -o bad.gguf --chat-template", writeFile(t, "bad.jinja", "{% if %}")).
		exits(exitError, "would break the model")
}

func TestPullListDelete(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{})
	repository := t.TempDir()
	for _, typ := range []string{"F16", "Q8_0"} {
		zq(t, "convert --type "+typ, dir, "-o", filepath.Join(repository, "tiny-"+typ+".gguf")).exits(0)
	}
	t.Chdir(t.TempDir())
	sh := shell{env: map[string]string{
		"HF_ENDPOINT": serveHub(t, repository).URL, "HF_TOKEN": hubToken, "HF_HUB_OFFLINE": "0",
		"ZEN_MODELS_PATH": "store",
	}}
	sh.run(t, "pull "+hubID).exits(exitError, "F16, Q8_0")
	sh.run(t, "pull "+hubID+":q8_0").exits(0).prints("store", "tiny-Q8_0.gguf")
	sh.run(t, "info "+hubID+":F16").exits(0).prints("F16")
	testenv.Must(t, os.CopyFS("store/mine", os.DirFS(dir)))
	sh.run(t, "info mine").exits(0).prints("llama")

	freed := result[deleteResult](sh.run(t, "delete --json "+hubID+":F16")).Bytes
	if want := len(testenv.ReadFile(t, filepath.Join(repository, "tiny-F16.gguf"))); freed != int64(want) {
		t.Errorf("%d bytes are freed, want %d", freed, want)
	}
	left := result[[]hub.Stored](sh.run(t, "list --json"))
	if len(left) != 2 || strings.Join(left[0].Tags, ",") != "Q8_0" || left[1].Name != "mine" {
		t.Errorf("the list is %+v", left)
	}
	sh.run(t, "delete ../store").exits(exitError)
	sh.run(t, "delete "+hubID).exits(0)
	sh.run(t, "delete "+hubID).exits(exitError, "zq list")
}
