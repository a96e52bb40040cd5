package release

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/base/version"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/quant/calibrate"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/corpus"
)

const (
	manifestName    = "manifest.json"
	manifestVersion = 1
)

// manifest is a stored format. It has no time and no path, so that a release can be made again byte for byte.
type manifest struct {
	Version int `json:"zq_release_version"`
	inputs
	Files []File `json:"files"`
	// Edited are the user's own texts, which stand in the place of those that zq would write.
	Edited []File    `json:"edited,omitempty"`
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
		// Imatrix is the checksum of the user's importance matrix, if they gave one.
		Imatrix string `json:"imatrix_sha256,omitempty"`
		// Images covers the text's images and the vision tower, if it has any.
		Images string `json:"images_sha256,omitempty"`
	} `json:"calibration"`
}

func digest(values ...any) string {
	data, _ := json.Marshal(values) // they are plain data
	return fmt.Sprintf("%x", sha256.Sum256(data))
}

func encodeJSON(value any) ([]byte, error) {
	data, err := json.MarshalIndent(value, "", " ")
	return append(data, '\n'), err
}

func writeJSON(path string, value any) error {
	data, err := encodeJSON(value)
	if err != nil {
		return err
	}
	return writeFile(path, data)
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

// sums returns the text of SHA256SUMS, given the manifest's own file.
func (m *manifest) sums(own File) []byte {
	var text []byte
	for _, file := range slices.Concat(m.Files, m.Edited, []File{own}) {
		text = fmt.Appendf(text, "%s  %s\n", file.SHA256, file.Name)
	}
	return text
}

func (r *run) findInputs(ctx context.Context) (in inputs, err error) {
	r.identity, err = calibrate.Identify(ctx, r.source, r.Calibration, r.Settings)
	if err != nil {
		return in, err
	}
	in.ZQ, in.Device, in.Kernels = version.String(), r.identity.Device, r.identity.Kernels
	in.Source.Name, in.Source.Revision = cmp.Or(r.origin.Repository, r.source.Name), r.origin.Revision
	in.Source.Fingerprint, in.Source.Keys = r.identity.Weights, r.identity.Keys
	in.Calibration.Name, in.Calibration.SHA256 = corpus.Calibration().Name(), r.identity.Text
	if r.Calibration != "" {
		in.Calibration.Name = filepath.Base(r.Calibration)
	}
	in.Calibration.Chunks, in.Calibration.Shards, in.Calibration.Images = r.Chunks, r.Shards, r.identity.Images
	scored := append([]string{r.Evaluation.Text}, r.Evaluation.Texts...)
	r.images, err = vision.Digest(ctx, r.source, r.Settings, scored...)
	if err != nil {
		return in, err
	}
	if r.NoCalibration {
		in.Calibration.Name, in.Calibration.SHA256 = "", ""
	}
	if r.Imatrix == "" {
		return in, nil
	}
	given, err := imatrixfile.Read(r.Imatrix)
	if err != nil {
		return in, err
	}
	if r.Calibration == "" {
		in.Calibration.Name, in.Calibration.SHA256 = filepath.Base(append(given.Datasets, r.Imatrix)[0]), ""
	}
	in.Calibration.Imatrix, err = corpus.SHA256(r.Imatrix)
	return in, err
}
