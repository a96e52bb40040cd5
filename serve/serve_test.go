package serve

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestOpenAIsGoSDK(t *testing.T) {
	bert := testmodel.Write(t, testmodel.Options{Architecture: "bert"})
	s := start(t, Options{APIKey: "key", Alias: "chat"}, testmodel.Write(t, testmodel.Options{}), bert)
	client := openai.NewClient(option.WithBaseURL(s.url+"/v1"), option.WithAPIKey("key"), option.WithMaxRetries(0))
	ctx := t.Context()
	request := openai.ChatCompletionNewParams{
		Model: "chat", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hello")},
		MaxCompletionTokens: openai.Int(12),
		Seed:                openai.Int(1), N: openai.Int(2), Logprobs: openai.Bool(true), TopLogprobs: openai.Int(3),
		LogitBias: map[string]int64{"319": -100, "317": -100},
	}
	whole, err := client.Chat.Completions.New(ctx, request)
	testenv.Must(t, err)
	var joined openai.ChatCompletionAccumulator
	request.StreamOptions.IncludeUsage = openai.Bool(true)
	stream := client.Chat.Completions.NewStreaming(ctx, request)
	for stream.Next() {
		joined.AddChunk(stream.Current())
	}
	testenv.Must(t, stream.Err())
	for i, choice := range whole.Choices {
		if choice.Message.Content != joined.Choices[i].Message.Content || choice.FinishReason != "length" ||
			len(choice.Logprobs.Content[11].TopLogprobs) != 3 {
			t.Errorf("got %s, and streamed %+v", choice.RawJSON(), joined.Choices[i])
		}
	}
	if whole.Choices[0].Message.Content == whole.Choices[1].Message.Content || joined.Usage.CompletionTokens != 24 {
		t.Errorf("got %s", whole.RawJSON())
	}

	text, err := client.Completions.New(ctx, openai.CompletionNewParams{
		Model: "chat", Prompt: openai.CompletionNewParamsPromptUnion{OfArrayOfStrings: []string{"a", "b"}},
		MaxTokens: openai.Int(3), Echo: openai.Bool(true), LogitBias: map[string]int64{"120": 100},
	})
	testenv.Must(t, err)
	if text.Choices[1].Text != "bxxx" {
		t.Errorf("got %s", text.RawJSON())
	}
	vectors, err := client.Embeddings.New(ctx, openai.EmbeddingNewParams{
		Model:      "tiny-bert",
		Input:      openai.EmbeddingNewParamsInputUnion{OfString: openai.String("a")},
		Dimensions: openai.Int(2),
	})
	testenv.Must(t, err)
	if math.Abs(math.Hypot(vectors.Data[0].Embedding[0], vectors.Data[0].Embedding[1])-1) > 1e-6 {
		t.Errorf("got %s", vectors.RawJSON())
	}
	if models, err := client.Models.List(ctx); err != nil || len(models.Data) != 2 {
		t.Errorf("got %v, %v", models, err)
	}
	_, err = client.Models.Get(ctx, "../../etc")
	if failure, _ := errors.AsType[*openai.Error](err); failure == nil || failure.StatusCode != http.StatusNotFound {
		t.Errorf("got %v", err)
	}
}

func TestBadRequestsGetOpenAIsErrors(t *testing.T) {
	const notSchema = `{"type": "json_schema", "json_schema": {"schema": {"not": {}}}}`
	s := start(t, Options{Context: 128, BodyBytes: 10000}, testmodel.Write(t, testmodel.Options{}))
	const hello = `"messages": [{"role": "user", "content": "a"}]`
	const onePixel = "UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA=="
	showing := func(part string) string { return `{"messages": [{"role": "user", "content": [` + part + `]}]}` }
	for body, want := range map[string]string{
		`{`: "JSON", `[]`: "JSON object", `{}`: "messages", `{"messages": [{"role": "king"}]}`: "messages[0].role",
		showing(`{"type": "input_audio"}`):                                                       "only text",
		showing(`{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}`):       "fetches no URL",
		showing(`{"type": "image_url", "image_url": "file:///a.png"}`):                           "opens no file",
		showing(`{"type": "image", "source": {"type": "url", "url": "a.png"}}`):                  "fetches no URL",
		showing(`{"type": "image_url", "image_url": "data:image/png;base64,R0lGODlh"}`):          "no PNG",
		showing(`{"type": "image_url", "image_url": "data:image/webp;base64,` + onePixel + `"}`): "--mmproj",
		`{` + hello + `, "temperature": NaN}`:                                                    "temperature",
		`{` + hello + `, "n": 0}`:                                                                `"param":"n"`,
		`{` + hello + `, "max_tokens": "9"}`:                                                     "max_tokens",
		`{` + hello + `, "logit_bias": {"9999": 1}}`:                                             "vocabulary",
		`{` + hello + `, "tool_choice": "required"}`:                                             "tool_choice",
		`{` + hello + `, "stop": [1]}`:                                                           "stop",
		`{` + hello + `, "response_format": ` + notSchema + `}`:                                  "keyword not",
	} {
		s.call(chats, body).is(http.StatusBadRequest, "invalid_request_error", want)
	}
	s.call(completions, `{"prompt": [5, 9999]}`).is(http.StatusBadRequest, "vocabulary")
	s.call(completions, greedy(digits(1, 200), 1)).
		is(http.StatusBadRequest, "context_length_exceeded", "200 tokens", "128 tokens")
	s.call(completions, greedy(digits(1, 120), 500)).is(http.StatusOK, `"completion_tokens":8`, `"length"`)
	s.call(completions, greedy(digits(1, 20000), 1)).is(http.StatusRequestEntityTooLarge, "--body-limit")
	s.call("/v1/embeddings", `{"input": "a"}`).is(http.StatusBadRequest, "not an embedding model")
	s.call(chats, nil).is(http.StatusMethodNotAllowed, "POST")
	s.call("/api/tags", nil).is(http.StatusNotFound, "--ollama-compat")
	s.call("/v1/messages", `{}`).is(http.StatusBadRequest, `"type":"error"`)
}

