package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/measure/loadtest"
	"github.com/zenlm/zq/internal/server/kvdisk"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

const beZQ = "TEST_BE_ZQ"

func init() {
	if os.Getenv(beZQ) != "" {
		main()
	}
}

// startServer runs this program as "zq serve", and returns its URL and a way to kill it.
func startServer(t *testing.T, arguments ...string) (url string, kill func()) {
	t.Helper()
	self, _ := os.Executable()
	command := exec.Command(self, append([]string{"serve", "--json", "-q", "-t", "1"}, arguments...)...)
	command.Env, command.Stderr = []string{beZQ + "=1", "ZEN_ENGINE_PORT=0", "ZQ_PORT=tcp://10.0.0.1:80"}, os.Stderr
	output, err := command.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, command.Start())
	var ready listening
	line, _ := bufio.NewReader(output).ReadBytes('\n')
	kill = func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	}
	if json.Unmarshal(line, &ready) != nil {
		kill()
		t.Fatalf("the server prints %q", line)
	}
	return ready.URL, kill
}

func complete(url string, seed int) (text string, cached int) {
	prompt := strings.Repeat(fmt.Sprint(1000+seed), 150)
	request := `{"prompt": "` + prompt + `", "max_tokens": 4, "temperature": 0, "logprobs": 0}`
	response, err := http.Post(url+"/v1/completions", "", strings.NewReader(request))
	if err != nil {
		return "", 0
	}
	defer func() { _ = response.Body.Close() }()
	var body struct {
		Choices json.RawMessage
		Usage   struct {
			Details map[string]int `json:"prompt_tokens_details"`
		}
	}
	data, _ := io.ReadAll(response.Body)
	_ = json.Unmarshal(data, &body)
	return string(body.Choices), body.Usage.Details["cached_tokens"]
}

func TestAHundredKillsDuringSaves(t *testing.T) {
	const prompts = 12
	model, folder, random := testmodel.Write(t, testmodel.Options{}), t.TempDir(), rand.New(rand.NewPCG(1, 1))
	url, kill := startServer(t, model)
	var wanted [prompts]string
	var longest time.Duration
	for i := range wanted {
		began := time.Now()
		wanted[i], _ = complete(url, i)
		longest = max(longest, time.Since(began))
	}
	kill()
	hits, last := 0, 0
	for range 100 {
		url, kill := startServer(t, model, "--kv-disk-dir", folder, "--kv-disk-space-mb", "2")
		got, cached := complete(url, last) // the one that the kill met
		hits += min(cached, 1)
		if got != wanted[last] || got == "" {
			t.Errorf("got %s, want %s", got, wanted[last])
		}
		last = random.IntN(prompts)
		go complete(url, last)
		time.Sleep(time.Duration(random.Int64N(int64(min(longest, time.Second/10)))))
		kill()
	}
	if v := result[kvdisk.Verification](zq(t, "cache verify --json", folder)); hits == 0 || v.Blocks == 0 {
		t.Errorf("%d requests found something, and %d blocks are left", hits, v.Blocks)
	}

	_ = filepath.WalkDir(folder, func(path string, _ fs.DirEntry, _ error) error {
		if strings.HasSuffix(path, ".kv") {
			testenv.Must(t, os.Truncate(path, 5000))
			return fs.SkipAll
		}
		return nil
	})
	zq(t, "cache verify", folder).exits(exitGate, "zq cache prune")
	zq(t, "cache list", folder).exits(0).prints("tiny-llama")
	zq(t, "cache prune --kv-disk-space-mb 0", folder).exits(0).prints("1 damaged")
	zq(t, "cache list --json", folder).exits(0).prints("[]")
}

func TestTheZenEnginesSettingsAndTheLoadGenerator(t *testing.T) {
	cache := t.TempDir()
	settings := testenv.WriteFile(t, "zen.toml", fmt.Sprintf("[server]\nhost = 'localhost'\nmax_concurrent = 2\n"+
		"[models]\ncache_dir = '%s'\ndefault_quantization = 'q8_0'\n"+
		"[cuda]\ndevices = [0]\nflash_attn = true\n[mlx]\nenabled = false\n", cache))
	url, kill := startServer(t, testmodel.Write(t, testmodel.Options{}), "--config", settings, "--api-key", "key")
	defer kill()
	rows := result[[]loadtest.Row](zq(t, "bench serve "+url+" --clients 1,3 -r 2 -p 10 -n 5 --api-key key --json"))
	kept, _ := filepath.Glob(filepath.Join(cache, "zq-isq", "*Q8_0.gguf"))
	if len(kept) != 1 || rows[1].OutputTokens != 3*2*5 || rows[1].FirstToken.P99 <= 0 {
		t.Errorf("got %+v, and %q", rows, kept)
	}
	zq(t, "bench serve "+url).exits(exitError, "401")
}

func TestFlagsGiveTheDefaultSampling(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	zq(t, "serve --top-p 2", model).exits(exitUsage, "--top-p")
	url, kill := startServer(t, model, "--temperature", "0", "--top-k", "3")
	defer kill()
	response, err := http.Get(url + "/props")
	testenv.Must(t, err)
	defer func() { _ = response.Body.Close() }()
	text, _ := io.ReadAll(response.Body)
	if !strings.Contains(string(text), `"temperature":0,"top_k":3,`) {
		t.Errorf("got %s", text)
	}
}

func TestSteering(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 3}))
	writeFile(t, "a.txt", "\ufeffone\r\n\r\ntwo\r\n")
	writeFile(t, "b.txt", "3 4 5\n")
	tokens := func(flags string) string {
		return fmt.Sprint(result[reply.Reply](zq(t, "run model -p a -n 30 --temperature 0 --json "+flags)).Tokens)
	}
	for _, kind := range []string{"gguf", "raw"} {
		zq(t, "steer model --toward a.txt --away b.txt -o directions --as "+kind).
			exits(0).prints("from 2 and 1 prompts")
		zq(t, "eval model --base model --chunks 1 --steer directions --steer-scale 0 --max-kld 0").exits(0)
		plain, steered := tokens(""), tokens("--steer directions --steer-scale 9")
		if plain == steered || steered == tokens("--steer directions --steer-scale -9") {
			t.Errorf("a %s file does not steer", kind)
		}
		narrow := testmodel.Write(t, testmodel.Options{Width: 32})
		zq(t, "run -p a --steer directions", narrow).exits(exitError, "width 32")
	}
}
