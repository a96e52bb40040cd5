package allocate

import "math"

// TimeOf returns the time that some choices take together.
func TimeOf(items [][]Option, choices []int) (total float64) {
	for i, choice := range choices {
		total += items[i][choice].Time
	}
	return total
}

// Fastest is Solve for the least time, whatever the cost.
func Fastest(items [][]Option, budget int64) []int {
	return Solve(withCosts(items, func(o Option) float64 { return o.Time }), budget)
}

// SolveInTime is Solve with a limit on the time too. If no choice meets that, it returns the fastest.
//
// It finds by bisection the lowest price of time at which Solve stays within the limit.
func SolveInTime(items [][]Option, budget int64, limit float64) []int {
	if free := Solve(items, budget); TimeOf(items, free) <= limit {
		return free
	}
	choices := Fastest(items, budget)
	for low, high := -100.0, 100.0; high-low > 1e-3; { // the price's logarithm
		middle := (low + high) / 2
		price := math.Exp(middle)
		trial := Solve(withCosts(items, func(o Option) float64 { return o.Cost + price*o.Time }), budget)
		if TimeOf(items, trial) <= limit {
			high, choices = middle, trial
		} else {
			low = middle
		}
	}
	return choices
}

func withCosts(items [][]Option, cost func(Option) float64) [][]Option {
	changed := make([][]Option, len(items))
	for i, options := range items {
		for _, o := range options {
			o.Cost = cost(o)
			changed[i] = append(changed[i], o)
		}
	}
	return changed
}
