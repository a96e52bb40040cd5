// Package testenv holds what the tests of many packages need: the way to outside data, and a few
// checks. Only tests import it.
package testenv

import (
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/zenlm/zq/job"
)

// Engine returns the one that the tests of the engine and the server are to take: $ZQ_TEST_ENGINE, or "zq".
func Engine() string { return cmp.Or(os.Getenv("ZQ_TEST_ENGINE"), "zq") }

// OnEngine returns settings for that engine, with $ZQ_TEST_LLAMA_LIB and $ZQ_TEST_DEVICE.
func OnEngine(s job.Settings) job.Settings {
	s.Engine = cmp.Or(s.Engine, Engine())
	if s.Engine == "llama" {
		s.LlamaLibrary, s.Device = LlamaLibrary(), cmp.Or(s.Device, os.Getenv("ZQ_TEST_DEVICE"))
	}
	return s
}

// LlamaLibrary returns $ZQ_TEST_LLAMA_LIB.
func LlamaLibrary() string { return os.Getenv("ZQ_TEST_LLAMA_LIB") }

// NeedOwnEngine skips a test of something that llama.cpp does not do.
func NeedOwnEngine(t testing.TB, what string) {
	if Engine() != "zq" {
		t.Skipf("only zq's own engine has %s", what)
	}
}

// Data returns the path of a file of outside data, under $ZQ_TEST_DATA or else
// shared/data beside the checkout. It skips the test if the file is not there.
func Data(t testing.TB, name string) string {
	t.Helper()
	dir := os.Getenv("ZQ_TEST_DATA")
	if dir == "" {
		_, here, _, _ := runtime.Caller(0)
		dir = filepath.Join(filepath.Dir(here), "..", "..", "..", "..", "shared", "data")
	}
	path := filepath.Join(dir, filepath.FromSlash(name))
	if _, err := os.Stat(path); err != nil {
		t.Skipf("%s is outside data and is not here: set ZQ_TEST_DATA to the folder that holds it", name)
	}
	return path
}
