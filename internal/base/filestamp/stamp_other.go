//go:build !unix && !windows

package filestamp

import "os"

// OfOpen returns the stamp of an open file.
func OfOpen(file *os.File) (Stamp, error) {
	info, err := file.Stat()
	if err != nil {
		return Stamp{}, err
	}
	return Stamp{Size: info.Size(), Modified: info.ModTime().UnixNano()}, nil
}
