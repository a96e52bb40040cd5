package report

import (
	"fmt"

	"github.com/zenlm/zq/internal/storage/deltafile"
	"github.com/zenlm/zq/quantize/delta"
)

func deltaSize(bits int, bytes, fineBytes int64) string {
	kind := fmt.Sprintf("a %d-bit", bits)
	if bits == 0 {
		kind = "a lossless"
	}
	return fmt.Sprintf("%s delta of %.1f MB, %.2f times smaller than the fine-tune",
		kind, float64(bytes)/1e6, float64(fineBytes)/float64(bytes))
}

// Delta describes one that was created.
func Delta(r delta.Result) string {
	text := fmt.Sprintf("wrote %s: %s\n", Printable(r.Output), deltaSize(r.Bits, r.Bytes, r.FineBytes))
	if r.KLDMean != nil {
		text += fmt.Sprintf("KLD from the fine-tune: %.4f\n", *r.KLDMean)
	}
	return text
}

// DeltaInfo describes a delta's file.
func DeltaInfo(s deltafile.Summary) string {
	return fmt.Sprintf("%s: %s\nbase: %s (%s)\ntensors: %d as differences, %d whole, %d unchanged\n",
		Printable(s.Name), deltaSize(s.Bits, s.Bytes, s.FineBytes),
		Printable(s.BaseName), Printable(s.Base), s.Differences, s.Whole, s.Unchanged)
}
