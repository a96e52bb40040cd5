package layerwise

import (
	"context"
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/simd"
)

// A part is a GGUF file of finished tensors. It is scratch, not a format to keep:
// one from other inputs or another revision of the method is made again.
const (
	partSuffix  = ".part"
	identityKey = "zq.work.identity"
	checksumKey = "zq.work.crc32"
	// revision must change with anything that changes the bytes of a part.
	revision = 10
)

// identity is a digest of all that the run's results depend on, but for the method and the types.
func (r *Run) identity(ctx context.Context) (string, error) {
	src, digest := r.original.Source, sha256.New()
	describe := func(values ...any) { _, _ = fmt.Fprintln(digest, values...) } // a hash cannot fail
	fingerprint, err := src.Fingerprint(ctx, r.original.Pool().Threads())
	if err != nil {
		return "", err
	}
	describe(fingerprint)
	for _, t := range src.Tensors {
		describe(r.Importance[t.Name])
	}
	describe(revision, r.original.Arithmetic(), simd.HasPairs(), r.Chunks, r.Written, r.Distilled)
	for _, key := range src.Meta.Keys() {
		writes := r.Written+r.Distilled > 0 && strings.HasPrefix(key, "tokenizer.")
		if writes || strings.HasPrefix(key, "prism.") {
			value, _ := src.Meta.Get(key)
			describe(key, value)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.Bases)) {
		own, err := r.Bases[name].Digest(ctx)
		if err != nil {
			return "", err
		}
		describe(r.Bases[name].TensorInfo, own)
		mmap.Release()
	}
	return fmt.Sprintf("%x", digest.Sum(nil)), nil
}

// record is a tensor in a part.
type record struct {
	gguf.TensorInfo
	data []byte
}

// journal is the parts that share an identity.
type journal struct {
	folder, identity string
	parent           *journal                // which owns the files, if not this one
	files            map[string][]*gguf.File // by title
}

func (j *journal) owner() *journal {
	for j.parent != nil {
		j = j.parent
	}
	return j
}

// release closes a part whose tensors are no longer read, so that it can be saved again.
func (j *journal) release(title string) {
	files := j.owner().files
	for _, file := range files[title] {
		_ = file.Close() // it was only read
	}
	delete(files, title)
}

func floatRecord(name string, values []float32) record {
	return record{gguf.TensorInfo{Name: name, Type: gguf.F32, Shape: []int{len(values)}}, simd.AsBytes(values)}
}

// with returns the journal of parts that also depend on something more.
func (j *journal) with(more ...any) *journal {
	identity := fmt.Sprintf("%x", sha256.Sum256(fmt.Appendln(nil, j.identity, more)))
	return &journal{folder: j.folder, parent: j, identity: identity}
}

func (j *journal) path(title string) string { return filepath.Join(j.folder, title+partSuffix) }

func checksum(records []record) (sum uint32) {
	for _, r := range records {
		sum = crc32.Update(sum, crc32.IEEETable, fmt.Append(nil, r.TensorInfo))
		for piece := range slices.Chunk(r.data, 64<<20) {
			sum = crc32.Update(sum, crc32.IEEETable, piece)
			mmap.ReleasePart(piece)
		}
	}
	return sum
}

// load returns a part's tensors by name, or nil if it is absent, stale or damaged.
func (j *journal) load(title string) map[string]record {
	file, err := gguf.Open(j.path(title))
	if err != nil {
		return nil
	}
	var records []record
	byName := map[string]record{}
	for _, info := range file.Tensors() {
		data, _ := file.Data(info.Name) // a failure shows in the checksum
		records, byName[info.Name] = append(records, record{info, data}), record{info, data}
	}
	identity, _ := file.Metadata().String(identityKey)
	if sum, _ := file.Metadata().Int(checksumKey); identity != j.identity || uint32(sum) != checksum(records) {
		_ = file.Close() // it was only read
		return nil
	}
	files := j.owner().files
	files[title] = append(files[title], file)
	return byName
}

// save writes a part, and returns it as load does.
func (j *journal) save(title string, records []record) (map[string]record, error) {
	var meta gguf.Metadata
	meta.Set(identityKey, j.identity)
	meta.Set(checksumKey, checksum(records))
	var infos []gguf.TensorInfo
	for _, r := range records {
		infos = append(infos, r.TensorInfo)
	}
	if err := os.MkdirAll(j.folder, 0o755); err != nil {
		return nil, fmt.Errorf("cannot keep the work beside the output: %w", err)
	}
	file, err := gguf.Create(j.path(title), &meta, infos)
	if err != nil {
		return nil, err
	}
	defer file.Abort()
	for _, r := range records {
		if _, err := file.Write(r.data); err != nil {
			return nil, err
		}
	}
	if err := file.Commit(); err != nil {
		return nil, err
	}
	saved := j.load(title)
	if saved == nil {
		return nil, fmt.Errorf("%s does not read back as it was written: "+
			"check the disk, and that no other run has the same output", j.path(title))
	}
	return saved, nil
}

// close removes only what a run puts in the folder, and the folder if that empties it.
func (j *journal) close(keep bool) (kept bool) {
	for title := range j.files {
		j.release(title)
	}
	entries, _ := os.ReadDir(j.folder) // there may be none
	for _, entry := range entries {
		if !keep && strings.Contains(entry.Name(), partSuffix) {
			_ = os.Remove(filepath.Join(j.folder, entry.Name())) // what stays is only litter
		}
	}
	return os.Remove(j.folder) != nil && keep && len(entries) > 0
}
