package release

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// options are for a model that ends its answers, with a licence.
func options(t *testing.T) Options {
	edit := func(tensors map[string]*testmodel.Tensor) {
		for i := range 64 {
			tensors["lm_head.weight"].Values[testmodel.TurnEnd*64+i] *= 4
		}
	}
	model := testmodel.Write(t, testmodel.Options{Layers: 1, Context: 128, Edit: edit})
	modelCard := []byte("\ufeff---\r\nLicense: MIT\r\n---\r\n")
	testenv.Must(t, os.WriteFile(filepath.Join(model, "README.md"), modelCard, 0o644))
	return Options{
		Model: model, Folder: filepath.Join(t.TempDir(), "out"), Types: []string{"q4_0", "Q5_0", "Q8_0"},
		Chunks: 4, Shards: 2, Evaluation: eval.Options{Chunks: 2},
	}
}

func release(t *testing.T, o Options) Result {
	t.Helper()
	result, err := Run(t.Context(), o)
	testenv.Must(t, err)
	return result
}

// sums returns the folder's checksums, and sees that they are those of all its other files.
func sums(t *testing.T, folder string) string {
	t.Helper()
	text := string(testenv.ReadFile(t, filepath.Join(folder, sumsName)))
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		data := testenv.ReadFile(t, filepath.Join(folder, entry.Name()))
		line := fmt.Sprintf("%x  %s\n", sha256.Sum256(data), entry.Name())
		if entry.Name() != sumsName && !strings.Contains(text, line) || strings.Count(text, "\n") != len(entries)-1 {
			t.Errorf("%s lacks %s, or has too much", text, line)
		}
	}
	return text
}

func TestTheSameBytesComeOfAnyWayThere(t *testing.T) {
	o := options(t)
	events := 0
	o.Progress = func(job.Event) { events++ }
	release(t, o)
	want, total := sums(t, o.Folder), events
	for name, part := range map[string]string{
		cardName: "license: mit", modelfileName: "FROM ./tiny-llama-Q",
		plotName: "Q5_0", manifestName: `"zq_release_version": 1`,
	} {
		text := testenv.ReadFile(t, filepath.Join(o.Folder, name))
		if !bytes.Contains(text, []byte(part)) || bytes.Contains(text, []byte(os.TempDir())) {
			t.Errorf("%s is %s", name, text)
		}
	}
	if m, err := imatrixfile.Read(filepath.Join(o.Folder, "tiny-llama.imatrix.gguf")); err != nil || m.Tokens != nil {
		t.Errorf("the calibration is published, or: %v", err)
	}

	testenv.Must(t, os.Remove(filepath.Join(o.Folder, "tiny-llama-Q5_0.gguf")))
	testenv.Must(t, os.RemoveAll(o.Folder+".zq-work"))
	if q := release(t, o).Quants; !q[0].Reused || q[1].Reused || !q[2].Reused || sums(t, o.Folder) != want {
		t.Errorf("a second run gives %+v", q)
	}

	for stop := 1; stop < total; stop += total / 5 {
		o.Folder = filepath.Join(t.TempDir(), "out")
		ctx, cancel := context.WithCancel(t.Context())
		events = 0
		o.Progress = func(job.Event) {
			events++
			if events == stop {
				cancel()
			}
		}
		_, _ = Run(ctx, o)
		cancel()
		release(t, o)
		if sums(t, o.Folder) != want {
			t.Errorf("a stop at event %d changes the bytes", stop)
		}
	}

	o.Folder, o.Prepare = filepath.Join(t.TempDir(), "out"), true
	work := release(t, o).Work
	for o.Prepare = false; len(work.Types) > 0; work.Types = work.Types[:len(work.Types)-1] {
		o.Only = work.Types[len(work.Types)-1]
		release(t, o)
	}
	o.Only = ""
	if !release(t, o).Quants[0].Reused || sums(t, o.Folder) != want || len(work.Shards) != 2 {
		t.Error("workers make other bytes")
	}
	if level := simd.Current(); level != simd.Go {
		defer simd.Use(level)
		simd.Use(simd.Go)
		o.Only = "Q4_0"
		_, err := Run(t.Context(), o)
		testenv.WantError(t, err, "kernels are go")
	}
}

func TestAFileThatFailsIsKeptOut(t *testing.T) {
	o := options(t)
	o.Method, o.ShardBytes = "rtn", 50e3
	o.Evaluation.MaxKLD = new(0.001)
	r := release(t, o)
	text := sums(t, o.Folder)
	if r.Verdict != "fail" || !r.Published || strings.Contains(text, "Q4_0") ||
		!strings.Contains(text, "Q8_0-00002-of-") || filepath.Dir(r.Quants[0].Path) == o.Folder {
		t.Errorf("the folder has %s", text)
	}
}

func TestAManifestOfVersion1StillOpens(t *testing.T) {
	m, err := readManifest(filepath.Join("testdata", "manifest-version1.json"))
	testenv.Must(t, err)
	if m.Source.Name != "tiny-llama" || m.Quants[0].Plan.Type != "Q8_0" ||
		!m.Quants[0].passed() || len(m.Files[0].SHA256) != 64 {
		t.Errorf("got %+v", m)
	}
}
