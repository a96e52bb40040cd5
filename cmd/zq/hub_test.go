package main

import (
	"bytes"
	"crypto/sha1"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

const hubID, hubToken = "owner/Tiny-1", "test-token"

// serveHub offers a folder as hubID to those who have hubToken.
func serveHub(t *testing.T, dir string) *httptest.Server {
	const commit = "1111111111111111111111111111111111111111"
	entries, err := os.ReadDir(dir)
	testenv.Must(t, err)
	files := map[string][]byte{"/api/models/" + hubID + "/revision/main": []byte(`{"sha": "` + commit + `"}`)}
	var listing []map[string]any
	for _, entry := range entries {
		data, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		testenv.Must(t, err)
		blob := sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data))
		listing = append(listing, map[string]any{
			"type": "file", "path": entry.Name(), "size": len(data), "oid": fmt.Sprintf("%x", blob),
		})
		files["/"+hubID+"/resolve/"+commit+"/"+entry.Name()] = data
	}
	files["/api/models/"+hubID+"/tree/"+commit], err = json.Marshal(listing)
	testenv.Must(t, err)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch data, ok := files[r.URL.Path]; {
		case r.Header.Get("Authorization") != "Bearer "+hubToken:
			w.WriteHeader(http.StatusUnauthorized)
		case !ok:
			http.NotFound(w, r)
		default:
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
		}
	}))
	t.Cleanup(server.Close)
	return server
}

func TestMainJobFromAHub(t *testing.T) {
	server := serveHub(t, testmodel.Write(t, testmodel.Options{Width: 32, Heads: 1, Layers: 1, DType: "BF16"}))
	home := t.TempDir()
	t.Chdir(t.TempDir())
	sh := shell{env: map[string]string{"HF_ENDPOINT": server.URL, "HF_HOME": home, "HF_HUB_OFFLINE": "0"}}
	const command = "quantize " + hubID + " --type Q4_K_M"
	sh.run(t, command).exits(exitError, "HF_TOKEN")

	sh.env["HF_TOKEN"] = hubToken
	downloads := func() int {
		pattern := filepath.Join(home, "hub", "models--owner--Tiny-1", "snapshots", "*", "*.safetensors")
		found, err := filepath.Glob(pattern)
		testenv.Must(t, err)
		return len(found)
	}
	plan := result[quantize.Result](sh.run(t, command+" --dry-run --json"))
	sh.run(t, command+" --dry-run").exits(0).prints("would write", "fallback from", "blk.0.attn_q.weight")
	if left, _ := os.ReadDir("."); downloads() != 0 || len(left) != 0 {
		t.Errorf("a dry run downloaded weights, or wrote %v", left)
	}

	sh.run(t, command).exits(0, "measuring", "quantizing", "evaluating").
		prints("Tiny-1-Q4_K_M.gguf", "built-in calibration", "bits per weight", "KL divergence")
	if info, err := os.Stat("Tiny-1-Q4_K_M.gguf"); err != nil || info.Size() > plan.MaxBytes || downloads() != 1 {
		t.Errorf("the file is %v (%v), want at most %d bytes, and the weights cached", info, err, plan.MaxBytes)
	}
	sh.env["HF_HUB_OFFLINE"], sh.env["HF_TOKEN"] = "TRUE", "refused-if-sent"
	sh.run(t, "eval Tiny-1-Q4_K_M.gguf --chunks 1 --max-kld 0.1 --base "+hubID).exits(0).prints("pass")
}

func TestAModelIsNamedByItsAddress(t *testing.T) {
	server := serveHub(t, testmodel.Write(t, testmodel.Options{Layers: 1}))
	sh := shell{env: map[string]string{"HF_ENDPOINT": server.URL, "HF_HOME": t.TempDir(), "HF_HUB_OFFLINE": "0"}}
	sh.env["HF_TOKEN"] = hubToken
	sh.run(t, "info hf.co/"+hubID).exits(0).prints("llama")
	sh.run(t, "pull --source mlx https://huggingface.co/"+hubID+"/tree/main").exits(0)
	sh.run(t, "info hf.co/datasets/"+hubID).exits(exitError, "not the address of a model")
	sh.run(t, "delete "+server.URL+"/"+hubID).exits(0)

	sh.env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
	sh.run(t, "pull "+hubID).exits(exitError, "HF_HUB_DISABLE_IMPLICIT_TOKEN")
}

