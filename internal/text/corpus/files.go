package corpus

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Limits on a folder. The depth also ends a loop of links.
const (
	maxFolderDepth   = 16
	maxFolderEntries = 1 << 20
)

// dataExtensions mark the files of a folder that are read. Some are formats that zq refuses,
// so that such a file is an error and not a gap in the data.
var dataExtensions = []string{
	"", ".txt", ".text", ".raw", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet",
	".arrow", ".xz", ".zip", ".tar", ".tgz",
}

// descriptions are the names, less the extension, of the files that describe a data set.
var descriptions = []string{
	"readme", "license", "licence", "notice", "dataset_info", "dataset_infos", "dataset_dict", "state",
}

// Check says at once whether a path could be a text, so that a mistyped name does
// not cost a download. "" stands for a built-in text.
func Check(path string) error {
	if path == "" {
		return nil
	}
	_, err := Files(path)
	return err
}

// Files returns the files that a path stands for: the path itself, or the data files in a
// folder and below it, in the order in which they are read.
func Files(path string) ([]string, error) {
	found, err := list(path)
	return found.data, err
}

// listing is what a path stands for.
type listing struct {
	data []string
	// others are the files of a folder that are left out because of their extension.
	others  []string
	entries int
}

func list(path string) (listing, error) {
	info, err := os.Stat(path)
	if err != nil {
		return listing{}, fmt.Errorf("cannot read the text: %w: check the path", err)
	}
	if !info.IsDir() {
		return listing{data: []string{path}}, nil
	}
	var found listing
	if err := found.add(path, 0); err != nil {
		return listing{}, fmt.Errorf("cannot read the folder %s: %w", path, err)
	}
	if len(found.data) == 0 {
		return listing{}, fmt.Errorf("%s is a folder with no data file, such as .txt, .jsonl or .parquet: "+
			"name another folder, or one file", path)
	}
	return found, nil
}

// add follows links, since a snapshot in the hub's cache is made of them.
func (l *listing) add(folder string, depth int) error {
	if depth > maxFolderDepth {
		return fmt.Errorf("it has folders more than %d deep, or a loop of links", maxFolderDepth)
	}
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	l.entries += len(entries)
	if l.entries > maxFolderEntries {
		return fmt.Errorf("it has more than %d entries", maxFolderEntries)
	}
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, ".") || name == "__MACOSX" {
			continue
		}
		path := filepath.Join(folder, name)
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		stem, extension := splitName(name)
		switch {
		case info.IsDir():
			if err := l.add(path, depth+1); err != nil {
				return err
			}
		case slices.Contains(descriptions, stem) && slices.Contains([]string{"", ".md", ".txt", ".json"}, extension):
		case strings.HasPrefix(name, "_") && extension == "": // Spark's _SUCCESS and _metadata
		case info.Mode().IsRegular() && slices.Contains(dataExtensions, extension):
			l.data = append(l.data, path)
		default:
			l.others = append(l.others, path)
		}
	}
	return nil
}

// splitName returns the parts of a file's name in lower case, without the extension of a compressor.
func splitName(path string) (stem, extension string) {
	name := strings.ToLower(filepath.Base(path))
	for _, compressed := range []string{".gz", ".zst", ".zstd", ".bz2"} {
		name = strings.TrimSuffix(name, compressed)
	}
	extension = filepath.Ext(name)
	return strings.TrimSuffix(name, extension), extension
}
