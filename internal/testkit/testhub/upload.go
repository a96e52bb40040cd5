package testhub

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"
)

// Signature is in each address of the storage.
const Signature = "signature=s3cr3t"

func (h *Hub) preupload(w http.ResponseWriter, r *http.Request, repository *Repository) {
	var asked struct {
		Files []struct {
			Path   string
			Size   int
			Sample []byte
		}
	}
	if !decode(w, r, &asked) {
		return
	}
	var files []object
	for _, file := range asked.Files {
		if len(file.Sample) != min(file.Size, 512) {
			Refuse(w, http.StatusBadRequest, "The sample of "+file.Path+" has the wrong length")
			return
		}
		mode := object{"path": file.Path, "uploadMode": "regular", "shouldIgnore": false}
		if isLarge(file.Path) {
			mode["uploadMode"] = "lfs"
		}
		if data, ok := repository.Files[file.Path]; ok {
			mode["oid"] = checksum(file.Path, data)
		}
		files = append(files, mode)
	}
	answer(w, object{"files": files})
}

type pointer struct {
	OID  string
	Size int
}

func (h *Hub) has(p pointer) bool { return h.objects[p.OID] != nil && len(h.objects[p.OID]) == p.Size }

func (h *Hub) batch(w http.ResponseWriter, r *http.Request, _ *Repository) {
	var asked struct {
		Operation string
		Objects   []pointer
	}
	if !decode(w, r, &asked) {
		return
	}
	if asked.Operation != "upload" || r.Header.Get("Content-Type") != "application/vnd.git-lfs+json" {
		Refuse(w, http.StatusNotAcceptable, "This is no upload in Git LFS's terms")
		return
	}
	var objects []object
	for _, p := range asked.Objects {
		granted := object{"oid": p.OID, "size": p.Size}
		if !h.has(p) {
			verify := object{"href": fmt.Sprintf("%s/%s.git/info/lfs/objects/verify", h.URL, nameOf(r))}
			granted["actions"] = object{"upload": h.uploadAction(nameOf(r), p), "verify": verify}
		}
		objects = append(objects, granted)
	}
	answer(w, object{"transfer": "basic", "objects": objects})
}

// uploadAction begins a new upload each time, so the parts of an earlier one are of no use. Part 0 is a whole file.
func (h *Hub) uploadAction(name string, p pointer) object {
	h.grants++
	address := func(part int) string {
		return fmt.Sprintf("%s/%s/%d/%d?%s", h.Storage.URL, p.OID, h.grants, part, Signature)
	}
	if p.Size <= h.PartBytes {
		return object{"href": address(0)}
	}
	header := object{"chunk_size": strconv.Itoa(h.PartBytes)}
	for part := 1; (part-1)*h.PartBytes < p.Size; part++ {
		header[fmt.Sprintf("%05d", part)] = address(part)
	}
	return object{"href": fmt.Sprintf("%s/api/complete/%s/%d", h.URL, name, h.grants), "header": header}
}

func (h *Hub) put(w http.ResponseWriter, r *http.Request) {
	data, err := io.ReadAll(r.Body)
	if err != nil || r.ContentLength < 0 || r.Header.Get("Authorization") != "" || r.URL.RawQuery != Signature {
		http.Error(w, "bad request for "+r.URL.String(), http.StatusBadRequest)
		return
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.log.Received[r.PathValue("oid")] += len(data)
	tag := fmt.Sprintf(`"%x"`, sha256.Sum256(data))
	w.Header().Set("ETag", tag)
	if r.PathValue("part") == "0" {
		h.store(w, r.PathValue("oid"), data)
	} else {
		h.parts[r.PathValue("grant")+"/"+r.PathValue("part")+tag] = data
	}
}

func (h *Hub) store(w http.ResponseWriter, oid string, data []byte) {
	if fmt.Sprintf("%x", sha256.Sum256(data)) != oid {
		Refuse(w, http.StatusBadRequest, "The content does not have its checksum")
		return
	}
	h.objects[oid] = data
	h.log.Stored = append(h.log.Stored, oid)
}

func (h *Hub) complete(w http.ResponseWriter, r *http.Request, _ *Repository) {
	var asked struct {
		OID   string
		Parts []struct {
			PartNumber int
			ETag       string
		}
	}
	if !decode(w, r, &asked) {
		return
	}
	var data []byte
	for _, part := range asked.Parts {
		data = append(data, h.parts[fmt.Sprintf("%s/%d%s", r.PathValue("grant"), part.PartNumber, part.ETag)]...)
	}
	h.store(w, asked.OID, data)
}

func (h *Hub) verify(w http.ResponseWriter, r *http.Request, _ *Repository) {
	var asked pointer
	if decode(w, r, &asked) && !h.has(asked) {
		Refuse(w, http.StatusNotFound, "The object is not in storage")
	}
}

func (h *Hub) commit(w http.ResponseWriter, r *http.Request, repository *Repository) {
	files, lines := maps.Clone(repository.Files), json.NewDecoder(r.Body)
	for first := true; ; first = false {
		var line struct {
			Key   string
			Value struct {
				Summary, ParentCommit, Path, Encoding string
				Content                               []byte
				pointer
			}
		}
		err := lines.Decode(&line)
		if errors.Is(err, io.EOF) && !first {
			break
		}
		switch v := line.Value; {
		case err != nil || first != (line.Key == "header") || r.Header.Get("Content-Type") != "application/x-ndjson":
			Refuse(w, http.StatusBadRequest, "The commit is malformed")
			return
		case first && v.ParentCommit != "" && v.ParentCommit != repository.head():
			Refuse(w, http.StatusPreconditionFailed, "A commit has happened since")
			return
		case first && v.Summary != "":
		case line.Key == "file" && v.Encoding == "base64" && !isLarge(v.Path):
			files[v.Path] = v.Content
		case line.Key == "lfsFile" && h.has(v.pointer):
			files[v.Path] = h.objects[v.OID]
		case line.Key == "deletedFile" && files[v.Path] != nil:
			delete(files, v.Path)
		default:
			Refuse(w, http.StatusBadRequest, fmt.Sprintf("The %s %s cannot be committed", line.Key, v.Path))
			return
		}
	}
	repository.Files = files
	repository.Commits++
	head := repository.head()
	answer(w, object{"commitOid": head, "commitUrl": fmt.Sprintf("%s/%s/commit/%s", h.URL, nameOf(r), head)})
}
