package cuda

import (
	"bytes"
	"regexp"
)

// Programmatic dependent launch lets a kernel start while the one ahead of it still runs.
// It needs compute capability 9.0, and in a graph a driver for CUDA 12.3.
const (
	overlapMajor   = 9
	overlapVersion = 12030

	programmaticSerialization = 6
)

// hopperLines are the kernels' only instructions that compute capability 8.0 lacks.
var hopperLines = regexp.MustCompile(`(?m)^(griddepcontrol|cp\.async\.bulk\.prefetch)\..*\n`)

// fit returns a module's PTX as this GPU takes it.
func (c *GPU) fit(ptx []byte) []byte {
	if c.overlaps {
		return bytes.Replace(ptx, []byte(".target sm_80"), []byte(".target sm_90"), 1)
	}
	return hopperLines.ReplaceAll(ptx, nil)
}
