package release

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
)

const (
	maxTextBytes  = 64 << 20
	changedAdvice = `it is not the file that was measured, so move it away, and run "zq release" again`
)

// uploadsOf returns the files of the release in a folder. The user may have edited its texts since, and
// then the manifest and SHA256SUMS that it returns say so, as they would after another run.
func uploadsOf(folder string, progress job.Progress) ([]hub.Upload, error) {
	m, err := readManifest(filepath.Join(folder, manifestName))
	if err != nil {
		return nil, err
	}
	if m == nil || len(m.Files) == 0 {
		return nil, fmt.Errorf(`%s holds no release: give the folder that "zq release -o" has filled, with its %s`,
			folder, manifestName)
	}
	if _, err := os.Stat(filepath.Join(folder, sumsName)); err != nil { // it is the last file to arrive
		return nil, fmt.Errorf(`%s has no %s, so the release is not whole: run "zq release" again`, folder, sumsName)
	}
	var uploads []hub.Upload
	var now manifest
	for i, file := range slices.Concat(m.Files, m.Edited) {
		u, err := uploadOf(folder, file)
		if err != nil {
			return nil, err
		}
		uploads = append(uploads, u)
		found := File{Name: u.Name, Bytes: u.Size, SHA256: u.SHA256}
		if found != file {
			progress.Notef("%s has been edited, so it goes as it is now, under its new checksum", file.Name)
		}
		if found == file && i < len(m.Files) {
			now.Files = append(now.Files, found)
		} else {
			now.Edited = append(now.Edited, found)
		}
	}
	own, err := textOf(folder, manifestName)
	if err == nil && !slices.Equal(now.Edited, m.Edited) {
		own, err = withFileLists(own.Data, now)
	}
	if err != nil {
		return nil, err
	}
	sums := now.sums(File{Name: own.Name, Bytes: own.Size, SHA256: own.SHA256})
	return append(uploads, own, inMemory(sumsName, sums)), nil
}

func uploadOf(folder string, file File) (hub.Upload, error) {
	if slices.Contains(editable, file.Name) {
		return textOf(folder, file.Name)
	}
	if filepath.Base(file.Name) != file.Name || !filepath.IsLocal(file.Name) {
		return hub.Upload{}, fmt.Errorf(`the manifest of %s lists %q, which is not in that folder: `+
			`run "zq release" again`, folder, file.Name)
	}
	path := filepath.Join(folder, file.Name)
	size, err := ordinarySize(path)
	if err == nil && size != file.Bytes {
		err = fmt.Errorf("%s has %d bytes, and the manifest says %d: %s", path, size, file.Bytes, changedAdvice)
	}
	return hub.Upload{Name: file.Name, Path: path, Size: file.Bytes, SHA256: file.SHA256}, err
}

// ordinarySize refuses a link, which could lead to any file of the user's.
func ordinarySize(path string) (int64, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return 0, fmt.Errorf(`the release lacks a file (%w): run "zq release" again`, err)
	}
	if !info.Mode().IsRegular() {
		return 0, fmt.Errorf("%s is not an ordinary file: put a copy in its place", path)
	}
	return info.Size(), nil
}

func textOf(folder, name string) (hub.Upload, error) {
	path := filepath.Join(folder, name)
	size, err := ordinarySize(path)
	if err != nil {
		return hub.Upload{}, err
	}
	if size > maxTextBytes {
		return hub.Upload{}, fmt.Errorf("%s has more than %d MiB, which is no text: shorten it", path, maxTextBytes>>20)
	}
	data, err := os.ReadFile(path)
	if err != nil || name != cardName {
		return inMemory(name, data), err
	}
	// The hub finds no metadata in a card that an editor has saved as UTF-16, or with a byte order mark.
	data, err = pyjson.Text(data)
	if err != nil {
		return hub.Upload{}, fmt.Errorf("%s: %w", path, err)
	}
	return inMemory(name, data), nil
}

func inMemory(name string, data []byte) hub.Upload {
	file := describeData(name, data)
	return hub.Upload{Name: name, Data: data, Size: file.Bytes, SHA256: file.SHA256}
}

// withFileLists returns a manifest with other lists of files. All else stays, also what a later zq wrote.
func withFileLists(data []byte, lists manifest) (hub.Upload, error) {
	var stored map[string]json.RawMessage
	if err := json.Unmarshal(data, &stored); err != nil {
		return hub.Upload{}, fmt.Errorf(`%s is not as zq wrote it (%w): run "zq release" again`, manifestName, err)
	}
	stored["files"], _ = json.Marshal(lists.Files) // they are plain data
	stored["edited"], _ = json.Marshal(lists.Edited)
	data, err := encodeJSON(stored)
	return inMemory(manifestName, data), err
}
