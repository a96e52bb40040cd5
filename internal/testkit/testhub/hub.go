// Package testhub is a model hub that takes uploads, on the loopback interface. It follows what the source of
// huggingface_hub sends and expects, and the conformance tests hold it to that client. Like the real one, it
// keeps large files on a second host, which takes signed addresses and no token.
package testhub

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// Token may write to the repositories of Owner.
	Token = "hf_madeUpForTheMockHub"
	// Owner is the mock's one user.
	Owner = "owner"
)

// Hub has one branch in each repository.
type Hub struct {
	*httptest.Server
	Storage *httptest.Server
	// PartBytes is the size above which a file goes in parts.
	PartBytes int

	mutex        sync.Mutex
	repositories map[string]*Repository
	objects      map[string][]byte
	parts        map[string][]byte
	grants       int
	log          Log
	intercept    Intercept
}

// Repository is a model's newest commit.
type Repository struct {
	Private bool
	Commits int
	Files   map[string][]byte
}

// Log is what the two hosts have seen.
type Log struct {
	// Received counts the bytes of the whole requests to storage, and Stored lists the finished files, by SHA-256.
	Received map[string]int `json:"received"`
	Stored   []string       `json:"stored"`
	// Leaks counts the requests to storage that had an Authorization header.
	Leaks    int `json:"leaks"`
	Requests int `json:"requests"`
}

// Intercept sees each request to either host first. It may answer itself, or call usual.
type Intercept func(w http.ResponseWriter, r *http.Request, usual http.Handler)

// New starts both hosts.
func New(partBytes int) *Hub {
	h := &Hub{
		PartBytes: partBytes, repositories: map[string]*Repository{}, objects: map[string][]byte{},
		parts: map[string][]byte{}, log: Log{Received: map[string]int{}},
	}
	api, storage := http.NewServeMux(), http.NewServeMux()
	const model = "/api/models/{owner}/{name}"
	for pattern, handler := range map[string]handler{
		"GET " + model:                                 h.describe,
		"GET " + model + "/revision/{revision}":        h.describe,
		"GET " + model + "/tree/{revision}":            h.tree,
		"PUT " + model + "/settings":                   h.settings,
		"POST " + model + "/preupload/{revision}":      h.preupload,
		"POST " + model + "/commit/{revision}":         h.commit,
		"POST /api/complete/{owner}/{name}/{grant}":    h.complete,
		"POST /{owner}/{name}/info/lfs/objects/batch":  h.batch,
		"POST /{owner}/{name}/info/lfs/objects/verify": h.verify,
	} {
		api.Handle(pattern, h.inRepository(handler))
	}
	api.HandleFunc("POST /api/repos/create", h.create)
	api.HandleFunc("POST /api/validate-yaml", validateCard)
	files := http.NewServeMux() // its pattern overlaps the others
	files.Handle("GET /{owner}/{name}/resolve/{revision}/{file...}", h.inRepository(h.download))
	api.Handle("/", files)
	storage.HandleFunc("PUT /{oid}/{grant}/{part}", h.put)
	h.Server, h.Storage = httptest.NewServer(h.watch(api, false)), httptest.NewServer(h.watch(storage, true))
	return h
}

// Close stops both hosts.
func (h *Hub) Close() {
	h.Server.Close()
	h.Storage.Close()
}

// Intercept sets the function that sees each request, or with nil removes it.
func (h *Hub) Intercept(intercept Intercept) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.intercept = intercept
}

// Log returns a copy.
func (h *Hub) Log() Log {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	log := h.log
	log.Received, log.Stored = maps.Clone(log.Received), slices.Clone(log.Stored)
	return log
}

// Repository returns a copy, which has no Files if there is none of that name.
func (h *Hub) Repository(name string) (r Repository) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if found := h.repositories[name]; found != nil {
		r = *found
		r.Files = maps.Clone(r.Files)
	}
	return r
}

// SetRepository stands for what someone else does to one.
func (h *Hub) SetRepository(name string, r Repository) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.repositories[name] = &r
}

func (h *Hub) watch(usual http.Handler, isStorage bool) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.mutex.Lock()
		h.log.Requests++
		if isStorage && r.Header.Get("Authorization") != "" {
			h.log.Leaks++
		}
		intercept := h.intercept
		h.mutex.Unlock()
		if intercept != nil {
			intercept(w, r, usual)
		} else {
			usual.ServeHTTP(w, r)
		}
	})
}

// Refuse answers as the hub does.
func Refuse(w http.ResponseWriter, status int, message string) {
	w.Header().Set("X-Error-Message", message)
	w.WriteHeader(status)
	answer(w, object{"error": message})
}

type object = map[string]any

func answer(w http.ResponseWriter, value any) { _ = json.NewEncoder(w).Encode(value) }

