//go:build linux

package release

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

const attemptVariable = "ZQ_TEST_RELEASE_ATTEMPT"

// attempt is one run of release in a process of its own, and what goes wrong in it.
type attempt struct {
	Model, Folder, Name string
	Types               []string
	Chunks              int
	ShardBytes          int64
	MaxKLD              *float64
	Prepare             bool
	// The process is killed at this progress event or step of publishing, or that step finds the disk full.
	KillAtEvent, KillAtStep, FullAtStep int
	// FileLimit is the size at which every write fails.
	FileLimit uint64
}

func TestMain(m *testing.M) {
	text := os.Getenv(attemptVariable)
	if text == "" {
		if err := flag.Set("rapid.seed", "1"); err != nil { // -rapid.seed chooses another
			panic(err)
		}
		os.Exit(m.Run())
	}
	var a attempt
	if err := json.Unmarshal([]byte(text), &a); err != nil {
		panic(err)
	}
	if err := a.runHere(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func (a attempt) runHere() error {
	events, steps := 0, 0
	killAt := func(count, wanted int) {
		if count == wanted {
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
			select {}
		}
	}
	publishStep = func() error {
		steps++
		killAt(steps, a.KillAtStep)
		if steps == a.FullAtStep {
			return syscall.ENOSPC
		}
		return nil
	}
	if a.FileLimit > 0 {
		limit := syscall.Rlimit{Cur: a.FileLimit, Max: a.FileLimit}
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit); err != nil {
			return err
		}
	}
	progress := func(job.Event) {
		events++
		killAt(events, a.KillAtEvent)
	}
	result, err := Run(context.Background(), Options{
		Settings: job.Settings{Threads: 1, Progress: progress},
		Model:    a.Model, Folder: a.Folder, Name: a.Name, Types: a.Types,
		Method: "rtn", Chunks: a.Chunks, ShardBytes: a.ShardBytes, Prepare: a.Prepare,
		Evaluation: eval.Options{Chunks: 1, MaxKLD: a.MaxKLD},
	})
	if err == nil && !result.Published {
		return errors.New("nothing is published")
	}
	return err
}

// run returns whether the process was killed, and else what it said if it published nothing.
func (a attempt) run(t *rapid.T) (killed bool, failure string) {
	text, err := json.Marshal(a)
	testenv.Must(t, err)
	command := exec.Command(os.Args[0])
	command.Env = append(os.Environ(), attemptVariable+"="+string(text))
	said, _ := command.CombinedOutput() // the state tells
	if code := command.ProcessState.ExitCode(); code > 1 {
		t.Fatalf("the run crashed: %s", said)
	}
	return !command.ProcessState.Exited(), string(said)
}

func drawAttempt(t *rapid.T, model, folder string) attempt {
	anyType := rapid.SampledFrom([]string{"Q4_0", "Q8_0", "F16"})
	a := attempt{
		Model: model, Folder: folder,
		Name:       rapid.SampledFrom([]string{"m", "m", "other"}).Draw(t, "name"),
		Types:      rapid.SliceOfNDistinct(anyType, 1, 2, rapid.ID).Draw(t, "types"),
		Chunks:     rapid.IntRange(1, 2).Draw(t, "chunks"),
		ShardBytes: rapid.SampledFrom([]int64{0, 0, 60e3}).Draw(t, "shard bytes"),
	}
	switch rapid.IntRange(0, 9).Draw(t, "accident") {
	case 1, 2, 3:
		a.KillAtStep = rapid.IntRange(1, 24).Draw(t, "kill at step")
	case 4, 5:
		a.FullAtStep = rapid.IntRange(1, 24).Draw(t, "full at step")
	case 6:
		a.KillAtEvent = rapid.IntRange(1, 40).Draw(t, "kill at event")
	case 7:
		a.FileLimit = rapid.Uint64Range(100, 200e3).Draw(t, "file limit")
	case 8:
		a.MaxKLD = new(0.001)
	case 9:
		a.Prepare = true
	}
	return a
}

// checkWhole sees that a folder's files are the release that an attempt asked for.
func checkWhole(t *rapid.T, files map[string]string, a attempt) {
	for line := range strings.Lines(files[sumsName]) {
		sum, name, _ := strings.Cut(strings.TrimSpace(line), "  ")
		if describeData(name, []byte(files[name])).SHA256 != sum {
			t.Fatalf("%s does not match its checksum", name)
		}
	}
	var m manifest
	testenv.Must(t, json.Unmarshal([]byte(files[manifestName]), &m))
	if m.Calibration.Chunks != a.Chunks || len(m.Quants) == 0 || a.MaxKLD == nil && len(m.Quants) != len(a.Types) {
		t.Fatalf("the manifest is of another run: %s", files[manifestName])
	}
	for _, q := range m.Quants {
		for _, file := range q.Files {
			if !strings.HasPrefix(file.Name, a.Name+"-") || !strings.Contains(files[sumsName], file.SHA256) {
				t.Fatalf("%s is not of this release", file.Name)
			}
		}
	}
}

func TestNoAccidentLosesAFileOrLeavesHalfARelease(t *testing.T) {
	model, root := options(t).Model, t.TempDir()
	foreignNames := []string{
		"notes.txt", ".git/objects/ab", "m-Q6_K.gguf", cardName, modelfileName, "m-Q4_0.gguf",
		"../out.zq-work/notes.txt", "../out.zq-work/m-Q8_0.gguf",
	}
	testenv.FewChecks(t, 12)
	rapid.Check(t, func(t *rapid.T) {
		parent, err := os.MkdirTemp(root, "")
		testenv.Must(t, err)
		folder, foreign := filepath.Join(parent, "out"), map[string]string{}
		for round := range 6 {
			if round > 0 && rapid.Bool().Draw(t, "the user writes") {
				name := rapid.SampledFrom(foreignNames).Draw(t, "file")
				foreign[name] = fmt.Sprint("the user's ", name)
				put(t, filepath.Join(folder, name), foreign[name])
			}
			before, a := contents(t, folder), drawAttempt(t, model, folder)
			killed, failure := a.run(t)
			after, everywhere := contents(t, folder), slices.Collect(maps.Values(contents(t, parent)))

			for name, content := range foreign {
				if !slices.Contains(everywhere, content) || filepath.IsLocal(name) && after[name] != content {
					t.Fatalf("%s is lost or moved", name)
				}
			}
			switch unchanged := maps.Equal(before, after); {
			case failure != "" && !unchanged:
				t.Fatalf("the folder has changed, though the run failed: %s", failure)
			case failure == "" && (!killed || !unchanged):
				checkWhole(t, after, a)
				for name, content := range before {
					if _, stays := after[name]; !stays && !slices.Contains(everywhere, content) {
						t.Fatalf("%s is dropped, and not kept among the work", name)
					}
				}
			case !killed && a.FullAtStep == 0 && a.FileLimit == 0 && a.MaxKLD == nil && !a.Prepare:
				if len(foreign) == 0 || !strings.Contains(failure, "move that away") {
					t.Fatalf("a sound run fails: %s", failure)
				}
			}
		}
	})
}
