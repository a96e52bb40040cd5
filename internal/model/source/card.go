package source

import (
	"bytes"
	"context"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/authorship"
	"github.com/zenlm/zq/job"
)

// Origin is what a checkpoint's folder says of where it is from. Any field may be empty.
type Origin struct {
	// Repository and Revision are those of a hub id.
	Repository, Revision string
	// LicenseText is the file of that name.
	LicenseText []byte
}

var licenseFile = regexp.MustCompile(`(?i)^licen[cs]e(\.txt|\.md)?$`)

func isCard(name string) bool { return strings.EqualFold(name, "README.md") }

// OriginOf reads the licence beside a model.
func OriginOf(ctx context.Context, ref string, o Options) (origin Origin, err error) {
	f, _, err := locate(ctx, ref, o)
	if err != nil || f == nil {
		return origin, err
	}
	if f.repo != nil {
		origin.Repository, _, _ = strings.Cut(f.label, "@")
		origin.Revision = filepath.Base(f.dir)
	}
	if err := f.fetch(ctx, licenseFile.MatchString); err != nil {
		return origin, err
	}
	if i := slices.IndexFunc(f.names, licenseFile.MatchString); i >= 0 {
		origin.LicenseText, _ = readProse(f.path(f.names[i])) // one that cannot be read says nothing
	}
	return origin, nil
}

// readCard reads the model card. The model works without it, so a fault is only a warning.
func (f *folder) readCard(ctx context.Context, progress job.Progress) (card authorship.Card, err error) {
	i := slices.IndexFunc(f.names, isCard)
	if i < 0 {
		return card, nil
	}
	var text []byte
	if f.repo != nil {
		err = f.repo.Fetch(ctx, f.names[i])
	}
	if err == nil {
		text, err = readProse(f.path(f.names[i]))
	}
	if err == nil {
		card, err = authorship.ParseCard(string(text))
	}
	if err != nil && ctx.Err() == nil {
		progress.Warnf("%s of %s is not read, so the model's keys lack its licence, tags and base model: %v",
			f.names[i], f.label, err)
	}
	return card, ctx.Err()
}

func readProse(path string) ([]byte, error) {
	data, err := pyjson.ReadBytes(path, 1<<22)
	if err != nil {
		return nil, err
	}
	if text, err := pyjson.Text(data); err == nil {
		return text, nil
	}
	return bytes.TrimPrefix(data, []byte("\ufeff")), nil // a © from an old code page is no reason to lose the licence
}
