// Command plot draws docs/loss.svg from the table of sizes and KL divergences in
// docs/quantization.md. Run it in the root folder.
package main

import (
	"log"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/report/htmlpage"
)

// row has a type and its options, and then bytes and KLD for llama-quantize and for zq.
var row = regexp.MustCompile(`(?m)^\| SmolLM2-1\.7B-Instruct \| (\w+) \| (\w*) \| wiki\.test\.raw` +
	strings.Repeat(` \| (\d+) \| ([\d.]+) ± [\d.]+ \| [\d.]+`, 2))

func number(text string) float64 {
	value, err := strconv.ParseFloat(text, 64)
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	text, err := os.ReadFile("docs/quantization.md")
	if err != nil {
		log.Fatal(err)
	}
	plot := htmlpage.Plot{
		XLabel: "SmolLM2-1.7B-Instruct, MB: zq against llama-quantize",
		YLabel: "KL divergence on WikiText-2",
	}
	for _, cells := range row.FindAllStringSubmatch(string(text), -1) {
		label := strings.TrimSpace(cells[1] + " " + cells[2])
		if cells[2] == "" {
			peer := htmlpage.Point{Label: label, X: number(cells[3]) / 1e6, Y: number(cells[4]), Rival: true}
			plot.Points = append(plot.Points, peer)
		}
		plot.Points = append(plot.Points, htmlpage.Point{Label: label, X: number(cells[5]) / 1e6, Y: number(cells[6])})
	}
	if len(plot.Points) == 0 {
		log.Fatal("docs/quantization.md has no table of sizes and KL divergences")
	}
	if err := atomicfile.Write("docs/loss.svg", []byte(plot.SVG())); err != nil {
		log.Fatal(err)
	}
}
