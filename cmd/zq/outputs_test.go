package main

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// snapshot returns the content of each file below the current folder.
func snapshot(t *testing.T) map[string]string {
	files := map[string]string{}
	testenv.Must(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && !strings.Contains(path, ".zq-work") {
			files[path] = string(testenv.ReadFile(t, path))
		}
		return err
	}))
	return files
}

func TestNoOutputReplacesAnInputOrAnotherOutput(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1, Context: 64}))
	writeFile(t, "model/README.md", "a card")
	writeFile(t, "text.txt", strings.Repeat("Some words to read. ", 40))
	writeFile(t, "settings.toml", "threads = 1\n")
	writeFile(t, "template.jinja", "{{ messages[0].content }}")
	zq(t, "convert model -o m.gguf").exits(0)
	zq(t, "split m.gguf --split-max-tensors 8 -o s.gguf").exits(0)
	testenv.Must(t, os.Link("model/model.safetensors", "hard"))
	testenv.Must(t, os.Symlink("model", "soft"))
	before := snapshot(t)

	// Each command has %s for an output, and reads the model, the settings and the text.
	commands := []string{
		"quantize model --method rtn --calibration text.txt -o %s",
		"quantize model --method rtn --calibration text.txt --target-kld 0.1 -o %s",
		"quantize model --method rtn --calibration text.txt --report %s",
		"quantize model --method rtn --calibration text.txt --save-plan %s",
		"imatrix model -f text.txt -o %s",
		"eval m.gguf --base model -f text.txt --save-base %s",
		"eval m.gguf --base model -f text.txt --report %s",
		"release model -o out --calibration text.txt --report %s",
		"delta create model m.gguf --calibration text.txt -o %s",
		"steer model --toward text.txt --away text.txt -o %s",
	}
	var refused []string
	for _, command := range commands {
		refused = append(refused, fmt.Sprintf(command, "text.txt"))
	}
	commands = append(commands, "convert model -o %s", "bench model --save-baseline %s", "bench model --report %s")
	outputs := []string{"model/model.safetensors", "model/README.md", "soft/config.json", "hard", "settings.toml"}
	for _, command := range commands {
		for _, output := range outputs {
			refused = append(refused, fmt.Sprintf(command, output))
		}
	}
	refused = append(refused,
		"merge s-00001-of-00002.gguf -o s-00002-of-00002.gguf",
		"split s-00001-of-00002.gguf --split-max-tensors 8",
		"edit m.gguf --chat-template template.jinja -o template.jinja",
		"eval s-00001-of-00002.gguf --report s-00002-of-00002.gguf",
	)
	for _, command := range refused {
		zq(t, command+" --config settings.toml").exits(1, "is the same file as the input")
	}
	for _, command := range []string{
		"quantize model -o new --report ./new",
		"quantize model -o model/new --save-plan soft/new",
		"quantize model --method rtn --report new --save-plan new",
		"quantize model --type Q8_0 --report model-Q8_0.gguf",
		"quantize model --type F32 --split-max-size 300K -o new --report new-00002-of-00002.gguf",
		"eval m.gguf --base model --save-base new --report new",
		"bench --shape qwen3-0.6b --save new --save-baseline new",
		"release model -o . --types Q8_0 --report SHA256SUMS",
	} {
		zq(t, command).exits(1, "both name the file")
	}
	if !maps.Equal(snapshot(t), before) {
		t.Error("a file has changed")
	}
}

func TestTheSubfoldersOfACheckpointAndOfTheWorkAreSpared(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1, Context: 64}))
	for _, folder := range []string{"model/original", "model/out", "out.zq-work/earlier"} {
		testenv.Must(t, os.MkdirAll(folder, 0o755))
	}
	writeFile(t, "model/original/consolidated.pth", "weights")
	writeFile(t, "blob", "weights")
	testenv.Must(t, os.Symlink("../../blob", "model/original/cached.pth"))
	testenv.Must(t, os.Symlink("model/original/consolidated.pth", "soft"))
	before := snapshot(t)
	for _, output := range []string{"model/original/consolidated.pth", "model/original/cached.pth", "soft"} {
		zq(t, "convert model -o "+output).exits(1, "is a file of the input model")
	}
	for _, output := range []string{"out.zq-work/manifest.json", "out.zq-work/earlier/model-Q4_0.gguf"} {
		zq(t, "release model -o out --report "+output).exits(1, "where zq keeps its work")
	}
	if !maps.Equal(snapshot(t), before) {
		t.Error("a file has changed")
	}
	for range 2 {
		zq(t, "convert model -o model/out/any.name").exits(0)
		zq(t, "release model -o model/release --types Q8_0 --chunks 1 --eval-chunks 1").exits(0)
	}
}

func TestAReleaseRefusesAPipeBeforeAnyWork(t *testing.T) {
	if _, err := os.Stat("/dev/fd"); err != nil {
		t.Skip("this system has no names for pipes")
	}
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1, Context: 64}))
	reader, writer, err := os.Pipe()
	testenv.Must(t, err)
	testenv.Must(t, writer.Close())
	defer func() { testenv.Must(t, reader.Close()) }()
	for _, flag := range []string{"--calibration", "-f", "--task", "--tool-calls"} {
		zq(t, fmt.Sprintf("release model -o out %s /dev/fd/%d", flag, reader.Fd())).exits(1, "must be an ordinary file")
	}
	if found, _ := filepath.Glob("out*"); found != nil {
		t.Errorf("%q is written", found)
	}
}

func TestOutputsBesideACheckpointMayBeWrittenAgain(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1, Context: 64}))
	for range 2 {
		zq(t, "quantize model --type Q8_0 --no-eval -o model/m.gguf --save-plan model/plan.json --report model/r.html").
			exits(0)
	}
}

func TestEditsInPlaceAtOnceAreAllKept(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1}))
	zq(t, "convert model -o m.gguf").exits(0)
	var edits sync.WaitGroup
	var keys []string
	for i := range 6 {
		key := fmt.Sprint("note.", i)
		keys = append(keys, key)
		edits.Go(func() { zq(t, "edit m.gguf --in-place --set "+key+"=x").exits(0) })
	}
	edits.Wait()
	zq(t, "info m.gguf --json").prints(keys...)
	if litter, _ := filepath.Glob("m.gguf.*"); litter != nil {
		t.Errorf("%q is left", litter)
	}
}

func TestAnEditKeepsSpecialTokensInTheVocabulary(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1}))
	zq(t, "convert model -o m.gguf").exits(0)
	for _, assignment := range []string{
		"eos_token_id=99999", "padding_token_id:u32=99999", "eom_token_id=7", "bos_token_id:i32=-2",
		"eos_token_ids:i32[]=[1,99999]", "eos_token_ids:string=1",
	} {
		key, _, _ := strings.Cut(strings.Split(assignment, "=")[0], ":")
		zq(t, "edit m.gguf --in-place --set tokenizer.ggml."+assignment).exits(1, key)
	}
	zq(t, "edit m.gguf --in-place --set tokenizer.ggml.eos_token_id=7").exits(0)
}

func TestABadlyDamagedFileExitsWith3(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Fragile))
	const command = "quantize model --type Q2_K --pure --no-calibration -o m.gguf"
	zq(t, command+" --json").exits(3, "badly damaged", "--allow-damaged").prints("kld_mean")
	zq(t, "serve model --isq Q2_K --port 0 --cache-dir cache").exits(3, "badly damaged")
	if found, _ := filepath.Glob("m.gguf*"); found != nil {
		t.Errorf("%q is written", found)
	}
	zq(t, command+" --allow-damaged").exits(0, "BADLY DAMAGED")
}
