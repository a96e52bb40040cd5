package hub

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
)

// DefaultTag selects what no tag would. Ollama's clients add it to a name that has none.
const DefaultTag = "latest"

// usualTag is the file to take from a repository of several, if none is named.
const usualTag = "Q4_K_M"

var (
	ggufSuffix = regexp.MustCompile(`(?i)(-\d{5}-of-\d{5})?\.gguf$`)
	notAModel  = regexp.MustCompile(`(?i)mmproj|(^|[-._])imatrix\.gguf$`)
	typeEnding = regexp.MustCompile(`(?i)(^|[-._/])((UD-)?([IT]?Q\d\w*|MXFP4\w*|MOE_IQ2|B?F16|FP?32|FP16))$`)
)

// ggufModels groups the files of each model by their name without shard number and extension.
func ggufModels(files []string) map[string][]string {
	models := map[string][]string{}
	for _, name := range slices.Sorted(slices.Values(files)) {
		if ggufSuffix.MatchString(name) && !notAModel.MatchString(path.Base(name)) {
			stem := ggufSuffix.ReplaceAllString(name, "")
			models[stem] = append(models[stem], name)
		}
	}
	return models
}

// typeOf returns the type that a model's file or folder is named for, or "".
func typeOf(stem string) string {
	for _, name := range []string{stem, path.Dir(stem)} {
		if match := typeEnding.FindStringSubmatch(name); match != nil {
			return match[2]
		}
	}
	return ""
}

// Tags returns, for each GGUF model among files, a tag that selects it.
func Tags(files []string) (tags []string) {
	stems, counts := slices.Sorted(maps.Keys(ggufModels(files))), map[string]int{"": 2}
	for _, stem := range stems {
		counts[strings.ToUpper(typeOf(stem))]++
	}
	for _, stem := range stems {
		if counts[strings.ToUpper(typeOf(stem))] == 1 {
			stem = typeOf(stem)
		}
		tags = append(tags, stem)
	}
	return tags
}

// SelectGGUF returns the shards, in order, of the model that a tag names among the files
// of the repository id: by its type, or by its file's name.
func SelectGGUF(id string, files []string, tag string) ([]string, error) {
	models := ggufModels(files)
	if len(models) == 0 {
		return nil, fmt.Errorf("%s has no GGUF model, so it has no :%.80s: leave that out", id, tag)
	}
	if tag == DefaultTag {
		tag = ""
	}
	wanted := ggufSuffix.ReplaceAllString(cmp.Or(tag, usualTag), "")
	for _, name := range []func(stem string) string{
		func(stem string) string { return stem }, typeOf, path.Base,
		func(stem string) string { return strings.TrimPrefix(typeOf(stem), "UD-") },
	} {
		stems := slices.DeleteFunc(slices.Collect(maps.Keys(models)), func(stem string) bool {
			return !strings.EqualFold(name(stem), wanted) && (tag != "" || len(models) > 1)
		})
		if len(stems) == 1 {
			return models[stems[0]], nil
		}
	}
	return nil, fmt.Errorf("%s does not have exactly one GGUF model for :%.80s: put after the colon one of %.2000s",
		id, wanted, strings.Join(Tags(files), ", "))
}
