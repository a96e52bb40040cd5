// Command ablation prints the table of docs/quantization.md: what each step of the
// methods adds, and what it costs in time.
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
	"github.com/zenlm/zq/internal/quant/layerwise"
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
	fold               bool
}

func steps() []step {
	full, recipe := layerwise.Feedback, layerwise.Recipe{}
	adding := func(title string, add func()) step {
		add()
		return step{title: title, method: "gptq", mix: "stock", recipe: new(recipe)}
	}
	return []step{
		{title: "`rtn`", method: "rtn", mix: "stock"},
		adding("error feedback, with scales chosen under it", func() {}),
		adding("covariance shrunk toward its diagonal", func() { recipe.Shrink = full.Shrink }),
		adding("aimed at the original's outputs", func() { recipe.Aim, recipe.StreamAim = full.Aim, full.StreamAim }),
		adding("residual stream mended, in proportion to its size", func() {
			recipe.MendStream, recipe.Relative = true, true
		}),
		adding("the first token in full: `gptq`", func() { recipe = full }),
		{title: "weights from gradients", method: "best", mix: "stock"},
		{title: "measured mix: `best`", method: "best", mix: "measured"},
		{title: "`--fold`", method: "best", mix: "measured", fold: true},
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
			Model: *model, Output: filepath.Join(dir, "model.gguf"), Type: *mix,
			Method: s.method, Mix: s.mix, Fold: s.fold,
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
		fmt.Printf("| %s | %.4f | %.3f | %d | %.0f |\n",
			s.title, *score.KLDMean, *score.KLDP99, file.Bytes, took.Seconds())
	}
	return nil
}
