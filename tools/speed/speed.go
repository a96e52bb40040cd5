//go:build linux

package main

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/gonum/stat"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/model/arch"
)

// peer is a llama-bench, with the settings of which one is its best.
type peer struct {
	name, folder string
	settings     []string
}

func peers() []peer {
	all := []peer{{"llama.cpp", *llama, []string{""}}}
	if *depth > 0 { // only there does flash attention make a difference to it
		all[0].settings = append(all[0].settings, "-fa 0")
	}
	if *ik != "" {
		all = append(all, peer{"ik_llama.cpp", *ik, []string{"-rtr 1", "-rtr 1 -fa 0"}})
	}
	return all
}

// match is zq's turns with a peer. A shared machine's limits change from minute to minute, so they are read before
// and after those.
type match struct {
	Row    bench.Row
	Limits []kernelbench.Limits
}

func readLimits() kernelbench.Limits {
	return zqBench[kernelbench.Result]("kernels", "--type", "Q8_0", "--tokens", "1").Limits
}

// matches returns one for each of the peer's settings.
func (p peer) matches(file, test string, lengths []string) (all []match) {
	for _, setting := range p.settings {
		arguments := slices.Concat(lengths, []string{
			"--model", file, "-r", strconv.Itoa(*rounds), "--peer", filepath.Join(p.folder, "llama-bench"),
		})
		for word := range strings.FieldsSeq(setting) {
			arguments = append(arguments, "--peer-arg="+word)
		}
		name := strings.Join([]string{label(file), test, p.name + strings.ReplaceAll(setting, " ", "")}, ".")
		all = append(all, kept(name, func() match {
			before := readLimits()
			row := zqBench[[]bench.Row](arguments...)[0]
			return match{row, []kernelbench.Limits{before, readLimits()}}
		}))
	}
	return all
}

// tokenCost returns the operations of one token in the blocks' matrices, and the bytes of all weights that it reads.
func tokenCost(path string) (operations, bytes float64) {
	file, err := gguf.Open(path)
	check(err)
	defer func() { check(file.Close()) }()
	architecture, _ := file.Metadata().String("general.architecture")
	experts, _ := file.Metadata().Int(architecture + ".expert_count")
	used, _ := file.Metadata().Int(architecture + ".expert_used_count")
	hasHead := slices.ContainsFunc(file.Tensors(), func(t gguf.TensorInfo) bool { return t.Name == arch.Output })
	for _, t := range file.Tensors() {
		share := 1.0
		if strings.Contains(t.Name, "_exps.") {
			share = float64(used) / float64(experts)
		} else if t.Name == arch.Embedding && hasHead {
			continue
		}
		bytes += share * float64(t.Bytes())
		if strings.HasPrefix(t.Name, "blk.") {
			operations += 2 * share * float64(t.Elements())
		}
	}
	return operations, bytes
}

// column is one test of all files.
type column struct {
	name    string
	lengths []string
	// limit picks the one that bounds the test.
	limit func(kernelbench.Limits) float64

	readings []float64 // of that limit
	leads    []float64 // over each file's faster peer
}

func speedTable(files []string) {
	prompts := &column{
		name: "prompt", lengths: []string{"-p", strconv.Itoa(*prompt), "-n", "0"},
		limit: func(l kernelbench.Limits) float64 { return l.Integer },
	}
	decoding := &column{
		name: "decode", lengths: []string{"-p", "0", "-n", strconv.Itoa(*decode), "-d", strconv.Itoa(*depth)},
		limit: func(l kernelbench.Limits) float64 { return l.Memory },
	}
	printHeader(slices.Concat([]string{"file"}, prompts.header(), decoding.header())...)
	for _, file := range files {
		operations, bytes := tokenCost(file)
		printRow(slices.Concat([]string{label(file)}, prompts.cells(file, operations), decoding.cells(file, bytes))...)
	}
	fmt.Printf("\nThe limits read %s Gop/s and %s GB/s. Over each row's faster peer, in geometric mean: "+
		"%.2f on prompts, %.2f on decoding.\n", prompts.limitRange(), decoding.limitRange(),
		stat.GeometricMean(prompts.leads, nil), stat.GeometricMean(decoding.leads, nil))
}

func (c *column) header() []string {
	titles := []string{c.name + ", tokens/s", "of the limit"}
	for _, p := range peers() {
		titles = append(titles, "over "+p.name)
	}
	return titles
}

// cells measures a file in which one token takes some cost out of the limit.
func (c *column) cells(file string, cost float64) []string {
	var (
		cells                    []string
		speeds, ratios, readings []float64
	)
	for _, p := range peers() {
		matches := p.matches(file, c.name, c.lengths)
		for _, m := range matches {
			speeds = append(speeds, m.Row.Mean)
			for _, limits := range m.Limits {
				readings = append(readings, c.limit(limits))
			}
		}
		closest := slices.MinFunc(matches, func(a, b match) int { return cmp.Compare(a.Row.Ratio, b.Row.Ratio) }).Row
		cells, ratios = append(cells, ratioCell(closest.Ratio, closest.Interval)), append(ratios, closest.Ratio)
	}
	c.readings, c.leads = append(c.readings, readings...), append(c.leads, slices.Min(ratios))
	speed := stat.Mean(speeds, nil)
	share := speed * cost / stat.Mean(readings, nil)
	return append([]string{fmt.Sprintf("%.1f", speed), fmt.Sprintf("%.0f%%", 100*share)}, cells...)
}

func (c *column) limitRange() string {
	return fmt.Sprintf("%.0f to %.0f", slices.Min(c.readings)/1e9, slices.Max(c.readings)/1e9)
}
