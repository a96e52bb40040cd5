// Package mmproj writes a model's vision tower as the file that llama.cpp loads beside it.
package mmproj

import (
	"context"
	"path/filepath"
	"strings"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/job"
)

// Beside returns the path of the tower's file for a model's.
func Beside(path string) string {
	return filepath.Join(filepath.Dir(path), source.TowerPrefix+filepath.Base(path))
}

// Task returns what writes the tower of a model that has one. Its matrices get the base type of a mix,
// or with nil keep their own. It has the model's name and authorship as they are now.
func Task(
	ctx context.Context, model *source.Model, path string, target *mix.Mix, s job.Settings,
) (write.Options, error) {
	tower, err := model.Tower(ctx)
	if err != nil {
		return write.Options{}, err
	}
	task := write.Options{
		Path: path, Meta: tower.Meta.Clone(), Threads: s.Threads,
		Stage: "writing the vision tower", Progress: s.Progress,
	}
	for _, t := range tower.Tensors {
		task.Tensors = append(task.Tensors, write.Tensor{Source: t, Type: t.Type})
	}
	for _, key := range model.Meta.Keys() {
		if value, _ := model.Meta.Get(key); isAuthorship(key) {
			task.Meta.Set(key, value)
		}
	}
	if target == nil {
		return task, nil
	}
	choices, err := target.Plan(tower.Meta, tower.Infos(), mix.Options{Pure: true})
	for i, choice := range choices {
		task.Tensors[i].Type = choice.Type
	}
	task.Meta.Set("general.file_type", target.FileType)
	return task, err
}

func isAuthorship(key string) bool {
	name, general := strings.CutPrefix(key, "general.")
	switch name {
	case "architecture", "type", "size_label", "file_type", "alignment":
		return false
	}
	return general && !strings.HasPrefix(name, "sampling.")
}
