package checkpoint

import (
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/zenlm/zq/internal/pyjson"
)

// IndexName is the file that says which shard holds each tensor.
const IndexName = "model.safetensors.index.json"

const singleName = "model.safetensors"

// Layout says which files of a folder hold the weights.
type Layout struct {
	// Files are slash-separated names within the folder, sorted.
	Files []string

	dir   string
	index map[string]string // from tensor to file; nil without an index
}

// Locate picks the weight files among names, the files of the checkpoint in
// dir. Only the index has to be on disk yet. If there is one, it rules.
func Locate(dir string, names []string) (*Layout, error) {
	if slices.Contains(names, IndexName) {
		return readIndex(dir)
	}
	if slices.Contains(names, singleName) {
		return &Layout{dir: dir, Files: []string{singleName}}, nil
	}
	var files, pickles []string
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.Contains(name, "/") || strings.HasPrefix(name, ".") || strings.HasPrefix(name, "adapter_") {
			continue
		}
		switch strings.ToLower(path.Ext(name)) {
		case ".safetensors":
			files = append(files, name)
		case ".bin", ".pt", ".pth", ".ckpt":
			if name != "training_args.bin" {
				pickles = append(pickles, name)
			}
		}
	}
	shards, err := numberedShards(dir, files)
	switch {
	case err != nil:
		return nil, err
	case shards != nil:
		return &Layout{dir: dir, Files: shards}, nil
	case len(files) == 1:
		return &Layout{dir: dir, Files: files}, nil
	case len(files) > 1:
		return nil, fmt.Errorf("%s has %d safetensors files and no %s to say which hold the model: restore the index", dir, len(files), IndexName)
	case len(pickles) > 0:
		return nil, fmt.Errorf("%s has its weights only as a pickle (%q), which zq does not read: save the model as safetensors, with save_pretrained in transformers", dir, pickles[0])
	}
	return nil, fmt.Errorf("%s has no weights: it needs %s, or shards and their %s", dir, singleName, IndexName)
}

var shardName = regexp.MustCompile(`^model-\d{5}-of-(\d{5})\.safetensors$`)

// numberedShards returns the set of shards among files, which must be complete,
// or nil if there is none.
func numberedShards(dir string, files []string) ([]string, error) {
	shards := slices.DeleteFunc(slices.Clone(files), func(name string) bool { return !shardName.MatchString(name) })
	if len(shards) == 0 {
		return nil, nil
	}
	total := shardName.FindStringSubmatch(shards[0])[1]
	for i := 0; i < len(shards) || fmt.Sprintf("%05d", i) < total; i++ {
		if want := fmt.Sprintf("model-%05d-of-%s.safetensors", i+1, total); i >= len(shards) || shards[i] != want {
			return nil, fmt.Errorf("%s has no %s, and its shards are not one whole set (%s is expected): download the model again", dir, IndexName, want)
		}
	}
	return shards, nil
}

func readIndex(dir string) (*Layout, error) {
	indexPath := filepath.Join(dir, IndexName)
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if err := pyjson.ReadFile(indexPath, &index); err != nil {
		return nil, err
	}
	if len(index.Files) == 0 {
		return nil, fmt.Errorf("%s lists no tensors in weight_map: download it again", indexPath)
	}
	for tensor, name := range index.Files {
		index.Files[tensor] = path.Clean(name)
	}
	files := slices.Compact(slices.Sorted(maps.Values(index.Files)))
	for _, name := range files {
		// Windows' separators are refused everywhere, so that a folder means the same on all systems.
		if name == "." || !filepath.IsLocal(name) || strings.ContainsAny(name, `\:`) || strings.ContainsFunc(name, unicode.IsControl) {
			return nil, fmt.Errorf("%s names %.120q, which is not a file inside the model's folder: correct the index", indexPath, name)
		}
	}
	return &Layout{dir: dir, Files: files, index: index.Files}, nil
}
