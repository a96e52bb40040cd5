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
				items[i] = append(items[i], Option{Bytes: size * int64(2+bits), Cost: cost})
			}
		}
		budget := Least(items) + random.Int64N(50)
		var total Option
		for i, choice := range Solve(items, budget) {
			total = Option{Bytes: total.Bytes + items[i][choice].Bytes, Cost: total.Cost + items[i][choice].Cost}
		}
		if bound := exhaustive(items, budget-widest); total.Bytes > budget || total.Cost > bound+1e-9 {
			t.Fatalf("got %+v within %d bytes; %g is possible with fewer", total, budget, bound)
		}
	}
}

func TestALimitOnTimeGoesToTheItemsThatGainMost(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	gains, items := random.Perm(20), make([][]Option, 20)
	for i, gain := range gains {
		items[i] = []Option{{Bytes: 4, Cost: float64(1 + gain), Time: 1}, {Bytes: 4, Time: 2}}
	}
	for slow := -1; slow <= len(items)+1; slow++ {
		for i, choice := range SolveInTime(items, 80, float64(len(items)+slow)) {
			if want := gains[i] >= len(items)-slow; (choice == 1) != want {
				t.Fatalf("with time for %d slow items, the one that gains %d takes option %d", slow, gains[i], choice)
			}
		}
	}
}
