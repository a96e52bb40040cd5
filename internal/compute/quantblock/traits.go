package quantblock

import "github.com/zenlm/zq/gguf"

// Calibrated reports whether a type is coarse enough to gain from calibration.
func Calibrated(t gguf.Type) bool { return !IsFloat(t) && t != gguf.Q8_0 }

// BitsPerWeight returns what a type takes for each value, with its scales.
func BitsPerWeight(t gguf.Type) float64 { return 8 * float64(t.BlockBytes()) / float64(t.BlockSize()) }
