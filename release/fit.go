package release

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/quantize"
)

const defaultContext = 8192

// fitting is a memory, and the recipe that was chosen for it.
type fitting struct {
	memory int64
	name   string
}

// context returns the number of tokens that the memory is stated for.
func (r *run) context() int {
	wanted := cmp.Or(r.FitContext, defaultContext)
	return min(wanted, cmp.Or(r.spec.Context, wanted))
}

// chooseFits gives each recipe with a Fit its type, its size and its name.
func (r *run) chooseFits(ctx context.Context) error {
	if r.FitContext > r.context() {
		return usageerr.Errorf("--fit-context is %d, and the model has %d positions: give no more",
			r.FitContext, r.context())
	}
	for _, own := range r.recipes {
		if own.Fit == 0 {
			continue
		}
		if err := r.fit(ctx, &own.Recipe); err != nil {
			return fmt.Errorf("--fit %s: %w", memoryLabel(own.Fit), err)
		}
		r.fittings = append(r.fittings, fitting{own.Fit, own.Name})
	}
	return nil
}

// fit takes the largest named mix that there is room for. A measured mix then spends the rest of the room too.
func (r *run) fit(ctx context.Context, own *Recipe) error {
	overhead := r.model.Overhead(r.context())
	room, ladder := own.Fit-overhead, quantize.Ladder()
	asked := *own
	var best, last quantize.Result
	for low, high := 0, len(ladder); low < high; {
		middle, tried := (low+high)/2, asked
		tried.Quantization.Type = ladder[middle]
		if middle == len(ladder)-1 { // Q8_0 has nothing to measure
			tried.Quantization.Mix, tried.Quantization.AllowTypes, tried.Quantization.MixSpeed = "", nil, 0
		}
		var err error
		last, err = r.dryRun(ctx, tried)
		if err != nil {
			return err
		}
		if last.MaxBytes <= room {
			best, low, own.Quantization = last, middle+1, tried.Quantization
		} else {
			high = middle
		}
	}
	if best.Type == "" {
		return fmt.Errorf("the smallest mix, %s, takes %s with a context of %d: give more, or a shorter --fit-context",
			last.Type, gigabytes(last.MaxBytes+overhead), r.context())
	}
	if best.Exact {
		differs := func(other *recipe) bool {
			return strings.EqualFold(other.Name, best.Type) && spell(other.Quantization) != spell(own.Quantization)
		}
		if !slices.ContainsFunc(r.recipes, differs) {
			own.Name = cmp.Or(own.Name, best.Type)
		}
	} else {
		own.Quantization.MaxBytes = room
	}
	own.Name = cmp.Or(own.Name, best.Type+"-"+memoryLabel(own.Fit))
	return nil
}

// memoryLabel writes a size as a user would have: 8GB, 1.5GB or 12GiB.
func memoryLabel(bytes int64) string {
	if bytes%(1<<29) == 0 {
		return strconv.FormatFloat(float64(bytes)/(1<<30), 'f', -1, 64) + "GiB"
	}
	return strconv.FormatFloat(float64(bytes)/1e9, 'f', -1, 64) + "GB"
}

// gigabytes rounds up, since it is for what has to fit.
func gigabytes(bytes int64) string { return fmt.Sprintf("%.1f GB", float64((bytes+1e8-1)/1e8)/10) }
