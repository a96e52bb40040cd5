package quantize

import (
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/modelfile/write"
)

// ownKeys begins the keys that say how zq made a file. See docs/files.md.
const ownKeys = "zq.quantize."

func deleteKeysOfMaking(meta *gguf.Metadata) {
	for _, key := range meta.Keys() {
		if strings.HasPrefix(key, "quantize.imatrix.") || strings.HasPrefix(key, ownKeys) {
			meta.Delete(key)
		}
	}
}

// bareBytes returns the planned file's size without its rotation and the keys on how it was made.
// No file of that mix from llama-quantize is smaller.
func (r *run) bareBytes() (int64, error) {
	meta := r.keys().Clone()
	deleteKeysOfMaking(meta)
	bytes, err := gguf.Size(meta, write.Infos(r.tensors))
	return bytes - r.rotationBytes, err
}

// forgetMaking drops the keys on how the source was quantized, and by whom.
func (r *run) forgetMaking() {
	deleteKeysOfMaking(r.source.Meta)
	if r.options.AllowRequantize {
		r.source.Meta.Delete("general.quantized_by")
	}
}

// describeFile sets the keys that say what the file is, and how it is made.
func (r *run) describeFile() {
	meta := r.source.Meta
	meta.Set("general.quantization_version", uint32(2))
	meta.Set("general.file_type", r.mix.FileType)
	meta.Set(ownKeys+"version", uint32(1))
	meta.Set(ownKeys+"type", r.mix.Name)
	meta.Set(ownKeys+"method", r.Method)
	if r.Effort != "" {
		meta.Set(ownKeys+"effort", r.Effort)
	}
	if r.Text != nil {
		meta.Set(ownKeys+"given_tokens", uint32(r.Text.Given))
		meta.Set(ownKeys+"written_tokens", uint32(r.Text.Written))
	}
}

// keys returns those to write. The user's have the last word over any that the run has set.
func (r *run) keys() *gguf.Metadata {
	r.changes.Repeat(r.source.Meta)
	return r.source.Meta
}
