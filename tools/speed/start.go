//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/source"
)

const (
	question = "Write a long story about a lighthouse keeper."
	// longAnswer is enough tokens for zq to repack all that it will.
	longAnswer = 80
)

// zqRun and llamaRun put the question through the model's chat template. llama.cpp is spared all the time and
// memory that it can be: it has a short context, and no warm-up, fitting or repacking.
func zqRun(file string, tokens int, more ...string) *exec.Cmd {
	arguments := []string{"run", "--model", file, "-q", "-p", question, "--temperature", "5"} // hot, so that it goes on
	return exec.Command(*zq, append(append(arguments, shared(tokens)...), more...)...)
}

func llamaRun(file string, tokens int) *exec.Cmd {
	return exec.Command(filepath.Join(*llama, "llama-completion"), append(shared(tokens),
		"-m", file, "-p", question, "--jinja", "--single-turn", "--no-display-prompt", "--ignore-eos",
		"-c", "128", "--no-warmup", "--fit", "off", "--no-repack")...)
}

func shared(tokens int) []string {
	return []string{"-t", strconv.Itoa(*threads), "-n", strconv.Itoa(tokens), "--seed", "1"}
}

// run returns the seconds until a command first prints, and the peak of its resident bytes.
func run(command *exec.Cmd) (seconds, peak float64) {
	var messages bytes.Buffer
	command.Stderr = &messages
	output, err := command.StdoutPipe()
	check(err)
	start := time.Now()
	check(command.Start())
	_, readErr := io.ReadFull(output, make([]byte, 1))
	seconds = time.Since(start).Seconds()
	_, _ = io.Copy(io.Discard, output) // Wait tells of any failure
	if err := command.Wait(); err != nil || readErr != nil {
		log.Fatalf("%s gave no answer (%v):\n%s", command, err, messages.Bytes()[max(0, messages.Len()-2000):])
	}
	return seconds, 1024 * float64(command.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)
}

func startTable(files []string) {
	printHeader("file", "zq, seconds", "llama.cpp", "ratio")
	for _, file := range files {
		printRow(append([]string{label(file)}, kept(label(file)+".start", func() turns {
			firstToken := func(command *exec.Cmd) float64 {
				seconds, _ := run(command)
				return seconds
			}
			firstToken(llamaRun(file, 1)) // which brings the file into the system's cache
			return takeTurns(
				func() float64 { return firstToken(zqRun(file, 1)) },
				func() float64 { return firstToken(llamaRun(file, 1)) })
		}).cells("%.2f")...)...)
	}
}

// grows reports whether "--repack lean" makes any difference to a file.
func grows(file string) bool {
	src, err := source.Open(context.Background(), file, source.Options{})
	check(err)
	defer func() { check(src.Close()) }()
	return weights.RepackLean.Bytes(src) < weights.RepackAuto.Bytes(src)
}

func memoryTable(files []string) {
	printHeader("file", "MB", "zq", "with `--repack lean`", "llama.cpp")
	for _, file := range files {
		info, err := os.Stat(file)
		check(err)
		peaks := kept(label(file)+".memory", func() []float64 {
			_, own := run(zqRun(file, longAnswer))
			lean := own
			if grows(file) {
				_, lean = run(zqRun(file, longAnswer, "--repack", "lean"))
			}
			_, peer := run(llamaRun(file, 1)) // it takes all of its memory at the start
			return []float64{float64(info.Size()), own, lean, peer}
		})
		cells := []string{label(file)}
		for _, bytes := range peaks {
			cells = append(cells, fmt.Sprintf("%.0f", bytes/1e6))
		}
		printRow(cells...)
	}
}
