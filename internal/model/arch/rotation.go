package arch

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/graph"
)

// The keys and the rules here are llama.cpp's, since b11556.
const (
	rotationPrefix = "prism."

	keyRotationVersion = "prism.hadamard.version"
	keyTiedOutput      = "prism.hadamard.tied_output"
	keyBlockSize       = "prism.hadamard.block_size"
	keyTransform       = "prism.hadamard.transform"
	keyAxis            = "prism.hadamard.axis"
	keySignMode        = "prism.hadamard.sign_mode"
	keySignWidths      = "prism.hadamard.sign_widths"
	keySignValues      = "prism.hadamard.sign_values"
	keyWeightNames     = "prism.hadamard.weight_names"
	keyInverseNames    = "prism.hadamard.inverse_weight_names"
	keyGroupedValues   = "prism.hadamard.gdn_v_grouped"

	sylvester = "normalized-sylvester-walsh-hadamard"
	inputAxis = "input-last-dimension"

	guardSuffix = ".attn_k.k_scale"
)

var (
	rotationKeys = []string{
		keyRotationVersion, keyTiedOutput, keyBlockSize, keyTransform, keyAxis, keySignMode,
		keySignWidths, keySignValues, keyWeightNames, keyInverseNames, keyGroupedValues,
	}
	rotatedArchitectures = []string{"llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"}
	rotatableMatrix      = regexp.MustCompile(`^(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|` +
		`ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))\.weight$`)
)

// Rotation says which tensors are stored as W·D·H, where D is a diagonal of signs and H
// the Walsh-Hadamard matrix in blocks.
type Rotation struct {
	Block int
	// Tensors are matrices, and perhaps the embedding.
	Tensors []string
	// Signs has D for each width of a row. It is empty if all signs are 1.
	Signs map[int]*[]float32
}

// For returns the operation for rows of a width.
func (r *Rotation) For(width int) graph.Hadamard {
	return graph.Hadamard{Block: r.Block, Signs: r.Signs[width]}
}

// CheckRotatable returns an error unless llama.cpp takes rotated files of an architecture.
func CheckRotatable(architecture string) error {
	if !slices.Contains(rotatedArchitectures, architecture) {
		return fmt.Errorf("llama.cpp refuses a rotated model of architecture %.80q, and takes only %s",
			architecture, strings.Join(rotatedArchitectures, ", "))
	}
	return nil
}

// IsRotatable reports whether llama.cpp lets a tensor be rotated.
func IsRotatable(name string) bool { return name == Embedding || rotatableMatrix.MatchString(name) }

// RotationGuard returns the name of a tensor that makes an older llama.cpp refuse a rotated file, given that
// of a key matrix, or else "". Such a build ignores the keys, but not a tensor that it does not know. It is the
// scale of an FP8 KV cache, and at 1 changes nothing.
func RotationGuard(name string) string {
	if block, ok := strings.CutSuffix(name, ".attn_k.weight"); ok {
		return block + guardSuffix
	}
	return ""
}

func withoutRotationGuard(tensors []gguf.TensorInfo) []gguf.TensorInfo {
	return slices.DeleteFunc(slices.Clone(tensors), func(t gguf.TensorInfo) bool {
		return strings.HasSuffix(t.Name, guardSuffix) && t.Elements() == 1
	})
}

// Write sets the keys. tied says that the embedding is also the head.
func (r *Rotation) Write(meta *gguf.Metadata, tied bool) {
	matrices := slices.DeleteFunc(slices.Clone(r.Tensors), func(name string) bool { return name == Embedding })
	embedding := len(matrices) < len(r.Tensors)
	meta.Set(keyRotationVersion, uint32(1))
	if embedding && tied {
		meta.Set(keyRotationVersion, uint32(2))
		meta.Set(keyTiedOutput, true)
	}
	meta.Set(keyBlockSize, uint32(r.Block))
	meta.Set(keyTransform, sylvester)
	meta.Set(keyAxis, inputAxis)
	meta.Set(keyWeightNames, matrices)
	if embedding {
		meta.Set(keyInverseNames, []string{Embedding})
	}
	meta.Set(keySignMode, "identity")
	if len(r.Signs) == 0 {
		return
	}
	var widths, values []int32
	for _, width := range slices.Sorted(maps.Keys(r.Signs)) {
		widths = append(widths, int32(width))
		for _, sign := range *r.Signs[width] {
			values = append(values, int32(sign))
		}
	}
	meta.Set(keySignMode, "explicit")
	meta.Set(keySignWidths, widths)
	meta.Set(keySignValues, values)
}

