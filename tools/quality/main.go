// Command quality prints the table of docs/quantization.md: zq's files against llama-quantize's, as
// llama-perplexity judges both. Each step's result is kept in a folder, so a later call does only what is new.
//
// A row is MODEL:TYPE, followed by any of :quick, :max, :rotate, :builtin (zq calibrates on its own text),
// :codebooks (the mix may use IQ2 and IQ3), :anyspeed (the mix's speed has no bound), :gptq, :rtn,
// :rotated-peer (llama-quantize starts from the rotated floats), and :floats (the judge gets both files in F16,
// and so rounds no activations to 8 bits).
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

var (
	llama       = flag.String("llama", "", "folder with llama-quantize and llama-perplexity")
	work        = flag.String("work", "quality", "folder for the files")
	calibration = flag.String("calibration", "", "text that both sides calibrate on")
	chunks      = flag.Int("chunks", 64, "chunks to calibrate on")
	texts       = flag.String("texts", "", "comma list of texts to score on")
	scored      = flag.Int("scored", 16, "chunks of each text to score")
	threads     = flag.Int("threads", 0, "threads (default: all)")
)

const header = "| model | type | options | text | llama-quantize: bytes | KLD | 99% | " +
	"zq: bytes | KLD | 99% | lower by |\n|---|---|---|---|--:|--:|--:|--:|--:|--:|--:|"

