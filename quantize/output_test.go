package quantize

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// TestMain lets the test program be a child that quantizes: "stall MODEL OUTPUT"
// stops half-way and says so, and "finish MODEL OUTPUT" prints how it ended.
func TestMain(m *testing.M) {
	if len(os.Args) != 4 || os.Args[1] != "stall" && os.Args[1] != "finish" {
		m.Run()
		return
	}
	o := Options{Model: os.Args[2], Output: os.Args[3], NoCalibration: true, NoEval: true}
	o.Progress = func(e job.Event) {
		if os.Args[1] == "stall" && halfWay(e) {
			fmt.Println("half-way")
			_, _ = io.ReadAll(os.Stdin) // it ends only if the parent dies
			os.Exit(1)
		}
	}
	_, err := Run(context.Background(), o)
	fmt.Println(err)
}

func halfWay(e job.Event) bool { return e.Stage == "quantizing" && e.Done > e.Total/2 }

// olderOutput returns options whose output exists, and a check that it alone is there, unchanged.
func olderOutput(t *testing.T) (o Options, survives func()) {
	o = Options{
		Model: testmodel.Write(t, wide), Output: testenv.WriteFile(t, "out.gguf", "older"),
		NoCalibration: true, NoEval: true,
	}
	return o, func() {
		t.Helper()
		wantFiles(t, filepath.Dir(o.Output), "out.gguf")
		if string(testenv.ReadFile(t, o.Output)) != "older" {
			t.Error("the older output was changed")
		}
	}
}

func self(t *testing.T) string {
	if runtime.GOARCH == "wasm" {
		t.Skip("there are no child processes")
	}
	path, err := os.Executable()
	testenv.Must(t, err)
	return path
}

func TestBadOutputIsFoundBeforeTheModelIsOpened(t *testing.T) {
	dir := t.TempDir()
	for output, want := range map[string]string{
		filepath.Join(dir, "absent", "out.gguf"): "absent does not exist", dir: "is a folder",
	} {
		_, err := Run(t.Context(), Options{Model: "absent.gguf", Output: output})
		testenv.WantError(t, err, want)
	}
}

func TestCancellationKeepsTheOlderOutput(t *testing.T) {
	for _, when := range []func(job.Event) bool{halfWay, func(e job.Event) bool { return e.Stage == "calibrating" }} {
		o, survives := olderOutput(t)
		ctx, cancel := context.WithCancel(t.Context())
		o.Method, o.NoCalibration, o.Calibration = "rtn", false, sampleText(t)
		o.Progress = func(e job.Event) {
			if when(e) {
				cancel()
			}
		}
		if _, err := Run(ctx, o); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled run gave %v", err)
		}
		cancel()
		survives()
	}
}

func TestKillKeepsTheOlderOutputAndTheNextRunCleansUp(t *testing.T) {
	o, _ := olderOutput(t)
	child := exec.CommandContext(t.Context(), self(t), "stall", o.Model, o.Output)
	_, err := child.StdinPipe()
	testenv.Must(t, err)
	said, err := child.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, child.Start())
	line, _ := bufio.NewReader(said).ReadString('\n')
	testenv.Must(t, child.Process.Kill())
	if err := child.Wait(); err == nil || line != "half-way\n" {
		t.Fatalf("the child said %q and ended with %v", line, err)
	}
	dir := filepath.Dir(o.Output)
	if left, _ := os.ReadDir(dir); len(left) != 2 || string(testenv.ReadFile(t, o.Output)) != "older" {
		t.Fatalf("after the kill there is %v, want the older output and a temporary file", left)
	}
	_, err = Run(t.Context(), o)
	testenv.Must(t, err)
	wantFiles(t, dir, "out.gguf")
	if len(load(t, o.Output).tensors) != 12 {
		t.Error("the next run's file is not whole")
	}
}

func TestDiskThatFillsUpKeepsTheOlderOutput(t *testing.T) {
	shell, err := exec.LookPath("sh")
	if err != nil || runtime.GOOS == "windows" {
		t.Skip("a limit on file size, which stands in for a full disk, needs a POSIX system")
	}
	o, survives := olderOutput(t)
	const limited = `ulimit -f 100 && exec "$@"`
	child := exec.CommandContext(t.Context(), shell, "-c", limited, "sh", self(t), "finish", o.Model, o.Output)
	said, err := child.Output()
	if err != nil || !bytes.Contains(said, []byte(o.Output+": file too large")) {
		t.Errorf("the child said %q and ended with %v", said, err)
	}
	survives()
}

func TestTooLittleRoomIsFoundBeforeAnyWork(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("a sparse source of terabytes is known to be cheap only on Linux")
	}
	o, survives := olderOutput(t)
	c := quantize(t, Options{Model: o.Model, Type: "BF16", NoEval: true}).content
	last := c.tensors[len(c.tensors)-1]
	last.Name, last.Type, last.Shape = "huge.weight", gguf.BF16, []int{256, 77}
	c.tensors = append(c.tensors, last)
	c.data[last.Name] = make([]byte, last.Bytes())
	dimensions := func(rows uint64) []byte {
		return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, 256), rows)
	}
	const rows = 1 << 33
	small := c.save(t, filepath.Join(t.TempDir(), "small.gguf"))
	data := bytes.Replace(testenv.ReadFile(t, small), dimensions(77), dimensions(rows), 1)
	o.Model, o.Type = testenv.WriteFile(t, "sparse.gguf", string(data)), "F32"
	if err := os.Truncate(o.Model, int64(len(data))+rows*512); err != nil {
		t.Skipf("the file system takes no sparse file of 4 TiB: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	o.Progress = func(job.Event) { cancel() }
	_, err := Run(ctx, o)
	if errors.Is(err, context.Canceled) {
		t.Skip("the disk has room for 8 TiB")
	}
	testenv.WantError(t, err, "MB free")
	survives()
}

func TestOutputThatIsAnInputIsRefused(t *testing.T) {
	checkpoint, text := testmodel.Write(t, testmodel.Options{}), sampleText(t)
	file := quantize(t, Options{Model: checkpoint, Type: "F16", NoEval: true}).Output
	given := makeImatrix(t, checkpoint, text)
	cases := []Options{
		{Model: file, Output: file},
		{Model: checkpoint, Output: filepath.Join(checkpoint, "model.safetensors")},
		{Model: file, Imatrix: given, Output: given},
		{Model: file, Calibration: text, Output: text},
	}
	for _, link := range []func(string, string) error{os.Link, os.Symlink} {
		if name := filepath.Join(t.TempDir(), "link.gguf"); link(file, name) == nil { // not every system allows both
			cases = append(cases, Options{Model: file, Output: name}, Options{Model: name, Output: file})
		}
	}
	for _, o := range cases {
		before := testenv.ReadFile(t, o.Output)
		_, err := Run(t.Context(), o)
		testenv.WantError(t, err, "same file")
		if !bytes.Equal(testenv.ReadFile(t, o.Output), before) {
			t.Errorf("%s was changed", o.Output)
		}
	}
}
