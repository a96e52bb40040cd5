package source

import (
	"bytes"
	"crypto/sha1"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

const testID, testCommit = "owner/Tiny-1", "1111111111111111111111111111111111111111"

// serve offers a folder as testID, and returns the options that reach it and
// the snapshot folder that it will have.
func serve(t *testing.T, dir string) (o Options, snapshot string) {
	entries, err := os.ReadDir(dir)
	testenv.Must(t, err)
	mux := http.NewServeMux()
	var listing []map[string]any
	for _, entry := range entries {
		data, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		testenv.Must(t, err)
		blob := sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data))
		listing = append(listing, map[string]any{
			"type": "file", "path": entry.Name(), "size": len(data), "oid": fmt.Sprintf("%x", blob),
		})
		route := "/" + testID + "/resolve/" + testCommit + "/" + entry.Name()
		mux.HandleFunc(route, func(w http.ResponseWriter, r *http.Request) {
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
		})
	}
	answers := map[string]any{"revision/main": map[string]string{"sha": testCommit}, "tree/" + testCommit: listing}
	for path, answer := range answers {
		mux.HandleFunc("/api/models/"+testID+"/"+path, func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(answer)
		})
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	o.Hub = job.Hub{Endpoint: server.URL, CacheDir: t.TempDir()}
	return o, filepath.Join(o.Hub.CacheDir, "models--owner--Tiny-1", "snapshots", testCommit)
}

func downloaded(t *testing.T, snapshot string) (names []string) {
	entries, err := os.ReadDir(snapshot)
	testenv.Must(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func TestHubIDFetchesOnlyWhatItNeedsAndEqualsItsSnapshot(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Shards: 2, Tied: true, Vocabulary: 2000, Edit: copyHead("F32", 0)})
	for _, name := range []string{"pytorch_model.bin", "consolidated.safetensors", "README.md", "USAGE.md"} {
		testenv.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(name), 0o644))
	}
	o, snapshot := serve(t, dir)
	want := []string{
		"README.md", "config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json",
	}

	o.HeadersOnly = true
	headers := open(t, testID, o)
	if got := downloaded(t, snapshot); !slices.Equal(got, want) {
		t.Errorf("reading headers downloaded %q", got)
	}
	if _, err := headers.Tensors[0].Read(0, 1, nil); !errors.Is(err, checkpoint.ErrRemote) {
		t.Errorf("reading a remote tensor: %v", err)
	}

	o.HeadersOnly = false
	whole := open(t, testID, o)
	want = slices.Insert(want, 2, "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
	if got := downloaded(t, snapshot); !slices.Equal(got, want) || len(whole.Paths) != len(want)-1 { // all but the card
		t.Errorf("downloaded %q and read %q", got, whole.Paths)
	}
	local := open(t, dir, Options{})
	if !slices.Equal(values(t, whole, "blk.0.attn_q.weight"), values(t, local, "blk.0.attn_q.weight")) {
		t.Error("the downloaded weights differ")
	}
	for _, m := range []*Model{headers, open(t, snapshot, Options{})} {
		if m.Name != "Tiny-1" || m.Tensor(arch.Output) != nil ||
			!reflect.DeepEqual(m.Meta, whole.Meta) || !reflect.DeepEqual(m.Infos(), whole.Infos()) {
			t.Errorf("%s has other keys or tensors than the downloaded model", m.Name)
		}
	}
}

func TestRefusesBeforeTheWeightsDownload(t *testing.T) {
	unknownRule := testmodel.Write(t, testmodel.Options{})
	edit := filepath.Join(unknownRule, "tokenizer.json")
	data, err := os.ReadFile(edit)
	testenv.Must(t, err)
	testenv.Must(t, os.WriteFile(edit, bytes.ReplaceAll(data, []byte(`"BPE"`), []byte(`"Unheard"`)), 0o644))
	unknownMethod := testmodel.Write(t, testmodel.Options{
		Config: map[string]any{"quantization_config": map[string]any{"quant_method": "hqq"}},
		Edit:   func(s stored) { s["lm_head.weight"].DType = "U8" },
	})
	for want, dir := range map[string]string{
		"MambaForCausalLM": testmodel.Write(t, testmodel.Options{
			Config: map[string]any{"model_type": "mamba", "architectures": []string{"MambaForCausalLM"}},
		}),
		"hqq":            unknownMethod,
		"tokenizer.json": unknownRule,
	} {
		o, snapshot := serve(t, dir)
		_, err := Open(t.Context(), testID, o)
		testenv.WantError(t, err, want)
		if got := downloaded(t, snapshot); strings.Contains(fmt.Sprint(got), "safetensors") {
			t.Errorf("%s: downloaded %q", want, got)
		}
	}
}
