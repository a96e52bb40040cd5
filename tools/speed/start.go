//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"github.com/zenlm/zq/bench"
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

// starts is the seconds of zq's turns and of llama.cpp's.
type starts [2][]float64

func measureStarts(file string) (s starts) {
	run(llamaRun(file, 1)) // which brings the file into the system's cache
	for round := range *rounds {
		commands := [2]*exec.Cmd{zqRun(file, 1), llamaRun(file, 1)}
		for _, side := range []int{round % 2, 1 - round%2} {
			seconds, _ := run(commands[side])
			s[side] = append(s[side], seconds)
		}
	}
	return s
}

// ratio returns zq's time over llama.cpp's, from the pairs of turns.
func (s starts) ratio() (float64, *bench.Interval) {
	var logs []float64
	for i, own := range s[0] {
		logs = append(logs, math.Log(own/s[1][i]))
	}
	mean, deviation := stat.MeanStdDev(logs, nil)
	count := float64(len(logs))
	margin := distuv.StudentsT{Sigma: stat.StdErr(deviation, count), Nu: count - 1}.Quantile(0.975)
	return math.Exp(mean), &bench.Interval{Low: math.Exp(mean - margin), High: math.Exp(mean + margin)}
}

func startTable(files []string) {
	printHeader("file", "zq, seconds", "llama.cpp", "ratio")
	for _, file := range files {
		s := kept(label(file)+".start", func() starts { return measureStarts(file) })
		seconds := func(side int) string { return fmt.Sprintf("%.2f", stat.GeometricMean(s[side], nil)) }
		printRow(label(file), seconds(0), seconds(1), ratioCell(s.ratio()))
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
