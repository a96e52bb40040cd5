package release

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/atomicfile"
	"github.com/zenlm/zq/internal/corpus"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/version"
	"github.com/zenlm/zq/quantize"
)

const (
	manifestName    = "manifest.json"
	manifestVersion = 1
)

// manifest is a stored format. It has no time and no path, so that a release can be made again byte for byte.
type manifest struct {
	Version int `json:"zq_release_version"`
	inputs
	Files  []File    `json:"files"`
	Quants []*record `json:"quants"`
}

// inputs is all that the importance matrix depends on.
type inputs struct {
	ZQ      string `json:"zq"`
	Device  string `json:"device"`
	Kernels string `json:"kernels"`
	Source  struct {
		Name     string `json:"name"`
		Revision string `json:"revision"`
		// Fingerprint covers the weights, and Keys all metadata.
		Fingerprint string `json:"fingerprint"`
		Keys        string `json:"keys"`
	} `json:"source"`
	Calibration struct {
		Name   string `json:"name"`
		SHA256 string `json:"sha256"`
		Chunks int    `json:"max_chunks"`
		Shards int    `json:"shards"`
	} `json:"calibration"`
}

func digest(values ...any) string {
	data, _ := json.Marshal(values) // they are plain data
	return fmt.Sprintf("%x", sha256.Sum256(data))
}

func describeFile(path string) (File, error) {
	file, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer func() { _ = file.Close() }() // it was only read
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return File{}, fmt.Errorf("%s is read more than once, so it must be an ordinary file", path)
	}
	sum := sha256.New()
	bytes, err := io.Copy(sum, file)
	return File{filepath.Base(path), bytes, fmt.Sprintf("%x", sum.Sum(nil))}, err
}

func writeJSON(path string, value any) error {
	data, err := json.MarshalIndent(value, "", " ")
	if err != nil {
		return err
	}
	return writeFile(path, append(data, '\n'))
}

// writeFile leaves a file alone that already has the data.
func writeFile(path string, data []byte) error {
	if old, err := os.ReadFile(path); err == nil && slices.Equal(old, data) {
		return nil
	}
	return atomicfile.Write(path, data)
}

func readManifest(path string) (*manifest, error) {
	var m manifest
	switch err := pyjson.ReadFile(path, &m); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil || m.Version < 1:
		return nil, fmt.Errorf("%s is not zq's manifest: choose another folder, or remove it", path)
	case m.Version > manifestVersion:
		return nil, fmt.Errorf("%s is of version %d, from a later zq: upgrade", path, m.Version)
	}
	return &m, nil
}

func (r *run) findInputs(ctx context.Context) (in inputs, err error) {
	in.ZQ = version.String()
	if in.Device, in.Kernels, err = engine.Kernels(r.Settings); err != nil {
		return in, err
	}
	quiet := r.Settings
	quiet.Progress = nil
	if r.origin, err = source.OriginOf(ctx, r.Model, source.Options{Settings: quiet}); err != nil {
		return in, err
	}
	keys := sha256.New()
	for _, key := range r.source.Meta.Keys() {
		value, _ := r.source.Meta.Get(key)
		_, _ = fmt.Fprintf(keys, "%q %#v\n", key, value) // a hash cannot fail
	}
	in.Source.Name, in.Source.Revision, in.Source.Keys = cmp.Or(r.origin.Repository, r.source.Name), r.origin.Revision, fmt.Sprintf("sha256:%x", keys.Sum(nil))
	text := File{Name: corpus.Calibration().Name(), SHA256: corpus.Calibration().Digest()}
	if r.Calibration != "" {
		if text, err = describeFile(r.Calibration); err != nil {
			return in, err
		}
	}
	in.Calibration.Name, in.Calibration.SHA256, in.Calibration.Chunks, in.Calibration.Shards = text.Name, text.SHA256, r.Chunks, r.Shards
	in.Source.Fingerprint, err = r.source.Fingerprint(ctx, r.Threads)
	return in, err
}

