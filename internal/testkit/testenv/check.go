package testenv

import (
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Failer is the part of testing.TB that rapid.T has too.
type Failer interface {
	Helper()
	Fatal(...any)
}

// Must stops the test at an error.
func Must(t Failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError checks that there is an error, and that it says all the parts.
func WantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("there is no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("the error is %q, want one with %q", err, part)
		}
	}
}

// WriteFile writes a file in a new temporary folder, and returns its path.
func WriteFile(t testing.TB, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	Must(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// ReadFile returns a file's content.
func ReadFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	Must(t, err)
	return data
}

// FewChecks lowers the number of cases for a property that is slow to check, unless -rapid.checks is given.
func FewChecks(t testing.TB, count int) {
	const name = "rapid.checks"
	if setting := flag.Lookup(name); setting.Value.String() == setting.DefValue {
		Must(t, flag.Set(name, strconv.Itoa(count)))
		t.Cleanup(func() { Must(t, flag.Set(name, setting.DefValue)) })
	}
}
