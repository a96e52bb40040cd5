package main

import (
	"os/exec"
	"strings"
	"testing"
)

func TestShellsComplete(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, probe := range map[string]string{
		"bash": `COMP_WORDS=(LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _zq; echo "${COMPREPLY[@]}"`,
		"zsh": `words=(LINE); CURRENT=$#words; PREFIX=$words[-1]; ` +
			`compadd() { shift; echo ${(M)@:#$PREFIX*} }; _files() {}; _zq`,
		"fish": `complete -C 'LINE'`,
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(name); err != nil {
				t.Skipf("%s is not installed", name)
			}
			script := zq(t, "completion "+name).exits(0).stdout
			for line, want := range map[string]string{
				"zq qua": "quantize", "zq -q eval m --min-c": "--min-cosine", "zq run --thr": "--threads",
				"zq run --max-kld": "", "zq run qua": "",
			} {
				got, err := exec.Command(name, "-c", script+strings.Replace(probe, "LINE", line, 1)).Output()
				if strings.TrimSpace(string(got)) != want {
					t.Errorf("%q completes to %q (%v), want %q", line, got, err, want)
				}
			}
		})
	}
	zq(t, "completion cmd").exits(2, "bash, zsh, fish")
}