func decode(w http.ResponseWriter, r *http.Request, into any) bool {
	err := json.NewDecoder(r.Body).Decode(into)
	if err != nil {
		Refuse(w, http.StatusBadRequest, err.Error())
	}
	return err == nil
}

func authorized(r *http.Request) bool { return r.Header.Get("Authorization") == "Bearer "+Token }

func nameOf(r *http.Request) string {
	return r.PathValue("owner") + "/" + strings.TrimSuffix(r.PathValue("name"), ".git")
}

func (r *Repository) head() string { return fmt.Sprintf("%040x", r.Commits) }

type handler func(w http.ResponseWriter, r *http.Request, repository *Repository)

// inRepository runs a handler under the lock, for those who may see and do that.
func (h *Hub) inRepository(handle handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.mutex.Lock()
		defer h.mutex.Unlock()
		repository, revision := h.repositories[nameOf(r)], r.PathValue("revision")
		allowed := authorized(r) || r.PathValue("grant") != ""
		reads := r.Method == http.MethodGet || r.Method == http.MethodHead
		switch {
		case r.Header.Get("Authorization") != "" && !authorized(r):
			Refuse(w, http.StatusUnauthorized, "Invalid credentials in Authorization header")
		case repository == nil || repository.Private && !allowed:
			w.Header().Set("X-Error-Code", "RepoNotFound")
			Refuse(w, http.StatusNotFound, "Repository not found")
		case !reads && (!allowed || r.PathValue("owner") != Owner):
			Refuse(w, http.StatusForbidden, "You may not write to this repository")
		case revision != "" && revision != "main" && revision != repository.head():
			w.Header().Set("X-Error-Code", "RevisionNotFound")
			Refuse(w, http.StatusNotFound, "Invalid rev id")
		default:
			handle(w, r, repository)
		}
	})
}

func (h *Hub) create(w http.ResponseWriter, r *http.Request) {
	var asked struct{ Organization, Name, Visibility string }
	if !decode(w, r, &asked) {
		return
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	name := asked.Organization + "/" + asked.Name
	switch {
	case !authorized(r) || asked.Organization != Owner:
		Refuse(w, http.StatusForbidden, "You may not create a model under this namespace")
		return
	case h.repositories[name] != nil:
		w.WriteHeader(http.StatusConflict)
	default:
		files := map[string][]byte{".gitattributes": []byte("*.gguf filter=lfs diff=lfs merge=lfs -text\n")}
		h.repositories[name] = &Repository{Private: asked.Visibility == "private", Commits: 1, Files: files}
	}
	answer(w, object{"url": h.URL + "/" + name})
}

func validateCard(w http.ResponseWriter, r *http.Request) {
	var asked struct{ Content string }
	if !decode(w, r, &asked) {
		return
	}
	if strings.Contains(asked.Content, "\nlicense: unheard-of") {
		w.WriteHeader(http.StatusBadRequest)
		answer(w, object{"errors": []object{{"message": `"license" must be one of the known ones`}}})
		return
	}
	answer(w, object{"errors": []object{}, "warnings": []object{}})
}

func (h *Hub) settings(w http.ResponseWriter, r *http.Request, repository *Repository) {
	var asked struct{ Visibility string }
	if decode(w, r, &asked) {
		repository.Private = asked.Visibility == "private"
		answer(w, object{})
	}
}

func (h *Hub) describe(w http.ResponseWriter, r *http.Request, repository *Repository) {
	var siblings []object
	for name := range repository.Files {
		siblings = append(siblings, object{"rfilename": name})
	}
	answer(w, object{"id": nameOf(r), "sha": repository.head(), "private": repository.Private, "siblings": siblings})
}

func isLarge(name string) bool { return strings.HasSuffix(name, ".gguf") }

// checksum is that by which the hub knows a file.
func checksum(name string, data []byte) string {
	if isLarge(name) {
		return fmt.Sprintf("%x", sha256.Sum256(data))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data)))
}

func (h *Hub) tree(w http.ResponseWriter, _ *http.Request, repository *Repository) {
	items := []object{}
	for name, data := range repository.Files {
		item := object{"type": "file", "path": name, "size": len(data), "oid": checksum(name, data)}
		if isLarge(name) {
			item["lfs"] = object{"oid": item["oid"], "size": len(data), "pointerSize": 130}
			item["oid"] = strings.Repeat("a", 40) // that of the pointer
		}
		items = append(items, item)
	}
	answer(w, items)
}

func (h *Hub) download(w http.ResponseWriter, r *http.Request, repository *Repository) {
	data, ok := repository.Files[r.PathValue("file")]
	if !ok {
		w.Header().Set("X-Error-Code", "EntryNotFound")
		Refuse(w, http.StatusNotFound, "Entry not found")
		return
	}
	w.Header().Set("X-Repo-Commit", repository.head())
	w.Header().Set("ETag", `"`+checksum(r.PathValue("file"), data)+`"`)
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
}
