package prompt

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// turnMarkers are the added tokens of importTemplate's vocabulary, from id 1 on. The first is EOS.
var turnMarkers = []string{"[EOS]", "<open>", "<close>", "<part>", "<user>", "<assistant>", "\n"}

func importTemplate(t *testing.T, template string) *gguf.Metadata {
	t.Helper()
	type object = map[string]any
	var added []object
	for i, marker := range turnMarkers {
		added = append(added, object{"id": 1 + i, "content": marker, "special": marker != "\n"})
	}
	write := func(path string, content object) {
		data, err := json.Marshal(content)
		testenv.Must(t, err)
		testenv.Must(t, os.WriteFile(path, data, 0o600))
	}
	dir := t.TempDir()
	write(filepath.Join(dir, "tokenizer.json"), object{
		"added_tokens": added, "pre_tokenizer": object{"type": "ByteLevel"}, "model": object{"vocab": object{"s": 0}},
	})
	write(filepath.Join(dir, "tokenizer_config.json"), object{"eos_token": turnMarkers[0], "chat_template": template})
	meta := new(gguf.Metadata)
	testenv.Must(t, Import(dir, meta, tokenizer.ImportOptions{}))
	return meta
}

func TestTheMarkerThatEndsATurnStops(t *testing.T) {
	turns := func(each string) string { return "{% for m in messages %}" + each + "{% endfor %}" }
	for name, c := range map[string]struct{ template, marker string }{
		"closed":           {turns("<open>{{ m.role }}\n{{ m.content }}<close>\n"), "<close>"},
		"always opens":     {turns("<open>{{ m.role }}\n{{ m.content }}<close>\n") + "<open>assistant", "<close>"},
		"EOS after all":    {turns("<{{ m.role }}>{{ m.content }}<close>\n") + "{{ eos_token }}", "<close>"},
		"closed in parts":  {turns("<open>{{ m.content }}<part>\n<close>"), "<close>"},
		"part, then EOS":   {turns("<open>{{ m.content }}<part>{{ eos_token }}"), ""},
		"only opened":      {turns("<{{ m.role }}>\n{{ m.content }}"), "<user>"},
		"last has its own": {turns("<open>{{ m.content }}{{ eos_token if loop.last else '<part>' }}"), ""},
		"plain text":       {turns("{{ m.role }}: {{ m.content }}\n"), ""},
		"broken":           {"{% for", ""},
	} {
		t.Run(name, func(t *testing.T) {
			meta := importTemplate(t, c.template)
			// This is the key that llama.cpp reads.
			const key = "tokenizer.ggml.eot_token_id"
			if id, _ := meta.Int(key); id != 1+slices.Index(turnMarkers, c.marker) {
				t.Errorf("%s is %d, want that of %q", key, id, c.marker)
			}
			meta.Delete(key)
			meta.Delete("tokenizer.ggml.eos_token_ids")
			l, err := Load(meta)
			testenv.Must(t, err)
			for i, marker := range turnMarkers {
				if got := l.Tokenizer.IsStop(int32(1 + i)); got != (i == 0 || marker == c.marker) {
					t.Errorf("in a file without the key, whether %q stops is %v", marker, got)
				}
			}
		})
	}
}

// The first release stored this fingerprint in the importance matrices of that file.
func TestFingerprintOfAddedSpacesIsThatOfTheFirstRelease(t *testing.T) {
	file, err := gguf.Open("../tokenizer/testdata/added-spaces-version1.gguf")
	testenv.Must(t, err)
	defer func() { _ = file.Close() }()
	l, err := Load(file.Metadata())
	testenv.Must(t, err)
	if got := l.Fingerprint(); got != "sha256:42f7e4bb2b8d28ea818ee562439c20f1b8ba6ba9282cef8ffcd49bc9e7792983" {
		t.Errorf("the fingerprint is %s", got)
	}
}
