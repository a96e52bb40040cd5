package reports

import (
	"fmt"
	"strconv"

	"github.com/zenlm/zq/internal/kernelbench"
)

// Kernels reports the speed of matrix products.
func Kernels(r kernelbench.Result) string {
	var p page
	var rows [][]string
	for _, row := range r.Results {
		rows = append(rows, []string{
			row.Device, row.Type, shape([]int{row.Rows, row.Columns}), strconv.Itoa(row.Tokens),
			fmt.Sprintf("%.1f", row.BytesPerSecond/1e9), fmt.Sprintf("%.0f", row.OperationsPerSecond/1e9), fmt.Sprintf("%.0f%%", 100*row.Share), row.Limit,
		})
	}
	p.table("llrrrrrl", []string{"device", "type", "shape", "tokens", "GB/s", "Gop/s", "share", "of the limit of"}, rows)
	p.linef("%d threads, %s kernels. Each result matched the plain Go kernels'.", r.Threads, r.Kernels)
	l := r.Limits
	p.linef("Limits: memory %.1f GB/s; integer %.0f, float %.0f Gop/s. A multiplication and an addition are two operations.", l.Memory/1e9, l.Integer/1e9, l.Float/1e9)
	return p.String()
}
