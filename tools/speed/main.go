//go:build linux

// Command speed prints the tables of docs/performance.md for some GGUF files: zq in turns with llama.cpp, and with
// ik_llama.cpp if that is given. Each result is kept in a folder, so a later call does only what is new.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/internal/base/atomicfile"
)

var (
	zq      = flag.String("zq", "zq", "the program to measure")
	llama   = flag.String("llama", "", "folder with llama.cpp's programs")
	ik      = flag.String("ik", "", "folder with ik_llama.cpp's llama-bench")
	work    = flag.String("work", "speed", "folder for the results; empty it for another build, machine or setting")
	threads = flag.Int("threads", 2, "threads")
	rounds  = flag.Int("rounds", 9, "turns that each program takes")
	prompt  = flag.Int("p", 512, "tokens in a prompt")
	decode  = flag.Int("n", 32, "tokens to decode")
	depth   = flag.Int("d", 0, "tokens already in the context")
	text    = flag.String("text", "", "for the table jobs: a text of at least 64 chunks")
	base    = flag.String("base", "", "for the table jobs: the files' original")
	tables  = flag.String("tables", "start,memory,speed", "comma list of the tables to make: those, jobs and serve")
)

func main() {
	flag.Parse()
	if *llama == "" || flag.NArg() == 0 || *rounds < 2 || *prompt < 1 || *decode < 1 {
		log.Fatal("give -llama and some GGUF files, with at least 2 -rounds, and -p and -n at least 1")
	}
	check(os.MkdirAll(*work, 0o755))
	makers := map[string]func(files []string){
		"start": startTable, "memory": memoryTable, "speed": speedTable, "jobs": jobsTable, "serve": serveTable,
	}
	for name := range strings.SplitSeq(*tables, ",") {
		table := makers[name]
		if table == nil {
			log.Fatalf("there is no table %q: use start, memory, speed, jobs or serve", name)
		}
		table(flag.Args())
		fmt.Println()
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func label(file string) string { return strings.TrimSuffix(filepath.Base(file), ".gguf") }

// kept returns a step's result, which it measures unless the folder has it.
func kept[T any](name string, measure func() T) (result T) {
	path := filepath.Join(*work, name+".json")
	if data, err := os.ReadFile(path); err == nil {
		check(json.Unmarshal(data, &result))
		return result
	}
	log.Print("measuring ", name)
	result = measure()
	data, err := json.Marshal(result)
	check(err)
	check(atomicfile.Write(path, data))
	return result
}

// zqBench runs "zq bench", and returns what it prints.
func zqBench[T any](arguments ...string) (result T) {
	usual := []string{"bench", "--json", "-q", "-t", strconv.Itoa(*threads)}
	command := exec.Command(*zq, append(usual, arguments...)...)
	command.Stderr = os.Stderr
	output, err := command.Output()
	check(err)
	check(json.Unmarshal(output, &result))
	return result
}

func ratioCell(ratio float64, i *bench.Interval) string {
	return fmt.Sprintf("%.2f [%.2f, %.2f]", ratio, i.Low, i.High)
}

func printRow(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }

func printHeader(cells ...string) {
	printRow(cells...)
	fmt.Println("|---|" + strings.Repeat("--:|", len(cells)-1))
}
