package release

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/pyjson"
)

const (
	sumsName        = "SHA256SUMS"
	cardName        = "README.md"
	plotName        = "quality.svg"
	modelfileName   = "Modelfile"
	licenseFileName = "LICENSE"
)

// editable are the files that a user may make their own, once the folder holds a release.
var editable = []string{cardName, plotName, modelfileName, licenseFileName}

// holdings is what zq has written in the folder.
type holdings struct {
	// manifest is nil if the folder holds no release.
	manifest *manifest
	// own has the files that are still as zq wrote them, by name.
	own map[string]File
}

// findHoldings finds zq's own files in the folder, by their checksums.
func (r *run) findHoldings() (holdings, error) {
	path := filepath.Join(r.dir, manifestName)
	m, err := readManifest(path)
	if err != nil {
		return holdings{}, err
	}
	var written []File
	_ = pyjson.ReadFile(r.journalPath(), &written) // there is one only after a kill
	if m != nil {
		written = slices.Concat(written, m.Files, r.bookkeeping(m))
	}
	held := holdings{manifest: m, own: map[string]File{}}
	for _, file := range written {
		if r.checksums.matches(filepath.Join(r.dir, filepath.Base(file.Name)), file) {
			held.own[file.Name] = file
		}
	}
	return held, nil
}

// bookkeeping returns the manifest and SHA256SUMS as zq would have written them. The latter
// vouches for the former. Without it, the manifest has to be just as zq would spell it.
func (r *run) bookkeeping(m *manifest) []File {
	found, _ := r.checksums.of(filepath.Join(r.dir, manifestName)) // a failure matches no file
	sums := describeData(sumsName, m.sums(found))
	switch _, err := os.Lstat(filepath.Join(r.dir, sumsName)); {
	case r.checksums.matches(filepath.Join(r.dir, sumsName), sums):
		return []File{found, sums}
	case errors.Is(err, fs.ErrNotExist):
		data, _ := encodeJSON(m) // it has just been decoded
		return []File{describeData(manifestName, data)}
	}
	return nil
}

// isForeign reports whether the folder has something of that name which is not zq's own.
func (r *run) isForeign(held holdings, name string) bool {
	_, own := held.own[name]
	_, err := os.Lstat(filepath.Join(r.dir, name))
	return err == nil && !own
}

// checkNames sees that a release may write files of some names.
func (r *run) checkNames(ctx context.Context, held holdings, names []string) error {
	var planned []outputs.Output
	for _, name := range names {
		planned = append(planned, outputs.Output{Flag: "-o", Path: filepath.Join(r.Folder, name), Guarded: true})
		switch {
		case !r.isForeign(held, name):
		case held.manifest == nil:
			return fmt.Errorf("%s has a %s that no release of zq made: choose another folder, or move that away",
				r.Folder, name)
		case !slices.Contains(editable, name):
			return fmt.Errorf("%s has a %s that zq did not write, or that has changed since: "+
				"choose another folder, or move that away", r.Folder, name)
		}
	}
	return outputs.Distinct(ctx, planned...)
}

// checkFolder finds before the work what would stop the release after it.
func (r *run) checkFolder(ctx context.Context) error {
	held, err := r.findHoldings()
	if err != nil {
		return err
	}
	names := []string{sumsName, manifestName, cardName, plotName, modelfileName}
	if !r.NoCalibration {
		names = append(names, r.matrixName())
	}
	if r.towerName() != "" {
		names = append(names, r.towerName())
	}
	if len(r.origin.LicenseText) > 0 {
		names = append(names, licenseFileName)
	}
	for _, own := range r.recipes {
		names = slices.Concat(names, []string{r.stem(own.Recipe) + ".gguf"}, r.filesOfRecipe(r.dir, own.Recipe))
	}
	for name := range held.own {
		if !r.isInput(filepath.Join(r.dir, name)) {
			names = append(names, name)
		}
	}
	return r.checkNames(ctx, held, names)
}

// filesOfRecipe returns the names in a folder that a recipe's file or shards could have.
func (r *run) filesOfRecipe(folder string, own Recipe) (names []string) {
	pattern := regexp.MustCompile(`^` + regexp.QuoteMeta(r.stem(own)) + `(-\d{5}-of-\d{5})?\.gguf$`)
	entries, _ := os.ReadDir(folder) // it may not be there yet
	for _, entry := range entries {
		if pattern.MatchString(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}