func TestAMistypedFileIsNotSentToTheHub(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("the hub was asked for %s", r.URL)
		http.NotFound(w, r)
	}))
	defer server.Close()
	t.Chdir(t.TempDir())
	testenv.Must(t, os.Mkdir("out", 0o755))
	sh := shell{env: map[string]string{"HF_ENDPOINT": server.URL, "HF_HOME": t.TempDir(), "HF_HUB_OFFLINE": "0"}}
	for _, name := range []string{"q8.ggu", "model.pt", "q8.gguf.1", "out/q8.ggu", "gone/q8.gguf"} {
		sh.run(t, "info "+name).exits(exitError, name, "does not exist")
	}
}

func TestHuggingFaceVariables(t *testing.T) {
	user := t.TempDir()
	t.Setenv("HOME", user)
	t.Setenv("USERPROFILE", user)
	in := func(path string) string { return filepath.Join(user, path) }
	testenv.Must(t, os.Mkdir(in("home"), 0o755))
	writeFile(t, in("home/token"), "\ufeffsaved\r\n")
	writeFile(t, in("elsewhere"), "moved\n")
	env := map[string]string{}
	for _, step := range []struct {
		name, value string
		want        job.Hub
	}{
		{"HF_HUB_OFFLINE", "0", job.Hub{CacheDir: in(".cache/huggingface/hub")}},
		{"XDG_CACHE_HOME", in("xdg"), job.Hub{CacheDir: in("xdg/huggingface/hub")}},
		{"HF_HOME", "~/home", job.Hub{CacheDir: in("home/hub"), Token: "saved"}},
		{"HF_TOKEN_PATH", in("elsewhere"), job.Hub{CacheDir: in("home/hub"), Token: "moved"}},
		{"HUGGING_FACE_HUB_TOKEN", "old", job.Hub{CacheDir: in("home/hub"), Token: "old"}},
		{"HF_TOKEN", "new\n", job.Hub{CacheDir: in("home/hub"), Token: "new"}},
		{"HUGGINGFACE_HUB_CACHE", "old", job.Hub{CacheDir: "old", Token: "new"}},
		{"HF_HUB_CACHE", "new", job.Hub{CacheDir: "new", Token: "new"}},
		{"HF_HUB_OFFLINE", "Yes", job.Hub{CacheDir: "new", Token: "new", Offline: true}},
		{"HF_HUB_OFFLINE", "", job.Hub{CacheDir: "new", Token: "new"}},
		{"TRANSFORMERS_OFFLINE", "1", job.Hub{CacheDir: "new", Token: "new", Offline: true}},
		{"HF_HUB_OFFLINE", "0", job.Hub{CacheDir: "new", Token: "new"}},
		{"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", job.Hub{CacheDir: "new", Anonymous: true}},
		{"HF_HUB_CACHE", "${HF_TOKEN_PATH}/$UNSET", job.Hub{CacheDir: in("elsewhere") + "/$UNSET", Anonymous: true}},
		{"HF_HUB_CACHE", "~", job.Hub{CacheDir: user, Anonymous: true}},
		{"HF_HUB_DOWNLOAD_TIMEOUT", "60", job.Hub{CacheDir: user, Anonymous: true, StallTimeout: time.Minute}},
	} {
		env[step.name] = step.value
		if got := hub.FromEnvironment(func(name string) string { return env[name] }); got != step.want {
			t.Errorf("after %s the settings are %+v, want %+v", step.name, got, step.want)
		}
	}
}
