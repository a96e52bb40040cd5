package layerwise

import "github.com/zenlm/zq/internal/model/graph"

// effort is the work at one site, in multiplications of a pass: for each chunk, and for rounding all its matrices.
// A site of experts takes hundreds of times as long as a small one beside it.
type effort struct{ chunk, rounding float64 }

func (e effort) total(chunks int) float64 { return e.chunk*float64(chunks) + e.rounding }

func (r *Run) effortAt(site *graph.Site) effort {
	const (
		passes = 3   // of the two models, some of them twice
		slower = 3   // is a multiplication in float32
		search = 600 // multiplications take as long as finding a weight's code and its share of the scales
	)
	op := site.Linears[0].Op.(graph.Linear)
	columns, groups, used := float64(op.Columns), float64(max(op.Groups(), 1)), float64(max(op.Heads, 1))
	if op.Experts > 0 {
		used = float64(r.original.Spec.Experts.Used)
	}
	var rows float64
	for _, n := range site.Linears {
		rows += float64(n.Op.(graph.Linear).Rows)
	}
	return effort{
		chunk:    float64(r.length) * used * columns * (columns + passes*rows),
		rounding: groups * columns * slower * (columns*(columns/2+2*rows) + search*rows),
	}
}

// progress counts the work of quantizing that is done.
type progress struct {
	done, total float64
	// current is the effort at the site that is being quantized.
	current effort
}

// step counts some chunks' passage through the current site.
func (q *quantizer) step(chunks float64) { q.count(chunks * q.progress.current.chunk) }

// stepRounding counts a share of its matrices as rounded.
func (q *quantizer) stepRounding(share float64) { q.count(share * q.progress.current.rounding) }

func (q *quantizer) count(work float64) {
	const steps = 1e6
	q.progress.done += work
	q.Progress.Steps("quantizing", int64(min(q.progress.done/q.progress.total, 1)*steps+0.5), steps)
}
