package llamacpp

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"

	"github.com/zenlm/zq/gguf"
)

// Prober is the program that tries a library or a file first, so that llama.cpp aborts that process and not this
// one. Any program that links this package will do. With "" nothing is tried.
var Prober, _ = os.Executable()

// probeFlag, a trial in JSON and its two paths are the arguments that make any program a Prober.
const probeFlag = "--zq-try-in-llama.cpp"

// trial is of a library, and of a model or a vocabulary if it has a Path.
type trial struct {
	Library, Path  string `json:"-"` // which need not be UTF-8
	OnlyVocabulary bool
	Options
}

func probing() bool { return len(os.Args) == 5 && os.Args[1] == probeFlag }

//nolint:forbidigo // the process has no other purpose
func init() {
	if !probing() {
		return
	}
	t := trial{Library: os.Args[3], Path: os.Args[4]}
	err := json.Unmarshal([]byte(os.Args[2]), &t)
	if err == nil {
		err = t.attempt()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// attempt also runs a pass, since much is asserted only while a graph is built.
func (t trial) attempt() error {
	Prober = ""
	var err error
	if t.Library == "" {
		err = Load("")
	} else {
		lib, err = loadFile(t.Library)
	}
	if err != nil || t.Path == "" {
		return err
	}
	if t.OnlyVocabulary {
		return tryVocabulary(t.Path)
	}
	m, err := open(t.Path, t.Options, false)
	if err == nil {
		m.Configure(Setup{Cache: gguf.F16})
		_, err = m.Whole(context.Background(), []int32{0, 0}, nil)
	}
	return err
}

var (
	verdicts sync.Map // by a trial, and its file's size and time
	// origin is the function, or the file and line, with which llama.cpp begins a message.
	origin = regexp.MustCompile(`^(llama_\w+|\S+:\d+): `)
)

// probe returns what stops another process in a trial.
func probe(t trial) error {
	if Prober == "" {
		return nil
	}
	text, err := json.Marshal(t)
	if err != nil {
		return err
	}
	child := exec.Command(Prober, probeFlag, string(text), t.Library, t.Path)
	child.Env = append(child.Environ(), "GGML_NO_BACKTRACE=1", "GOTRACEBACK=none")
	said, err := child.CombinedOutput()
	if _, ran := errors.AsType[*exec.ExitError](err); ran {
		return errors.New(cmp.Or(origin.ReplaceAllString(firstLine(string(said)), ""), err.Error()))
	} else if err != nil {
		return fmt.Errorf("the process that tries it does not start: %w", err)
	}
	return nil
}

// Try returns why llama.cpp cannot run a file, or nil. It runs it on the CPU, since loading a GPU twice takes long,
// unless matrices are split, which only some models and back ends allow.
func Try(path string, o Options) error {
	if o.Split != "row" && o.Split != "tensor" {
		o = Options{Pooling: o.Pooling}
	}
	return tryFile(trial{Path: path, Options: o})
}

func tryFile(t trial) error {
	info, err := os.Stat(t.Path)
	if err := cmp.Or(err, Load("")); err != nil {
		return err
	}
	t.Library = lib.path
	t.Path, _ = filepath.Abs(t.Path) // Stat has found it
	verdict, _ := verdicts.LoadOrStore(fmt.Sprint(t, info.Size(), info.ModTime()), sync.OnceValue(func() error {
		if err := probe(t); err != nil {
			return fmt.Errorf("llama.cpp rejects it: %w", err)
		}
		return nil
	}))
	return verdict.(func() error)()
}
