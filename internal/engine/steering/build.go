package steering

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// Options says what to build.
type Options struct {
	job.Settings
	Model string
	// Toward and Away are files with a prompt on each line.
	Toward, Away string
	// Raw takes the lines as they are, and not as a user's turn of a chat.
	Raw    bool
	Output string
	// Removable writes ds4's file in place of a control vector.
	Removable bool
}

// Result describes the file.
type Result struct {
	Output string `json:"output"`
	Format string `json:"format"`
	Layers int    `json:"layers"`
	Toward int    `json:"toward_prompts"`
	Away   int    `json:"away_prompts"`
}

// Build writes the difference between two sets of prompts' mean states at their last token.
func Build(ctx context.Context, o Options) (r Result, err error) {
	toward, towardErr := readLines(o.Toward)
	away, awayErr := readLines(o.Away)
	if err := cmp.Or(towardErr, awayErr); err != nil {
		return r, err
	}
	ctx, err = outputs.Declare(ctx, []string{o.Model, o.Toward, o.Away}, outputs.Main(o.Output)...)
	if err != nil {
		return r, err
	}
	m, err := engine.Open(ctx, o.Model, engine.OwnFirst(o.Settings))
	if err != nil {
		return r, err
	}
	defer m.Close()
	if _, err := outputs.Declare(ctx, m.Source.Inputs()); err != nil {
		return r, err
	}
	prompts, err := tokenize(m, slices.Concat(toward, away), o.Raw)
	if err != nil {
		return r, err
	}
	layers, width := m.Spec.Layers, m.Spec.Width
	all, step := make([]float32, layers*width), make([]float32, width)
	directions := slices.Collect(slices.Chunk(all, width))
	first, done := 0, int64(0)
	sweep := engine.SweepOptions{Step: func() error {
		done++
		o.Progress.Steps("reading prompts", done, int64(layers*len(prompts)))
		return nil
	}, Entering: func(layer, chunk int, hidden []float32) {
		weight := 1 / float32(len(toward))
		if first+chunk >= len(toward) {
			weight = -1 / float32(len(away))
		}
		last := hidden[len(hidden)-len(hidden)/len(prompts[first+chunk]):]
		for stream := range slices.Chunk(last, width) { // with hyper-connections, their mean counts
			simd.Affine(step, stream, 0, weight/float32(len(last)/width))
			if layer > 0 {
				simd.Add(directions[layer-1], step)
			}
		}
	}}
	for group := range slices.Chunk(prompts, 64) {
		if _, err := m.Sweep(ctx, group, sweep); err != nil {
			return r, err
		}
		first += len(group)
	}
	r = Result{o.Output, "gguf", layers, len(toward), len(away)}
	if !o.Removable {
		share(directions)
		return r, writeVectors(o.Output, m.Spec.Architecture, directions)
	}
	for _, direction := range directions {
		engine.ToUnitLength(direction)
	}
	data, _ := binary.Append(nil, binary.LittleEndian, all) // they have a fixed size
	r.Format = "raw"
	return r, atomicfile.Write(o.Output, data)
}

// share spreads one whole difference over the middle blocks. The first ones hold the words
// themselves, and the last ones the next token.
func share(directions [][]float32) {
	first := max(1, len(directions)/3)
	end := max(first+1, 3*len(directions)/4)
	for layer, direction := range directions {
		simd.Affine(direction, direction, 0, 1/float32(end-first))
		if layer < first || layer >= end {
			clear(direction)
		}
	}
}

func readLines(path string) (lines []string, err error) {
	err = corpus.Lines(path, func(line string) error {
		lines = append(lines, line)
		return nil
	})
	if err == nil && lines == nil {
		err = fmt.Errorf("%s is empty: put a prompt on each line", path)
	}
	return lines, err
}

func tokenize(m *engine.Model, lines []string, raw bool) (prompts [][]int32, err error) {
	lang, err := prompt.Load(m.Source.Meta)
	var template *chat.Template
	if err == nil && !raw {
		template, err = lang.Template()
	}
	for i := 0; err == nil && i < len(lines); i++ {
		var tokens []int32
		if template == nil {
			tokens, err = lang.Prompt(lines[i], true)
		} else {
			tokens, err = template.Tokens(chat.Request{
				Messages:            []chat.Message{{Role: "user", Content: lines[i]}},
				AddGenerationPrompt: true, PlainContent: true,
			})
		}
		prompts = append(prompts, tokens)
		if err == nil && (len(tokens) == 0 || len(tokens) > m.Spec.Context) {
			err = fmt.Errorf("the prompt %.40q has %d tokens, and the model takes 1 to %d",
				lines[i], len(tokens), m.Spec.Context)
		}
	}
	return prompts, err
}
