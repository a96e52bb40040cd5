package authorship

import (
	"fmt"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func keysOf(m Model) string {
	var meta gguf.Metadata
	m.WriteKeys(&meta)
	var lines []string
	for _, key := range meta.Keys() {
		value, _ := meta.Get(key)
		lines = append(lines, fmt.Sprintf("%s=%v", strings.TrimPrefix(key, "general."), value))
	}
	return strings.Join(lines, "; ")
}

// conformance/test_release.py compares many more names with the gguf package.
func TestTheSizeLabelComesFromTheNameOrElseTheWeights(t *testing.T) {
	for want, m := range map[string]Model{
		"finetune=Thinking; basename=Qwen3; size_label=30B-A3B": {Name: "Qwen3-30B-A3B-Thinking", Parameters: 305e8},
		"finetune=128k; basename=Phi-3; size_label=mini":        {Name: "Phi-3-mini-128k", Parameters: 38e8},
		"size_label=31B-A3.3B":                                  {Name: "out", Parameters: 306e8, Active: 33e8},
		"size_label=135M":                                       {Name: "out", Parameters: 134515008},
		"size_label=10B":                                        {Name: "x", TrainedAs: "/a/b-9B", Parameters: 97e8},
	} {
		if m.Active == 0 {
			m.Active = m.Parameters
		}
		if got := keysOf(m); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestACardsValuesStayAsWritten(t *testing.T) {
	card, err := ParseCard("---\r\nlicense: other\r\nlicense_name: &n acme\r\nversion: 1.10\r\n" +
		"language:\r\n\t- no\r\ntags: [*n]\r\npipeline_tag: text-generation\r\n" +
		"base_model: /home/me/secret/base\r\n---\r\n# Title\r\n---\r\n")
	testenv.Must(t, err)
	const want = "version=1.10; size_label=2.0K; license=other; license.name=acme; base_model.count=1; " +
		"base_model.0.name=Base; tags=[acme text-generation]; languages=[no]"
	if got := keysOf(Model{Card: card, Parameters: 2000, Active: 2000}); got != want || card.Body != "# Title\n---\n" {
		t.Errorf("got %s and %q", got, card.Body)
	}
	_, err = ParseCard("---\nlicense: mit\ntags: [a\n---\n")
	testenv.WantError(t, err, "front matter", "line")
}

func FuzzCard(f *testing.F) {
	f.Add("---\nbase_model: [a/b-7B, {name: c}]\nx: &x [*x]\ntags: *x\n---\n", "a/-b--7b1-v2")
	f.Fuzz(func(_ *testing.T, text, name string) {
		card, _ := ParseCard(text)
		keysOf(Model{Card: card, Name: name, TrainedAs: name, Parameters: 7e9})
	})
}
