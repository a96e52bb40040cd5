package release

import (
	"context"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/mmproj"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/mix"
)

// towerName is that of the mmproj file, which all types share, or "" for a model without a vision tower.
func (r *run) towerName() string {
	if !r.source.HasTower() {
		return ""
	}
	return source.TowerPrefix + r.Name + "-F16.gguf"
}

// writeTower gives the file the authorship that one of the release's has.
func (r *run) writeTower(ctx context.Context, like *part) (_ arrival, err error) {
	model := r.source.Overlay()
	model.Meta, err = keysOf(like)
	if err != nil {
		return arrival{}, err
	}
	half, _ := mix.Parse("F16") // it is one
	task, err := mmproj.Task(ctx, model, r.nextPath(r.towerName()), &half, r.Settings)
	if err != nil {
		return arrival{}, err
	}
	if _, err := write.Write(ctx, task); err != nil {
		return arrival{}, err
	}
	file, err := r.checksums.of(task.Path)
	return arrival{file, task.Path}, err
}
