package hub

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/job"
)

// ExpandHome reads a leading ~ as a shell does.
func ExpandHome(path string) string {
	user, _ := os.UserHomeDir() // without one, it is the current folder
	if rest, ok := strings.CutPrefix(path+"/", "~/"); ok {
		return filepath.Join(user, rest)
	}
	return path
}

// FromEnvironment reads the variables of Hugging Face's own tools, with their defaults.
func FromEnvironment(getenv func(string) string) job.Hub {
	env := environment(getenv)
	userCache := cmp.Or(env.path("XDG_CACHE_HOME"), ExpandHome("~/.cache"))
	home := cmp.Or(env.path("HF_HOME"), filepath.Join(userCache, "huggingface"))
	settings := job.Hub{
		Endpoint:      getenv("HF_ENDPOINT"),
		CacheDir:      cmp.Or(env.path("HF_HUB_CACHE"), env.path("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub")),
		Offline:       isTrue(cmp.Or(getenv("HF_HUB_OFFLINE"), getenv("TRANSFORMERS_OFFLINE"))),
		Anonymous:     isTrue(getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
		NoSymlinks:    isTrue(getenv("HF_HUB_DISABLE_SYMLINKS")),
		NoSharedBlobs: isTrue(getenv("HF_HUB_DISABLE_SHARED_BLOBS")),
		StallTimeout:  env.seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
		CheckTimeout:  env.seconds("HF_HUB_ETAG_TIMEOUT"),
	}
	if settings.Anonymous {
		return settings
	}
	settings.Token = strings.TrimSpace(cmp.Or(getenv("HF_TOKEN"), getenv("HUGGING_FACE_HUB_TOKEN")))
	if settings.Token == "" {
		saved := login{tokenPath: cmp.Or(env.path("HF_TOKEN_PATH"), filepath.Join(home, "token"))}
		settings.Token = saved.token()
		if _, section := saved.read(); section != nil {
			settings.LoginFile = saved.tokenPath
		}
	}
	return settings
}

type environment func(name string) string

var variablePattern = regexp.MustCompile(`\$(\w+|\{\w+\})`)

// path expands ~ and the variables that are set, as huggingface_hub does: an .env file or a manifest
// has no shell to do so.
func (getenv environment) path(name string) string {
	return variablePattern.ReplaceAllStringFunc(ExpandHome(getenv(name)), func(variable string) string {
		return cmp.Or(getenv(strings.Trim(variable, "${}")), variable)
	})
}

// seconds is 0, which means the default, unless the variable holds a whole number.
func (getenv environment) seconds(name string) time.Duration {
	return parseSeconds(strings.TrimSpace(getenv(name)))
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(value))
}
