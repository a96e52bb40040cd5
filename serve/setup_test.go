package serve

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

type object = map[string]any

// running is a server of a test's own.
type running struct {
	t    *testing.T
	url  string
	stop func()
}

func start(t *testing.T, o Options, models ...string) running {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	ready, done := make(chan string, 1), make(chan error, 1)
	o.Models, o.Address = models, "127.0.0.1:0"
	o.Ready = func(url string) { ready <- url }
	o.Threads = cmp.Or(o.Threads, 1)
	o.Settings = testenv.OnEngine(o.Settings)
	go func() {
		_, err := Run(ctx, o)
		done <- err
	}()
	s := running{t: t, stop: sync.OnceFunc(func() {
		http.DefaultClient.CloseIdleConnections()
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})}
	select {
	case s.url = <-ready:
	case err := <-done:
		t.Fatal(err)
	}
	t.Cleanup(s.stop)
	return s
}

type reply struct {
	*http.Response
	t    *testing.T
	text string
}

// request returns a POST of a body, which is JSON as text or a value; or for nil a GET.
func (s running) request(ctx context.Context, path string, body any, headers ...string) *http.Request {
	data, _ := json.Marshal(body)
	if text, ok := body.(string); ok {
		data = []byte(text)
	}
	r, _ := http.NewRequestWithContext(ctx, http.MethodPost, s.url+path, bytes.NewReader(data))
	if body == nil {
		r, _ = http.NewRequestWithContext(ctx, http.MethodGet, s.url+path, nil)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
		if headers[i] == "Host" {
			r.Host = headers[i+1]
		}
	}
	return r
}

func (s running) call(path string, body any, headers ...string) reply {
	response, err := http.DefaultClient.Do(s.request(context.Background(), path, body, headers...))
	if err != nil {
		s.t.Error(err)
		return reply{&http.Response{}, s.t, "{}"}
	}
	defer func() { _ = response.Body.Close() }()
	text, _ := io.ReadAll(response.Body)
	return reply{response, s.t, string(text)}
}

func (r reply) is(status int, parts ...string) reply {
	r.t.Helper()
	for _, part := range append(parts, "") {
		if r.StatusCode != status || !strings.Contains(r.text, part) {
			r.t.Errorf("got %d %.600s, want %d with %q", r.StatusCode, r.text, status, part)
			break
		}
	}
	return r
}

// at follows a path of keys and indices, joined by dots.
func at(value any, path string) any {
	for step := range strings.SplitSeq(path, ".") {
		if index, err := strconv.Atoi(step); err == nil {
			if list, _ := value.([]any); index < len(list) {
				value = list[index]
				continue
			}
		}
		within, _ := value.(object)
		value = within[step]
	}
	return value
}

func (r reply) get(path string) any {
	var value any
	if err := json.Unmarshal([]byte(r.text), &value); err != nil {
		r.t.Errorf("%q: %v", r.text, err)
	}
	return at(value, path)
}

func (r reply) count(path string) int {
	number, _ := r.get(path).(float64)
	return int(number)
}

func (r reply) cached() int { return r.count("usage.prompt_tokens_details.cached_tokens") }

// all returns what a path leads to in each event of a stream that has it.
func (r reply) all(path string) (values []any) {
	for line := range strings.Lines(r.text) {
		if data := strings.TrimPrefix(line, "data: "); strings.HasPrefix(data, "{") {
			if value := (reply{t: r.t, text: data}).get(path); value != nil {
				values = append(values, value)
			}
		}
	}
	return values
}

func (r reply) joined(path string) (text string) {
	for _, value := range r.all(path) {
		text += value.(string)
	}
	return text
}

const completions, chats = "/v1/completions", "/v1/chat/completions"

// digits returns a text of so many tokens.
func digits(seed, count int) string {
	var text strings.Builder
	for i := seed * 1000; text.Len() < count; i++ {
		text.WriteString(strconv.Itoa(i * 7919))
	}
	return text.String()[:count]
}

func greedy(prompt string, tokens int) object {
	return object{"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": true, "logprobs": 0}
}

// bits returns the text of an answer with its log probabilities, which show any change in the logits.
// llama.cpp's depend on the batch, so there it is only the tokens.
func (r reply) bits() string {
	r.t.Helper()
	path := map[string]string{"zq": "choices", "llama": "choices.0.logprobs.tokens"}[testenv.Engine()]
	data, _ := json.Marshal(r.is(http.StatusOK, "token_logprobs").get(path))
	return string(data)
}

func (s running) metric(series string) int {
	pattern := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(series) + ` (.*)$`)
	match := pattern.FindStringSubmatch(s.call("/metrics", nil).text)
	if match == nil {
		s.t.Fatalf("there is no metric %s", series)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	testenv.Must(s.t, err)
	return int(value)
}

func (s running) await(series string, holds func(int) bool) {
	s.t.Helper()
	for began := time.Now(); !holds(s.metric(series)); time.Sleep(time.Millisecond) {
		if time.Since(began) > 20*time.Second {
			s.t.Fatalf("%s stays at %d", series, s.metric(series))
		}
	}
}

func turns(texts ...string) (messages []object) {
	for i := 0; i < len(texts); i += 2 {
		messages = append(messages, object{"role": texts[i], "content": texts[i+1]})
	}
	return messages
}

// toolTemplate renders tools, calls and reasoning, and drops that of earlier turns. It ends
// with the last message again if that is a cue, which a scripted model goes on from.
const toolTemplate = `{% if tools %}<|im_start|>tools` +
	`{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>{% endif %}` +
	`{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}` +
	`{% for call in m.tool_calls or [] %}` +
	`<tool_call>{"name": "{{ call.function.name }}", ` +
	`"arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}` +
	`<|im_end|>{% endfor %}<|im_start|>assistant:` +
	`{% if messages[-1].content.startswith('@') %}{{ messages[-1].content }}{% endif %}`
