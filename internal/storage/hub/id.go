package hub

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"unicode"
)

const (
	maxPartLength     = 96 // of an owner or a model name; the hub's own limit
	maxRevisionLength = 255
	maxFileNameLength = 1024
)

var (
	partPattern      = regexp.MustCompile(`^\w([\w.-]*\w)?$`)
	extensionPattern = regexp.MustCompile(`\.[A-Za-z][^/]*$`)
	sha1Pattern      = regexp.MustCompile(`^[0-9a-f]{40}$`)
	sha256Pattern    = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// id is a model on a hub, at a branch, tag or commit.
type id struct {
	name     string // OWNER/NAME, or a bare NAME
	revision string
}

// LooksLikeFile reports whether a name has an extension. A dot before a digit, as in Qwen2.5-7B, starts none.
func LooksLikeFile(name string) bool { return extensionPattern.MatchString(name) }

func parseID(ref string) (id, error) {
	name, revision, pinned := strings.Cut(ref, "@")
	if !pinned {
		revision = "main"
	}
	if !validName(name) {
		return id{}, fmt.Errorf("%q is not a hub id: write OWNER/NAME or OWNER/NAME@REVISION", ref)
	}
	if len(revision) > maxRevisionLength || !storable(revision) || strings.ContainsAny(revision, " ~^?*[") {
		return id{}, fmt.Errorf("%q has no valid revision: put a branch, a tag or a commit after the @", ref)
	}
	if lower := strings.ToLower(revision); sha1Pattern.MatchString(lower) {
		revision = lower
	}
	return id{name, revision}, nil
}

func validName(name string) bool {
	parts := strings.Split(name, "/")
	// "--" separates the parts in the name of a cache folder.
	if len(parts) > 2 || strings.Contains(name, "--") || strings.Contains(name, "..") {
		return false
	}
	for _, part := range parts {
		if len(part) > maxPartLength || !partPattern.MatchString(part) {
			return false
		}
	}
	// The few models without an owner, such as gpt2, have no extension: q8.ggu is a mistyped file.
	if len(parts) == 1 {
		return !LooksLikeFile(name)
	}
	return !strings.EqualFold(filepath.Ext(name), ".git")
}

// storable reports whether a slash-separated name stays inside the folder that it
// is joined to, and can be a file name on this system.
func storable(name string) bool {
	return name != "." && len(name) <= maxFileNameLength && fs.ValidPath(name) && filepath.IsLocal(name) &&
		!strings.ContainsFunc(name, func(r rune) bool { return r == '\\' || unicode.IsControl(r) })
}

func (i id) pinned() bool { return sha1Pattern.MatchString(i.revision) }

func (i id) folder() string { return "models--" + strings.ReplaceAll(i.name, "/", "--") }

func (i id) String() string {
	if i.revision == "main" {
		return i.name
	}
	return i.name + "@" + i.revision
}
