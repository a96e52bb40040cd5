package report

import (
	"maps"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/modelfile/inspect"
)

func measured(model string, megabytes int64, kld float64) eval.Row {
	return eval.Row{Model: model, Base: "base", Text: "a.txt", Bytes: 1, FileBytes: megabytes * 1e6, KLDMean: &kld}
}

func TestTheFileToShipIsTheSmallestGoodOne(t *testing.T) {
	ladder := []eval.Row{
		measured("Q8", 800, 0.001), measured("Q5", 500, 0.02), measured("Q3", 300, 0.2),
		measured("Q1", 100, 1.5), measured("rival", 50, 0.01),
	}
	fails := func(model string) eval.Finding { return eval.Finding{Model: model, Name: "n", Problem: "p"} }
	embedder := func(model string, bytes int64, cosine float64) eval.Row {
		return eval.Row{Model: model, Bytes: bytes, Pooled: eval.Pooled{CosineMean: &cosine}}
	}
	for _, c := range []struct {
		result eval.Result
		gated  bool
		want   string
	}{
		{eval.Result{Results: ladder}, false, "Ship Q5: 500.0 MB, with a mean KLD of 0.0200"},
		{eval.Result{Results: ladder}, true, "Ship Q3"},
		{eval.Result{Results: ladder, Gates: []eval.Finding{fails("Q5")}}, false, "Ship Q8"},
		{eval.Result{Results: ladder, Checks: []eval.Finding{fails("Q5")}}, false, "Ship Q8"},
		{eval.Result{Results: append(ladder[:2:2], measured("Q5", 500, 0.3))}, false, "Ship Q8"}, // on a second text
		{eval.Result{Results: ladder[2:]}, false, "0.2000. It loses least"},
		{eval.Result{Results: ladder[3:]}, false, "Ship none"},
		{eval.Result{Results: []eval.Row{embedder("a", 1, 0.98), embedder("b", 2, 0.995)}}, false, "Ship b"},
	} {
		if got := Advise(c.result, []string{"rival"}, c.gated).String(); !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
	if got := Advise(eval.Result{Results: []eval.Row{{Model: "a", PPL: 5}}}, nil, false); got != (Advice{}) {
		t.Errorf("without a base the advice is %+v", got)
	}
}

func TestFilesOfOneNameGetLabelsOfTheirOwn(t *testing.T) {
	want := map[string]string{
		"x/old/q.gguf": "old/q", "x/new/q.gguf": "x/new/q", "y/new/q.gguf": "y/new/q", "x/r.gguf": "r",
		"s": "s", "s.gguf": "s.gguf",
	}
	var paths []string
	for path := range want {
		paths = append(paths, path)
	}
	if got := Labels(paths); !maps.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestTheWorstLayersAreThoseThatBringMostError(t *testing.T) {
	row := measured("q", 1, 0.1)
	row.Detail = &eval.Detail{Layers: []eval.Layer{
		{Name: "embedding", Total: 0.03}, {Name: "blk.0", Attention: 0.01, FeedForward: 0.01, Total: 0.04},
		{Name: "blk.1", FeedForward: 0.05, Total: 0.06}, {Name: "blk.2", Attention: 0.02, Total: 0.09},
	}}
	text := Eval(eval.Result{Results: []eval.Row{row, measured("r", 2, 0)}})
	if !strings.Contains(text, "blk.1 (worst)") || !strings.Contains(text, "embedding (2nd worst)") ||
		strings.Contains(text, "3rd") {
		t.Errorf("the report is %s", text)
	}
}

func TestAllMapsOfAPageHaveOneScale(t *testing.T) {
	with := func(model string, change float64) Comparison {
		tensor := inspect.TensorDifference{Name: "blk.0.ffn_up.weight", Error: &change}
		tensor.B = &inspect.Tensor{Shape: []int{2, 2}}
		return Comparison{model, inspect.Difference{Tensors: []inspect.TensorDifference{tensor}}}
	}
	sections := TensorMaps([]Comparison{with("fine", 0.01), {}, with("coarse", 0.08)})
	fine, coarse := sections[0].Map, sections[1].Map
	if fine.Rows[0].Cells[0].Heat != 0.125 || coarse.Rows[0].Cells[0].Heat != 1 || fine.Hottest != "8.0%" {
		t.Errorf("the maps are %+v and %+v", fine, coarse)
	}
}
