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

	"github.com/zenlm/zq/internal/base/pyjson"
)

// kind is a format of weights, with the names that transformers gives its files.
type kind struct {
	stem       string
	extensions []string // the first is that of the usual names
}

// Where a folder has both, safetensors count.
var kinds = []kind{{"model", []string{".safetensors"}}, {"pytorch_model", []string{".bin", ".pt", ".pth", ".ckpt"}}}

const diffusersIndex = "diffusion_pytorch_model.safetensors.index.json"

func (k kind) single() string { return k.stem + k.extensions[0] }

func (k kind) index() string { return k.single() + ".index.json" }

func (k kind) holds(name string) bool {
	return slices.Contains(k.extensions, strings.ToLower(path.Ext(name)))
}

// IsPickle reports whether a name is that of a file from torch.save.
func IsPickle(name string) bool { return kinds[1].holds(name) }

// IndexOf returns the file among names that says which shard holds each tensor, or "".
func IndexOf(names []string) string {
	if slices.Contains(names, diffusersIndex) {
		return diffusersIndex
	}
	for _, k := range kinds {
		if slices.Contains(names, k.index()) {
			return k.index()
		}
		if len(k.candidates(names)) > 0 {
			break
		}
	}
	return ""
}

// HasWeights reports whether any of names could be a file of weights.
func HasWeights(names []string) bool {
	return slices.ContainsFunc(kinds, func(k kind) bool { return len(k.candidates(names)) > 0 })
}

// Layout says which files of a folder hold the weights.
type Layout struct {
	// Files are slash-separated names within the folder, sorted.
	Files []string
	// Index is the file that named them, or "".
	Index string

	dir   string
	index map[string]string // from tensor to file; nil without an index
}

// Single returns the layout of one file in dir.
func Single(dir, name string) *Layout { return &Layout{dir: dir, Files: []string{name}} }

// notWeights matches what Trainer, Accelerate and DeepSpeed leave beside them.
var notWeights = regexp.MustCompile(`/|^\.|optim_states|^(adapter|training_args|trainer_state|optimizer|scheduler|` +
	`lr_scheduler|scaler|rng_state|random_states|sampler|dl_state_dict|custom_checkpoint)`)

func (k kind) candidates(names []string) []string {
	return slices.DeleteFunc(slices.Sorted(slices.Values(names)), func(name string) bool {
		return !k.holds(name) || notWeights.MatchString(name)
	})
}

// Locate picks the weight files among names, the files of the checkpoint in
// dir. Only the index has to be on disk yet. If there is one, it rules.
func Locate(dir string, names []string) (*Layout, error) {
	if index := IndexOf(names); index != "" {
		return readIndex(dir, index)
	}
	for _, k := range kinds {
		files := k.candidates(names)
		if slices.Contains(files, k.single()) {
			return Single(dir, k.single()), nil
		}
		switch shards, err := k.numberedShards(dir, files); {
		case err != nil:
			return nil, err
		case shards != nil:
			return &Layout{dir: dir, Files: shards}, nil
		case len(files) == 1:
			return Single(dir, files[0]), nil
		case len(files) > 1:
			return nil, fmt.Errorf("%s has %d %s files and no %s to say which hold the model: restore the index",
				dir, len(files), path.Ext(files[0])[1:], k.index())
		}
	}
	return nil, noWeights(dir, names)
}

// noWeights explains a folder without any, whose trainer may have left them in pieces.
func noWeights(dir string, names []string) error {
	for _, name := range names {
		switch {
		case strings.HasSuffix(name, "_model_states.pt"):
			return fmt.Errorf("%s has its weights only as DeepSpeed's shards: join them with zero_to_fp32.py", dir)
		case path.Ext(name) == ".distcp":
			return fmt.Errorf(`%s has its weights only as FSDP's shards: join them with "accelerate merge-weights"`,
				dir)
		}
	}
	return fmt.Errorf("%s has no weights: it needs %s or %s, or shards and their index",
		dir, kinds[0].single(), kinds[1].single())
}

// numberedShards returns the set of shards among files, which must be complete,
// or nil if there is none.
func (k kind) numberedShards(dir string, files []string) ([]string, error) {
	shardName := regexp.MustCompile(`^` + k.stem + `-\d{5}-of-(\d{5})\` + k.extensions[0] + `$`)
	shards := slices.DeleteFunc(slices.Clone(files), func(name string) bool { return !shardName.MatchString(name) })
	if len(shards) == 0 {
		return nil, nil
	}
	total := shardName.FindStringSubmatch(shards[0])[1]
	for i := 0; i < len(shards) || fmt.Sprintf("%05d", i) < total; i++ {
		want := fmt.Sprintf("%s-%05d-of-%s%s", k.stem, i+1, total, k.extensions[0])
		if i >= len(shards) || shards[i] != want {
			return nil, fmt.Errorf("%s has no %s, and its shards are not one whole set (%s is expected): "+
				"download the model again", dir, k.index(), want)
		}
	}
	return shards, nil
}

func readIndex(dir, name string) (*Layout, error) {
	indexPath := filepath.Join(dir, name)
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
		if name == "." || !filepath.IsLocal(name) || strings.ContainsAny(name, `\:`) ||
			strings.ContainsFunc(name, unicode.IsControl) {
			return nil, fmt.Errorf("%s names %.120q, which is not a file inside the model's folder: correct the index",
				indexPath, name)
		}
	}
	return &Layout{dir: dir, Files: files, Index: name, index: index.Files}, nil
}
