// Package allocate spends a budget of bytes where it lowers a cost most.
package allocate

import "math"

// Option is one way to store an item.
type Option struct {
	Bytes int64
	Cost  float64
	Time  float64 // which Solve ignores
}

// Least returns the fewest bytes that the items can take.
func Least(items [][]Option) (total int64) {
	for _, options := range items {
		total += options[smallest(options)].Bytes
	}
	return total
}

func smallest(options []Option) (best int) {
	for i, o := range options {
		if b := options[best]; o.Bytes < b.Bytes || o.Bytes == b.Bytes && o.Cost < b.Cost {
			best = i
		}
	}
	return best
}

// Solve returns an option for each item, within a budget that is at least Least.
//
// It finds by bisection the lowest price of a byte at which the items, each left to
// choose for itself, stay within the budget. That choice is the best of its size.
// What is left then goes to the upgrades that gain most for each byte.
func Solve(items [][]Option, budget int64) []int {
	choices := make([]int, len(items))
	for i, options := range items {
		choices[i] = smallest(options)
	}
	spent := Least(items)
	for low, high := -200.0, 200.0; high-low > 1e-9; { // the price's logarithm
		middle := (low + high) / 2
		if trial, bytes := atPrice(items, math.Exp(middle)); bytes <= budget {
			high, choices, spent = middle, trial, bytes
		} else {
			low = middle
		}
	}
	for {
		item, option, bestRate := -1, 0, 0.0
		for i, options := range items {
			now := options[choices[i]]
			for j, o := range options {
				more := o.Bytes - now.Bytes
				if rate := (now.Cost - o.Cost) / float64(max(more, 1)); spent+more <= budget && rate > bestRate {
					item, option, bestRate = i, j, rate
				}
			}
		}
		if item < 0 {
			return choices
		}
		spent += items[item][option].Bytes - items[item][choices[item]].Bytes
		choices[item] = option
	}
}

func atPrice(items [][]Option, price float64) (choices []int, bytes int64) {
	for _, options := range items {
		best := smallest(options)
		for i, o := range options {
			if options[best].Cost-o.Cost > price*float64(o.Bytes-options[best].Bytes) {
				best = i
			}
		}
		choices, bytes = append(choices, best), bytes+options[best].Bytes
	}
	return choices, bytes
}
