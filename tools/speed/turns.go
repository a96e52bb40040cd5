//go:build linux

package main

import (
	"fmt"
	"math"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"github.com/zenlm/zq/bench"
)

// turns has a figure from each of zq's turns, and from each of llama.cpp's.
type turns [2][]float64

// inTurns visits both sides in each round. They go first in turn.
func inTurns(visit func(side int)) {
	for round := range *rounds {
		visit(round % 2)
		visit(1 - round%2)
	}
}

func takeTurns(sides ...func() float64) (t turns) {
	inTurns(func(side int) { t[side] = append(t[side], sides[side]()) })
	return t
}

// ratio returns zq's figure over llama.cpp's, from the pairs of turns.
func (t turns) ratio() (float64, *bench.Interval) {
	var logs []float64
	for i, own := range t[0] {
		logs = append(logs, math.Log(own/t[1][i]))
	}
	mean, deviation := stat.MeanStdDev(logs, nil)
	count := float64(len(logs))
	margin := distuv.StudentsT{Sigma: stat.StdErr(deviation, count), Nu: count - 1}.Quantile(0.975)
	return math.Exp(mean), &bench.Interval{Low: math.Exp(mean - margin), High: math.Exp(mean + margin)}
}

// cells returns each side's geometric mean in a format, and their ratio.
func (t turns) cells(format string) []string {
	mean := func(side int) string { return fmt.Sprintf(format, stat.GeometricMean(t[side], nil)) }
	return []string{mean(0), mean(1), ratioCell(t.ratio())}
}
