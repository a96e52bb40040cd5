package report

import (
	"cmp"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	web "github.com/zenlm/zq/internal/report/htmlpage"
)

// worstLayers returns the indices of those that bring in most error, worst first: three, or a third of a few.
// A block's two errors are about independent, so their squares add up.
func worstLayers(layers []eval.Layer) (worst []int) {
	brought := make([]float64, len(layers))
	for i, l := range layers {
		brought[i] = math.Hypot(l.Attention, l.FeedForward)
		if i == 0 { // the embedding has only a total
			brought[i] = max(brought[i], l.Total)
		}
		if brought[i] > 0 {
			worst = append(worst, i)
		}
	}
	slices.SortStableFunc(worst, func(a, b int) int { return cmp.Compare(brought[b], brought[a]) })
	return worst[:min(len(worst), 3, (len(layers)+2)/3)]
}

// layerScale has the errors that fill a bar, in all of a report's sections: what half a block brings, and a total.
type layerScale struct{ brought, total float64 }

// layerSection has a bar in each cell.
func layerSection(row eval.Row, largest layerScale) web.Section {
	layers := row.Detail.Layers
	worst := worstLayers(layers)
	t := &web.Table{
		Alignment: "lrrr", Header: []string{"layer", "from attention", "from feed-forward", "so far"},
		Tones: make([]web.Tone, len(layers)),
	}
	for _, l := range layers {
		t.Rows = append(t.Rows, []string{l.Name, percent(&l.Attention), percent(&l.FeedForward), percent(&l.Total)})
		shares := []float64{0, l.Attention / largest.brought, l.FeedForward / largest.brought, l.Total / largest.total}
		t.Shares = append(t.Shares, shares)
	}
	var names []string
	for rank, i := range worst {
		names = append(names, layers[i].Name)
		t.Rows[i][0] += []string{" (worst)", " (2nd worst)", " (3rd worst)"}[rank]
		t.Tones[i] = web.Bad
	}
	s := web.Section{Title: "The stream's error of " + row.Model + " on " + row.Text, Table: t}
	if names != nil {
		s.Note = "Most error enters at " + strings.Join(names, ", ") + ". --tensor-type can give them larger types."
	}
	return s
}

func largestErrors(r eval.Result) layerScale {
	largest := layerScale{math.SmallestNonzeroFloat64, math.SmallestNonzeroFloat64}
	for _, row := range r.Results {
		for _, l := range cmp.Or(row.Detail, &eval.Detail{}).Layers {
			largest = layerScale{max(largest.brought, l.Attention, l.FeedForward), max(largest.total, l.Total)}
		}
	}
	return largest
}

var blockTensor = regexp.MustCompile(`^(blk\.\d+)\.(.*)$`)

// Comparison is how a model differs from its base.
type Comparison struct {
	Model string
	inspect.Difference
}

func isMapped(t inspect.TensorDifference) bool { return t.Error != nil && len(t.B.Shape) >= 2 }

// TensorMaps shows each matrix in which a model differs from its base: its type, and its weights' error.
// All the maps have one scale, so that their shades compare.
func TensorMaps(comparisons []Comparison) (sections []web.Section) {
	largest := math.SmallestNonzeroFloat64
	for _, c := range comparisons {
		for _, t := range c.Tensors {
			if isMapped(t) {
				largest = max(largest, *t.Error)
			}
		}
	}
	for _, c := range comparisons {
		m := tensorMap(c.Difference, largest)
		if m.Rows == nil {
			continue
		}
		s := web.Section{Title: "Types and errors of " + c.Model, Map: m}
		if sections == nil {
			s.Note = "Each figure is the norm of a matrix's change over that of the matrix. " +
				"Error feedback moves weights further, so that the outputs move less."
		}
		sections = append(sections, s)
	}
	return sections
}

func tensorMap(d inspect.Difference, largest float64) *web.Map {
	m := &web.Map{Coldest: "0%", Hottest: figure(&largest, "%.1f%%", 100)}
	cells := map[[2]string]inspect.TensorDifference{}
	var rows []string
	for _, t := range d.Tensors {
		if !isMapped(t) {
			continue
		}
		place := [2]string{strings.TrimSuffix(t.Name, ".weight"), "whole"}
		if match := blockTensor.FindStringSubmatch(place[0]); match != nil {
			place = [2]string(match[1:])
		}
		cells[place] = t
		if !slices.Contains(rows, place[0]) {
			rows = append(rows, place[0])
		}
		if !slices.Contains(m.Columns, place[1]) {
			m.Columns = append(m.Columns, place[1])
		}
	}
	for _, name := range rows {
		row := web.MapRow{Name: name, Cells: make([]web.Cell, len(m.Columns))}
		for i, column := range m.Columns {
			if t, ok := cells[[2]string{name, column}]; ok {
				row.Cells[i] = web.Cell{
					Text: t.B.Type, Figure: figure(t.Error, "%.1f%%", 100), Heat: *t.Error / largest,
				}
			}
		}
		m.Rows = append(m.Rows, row)
	}
	return m
}
