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

// best returns the turns of one test in which zq's lead was least.
func (p peer) best(file, test string, lengths ...string) bench.Row {
	var rows []bench.Row
	for _, setting := range p.settings {
		arguments := slices.Concat(lengths, []string{
			"--model", file, "-r", strconv.Itoa(*rounds), "--peer", filepath.Join(p.folder, "llama-bench"),
		})
		for word := range strings.FieldsSeq(setting) {
			arguments = append(arguments, "--peer-arg="+word)
		}
		name := strings.Join([]string{label(file), test, p.name + strings.ReplaceAll(setting, " ", "")}, ".")
		rows = append(rows, kept(name, func() bench.Row { return zqBench[[]bench.Row](arguments...)[0] }))
	}
	return slices.MinFunc(rows, func(a, b bench.Row) int { return cmp.Compare(a.Ratio, b.Ratio) })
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

func speedTable(files []string) {
	limits := kept("limits", func() kernelbench.Limits {
		return zqBench[kernelbench.Result]("kernels", "--type", "Q8_0", "--tokens", "1").Limits
	})
	header := []string{"file"}
	for _, test := range []string{"prompt", "decode"} {
		header = append(header, test+", tokens/s", "of the limit")
		for _, p := range peers() {
			header = append(header, "over "+p.name)
		}
	}
	printHeader(header...)
	var promptLeads, decodeLeads []float64
	for _, file := range files {
		operations, bytes := tokenCost(file)
		prompts, promptLead := testCells(file, "prompt", limits.Integer/operations,
			"-p", strconv.Itoa(*prompt), "-n", "0")
		decodes, decodeLead := testCells(file, "decode", limits.Memory/bytes,
			"-p", "0", "-n", strconv.Itoa(*decode), "-d", strconv.Itoa(*depth))
		printRow(slices.Concat([]string{label(file)}, prompts, decodes)...)
		promptLeads, decodeLeads = append(promptLeads, promptLead), append(decodeLeads, decodeLead)
	}
	fmt.Printf("\nThe limits are %.0f Gop/s and %.1f GB/s. Over each row's faster peer, in geometric mean: "+
		"%.2f on prompts, %.2f on decoding.\n", limits.Integer/1e9, limits.Memory/1e9,
		stat.GeometricMean(promptLeads, nil), stat.GeometricMean(decodeLeads, nil))
}

// testCells returns those of a test whose speed has some limit, and zq's lead over the faster peer.
func testCells(file, test string, limit float64, lengths ...string) (cells []string, lead float64) {
	var speeds, ratios []float64
	for _, p := range peers() {
		row := p.best(file, test, lengths...)
		cells = append(cells, ratioCell(row.Ratio, row.Interval))
		speeds, ratios = append(speeds, row.Mean), append(ratios, row.Ratio)
	}
	speed := stat.Mean(speeds, nil)
	own := []string{fmt.Sprintf("%.1f", speed), fmt.Sprintf("%.0f%%", 100*speed/limit)}
	return append(own, cells...), slices.Min(ratios)
}
