package source

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

func folderWith(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		testenv.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func TestLicenceIsFoundHoweverTheCardWasSaved(t *testing.T) {
	const card, licence = "---\nlicense: mit\ntags:\n- text\n---\n# A model\n", "Copyright \xa9 2026\n"
	for _, saved := range []string{
		card, "\ufeff" + card, "\n" + card, card + "caf\xe9\n",
		strings.ReplaceAll(card, "\n", "\r\n"), strings.ReplaceAll(card, "\n", "\r"),
		strings.ReplaceAll(card, "\n", " \n"),
	} {
		dir := folderWith(t, map[string]string{"README.md": saved, "LICENSE": licence, "config.json": "{}"})
		origin, err := OriginOf(t.Context(), dir, Options{})
		testenv.Must(t, err)
		f, err := listFolder(dir)
		testenv.Must(t, err)
		read, err := f.readCard(t.Context(), nil)
		if err != nil || read.Text("license") != "mit" || string(origin.LicenseText) != licence {
			t.Errorf("%q gives %q and %q, %v", saved, read.Text("license"), origin.LicenseText, err)
		}
	}
}

func TestSamplingSettingThatIsNoNumberIsNamed(t *testing.T) {
	f, err := listFolder(folderWith(t, map[string]string{
		generationName: `{"temperature": "0.6", "top_p": NaN, "top_k": -1, "min_p": null}`,
	}))
	testenv.Must(t, err)
	var warnings []string
	testenv.Must(t, readSampling(f, new(gguf.Metadata), func(e job.Event) { warnings = append(warnings, e.Message) }))
	if len(warnings) != 2 || !strings.Contains(warnings[0], `top_p is "NaN"`) ||
		!strings.Contains(warnings[1], `temperature is "0.6"`) {
		t.Errorf("the warnings are %q", warnings)
	}
}
