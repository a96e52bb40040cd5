package hub

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/job"
)

// ExpandHome reads a leading ~/ as a shell does.
func ExpandHome(path string) string {
	user, _ := os.UserHomeDir() // without one, it is the current folder
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		return filepath.Join(user, rest)
	}
	return path
}

// FromEnvironment reads the variables of Hugging Face's own tools, with their defaults.
func FromEnvironment(getenv func(string) string) job.Hub {
	path := func(name string) string { return ExpandHome(getenv(name)) }
	home := cmp.Or(path("HF_HOME"), filepath.Join(cmp.Or(path("XDG_CACHE_HOME"), ExpandHome("~/.cache")), "huggingface"))
	token := cmp.Or(getenv("HF_TOKEN"), getenv("HUGGING_FACE_HUB_TOKEN"))
	if token == "" {
		saved, _ := os.ReadFile(cmp.Or(path("HF_TOKEN_PATH"), filepath.Join(home, "token"))) // most users have none
		token = strings.TrimPrefix(string(saved), "\ufeff")
	}
	return job.Hub{
		Endpoint: getenv("HF_ENDPOINT"),
		CacheDir: cmp.Or(path("HF_HUB_CACHE"), path("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub")),
		Token:    strings.TrimSpace(token),
		Offline:  slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(getenv("HF_HUB_OFFLINE"))),
	}
}
