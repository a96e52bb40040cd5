//go:build linux

package main

import (
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"
)

// The chunks that an importance matrix is computed on, and that a file is scored on.
const calibratedChunks, scoredChunks = "64", "16"

// timed returns the seconds that a program takes.
func timed(program string, arguments ...string) float64 {
	command := exec.Command(program, append(arguments, "-t", strconv.Itoa(*threads), "-c", "512")...)
	start := time.Now()
	if output, err := command.CombinedOutput(); err != nil {
		log.Fatalf("%s: %v:\n%s", command, err, output[max(0, len(output)-2000):])
	}
	return time.Since(start).Seconds()
}

func jobsTable(files []string) {
	if *text == "" || *base == "" {
		log.Fatal("the table jobs needs -text and -base")
	}
	scratch := filepath.Join(*work, "scratch.gguf")
	defer func() { _ = os.Remove(scratch) }() // there is none if all results were kept
	printHeader("job", "zq, seconds", "llama.cpp", "ratio")
	row := func(title, name string, own, peer func() float64) {
		printRow(append([]string{title}, kept(name, func() turns { return takeTurns(own, peer) }).cells("%.0f")...)...)
	}
	arguments := []string{"-m", *base, "-f", *text, "--chunks", calibratedChunks, "-o", scratch}
	row("`imatrix` of "+label(*base), label(*base)+".imatrix",
		func() float64 { return timed(*zq, append([]string{"imatrix"}, arguments...)...) },
		func() float64 { return timed(filepath.Join(*llama, "llama-imatrix"), append(arguments, "--no-ppl")...) })

	perplexity := filepath.Join(*llama, "llama-perplexity")
	for _, file := range files {
		own := func() float64 {
			return timed(*zq, "eval", file, "--base", *base, "-f", *text, "--chunks", scoredChunks)
		}
		peer := func() float64 {
			const saved = "--kl-divergence-base"
			return timed(perplexity, "-m", *base, "-f", *text, "--chunks", scoredChunks, saved, scratch) +
				timed(perplexity, "-m", file, saved, scratch, "--kl-divergence")
		}
		row("`eval --base` of "+label(file), label(file)+".eval", own, peer)
	}
}
