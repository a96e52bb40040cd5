// Package steering builds, writes and reads directions in a model's residual stream: as
// llama.cpp's control vectors, which are added, and as ds4's raw files, which are taken
// off.
package steering

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/job"
)

const maxFileBytes = 1 << 28

// Apply steers a model whose blocks are not loaded yet.
func Apply(m *engine.Model, choice job.Steering) error {
	if choice.Path == "" {
		return nil
	}
	s := engine.Steering{
		Directions: make([][]float32, m.Spec.Layers), Scale: float32(choice.Scale), Attention: choice.Attention,
	}
	data, err := pyjson.ReadBytes(choice.Path, maxFileBytes)
	s.Remove = !bytes.HasPrefix(data, []byte("GGUF"))
	if err == nil && s.Remove {
		err = readRaw(data, s.Directions, m.Spec.Width)
	} else if err == nil {
		err = readVectors(choice.Path, s.Directions, m.Spec.Width)
	}
	for _, direction := range s.Directions {
		if err == nil && direction != nil && !(simd.Magnitude(direction)*max(s.Scale, -s.Scale) <= math.MaxFloat32) {
			err = fmt.Errorf("it has a value that is not finite at a scale of %g", choice.Scale)
		}
	}
	if err != nil {
		return fmt.Errorf("--steer %s cannot steer %s: %w: make one with \"zq steer\"", choice.Path, m.Source.Name, err)
	}
	m.Steering = s
	return nil
}

func readRaw(data []byte, directions [][]float32, width int) error {
	if len(data) != 4*len(directions)*width {
		return fmt.Errorf("it has %d bytes, and %d blocks of width %d need %d",
			len(data), len(directions), width, 4*len(directions)*width)
	}
	for layer := range directions {
		directions[layer] = make([]float32, width)
		_, _ = binary.Decode(data[4*layer*width:], binary.LittleEndian, directions[layer]) // the size is checked
	}
	return nil
}

const directionPrefix = "direction."

func readVectors(path string, directions [][]float32, width int) error {
	file, err := gguf.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	if len(file.Tensors()) == 0 {
		return fmt.Errorf("it has no tensors")
	}
	for _, t := range file.Tensors() {
		layer, err := strconv.Atoi(strings.TrimPrefix(t.Name, directionPrefix))
		if err != nil || layer < 0 || layer >= len(directions) || t.Elements() != int64(width) {
			return fmt.Errorf("its tensor %.80q is no direction for one of %d blocks of width %d",
				t.Name, len(directions), width)
		}
		data, err := file.Data(t.Name)
		if err != nil {
			return err
		}
		directions[layer], err = lazytensor.Stored(t.Type, t.Rows(), t.Columns(), data).All()
		if err != nil {
			return err
		}
	}
	return nil
}

func writeVectors(path, architecture string, directions [][]float32) error {
	var meta gguf.Metadata
	meta.Set("general.architecture", "controlvector")
	meta.Set("controlvector.model_hint", architecture)
	meta.Set("controlvector.layer_count", int32(len(directions)-1))
	var infos []gguf.TensorInfo
	for layer := 1; layer < len(directions); layer++ { // llama.cpp steers no first block
		infos = append(infos, gguf.TensorInfo{
			Name: directionPrefix + strconv.Itoa(layer), Type: gguf.F32, Shape: []int{len(directions[layer])},
		})
	}
	file, err := gguf.Create(path, &meta, infos)
	if err != nil {
		return err
	}
	defer file.Abort()
	for _, direction := range directions[1:] {
		if err := binary.Write(file, binary.LittleEndian, direction); err != nil {
			return err
		}
	}
	return file.Commit()
}