// ReadRotation returns nil for a model that is not rotated. It refuses all that llama.cpp does.
func ReadRotation(meta *gguf.Metadata, tensors []gguf.TensorInfo) (*Rotation, error) {
	present := false
	for _, key := range meta.Keys() {
		if !strings.HasPrefix(key, rotationPrefix) {
			continue
		}
		present = true
		grouped, _ := meta.Bool(key)
		if !slices.Contains(rotationKeys, key) || key == keyGroupedValues && grouped {
			return nil, fmt.Errorf("key %.80s is %w: it changes what the matrices expect, "+
				"so start from the original model", key, ErrUnsupported)
		}
	}
	if !present {
		return nil, nil
	}
	r := &Rotation{}
	if err := r.read(meta, tensors); err != nil {
		return nil, fmt.Errorf("the keys prism.hadamard.* are wrong: %w: start from the original model", err)
	}
	return r, nil
}

func (r *Rotation) read(meta *gguf.Metadata, tensors []gguf.TensorInfo) error {
	architecture, _ := meta.String("general.architecture")
	version, _ := meta.Int(keyRotationVersion)
	tiedOutput, _ := meta.Bool(keyTiedOutput)
	transform, _ := meta.String(keyTransform)
	axis, _ := meta.String(keyAxis)
	matrices, _ := meta.Strings(keyWeightNames)
	tables, _ := meta.Strings(keyInverseNames)
	r.Block, _ = meta.Int(keyBlockSize)
	r.Tensors = slices.Concat(tables, matrices)
	widths := map[string]int{}
	for _, t := range tensors {
		widths[t.Name] = t.Columns()
	}
	switch {
	case version != 1 && version != 2:
		return errors.New("version must be 1 or 2")
	case r.Block < 1 || r.Block&(r.Block-1) != 0:
		return errors.New("block_size must be a power of two")
	case transform != sylvester || axis != inputAxis:
		return fmt.Errorf("transform must be %s, and axis %s", sylvester, inputAxis)
	case len(matrices) == 0 || slices.Contains(matrices, Embedding):
		return errors.New("weight_names must name some matrices, and not the embedding")
	case len(tables) > 0 && !slices.Equal(tables, []string{Embedding}):
		return fmt.Errorf("inverse_weight_names may name only %s", Embedding)
	case tiedOutput != (version == 2) || tiedOutput != (len(tables) > 0 && widths[Output] == 0):
		return errors.New("version 2 and tied_output must be set if a tied embedding is rotated, and only then")
	case len(slices.Compact(slices.Sorted(slices.Values(r.Tensors)))) < len(r.Tensors):
		return errors.New("weight_names has a name twice")
	}
	if err := r.readSigns(meta); err != nil {
		return err
	}
	for _, name := range r.Tensors {
		switch width := widths[name]; {
		case width == 0 || !IsRotatable(name):
			return fmt.Errorf("%.80q is no tensor that can be rotated", name)
		case width%r.Block != 0:
			return fmt.Errorf("the rows of %s have %d values, which are not whole blocks of %d", name, width, r.Block)
		case len(r.Signs) > 0 && r.Signs[width] == nil:
			return fmt.Errorf("there are no signs for the %d values in a row of %s", width, name)
		}
	}
	return CheckRotatable(architecture)
}

func (r *Rotation) readSigns(meta *gguf.Metadata) error {
	mode, _ := meta.String(keySignMode)
	if mode == "identity" {
		return nil
	}
	widths, _ := meta.Ints(keySignWidths)
	values, _ := meta.Ints(keySignValues)
	if mode != "explicit" || len(widths) == 0 {
		return errors.New("sign_mode must be identity, or explicit with sign_widths")
	}
	r.Signs = map[int]*[]float32{}
	for _, width := range widths {
		if width < 1 || int(width)%r.Block != 0 || int(width) > len(values) || r.Signs[int(width)] != nil {
			return fmt.Errorf("the sign width %d is repeated, is not whole blocks, or lacks values", width)
		}
		signs := make([]float32, width)
		for i, sign := range values[:width] {
			if sign != 1 && sign != -1 {
				return errors.New("sign_values must be 1 or -1")
			}
			signs[i] = float32(sign)
		}
		r.Signs[int(width)], values = &signs, values[width:]
	}
	if len(values) > 0 {
		return errors.New("there are more sign_values than sign_widths call for")
	}
	return nil
}

// applyRotation makes the graph rotate what the file's keys say.
func (s *Spec) applyRotation(meta *gguf.Metadata, tensors []gguf.TensorInfo) error {
	var err error
	s.Rotation, err = ReadRotation(meta, tensors)
	if s.Rotation == nil {
		return err
	}
	names := map[string]bool{}
	for _, name := range s.Rotation.Tensors {
		names[name] = true
	}
	return s.Graph.Rotate(names, s.Rotation.For)
}
