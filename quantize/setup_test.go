package quantize

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

// sampleText is a little over two chunks long.
func sampleText(t *testing.T) string {
	text := strings.Repeat("Pack my box with 5 dozen liquor jugs; judge my vow!\n", 30)
	return testenv.WriteFile(t, "sample.txt", text)
}

func makeImatrix(t *testing.T, model, text string) string {
	t.Helper()
	output := filepath.Join(t.TempDir(), "imatrix.gguf")
	_, err := imatrix.Run(t.Context(), imatrix.Options{Model: model, Text: text, Output: output})
	testenv.Must(t, err)
	return output
}

// content is a GGUF in memory.
type content struct {
	meta    *gguf.Metadata
	tensors []gguf.TensorInfo
	data    map[string][]byte
}

func load(t *testing.T, path string) content {
	t.Helper()
	file, err := gguf.Open(path)
	testenv.Must(t, err)
	c := content{file.Metadata().Clone(), file.Tensors(), map[string][]byte{}}
	for _, info := range c.tensors {
		data, err := file.Data(info.Name)
		testenv.Must(t, err)
		c.data[info.Name] = slices.Clone(data)
	}
	testenv.Must(t, file.Close())
	return c
}

func (c content) save(t *testing.T, path string) string {
	t.Helper()
	w, err := gguf.Create(path, c.meta, c.tensors)
	testenv.Must(t, err)
	for _, info := range c.tensors {
		_, err := w.Write(c.data[info.Name])
		testenv.Must(t, err)
	}
	testenv.Must(t, w.Commit())
	return path
}

func (c content) sameTensors(other content) bool {
	return maps.EqualFunc(c.data, other.data, bytes.Equal)
}

// outcome is a run's result, its file, and its stages, messages and notes.
type outcome struct {
	Result
	content
	said string
}

// quantize runs o, first dry, and checks that the plan foretold the file.
func quantize(t *testing.T, o Options) (out outcome) {
	t.Helper()
	dir := t.TempDir()
	o.Output = filepath.Join(dir, "out.gguf")
	planning := o
	planning.DryRun, planning.SavePlan = true, ""
	dry, err := Run(t.Context(), planning)
	testenv.Must(t, err)
	wantFiles(t, dir)

	o.Progress = func(e job.Event) { out.said += e.Stage + e.Message + "\n" }
	out.Result, err = Run(t.Context(), o)
	testenv.Must(t, err)
	wantFiles(t, dir, "out.gguf")
	out.content = load(t, o.Output)
	out.said += strings.Join(out.Notes, "\n")
	if dry.Mix == measured && !dry.Exact && dry.MaxBytes >= out.Bytes { // it foretells only a bound
		dry.Plan = out.Plan
	}
	size := int64(len(testenv.ReadFile(t, o.Output)))
	if !dry.Exact || dry.MaxBytes != size || out.Bytes != size || dry.Bytes != 0 {
		t.Errorf("the file has %d bytes, the plan said %d, and the result says %d", size, dry.MaxBytes, out.Bytes)
	}
	for i, info := range out.tensors {
		planned := dry.Tensors[i]
		stored := int64(len(out.data[info.Name]))
		if planned.Name != info.Name || planned.Type != info.Type.String() || planned.Bytes != stored {
			t.Errorf("the plan has %+v, and the file %+v", planned, info)
		}
	}
	return out
}

func (o outcome) wantSaid(t *testing.T, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(o.said, part) {
			t.Errorf("%q is not among %q", part, slices.Compact(strings.Split(o.said, "\n")))
		}
	}
}

// refused checks that a run fails, and leaves no file.
func refused(t *testing.T, o Options, parts ...string) {
	t.Helper()
	dir := t.TempDir()
	o.Output = filepath.Join(dir, "out.gguf")
	_, err := Run(t.Context(), o)
	testenv.WantError(t, err, parts...)
	wantFiles(t, dir)
}

func wantFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	testenv.Must(t, err)
	if !slices.EqualFunc(entries, want, func(e os.DirEntry, name string) bool { return e.Name() == name }) {
		t.Errorf("the folder holds %v, want %q", entries, want)
	}
}
