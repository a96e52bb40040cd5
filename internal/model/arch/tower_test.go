package arch

import (
	"encoding/json"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// towerFile returns the keys and tensors of the mmproj file for a config, or false if that has no sound tower.
func towerFile(config string) (*gguf.Metadata, []gguf.TensorInfo, bool) {
	var values map[string]any
	if json.Unmarshal([]byte(config), &values) != nil {
		return nil, nil, false
	}
	processor, _ := values["processor"].(map[string]any)
	tower, err := TowerFromConfig(values, processor)
	if tower == nil || err != nil || tower.Layers > 64 {
		return nil, nil, false
	}
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", TowerArchitecture)
	tower.WriteKeys(meta)
	model, _ := tower.model(hasAll)
	var infos []gguf.TensorInfo
	for _, t := range model.Tensors {
		infos = append(infos, gguf.TensorInfo{Name: t.Name, Shape: t.Shape})
	}
	return meta, infos, true
}

const gemma3Vision = `{"model_type": "gemma3", "vision_config": {"image_size": 896, "patch_size": 14}}`

func one(string) float32 { return 1 }

func FuzzTowerFromConfig(f *testing.F) {
	for _, config := range []string{
		gemma3Vision,
		`{"model_type": "idefics3", "scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}}`,
		`{"model_type": "gemma4", "vision_config": {}, "processor": {"max_soft_tokens": 70}}`,
		`{"model_type": "qwen3_5", "vision_config": {}, "processor": {"size": {"longest_edge": 16777216}}}`,
	} {
		for _, size := range [][2]uint16{{639, 479}, {0, 16383}, {16383, 0}, {0, 0}} {
			f.Add(config, size[0], size[1], uint16(0))
			f.Add(config, size[0], size[1], uint16(300))
		}
	}
	f.Fuzz(func(t *testing.T, config string, width, height, limit uint16) {
		meta, infos, ok := towerFile(config)
		if !ok {
			return
		}
		tower, err := ReadTower(meta, infos, one)
		testenv.Must(t, err)
		size := picture.Size{Width: 1 + int(width)%picture.MaxSide, Height: 1 + int(height)%picture.MaxSide}
		tiling, err := tower.Tiling(size, int(limit))
		if err != nil {
			return
		}
		unit := tower.unit()
		tokens := tiling.Tiles() * (tiling.Tile.Width / unit) * (tiling.Tile.Height / unit)
		if tokens < 1 || limit > 0 && tokens > int(limit) || tiling.Tile.Width%unit+tiling.Tile.Height%unit != 0 {
			t.Errorf("%v becomes %d tokens, by %+v", size, tokens, tiling)
		}
	})
}

func TestATowerHoldsAllOfItsFileOrRefusesIt(t *testing.T) {
	meta, infos, _ := towerFile(gemma3Vision)
	_, err := ReadTower(meta, append(infos, gguf.TensorInfo{Name: "v.class_embd"}), one)
	testenv.WantError(t, err, "v.class_embd", "not supported")
	_, err = ReadTower(meta, infos[1:], one)
	testenv.WantError(t, err, TowerPatches, "missing")
	_, err = ReadTower(meta, append(infos, gguf.TensorInfo{Name: "a.blk.0.ln1.weight"}), one)
	testenv.Must(t, err)
	meta.Set("clip.vision.n_wa_pattern", uint32(8))
	_, err = ReadTower(meta, infos, one)
	testenv.WantError(t, err, "n_wa_pattern", "not supported")
}
