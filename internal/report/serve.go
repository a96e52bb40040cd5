package report

import (
	"fmt"
	"time"

	"github.com/zenlm/zq/internal/measure/loadtest"
	"github.com/zenlm/zq/internal/server/kvdisk"
)

// Load reports a server's speed.
func Load(rows []loadtest.Row) string {
	var p page
	var cells [][]string
	spread := func(of loadtest.Percentiles) string { return fmt.Sprintf("%.0f / %.0f / %.0f", of.P50, of.P90, of.P99) }
	for _, r := range rows {
		cells = append(cells, []string{
			grouped(r.Clients), grouped(r.Requests), grouped(r.Failed), fmt.Sprintf("%.1f", r.TokensPerSecond),
			spread(r.FirstToken), spread(r.BetweenTokens), spread(r.Whole),
		})
	}
	header := []string{"clients", "requests", "failed", "output tokens/s", "first token", "between tokens", "request"}
	p.table("rrrrrrr", header, cells)
	p.linef("Times are in ms, at the 50th, 90th and 99th percentile.")
	return p.String()
}

// Cache reports a disk cache's contents.
func Cache(shares []kvdisk.Share) string {
	var p page
	var cells [][]string
	for _, s := range shares {
		cells = append(cells, []string{
			s.Model, grouped(s.Blocks), grouped(s.Tokens), size(s.Bytes), s.LastUsed.Format(time.DateTime),
		})
	}
	p.table("lrrrl", []string{"model", "blocks", "tokens", "size", "last used"}, cells)
	return p.String()
}
