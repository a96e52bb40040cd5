// Command ablation prints the table of docs/quantization.md: what each step of the
// methods adds, and what it costs in time. It may import any package.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/layerwise"
	"github.com/zenlm/zq/quantize"
)

var (
	model       = flag.String("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "GGUF file, checkpoint folder or hub id")
	mix         = flag.String("type", "Q4_0", "named mix")
	calibration = flag.String("calibration", "", "text to calibrate on (default: the built-in one)")
	chunks      = flag.Int("chunks", 64, "chunks to calibrate on")
	text        = flag.String("text", "", "text to score 16 chunks of (default: the built-in held-out one)")
)

// step is a row. A recipe, if it has one, stands in for that of gptq.
type step struct {
	title, method, mix string
	recipe             *layerwise.Recipe
}

func steps() []step {
	full := layerwise.Feedback
	return []step{
		{"`rtn`", "rtn", "stock", nil},
		{"error feedback, with scales chosen under it", "gptq", "stock", &layerwise.Recipe{}},
		{"covariance shrunk toward its diagonal", "gptq", "stock", &layerwise.Recipe{Shrink: full.Shrink}},
		{"aimed at the original's outputs", "gptq", "stock", &layerwise.Recipe{Shrink: full.Shrink, Aim: full.Aim}},
		{"residual stream mended", "gptq", "stock", &layerwise.Recipe{Shrink: full.Shrink, Aim: full.Aim, MendStream: true}},
		{"tokens weighted by the stream's size: `gptq`", "gptq", "stock", &full},
		{"tokens weighted by gradients instead", "best", "stock", nil},
		{"measured mix: `best`", "best", "measured", nil},
	}
}

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "ablation")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }() // it is scratch
	fmt.Println("| each row adds to the last | KLD | 99th percentile | bytes | seconds |\n|---|--:|--:|--:|--:|")
	for _, s := range steps() {
		if s.recipe != nil {
			layerwise.Feedback = *s.recipe
		}
		start := time.Now()
		file, err := quantize.Run(ctx, quantize.Options{
			Model: *model, Output: filepath.Join(dir, "model.gguf"), Type: *mix, Method: s.method, Mix: s.mix,
			Calibration: *calibration, Chunks: *chunks, NoEval: true,
		})
		if err != nil {
			return err
		}
		took := time.Since(start)
		score, err := eval.Run(ctx, eval.Options{Model: file.Output, Base: *model, Text: *text, Chunks: 16})
		if err != nil {
			return err
		}
		fmt.Printf("| %s | %.4f | %.3f | %d | %.0f |\n", s.title, *score.KLDMean, *score.KLDP99, file.Bytes, took.Seconds())
	}
	return nil
}
