package report

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/modelfile/inspect"
)

// Kernels reports the speed of matrix products.
func Kernels(r kernelbench.Result) string {
	var p page
	var rows [][]string
	for _, row := range r.Results {
		rows = append(rows, []string{
			row.Device, row.Type, shape([]int{row.Rows, row.Columns}), strconv.Itoa(row.Tokens),
			fmt.Sprintf("%.1f", row.BytesPerSecond/1e9), fmt.Sprintf("%.0f", row.OperationsPerSecond/1e9),
			fmt.Sprintf("%.0f%%", 100*row.Share), row.Limit,
		})
	}
	header := []string{"device", "type", "shape", "tokens", "GB/s", "Gop/s", "share", "of the limit of"}
	p.table("llrrrrrl", header, rows)
	p.linef("%d threads, %s kernels. Each result matched the plain Go kernels'.", r.Threads, r.Kernels)
	l := r.Limits
	p.linef("Limits: memory %.1f GB/s; integer %.0f, float %.0f Gop/s. "+
		"A multiplication and an addition are two operations.", l.Memory/1e9, l.Integer/1e9, l.Float/1e9)
	return p.String()
}

// Devices lists where zq can compute.
func Devices(devices []inspect.Device) string {
	var p page
	var rows [][]string
	for _, d := range devices {
		memory := ""
		if d.Bytes > 0 {
			memory = fmt.Sprintf("%.1f of %.1f GB", float64(d.FreeBytes)/1e9, float64(d.Bytes)/1e9)
		}
		rows = append(rows, []string{d.Device, d.Name, d.Kernels, memory, cmp.Or(d.Problem, "usable")})
	}
	p.table("lllrl", []string{"device", "name", "kernels", "free", "state"}, rows)
	return p.String()
}
