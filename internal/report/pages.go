package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	web "github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/quantize"
)

// QuantizePage has what Quantize says, and the files that a search tried.
func QuantizePage(r quantize.Result) web.Page {
	p := web.Page{Title: "zq quantize", Notes: strings.Split(strings.TrimSpace(Quantize(r)), "\n")}
	plot := &web.Plot{XLabel: "MB", YLabel: "mean KL divergence"}
	for _, t := range r.Tries {
		plot.Points = append(plot.Points, web.Point{Label: t.Type, X: float64(t.Bytes) / 1e6, Y: t.KLD})
	}
	if r.Tries == nil && r.Check != nil && r.Check.CosineMean == nil && r.Check.ScoreError == nil {
		plot.Points = []web.Point{{Label: r.Type, X: float64(r.Bytes) / 1e6, Y: r.Check.KLDMean}}
	}
	if plot.Points != nil {
		p.Sections = []web.Section{{Title: "Size against loss", Plot: plot}}
	}
	return p
}

// BenchPage has the table, and a bar for each speed.
func BenchPage(r bench.Result) web.Page {
	header, rows, notes := benchTable(r)
	speeds := web.Section{Title: "Tokens a second"}
	fastest := 0.0
	for _, row := range r.Rows {
		for i, speed := range []*bench.Speed{&row.Speed, row.Peer} {
			if speed != nil {
				speeds.Bars = append(speeds.Bars, web.Bar{
					Label:  BenchTest(r, row) + []string{"", ", the peer"}[i],
					Figure: estimate(speed.Mean, &speed.Deviation, 1),
					Share:  speed.Mean,
				})
				fastest = max(fastest, speed.Mean)
			}
		}
	}
	for i := range speeds.Bars {
		speeds.Bars[i].Share /= fastest
	}
	tests := web.Section{Title: "Tests", Table: trimmed(1, header, rows)}
	return web.Page{Title: "zq bench", Notes: notes, Sections: []web.Section{tests, speeds}}
}

// KernelsPage sets each product beside its limit.
func KernelsPage(r kernelbench.Result) web.Page {
	l := r.Limits
	p := web.Page{Title: "zq bench kernels", Notes: []string{
		fmt.Sprintf("%d threads, %s kernels. "+
			"This machine's limits: memory %.1f GB/s; integer %.0f and float %.0f Gop/s.",
			r.Threads, r.Kernels, l.Memory/1e9, l.Integer/1e9, l.Float/1e9),
	}}
	for _, row := range r.Results {
		title := fmt.Sprintf("%s, in batches of %d", shape([]int{row.Rows, row.Columns}), row.Tokens)
		i := slices.IndexFunc(p.Sections, func(s web.Section) bool { return s.Title == title })
		if i < 0 {
			i, p.Sections = len(p.Sections), append(p.Sections, web.Section{Title: title})
		}
		p.Sections[i].Bars = append(p.Sections[i].Bars, web.Bar{Label: row.Type, Share: row.Share,
			Figure: fmt.Sprintf("%.0f%% of the %s limit: %.1f GB/s, %.0f Gop/s",
				100*row.Share, row.Limit, row.BytesPerSecond/1e9, row.OperationsPerSecond/1e9)})
	}
	return p
}