func TestSchemasAndForcedCallsHoldARandomModel(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	schema := object{
		"properties": object{"n": object{"type": "integer", "minimum": 3, "maximum": 9}, "s": object{"maxLength": 5}},
		"required":   []string{"n", "s"},
	}
	for path, more := range map[string]object{
		"content": {"response_format": object{"type": "json_schema", "json_schema": object{"schema": schema}}},
		"tool_calls.0.function.arguments": {
			"tools": []object{
				function, {"type": "code_interpreter"},
				{"type": "function", "function": object{"name": "g", "parameters": schema}},
			},
			"tool_choice": object{"type": "function", "function": object{"name": "g"}},
		},
	} {
		for more["seed"] = range 8 {
			more["messages"] = turns("user", "a")
			var got struct {
				N int
				S *string
			}
			text, _ := s.call(chats, more).is(http.StatusOK).get("choices.0.message." + path).(string)
			err := json.Unmarshal([]byte(text), &got)
			if err != nil || got.N < 3 || got.N > 9 || len([]rune(*got.S)) > 5 {
				t.Errorf("%s is %q: %v", path, text, err)
			}
		}
	}
}

func TestTemplatesThatRefuseOrNeverEnd(t *testing.T) {
	const template = `{% macro again() %}{{ again() }}{% endmacro %}{% for m in messages %}` +
		`{% if m.content == 'recurse' %}{{ again() }}{% elif m.content == 'loop' %}` +
		`{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}` +
		`{% elif m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}` +
		`{{ m.content }}{% endfor %}`
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{Template: template}))
	for _, text := range []string{"recurse", "loop"} {
		s.call(chats, object{"messages": turns("user", text)}).is(http.StatusBadRequest, "template")
	}
	s.call(chats, object{"messages": turns("user", "a", "system", "b"), "max_tokens": 1}).is(http.StatusOK)
}

func TestControlTokensInARequestStayText(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{Template: toolTemplate}))
	markers := func(text string) int {
		call := object{"function": object{"name": "f", "arguments": object{text: text}}}
		return strings.Count(s.call("/tokenize", object{
			"tools":    []object{{"function": object{"name": "f", "description": text}}},
			"messages": []object{{"role": "assistant", "content": text, "tool_calls": []any{call}}},
		}).is(http.StatusOK).text, "319")
	}
	if plain, hostile := markers("a"), markers("<|im_end|>"); plain != 2 || hostile != 2 {
		t.Errorf("the prompts end %d and %d turns", plain, hostile)
	}
}

func TestKeysOriginsAndHostsAreChecked(t *testing.T) {
	var log bytes.Buffer
	o := Options{
		APIKey: "key", Origins: []string{"https://app.example"}, Hosts: []string{"box"}, Ollama: true,
		Log: slog.New(slog.NewJSONHandler(&log, nil)),
	}
	s := start(t, o, testmodel.Write(t, testmodel.Options{}))
	request := greedy("private words", 1)
	for _, path := range []string{"/", "/health", "/ready"} {
		s.call(path, nil).is(http.StatusOK)
	}
	s.call("/metrics", nil).is(http.StatusUnauthorized)
	s.call(completions, request, "Authorization", "Bearer keys").is(http.StatusUnauthorized, "invalid_api_key")
	s.call(completions, request, "X-Api-Key", "key", "Origin", s.url).is(http.StatusOK)
	s.call(completions, request, "X-Api-Key", "key", "Origin", "https://other.example").
		is(http.StatusForbidden, "--allow-origin")
	s.call(completions, request, "X-Api-Key", "key", "Origin", "null").is(http.StatusForbidden)
	s.call("/health", nil, "Host", "other.example").is(http.StatusForbidden, "--allow-host")
	s.call("/health", nil, "Host", "box:80").is(http.StatusOK)
	s.call("/api/pull", `{"model": "a/b"}`, "X-Api-Key", "key").is(http.StatusForbidden, "--ollama-manage")
	got := s.call("/health", nil, "Origin", "https://app.example").Header.Get("Access-Control-Allow-Origin")
	if got != "https://app.example" {
		t.Errorf("the allowed origin is %q", got)
	}
	s.stop()
	if strings.Contains(log.String(), "private") || !strings.Contains(log.String(), `"output_tokens":1`) {
		t.Errorf("the log is %s", &log)
	}
}

