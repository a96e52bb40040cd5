package corpus

import "fmt"

// readAsParquet keeps the library, which is several megabytes, out of a build that browsers download.
func (f *file) readAsParquet(content) error {
	return fmt.Errorf("%s is a Parquet file, which the WebAssembly build does not read: give JSON Lines", f.name)
}