// prepare checks the folders and the room, and fixes the inputs. A worker must find them fixed as it has them.
func (r *run) prepare(ctx context.Context) (err error) {
	r.manifest.Version = manifestVersion
	if r.manifest.inputs, err = r.findInputs(ctx); err != nil {
		return err
	}
	path, own := filepath.Join(r.work, manifestName), r.manifest.inputs
	earlier, err := readManifest(path)
	if err = cmp.Or(err, r.checkFolder(earlier != nil)); err != nil {
		return err
	}
	switch {
	case earlier == nil:
	case earlier.Kernels != own.Kernels && !r.Prepare:
		return fmt.Errorf("this machine's kernels are %s, and the release in %s was begun with %s, which give other bytes: use such a machine or --kernels, or start afresh with --prepare", own.Kernels, r.work, earlier.Kernels)
	case earlier.inputs != own && r.Only != "":
		return fmt.Errorf("the model, the calibration, --shards or zq's version is not that in %s: give a worker the options of --prepare", path)
	case earlier.inputs != own:
		if err := os.RemoveAll(r.work); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(r.work, 0o755); err != nil {
		return err
	}
	return cmp.Or(r.checkRoom(ctx), writeJSON(path, r.manifest))
}

// checkFolder keeps a release from writing over other people's files.
func (r *run) checkFolder(begun bool) error {
	old, err := readManifest(filepath.Join(r.Folder, manifestName))
	entries, _ := os.ReadDir(r.Folder) // it may not be there yet
	for _, entry := range entries {
		if name := entry.Name(); err == nil && old == nil && !begun && (slices.Contains(fixedNames, name) || strings.HasPrefix(name, r.Name) && strings.HasSuffix(name, ".gguf")) {
			err = fmt.Errorf("%s has a %s that no release of zq made: choose another folder, or move that away", r.Folder, name)
		}
	}
	if whole, _ := filepath.Abs(r.source.Folder); err == nil && r.source.Folder != "" && whole+".zq-work" == r.work {
		err = fmt.Errorf("%s is the model's own folder: choose another", r.Folder)
	}
	return err
}

func (r *run) checkRoom(ctx context.Context) error {
	var total, largest int64
	for _, m := range r.mixes {
		if _, err := os.Stat(r.recordPath(m.Name)); err == nil || r.Only != "" && r.Only != m.Name {
			continue
		}
		o := r.quantization(m)
		o.DryRun, o.Imatrix, o.Progress = true, "", nil
		plan, err := quantize.Run(ctx, o)
		if err != nil {
			return err
		}
		total, largest = total+plan.MaxBytes, max(largest, plan.MaxBytes)
	}
	return atomicfile.Check(filepath.Join(r.work, r.Name+".gguf"), total+2*largest, nil) // with a run's blocks, and the saved base
}

func (r *run) shardPath(shard int) string {
	return filepath.Join(r.work, fmt.Sprintf("imatrix-%d-of-%d.gguf", shard, r.Shards))
}

func (r *run) units() *Work {
	w := &Work{Shards: [][]string{}}
	for _, m := range r.mixes {
		w.Types = append(w.Types, m.Name)
	}
	for shard := 1; shard <= r.Shards; shard++ {
		if _, err := os.Stat(r.shardPath(shard)); err == nil {
			continue
		}
		arguments := []string{
			"imatrix", "--model=" + r.Model, "--output=" + r.shardPath(shard), fmt.Sprintf("--shard=%d/%d", shard, r.Shards), "--chunks=" + strconv.Itoa(r.Chunks),
			"--kernels=" + simd.Current().String(), "--expect-kernels=" + r.manifest.Kernels,
		}
		arguments = append(arguments, gpu.Flags(r.Settings)...)
		for _, flag := range [][2]string{{"file", r.Calibration}, {"tokenizer-pre", r.TokenizerPre}, {"models-path", r.ModelsDir}, {"cache-dir", r.Hub.CacheDir}} {
			if flag[1] != "" {
				arguments = append(arguments, "--"+flag[0]+"="+flag[1])
			}
		}
		for _, adapter := range r.Adapters {
			flag := fmt.Sprintf("--lora=%s:%g", adapter.Path, adapter.Scale)
			if adapter.Delta {
				flag = "--delta=" + adapter.Path
			}
			arguments = append(arguments, flag)
		}
		w.Shards = append(w.Shards, arguments)
	}
	return w
}
