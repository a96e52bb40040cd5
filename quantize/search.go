package quantize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/outputs"
)

const (
	maxTries = 6
	// closeEnough is the ratio of a file that passes to one that fails at which a search ends.
	closeEnough = 1.02
	// steepness is how many per cent of divergence one per cent of bytes is worth, until two tries tell.
	steepness = 5
)

// ladder is the named mixes that a search without a measured mix goes through, by size.
var ladder = []string{
	"IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "Q3_K_M", "IQ4_XS",
	"Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0",
}

// Ladder returns the named mixes that are worth their size, from the smallest to the largest.
func Ladder() []string { return slices.Clone(ladder) }

// ErrTargetMissed is wrapped by the error of a search in which no file was good enough.
var ErrTargetMissed = errors.New("no file meets --target-kld")

// Try is one file of a search.
type Try struct {
	Type  string  `json:"type"`
	Bytes int64   `json:"bytes"`
	KLD   float64 `json:"kld_mean"`
}

type searcher struct {
	Options
	target float64
	folder string
	tries  []Try
	best   *Result
}

func search(ctx context.Context, o Options) (Result, error) {
	s := &searcher{Options: o, target: o.TargetKLD}
	s.TargetKLD, s.SavePlan, s.DryRun = 0, "", true
	plan, err := Run(ctx, s.Options)
	if err != nil {
		return Result{}, err
	}
	s.folder, s.DryRun = plan.Output+".zq-search", false
	s.AllowDamaged = true // a try that is too small only bounds the search
	scratch := outputs.Output{Flag: "-o", Path: s.folder, Scratch: true}
	if err := outputs.Distinct(ctx, outputs.Output{Flag: "-o", Path: plan.Output}, scratch); err != nil {
		return Result{}, err
	}
	if err := atomicfile.Check(2*plan.MaxBytes, plan.Output); err != nil {
		return Result{}, err
	}
	if err := os.MkdirAll(s.folder, 0o755); err != nil {
		return Result{}, err
	}
	defer func() { // after an interrupt, the measurements are worth keeping
		if ctx.Err() == nil {
			_ = os.RemoveAll(s.folder) // what stays is only litter
		}
	}()
	s.SharedWork = cmp.Or(o.SharedWork, s.folder)
	if plan.Mix == measured {
		err = s.bySize(ctx, plan.MaxBytes, plan.largest)
	} else {
		err = s.byType(ctx, plan.Plan)
	}
	if err == nil && s.best == nil {
		nearest := slices.MinFunc(s.tries, func(a, b Try) int { return cmp.Compare(a.KLD, b.KLD) })
		err = fmt.Errorf("%w %g: the best has %.6g in %d bytes, so raise the target",
			ErrTargetMissed, s.target, nearest.KLD, nearest.Bytes)
	}
	if err != nil {
		return Result{}, err
	}
	if o.Output == "" {
		at := strings.LastIndex(plan.Output, plan.Type)
		plan.Output = plan.Output[:at] + s.best.Type + plan.Output[at+len(plan.Type):]
	}
	r := &run{settled: settled{options: o}, Result: *s.best}
	r.Output, r.Tries = plan.Output, s.tries
	if err := outputs.Distinct(ctx, outputs.Main(r.Output)...); err != nil {
		return Result{}, err
	}
	if err := r.Check.judge(r.Output, o.Settings); err != nil {
		return r.Result, err
	}
	if err := r.savePlan(); err != nil {
		return Result{}, err
	}
	return r.Result, atomicfile.Move(s.best.Output, r.Output)
}

// try keeps only the smallest file that passes.
func (s *searcher) try(ctx context.Context) (Try, error) {
	s.Output = filepath.Join(s.folder, fmt.Sprintf("try-%d.gguf", len(s.tries)+1))
	result, err := Run(ctx, s.Options)
	if err == nil && (result.Check == nil || result.Check.CosineMean != nil || result.Check.ScoreError != nil) {
		err = errors.New("--target-kld needs a language model that zq can run")
	}
	if err != nil {
		return Try{}, err
	}
	own, loser := Try{result.Type, result.Bytes, result.Check.KLDMean}, &result
	s.Progress.Notef("%d bytes of %s have a KL divergence of %.6g", own.Bytes, own.Type, own.KLD)
	s.tries = append(s.tries, own)
	if own.KLD <= s.target && (s.best == nil || own.Bytes < s.best.Bytes) {
		s.best, loser = &result, s.best
	}
	if loser != nil {
		err = os.Remove(loser.Output)
	}
	return own, err
}

func (s *searcher) byType(ctx context.Context, plan Plan) (err error) {
	if plan.Method == methodRTN && s.Imatrix == "" && plan.Importance != "" { // once, and not for each try
		s.Imatrix = filepath.Join(s.folder, "imatrix.gguf")
		_, err = imatrix.Run(ctx, imatrix.Options{
			Settings: s.Settings, Model: s.Model, Text: s.Calibration, Chunks: s.Chunks, Output: s.Imatrix,
		})
		s.Calibration, s.Chunks = "", 0
	}
	for low, high := 0, len(ladder); err == nil && low < high; {
		var own Try
		middle := (low + high) / 2
		s.Type = ladder[middle]
		own, err = s.try(ctx)
		if own.KLD <= s.target {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return err
}

// bySize follows the line, in logarithms, through the last two tries.
func (s *searcher) bySize(ctx context.Context, size, largest int64) error {
	failed, passed, slope := 0.0, math.Inf(1), float64(steepness)
	for s.MaxBytes = size; len(s.tries) < maxTries && passed > closeEnough*failed; {
		own, err := s.try(ctx)
		if small, ok := errors.AsType[tooSmall](err); ok {
			failed, s.MaxBytes = float64(small.least)-1, small.least
			continue
		} else if err != nil {
			return err
		}
		bytes := float64(own.Bytes)
		if own.KLD <= s.target {
			passed = min(passed, bytes)
		} else {
			if s.MaxBytes >= largest {
				return nil
			}
			failed = max(failed, float64(s.MaxBytes)) // the file may be well under its budget
		}
		if count := len(s.tries); count > 1 {
			previous := s.tries[count-2]
			observed := math.Log(previous.KLD/own.KLD) / math.Log(bytes/float64(previous.Bytes))
			if observed > 1 && observed < 4*steepness {
				slope = observed
			}
		}
		guess := bytes * math.Pow(max(own.KLD, 1e-9)/s.target, 1/slope)
		s.MaxBytes = int64(min(max(guess, 1.01*failed), passed/1.01, 4*bytes))
	}
	return nil
}
