package quantize

import (
	"strings"

	"github.com/zenlm/zq/gguf"
)

// ownKeys begins the keys that say how zq made a file. See docs/files.md.
const ownKeys = "zq.quantize."

// forgetMaking drops the keys on how the source was quantized, and by whom.
func (r *run) forgetMaking() {
	for _, key := range r.source.Meta.Keys() {
		if strings.HasPrefix(key, "quantize.imatrix.") || strings.HasPrefix(key, ownKeys) {
			r.source.Meta.Delete(key)
		}
	}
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
