//go:build !wasm

package corpus

import "github.com/zenlm/zq/internal/text/corpus/parquetrows"

func (f *file) readAsParquet(c content) error {
	size, err := c.size()
	if err != nil {
		return err
	}
	limits := parquetrows.Limits{RowBytes: maxRowBytes, FreeBytes: freeBytes, Expansion: maxExpansion}
	rows, err := parquetrows.Open(c, size, f.name, limits)
	if err != nil {
		return err
	}
	f.rows = rows
	f.closers = append(f.closers, rows)
	return nil
}
