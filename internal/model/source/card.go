package source

import (
	"context"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// Origin is what a checkpoint's folder says of where it is from. Any field may be empty.
type Origin struct {
	// Repository and Revision are those of a hub id.
	Repository, Revision string
	// License is the model card's name for it, and LicenseText the file.
	License     string
	LicenseText []byte
}

var (
	frontMatter = regexp.MustCompile(`(?s)^\s*---[ \t]*[\r\n](.*?)[\r\n]---`)
	licenseLine = regexp.MustCompile(`(?i)[\r\n]license *:\s*(?:- *)?["']?([\w.+-]+)`)
	licenseFile = regexp.MustCompile(`(?i)^licen[cs]e(\.txt|\.md)?$`)
)

// OriginOf reads the model card and the licence beside a model.
func OriginOf(ctx context.Context, ref string, o Options) (origin Origin, err error) {
	f, _, err := locate(ctx, ref, o)
	if err != nil || f == nil {
		return origin, err
	}
	if f.repo != nil {
		origin.Repository, _, _ = strings.Cut(f.label, "@")
		origin.Revision = filepath.Base(f.dir)
	}
	isCard := func(name string) bool { return strings.EqualFold(name, "README.md") }
	wanted := func(name string) bool { return isCard(name) || licenseFile.MatchString(name) }
	if err := f.fetch(ctx, wanted); err != nil {
		return origin, err
	}
	read := func(wanted func(string) bool) []byte {
		i := slices.IndexFunc(f.names, wanted)
		if i < 0 {
			return nil
		}
		data, _ := pyjson.ReadBytes(f.path(f.names[i]), 1<<22) // one that cannot be read says nothing
		text, err := pyjson.Text(data)
		if err != nil {
			return data // a © from an old code page is no reason to lose the licence
		}
		return text
	}
	if match := licenseLine.FindSubmatch(frontMatter.Find(read(isCard))); match != nil {
		origin.License = strings.ToLower(string(match[1]))
	}
	origin.LicenseText = read(licenseFile.MatchString)
	return origin, nil
}