func main() {
	flag.Parse()
	if *llama == "" || *calibration == "" || *texts == "" || flag.NArg() == 0 {
		log.Fatal("give -llama, -calibration, -texts and some rows, such as HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := os.MkdirAll(*work, 0o755); err != nil {
		log.Fatal(err)
	}
	fmt.Println(header)
	for _, argument := range flag.Args() {
		words := strings.Split(argument, ":")
		if len(words) < 2 {
			log.Fatalf("the row %q is not MODEL:TYPE", argument)
		}
		r := &row{ctx: ctx, model: words[0], mix: words[1], options: words[2:]}
		if err := r.print(); err != nil {
			log.Fatalf("%s: %v", argument, err)
		}
	}
}

// row keeps the first error, and does nothing after it.
type row struct {
	ctx        context.Context
	model, mix string
	options    []string
	err        error
}

// file returns the path of a step's result, which it makes unless it is there.
func (r *row) file(name string, write func(path string) error) string {
	path := filepath.Join(*work, filepath.Base(r.model)+"."+name)
	if _, err := os.Stat(path); r.err == nil && err != nil {
		log.Print("making ", path)
		r.err = write(path)
	}
	return path
}

// run runs one of llama.cpp's programs. It writes path+".part", or else its log goes there.
func (r *row) run(path, program string, arguments ...string) error {
	output, err := exec.CommandContext(r.ctx, filepath.Join(*llama, program), arguments...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w:\n%s", program, err, output[max(0, len(output)-2000):])
	}
	if !slices.Contains(arguments, path+".part") {
		return os.WriteFile(path, output, 0o644)
	}
	return os.Rename(path+".part", path)
}

func (r *row) quantization() (quantize.Options, error) {
	o := quantize.Options{Type: r.mix, Calibration: *calibration, Chunks: *chunks, NoEval: true}
	for _, option := range r.options {
		switch option {
		case "quick", "max":
			o.Effort = option
		case "gptq", "rtn":
			o.Method = option
		case "rotate":
			o.Rotate = true
		case "anyspeed":
			o.MixSpeed = 0.1
		case "builtin":
			o.Calibration, o.Chunks = "", 0
		case "codebooks":
			o.AllowTypes = []string{"IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"}
		case "rotated-peer", "floats":
		default:
			return o, fmt.Errorf("there is no option %q", option)
		}
	}
	return o, nil
}

// files returns the original in floats, and both sides' quantized files.
func (r *row) files() (original, peer, own string) {
	settings := job.Settings{Threads: *threads}
	original = r.file("gguf", func(path string) error {
		_, err := convert.Run(r.ctx, convert.Options{Settings: settings, Model: r.model, Output: path})
		return err
	})
	floats, prefix := original, ""
	if slices.Contains(r.options, "rotated-peer") {
		prefix = "rotated."
		floats = r.file("rotated.gguf", func(path string) error {
			_, err := quantize.Run(r.ctx, quantize.Options{
				Settings: settings, Model: original, Output: path, Type: "F16", Rotate: true, NoEval: true,
			})
			return err
		})
	}
	// The conformance tests hold this matrix to llama-imatrix's, which takes several times as long.
	importance := r.file(prefix+"imatrix.gguf", func(path string) error {
		o := imatrix.Options{Settings: settings, Model: floats, Text: *calibration, Chunks: *chunks, Output: path}
		_, err := imatrix.Run(r.ctx, o)
		return err
	})
	peer = r.file(prefix+"peer."+r.mix+".gguf", func(path string) error {
		arguments := []string{"--imatrix", importance, floats, path + ".part", r.mix, strconv.Itoa(*threads)}
		return r.run(path, "llama-quantize", arguments...)
	})
	words := slices.DeleteFunc(slices.Clone(r.options), func(option string) bool {
		return option == "rotated-peer" || option == "floats"
	})
	own = r.file(strings.Join(slices.Concat([]string{r.mix}, words, []string{"gguf"}), "."), func(path string) error {
		o, err := r.quantization()
		if err != nil {
			return err
		}
		o.Settings, o.Model, o.Output = settings, original, path
		o.SharedWork = strings.Replace(path, "."+r.mix+".", ".", 1) + ".shared"
		_, err = quantize.Run(r.ctx, o)
		return err
	})
	return original, peer, own
}

var figures = regexp.MustCompile(`(?s)Mean +KLD: +([\d.]+) ± +([\d.]+).*99\.0% +KLD: +([\d.]+)`)

// judge returns a file's mean KLD, and its cells in the table.
func (r *row) judge(file, original, text string) (mean float64, cells string) {
	label := fmt.Sprintf("%s-%d", strings.TrimSuffix(filepath.Base(text), filepath.Ext(text)), *scored)
	// The repacked kernels round activations alike, and take far longer for Q2_K.
	common := []string{"-c", "512", "-b", "512", "-t", strconv.Itoa(*threads), "--no-repack", "--kl-divergence-base"}
	base := r.file(label+".kld", func(path string) error {
		arguments := append(common, path+".part", "-m", original, "-f", text, "--chunks", strconv.Itoa(*scored))
		return r.run(path, "llama-perplexity", arguments...)
	})
	name := strings.TrimPrefix(strings.TrimSuffix(filepath.Base(file), "gguf"), filepath.Base(r.model)+".")
	widens := slices.Contains(r.options, "floats")
	if widens {
		name += "floats."
	}
	report := r.file(name+label+".log", func(path string) error {
		judged := file
		if widens {
			judged = path + ".gguf"
			if err := r.run(judged, "llama-quantize", "--allow-requantize", file, judged+".part", "F16"); err != nil {
				return err
			}
			defer func() { _ = os.Remove(judged) }() // it would only take room
		}
		return r.run(path, "llama-perplexity", append(common, base, "--kl-divergence", "-m", judged)...)
	})
	output, readErr := os.ReadFile(report)
	info, statErr := os.Stat(file)
	found := figures.FindStringSubmatch(string(output))
	if r.err == nil && (found == nil || statErr != nil) {
		r.err = errors.Join(fmt.Errorf("%s has no figures for %s", report, file), readErr, statErr)
	}
	if r.err != nil {
		return 0, ""
	}
	var values [3]float64
	for i := range values {
		values[i], _ = strconv.ParseFloat(found[i+1], 64) // the pattern took only digits
	}
	return values[0], fmt.Sprintf("%d | %.4f ± %.4f | %.3f", info.Size(), values[0], values[1], values[2])
}

func (r *row) print() error {
	if _, err := r.quantization(); err != nil {
		return err
	}
	original, peer, own := r.files()
	for text := range strings.SplitSeq(*texts, ",") {
		peerMean, peerCells := r.judge(peer, original, text)
		ownMean, ownCells := r.judge(own, original, text)
		if r.err != nil {
			return r.err
		}
		fmt.Printf("| %s | %s | %s | %s | %s | %s | %.0f%% |\n", filepath.Base(r.model), r.mix,
			strings.Join(r.options, ", "), filepath.Base(text), peerCells, ownCells, 100*(1-ownMean/peerMean))
	}
	return nil
}