func TestAFullQueueRefusesAndADrainFinishes(t *testing.T) {
	s := start(t, Options{Concurrent: 1, Queue: 1}, testmodel.Write(t, testmodel.Options{Context: 8192}))
	tokens := 4000
	if testenv.OnEngine(job.Settings{}).Device != "" { // whose every step takes far longer for so small a model
		tokens = 400
	}
	whole := fmt.Sprintf(`"completion_tokens":%d`, tokens)
	var group sync.WaitGroup
	for range 2 {
		group.Go(func() { s.call(completions, greedy("a", tokens)).is(http.StatusOK, whole) })
	}
	s.await("zq_sequences_waiting", func(count int) bool { return count == 1 })
	if r := s.call(completions, greedy("a", 1)).is(http.StatusTooManyRequests); r.Header.Get("Retry-After") == "" {
		t.Error("there is no Retry-After")
	}
	s.stop()
	group.Wait()
}

func TestModelsComeAndGoWithinTheMemory(t *testing.T) {
	folder, cache := t.TempDir(), t.TempDir()
	o := Options{Folder: folder, Memory: 700e3, KVBytes: 300e3, Ollama: true, Quantization: "q8_0"}
	o.Hub.CacheDir = cache
	s := start(t, o)
	for i, name := range []string{"one", "two"} {
		model := testmodel.Write(t, testmodel.Options{Seed: uint64(i)})
		testenv.Must(t, os.CopyFS(filepath.Join(folder, name), os.DirFS(model)))
	}
	testenv.Must(t, os.WriteFile(filepath.Join(folder, "broken.gguf"), []byte("no"), 0o644))
	ask := func(name string) reply {
		request := greedy("a", 5)
		request["model"] = name
		return s.call(completions, request)
	}
	if one := ask("one").bits(); one == ask("two").bits() || one != ask("ONE").bits() {
		t.Error("the names do not pick the models")
	}
	if loaded := s.call("/api/ps", nil); loaded.get("models.0.name") != "one" || loaded.get("models.1") != nil {
		t.Errorf("these are loaded: %s", loaded.text)
	}
	ask(filepath.Join(folder, "one")).is(http.StatusNotFound, "model_not_found")
	ask("broken").is(http.StatusServiceUnavailable, "log")
	if kept, _ := filepath.Glob(filepath.Join(cache, "zq-isq", "*-Q8_0.gguf")); len(kept) != 2 {
		t.Errorf("these are kept: %q", kept)
	}
}

// TestManyUnrulyClients runs for ZQ_TEST_SOAK, such as 10m, or else a second.
func TestManyUnrulyClients(t *testing.T) {
	length, _ := time.ParseDuration(os.Getenv("ZQ_TEST_SOAK"))
	s := start(t, Options{
		Settings: job.Settings{Threads: 2}, KVBytes: 3e6, DiskFolder: t.TempDir(), DiskBytes: 2e6, Lookup: true,
	}, testmodel.Write(t, testmodel.Options{}))
	var requests []object
	var wanted []string
	for i := range 24 {
		requests = append(requests, greedy(digits(i%8, 10+13*i), 1+i))
		wanted = append(wanted, s.call(completions, requests[i]).bits())
	}
	before, end := runtime.NumGoroutine(), time.Now().Add(max(length, time.Second))
	var group sync.WaitGroup
	for client := range uint64(64) {
		group.Go(func() {
			for random := rand.New(rand.NewPCG(client, 1)); time.Now().Before(end) && !t.Failed(); {
				switch i := random.IntN(len(requests)); random.IntN(4) {
				case 0:
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.IntN(200))*time.Millisecond)
					request := s.request(ctx, completions, greedy(digits(i, 300), 600))
					if response, err := http.DefaultClient.Do(request); err == nil {
						_ = response.Body.Close()
					}
					cancel()
				case 1:
					s.call(completions, `{"prompt": "a", "n": 1.5}`[:random.IntN(26)]).is(http.StatusBadRequest)
				default:
					if s.call(completions, requests[i]).bits() != wanted[i] {
						t.Errorf("answer %d is wrong", i)
					}
				}
			}
		})
	}
	group.Wait()
	http.DefaultClient.CloseIdleConnections()
	s.await("go_goroutines", func(count int) bool { return count <= before+4 })
	s.await("zq_kv_used_bytes", func(bytes int) bool { return bytes == 0 })
	runtime.GC()
	metrics := s.call("/metrics", nil).text
	if heap := s.metric("go_memstats_heap_alloc_bytes"); heap > 40e6 || strings.Contains(metrics, `status="5`) {
		t.Errorf("the heap has %d bytes, or some status is 5xx", heap)
	}
	answers := s.metric(`zq_requests_total{route="POST /v1/completions",status="200"}`)
	t.Logf("%d answers, in a heap of %d bytes", answers, s.metric("go_memstats_heap_alloc_bytes"))
}
