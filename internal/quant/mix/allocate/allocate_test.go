package allocate

import (
	"math"
	"math/rand/v2"
	"testing"
)

// exhaustive returns the least cost within the budget.
func exhaustive(items [][]Option, budget int64) float64 {
	if budget < 0 {
		return math.Inf(1)
	}
	if len(items) == 0 {
		return 0
	}
	least := math.Inf(1)
	for _, o := range items[0] {
		least = min(least, o.Cost+exhaustive(items[1:], budget-o.Bytes))
	}
	return least
}

// The method is exact for the bytes that bisection spends, which are within one
// upgrade of the budget.
func TestSolveIsWithinOneUpgradeOfTheBest(t *testing.T) {
	const widest = 12
	random := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		items := make([][]Option, 7)
		for i := range items {
			size, weight := 1+random.Int64N(4), math.Exp(4*random.Float64())
			for _, bits := range random.Perm(4)[:1+random.IntN(4)] {
				cost := weight * math.Pow(3+random.Float64(), -float64(bits))
				items[i] = append(items[i], Option{size * int64(2+bits), cost})
			}
		}
		budget := Least(items) + random.Int64N(50)
		var total Option
		for i, choice := range Solve(items, budget) {
			total = Option{total.Bytes + items[i][choice].Bytes, total.Cost + items[i][choice].Cost}
		}
		if bound := exhaustive(items, budget-widest); total.Bytes > budget || total.Cost > bound+1e-9 {
			t.Fatalf("got %+v within %d bytes; %g is possible with fewer", total, budget, bound)
		}
	}
}
