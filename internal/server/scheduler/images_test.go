package scheduler

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/softtoken/softtest"
)

func TestATowerHoldsNobodyUpAndRunsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(Options{Concurrent: 8, Pages: 100, DraftTokens: 3, BatchTokens: 64, Context: testContext}, true)
		defer r.Close()
		passes, errDamaged := 0, errors.New("damaged")
		about := func(image []int32, branch int32) order {
			return order{Prompt: slices.Concat(prompt(5, 0, 0), image, prompt(9, 0, branch)), Tokens: 20}
		}
		grid := softtoken.Grid{Rows: 12, Columns: 12} // more than a step's share of prompts
		image := softtest.Image(t, grid, true, func(context.Context) ([]float32, error) {
			passes++
			time.Sleep(time.Second)
			return nil, nil
		})
		damaged := softtest.Image(t, grid, false, func(context.Context) ([]float32, error) { return nil, errDamaged })

		began := time.Now()
		first, failing := r.submit(about(image, 1))[0], r.submit(about(damaged, 1))[0]
		plain := r.submit(order{Prompt: prompt(3, 0, 1), Tokens: 50})[0]
		await(first, failing, plain)
		second := r.submit(about(image, 2))[0]
		await(second)
		if took := plain.times[49].Sub(began); took > 0 {
			t.Errorf("a text waits %v for another's image", took)
		}
		if passes != 1 || second.usage.Memory < 128 || !errors.Is(failing.err, errDamaged) {
			t.Errorf("the tower ran %d times, %d tokens were cached, and the damaged image gave %v",
				passes, second.usage.Memory, failing.err)
		}
		for _, out := range []*outcome{first, second, plain} {
			if problem := out.problem(testContext); problem != "" {
				t.Error(problem)
			}
		}
	})
}
