package hub

import (
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

var mirror = job.Hub{Endpoint: "http://mirror.example:8080/hf/"}

func TestEachWayToNameAModel(t *testing.T) {
	const site = "https://huggingface.co/"
	for text, want := range map[string]Ref{
		"gpt2":                {"gpt2", ""},
		"Qwen3-0.6B":          {"Qwen3-0.6B", ""},
		"_a/b_":               {"_a/b_", ""},
		"a/model.gguf":        {"a/model.gguf", ""},
		"a/b@refs/pr/1":       {"a/b@refs/pr/1", ""},
		"a/b:Q8_0@v1.0":       {"a/b@v1.0", "Q8_0"},
		"a/b@v1.0:Q8_0":       {"a/b@v1.0", "Q8_0"},
		"hf.co/a/b":           {"a/b", ""},
		"HF.co/a/b:Q8_0":      {"a/b", "Q8_0"},
		"hf.co/a/b@refs/pr/1": {"a/b@refs/pr/1", ""},
		"huggingface.co/a/b/": {"a/b", ""},

		site + "a/b?library=transformers#usage":            {"a/b", ""},
		site + "a/b?show_file_info=b-Q8_0.gguf":            {"a/b", "b-Q8_0.gguf"},
		site + "a/b/tree/main":                             {"a/b@main", ""},
		site + "a/b/tree/refs%2Fpr%2F1":                    {"a/b@refs/pr/1", ""},
		site + "a/b/tree/refs/pr/1/UD-Q4_K_XL":             {"a/b@refs/pr/1", "UD-Q4_K_XL"},
		site + "a/b/blob/v1/x/b%20@1.gguf":                 {"a/b@v1", "x/b @1.gguf"},
		site + "a/b/resolve/main/b.gguf?download=true":     {"a/b@main", "b.gguf"},
		"http://mirror.example:8080/hf/a/b/blob/v1/b.gguf": {"a/b@v1", "b.gguf"},

		"hf://a/b":                         {"a/b", ""},
		"hf://a/b/b.gguf":                  {"a/b", "b.gguf"},
		"hf://models/a/b@refs/pr/1/b.gguf": {"a/b@refs/pr/1", "b.gguf"},
	} {
		if got, err := ParseRef(text, mirror); err != nil || got != want {
			t.Errorf("%q is %+v, %v, want %+v", text, got, err, want)
		}
	}
}

func TestWhatNamesNoModelIsRefused(t *testing.T) {
	for _, text := range []string{
		"", ".", "..", "./a", "../a", "/a", "a/", "a/b/c", `a\b`, "C:/a", `C:\a`, "~/a", "a--b/c", "a/b..c", "a/b.git",
		"a/b@", "a/b@..", "a/b@../../x", "a/b@/x", "a/b@x y", "a/b\n", "é/b", "a/" + strings.Repeat("b", 97),
		"model.GGUF", "q8.ggu", "weights.pt",
	} {
		if _, err := ParseRef(text, mirror); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
	for text, want := range map[string]string{
		"hf.co/owner":                                "not the address of a model",
		"hf.co/datasets/a/b":                         "not the address of a model",
		"hf.co/a/b/discussions/1":                    "names no files",
		"hf.co/a/b/blob/main/model.fp16.safetensors": "name the whole model, as a/b@main",
		"hf.co/a/b/tree/%2E%2E":                      "no valid revision",
		"https://hf.co.example.org/a/b":              "is not the hub",
		"https://hf.co/a/b%zz":                       "malformed",
	} {
		_, err := ParseRef(text, mirror)
		testenv.WantError(t, err, want)
	}
}

func FuzzAnAddressGivesASoundID(f *testing.F) {
	f.Add("https://hf.co/a/b/blob/refs%2Fpr%2F1/c.gguf?x=y")
	f.Add("hf://models/a/b@c/Q4_0")
	f.Add("a/b:c@d")
	f.Fuzz(func(t *testing.T, text string) {
		ref, err := ParseRef(text, mirror)
		if err != nil {
			return
		}
		model, err := parseID(ref.ID)
		if err != nil || strings.ContainsAny(model.folder(), `/\`) || !storable(model.revision) {
			t.Errorf("%q gives %+v, %v", text, model, err)
		}
	})
}
