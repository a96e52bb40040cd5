// Package damage says when a quantized file is too far from its original to be of any use.
package damage

import (
	"errors"
	"fmt"

	"github.com/zenlm/zq/job"
)

const (
	// maxKLD is about twice what llama.cpp's Q2_K costs a small model.
	maxKLD = 1
	// minRankCorrelation is its counterpart for a model that embeds or ranks.
	minRankCorrelation = 0.8
	// minCosine is that for a vision tower.
	minCosine = 0.8
)

// Err is wrapped by the error for such a file.
var Err = errors.New("badly damaged")

// Figures compare a file with its original. Those that were not measured are nil.
type Figures struct {
	KLD, RankCorrelation *float64
	// SoftTokens is the mean cosine of a vision tower's.
	SoftTokens *float64
}

// Problem returns what shows the damage, or "" if there is none. A NaN counts as damage.
func (f Figures) Problem() string {
	switch {
	case f.KLD != nil && !(*f.KLD <= maxKLD):
		return fmt.Sprintf("its KL divergence from the original is %.2f, above %v", *f.KLD, maxKLD)
	case f.SoftTokens != nil && !(*f.SoftTokens >= minCosine):
		return fmt.Sprintf("the mean cosine of its soft tokens to the original's is %.2f, below %v",
			*f.SoftTokens, minCosine)
	case f.RankCorrelation != nil && !(*f.RankCorrelation >= minRankCorrelation):
		return fmt.Sprintf("its rank correlation with the original is %.2f, below %v",
			*f.RankCorrelation, minRankCorrelation)
	}
	return ""
}

// Judge returns an error for a damaged file, or only warns of it if the settings allow one.
func Judge(name string, f Figures, settings job.Settings) error {
	problem := f.Problem()
	if problem == "" {
		return nil
	}
	if settings.AllowDamaged {
		settings.Progress.Warnf("%s IS BADLY DAMAGED: %s", name, problem)
		return nil
	}
	return fmt.Errorf("%s is %w, so it is kept out: %s: "+
		"use a larger type or a better --method, or give --allow-damaged",
		name, Err, problem)
}
