package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	testenv.Must(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// inFolder moves to a new folder, in which "model" is a copy of a checkpoint.
func inFolder(t *testing.T, checkpoint string) {
	t.Chdir(t.TempDir())
	testenv.Must(t, os.CopyFS("model", os.DirFS(checkpoint)))
}

// shell runs zq in this process. Unless env says otherwise, it is on the CPU, is offline and has
// a Hugging Face folder of its own.
type shell struct {
	env               map[string]string
	stdin, executable string
}

type outcome struct {
	t              *testing.T
	command        []string
	code           int
	stdout, stderr string
}

func (s shell) getenv(name string) string {
	if value, ok := s.env[name]; ok {
		return value
	}
	return map[string]string{
		"ZEN_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "HF_HOME": filepath.Join("testdata", "no-home"),
	}[name]
}

// run takes words separated by spaces, and then arguments that stay as they are.
func (s shell) run(t *testing.T, words string, more ...string) outcome {
	defer simd.Use(simd.Current())
	var stdout, stderr strings.Builder
	command := append(strings.Fields(words), more...)
	code := process{strings.NewReader(s.stdin), &stdout, &stderr, s.getenv, s.executable}.main(t.Context(), command)
	return outcome{t, command, code, stdout.String(), stderr.String()}
}

func zq(t *testing.T, words string, more ...string) outcome { return shell{}.run(t, words, more...) }

// exits checks the exit code, and that standard error has the given parts.
func (e outcome) exits(code int, parts ...string) outcome {
	e.t.Helper()
	if e.code != code {
		e.t.Errorf("zq %q exits with %d, want %d: %s", e.command, e.code, code, e.stderr)
	}
	for _, part := range parts {
		if !strings.Contains(e.stderr, part) {
			e.t.Errorf("zq %q says %q, want %q in it", e.command, e.stderr, part)
		}
	}
	return e
}

// prints checks that standard output has the given parts.
func (e outcome) prints(parts ...string) {
	e.t.Helper()
	for _, part := range parts {
		if !strings.Contains(e.stdout, part) {
			e.t.Errorf("zq %q prints %q, want %q in it", e.command, e.stdout, part)
		}
	}
}

// result decodes what a command that succeeded has printed.
func result[T any](e outcome) (value T) {
	e.t.Helper()
	if err := json.Unmarshal([]byte(e.exits(0).stdout), &value); err != nil {
		e.t.Fatalf("zq %q prints %q: %v", e.command, e.stdout, err)
	}
	return value
}
