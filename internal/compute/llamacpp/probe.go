//go:build llama

package llamacpp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"

	"github.com/zenlm/zq/gguf"
)

// probeFlag, a pooling and a path are the arguments that make any program a Prober.
const probeFlag = "--zq-try-in-llama.cpp"

// onlyVocabulary stands in the pooling's place.
const onlyVocabulary = -1

func probing() bool { return len(os.Args) == 4 && os.Args[1] == probeFlag }

//nolint:forbidigo // the process has no other purpose
func init() {
	if !probing() {
		return
	}
	pooling, err := strconv.Atoi(os.Args[2])
	if err == nil {
		err = attempt(os.Args[3], pooling)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// attempt also runs a pass, since much is asserted only while a graph is built.
func attempt(path string, pooling int) error {
	if pooling == onlyVocabulary {
		_, err := openVocabulary(path)
		return err
	}
	m, err := open(path, Options{Pooling: pooling}, false)
	if err == nil {
		m.Configure(Setup{Cache: gguf.F16})
		_, err = m.Whole(context.Background(), []int32{0, 0}, nil)
	}
	return err
}

var (
	verdicts sync.Map // by a file's path, size and time
	// origin is the function, or the file and line, with which llama.cpp begins a message.
	origin = regexp.MustCompile(`^(llama_\w+|\S+:\d+): `)
)

// Try returns why llama.cpp cannot run a file, or nil.
func Try(path string, o Options) error {
	info, err := os.Stat(path)
	if err != nil || Prober == "" {
		return err
	}
	path, _ = filepath.Abs(path) // Stat has found it
	key := fmt.Sprint(path, info.Size(), info.ModTime(), o.Pooling)
	verdict, _ := verdicts.LoadOrStore(key, sync.OnceValue(func() error {
		child := exec.Command(Prober, probeFlag, strconv.Itoa(o.Pooling), path)
		child.Env = append(child.Environ(), "GGML_NO_BACKTRACE=1", "GOTRACEBACK=none")
		said, err := child.CombinedOutput()
		if _, ran := errors.AsType[*exec.ExitError](err); ran {
			reason := origin.ReplaceAllString(firstLine(string(said)), "")
			return fmt.Errorf("llama.cpp rejects it: %s", cmp.Or(reason, err.Error()))
		} else if err != nil {
			return fmt.Errorf("the process that tries it in llama.cpp does not start: %w", err)
		}
		return nil
	}))
	return verdict.(func() error)()
}
