package source

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// embedderWith writes a BERT of 64 positions, and adds the given members to its JSON files.
func embedderWith(t *testing.T, members map[string]string) string {
	t.Helper()
	dir := testmodel.Write(t, testmodel.Options{Architecture: "bert", Context: 64, Layers: 1})
	modules := `[{"type": "sentence_transformers.models.Transformer", "path": ""}]`
	testenv.Must(t, os.WriteFile(filepath.Join(dir, modulesName), []byte(modules), 0o644))
	for name, added := range members {
		text := "{" + added + "}"
		if old, err := os.ReadFile(filepath.Join(dir, name)); err == nil {
			text = strings.Replace(string(old), "{", "{"+added+",", 1)
		}
		testenv.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return dir
}

func TestLengthRulesAreFoundAsSentenceTransformersFindsThem(t *testing.T) {
	const sentence, settings = "sentence_bert_config.json", "tokenizer_config.json"
	type files = map[string]string
	for _, c := range []struct {
		files files
		want  arch.LengthRules
	}{
		{nil, arch.LengthRules{}},
		{files{settings: `"model_max_length": 1000000000000000019884624838656`}, arch.LengthRules{}},
		{files{settings: `"model_max_length": 20`, sentence: `"max_seq_length": null`},
			arch.LengthRules{MaxLength: 20}},
		{files{settings: `"model_max_length": 20`, sentence: `"max_seq_length": 30`}, arch.LengthRules{MaxLength: 30}},
		{files{"sentence_roberta_config.json": `"max_seq_length": 30`}, arch.LengthRules{MaxLength: 30}},
		{files{sentence: `"max_seq_length": 512`}, arch.LengthRules{}},
		{
			files{sentence: `"max_seq_length": 30, "tokenizer_args": {"model_max_length": 10}`},
			arch.LengthRules{MaxLength: 10},
		},
		{
			files{sentence: `"processing_kwargs": {"text": {"max_length": 9, "truncation": "only_second"}}`},
			arch.LengthRules{MaxLength: 9, Strategy: arch.CutOnlySecond},
		},
		{files{settings: `"truncation_side": "left"`}, arch.LengthRules{Side: arch.CutLeft}},
		{
			files{"tokenizer.json": `"truncation": {"direction": "Left", "max_length": 8}`},
			arch.LengthRules{Side: arch.CutLeft},
		},
	} {
		got, err := arch.ReadLengthRules(open(t, embedderWith(t, c.files), Options{}).Meta)
		if err != nil || got != c.want {
			t.Errorf("%v gives %+v, %v, want %+v", c.files, got, err, c.want)
		}
	}
	_, err := Open(t.Context(), embedderWith(t, files{sentence: `"max_seq_length": -1`}), Options{})
	testenv.WantError(t, err, "max_seq_length", "above 0")
}
