package htmlpage

import (
	"encoding/xml"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestAPlotIsWellFormedWhateverItsLabels(t *testing.T) {
	pieces := rapid.SampledFrom([]string{"\x00", "\x01", "\x1b", "\xff", "\ufffe", "<", "&", "]]>", `"`, "é", "a"})
	rapid.Check(t, func(t *rapid.T) {
		label := strings.Join(rapid.SliceOf(pieces).Draw(t, "label"), "")
		plot := Plot{XLabel: label, YLabel: label, Points: []Point{{Label: label, X: 1, Y: 1}}}
		var svg struct {
			Texts []string `xml:"text"`
		}
		if err := xml.Unmarshal([]byte(plot.SVG()), &svg); err != nil || len(svg.Texts) == 0 {
			t.Fatalf("%v in %s", err, plot.SVG())
		}
	})
}
