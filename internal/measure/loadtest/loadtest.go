// Package loadtest measures any server that has OpenAI's chat route, under some clients
// that each send a request as soon as their last is answered.
package loadtest

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"gonum.org/v1/gonum/stat"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/job"
)

// Options says what to send.
type Options struct {
	URL, Key, Model string
	// Each number of Clients is one test, in which each client sends Requests.
	Clients  []int
	Requests int
	// A prompt has PromptWords, each of which is one token in most vocabularies.
	PromptWords, OutputTokens int
	Progress                  job.Progress
}

// Row is one test.
type Row struct {
	Clients      int     `json:"clients"`
	Requests     int     `json:"requests"`
	Failed       int     `json:"failed"`
	PromptTokens int     `json:"prompt_tokens"`
	OutputTokens int     `json:"output_tokens"`
	Seconds      float64 `json:"seconds"`
	// TokensPerSecond counts the output of all clients over the whole test.
	TokensPerSecond float64     `json:"output_tokens_per_second"`
	FirstToken      Percentiles `json:"first_token_ms"`
	BetweenTokens   Percentiles `json:"between_tokens_ms"`
	Whole           Percentiles `json:"request_ms"`
}

// Percentiles are by the nearest rank.
type Percentiles struct {
	P50 float64 `json:"p50"`
	P90 float64 `json:"p90"`
	P99 float64 `json:"p99"`
}

func percentiles(times []time.Duration) Percentiles {
	if len(times) == 0 {
		return Percentiles{}
	}
	milliseconds := make([]float64, len(times))
	for i, took := range times {
		milliseconds[i] = 1000 * took.Seconds()
	}
	slices.Sort(milliseconds)
	at := func(share float64) float64 { return stat.Quantile(share, stat.Empirical, milliseconds, nil) }
	return Percentiles{at(0.5), at(0.9), at(0.99)}
}

type tester struct {
	Options
	client *http.Client
}

// Run sends one request that is not timed, and then the tests.
func Run(ctx context.Context, o Options) (rows []Row, err error) {
	address, err := url.Parse(o.URL)
	if err != nil || address.Host == "" || address.Scheme != "http" && address.Scheme != "https" {
		return nil, usageerr.Errorf("%q is not a server's URL, such as http://127.0.0.1:3690", o.URL)
	}
	if slices.Min(o.Clients) < 1 || slices.Max(o.Clients) > 4096 || min(o.Requests, o.PromptWords, o.OutputTokens) < 1 {
		return nil, usageerr.Errorf("--clients must be from 1 to 4096, and -r, -p and -n at least 1")
	}
	o.URL = strings.TrimSuffix(strings.TrimSuffix(o.URL, "/"), "/v1") + "/v1"
	transport := &http.Transport{MaxIdleConnsPerHost: slices.Max(o.Clients), Proxy: http.ProxyFromEnvironment}
	t := &tester{o, &http.Client{Transport: transport}}
	defer t.client.CloseIdleConnections()
	if t.Model == "" {
		t.Model = t.firstModel(ctx)
	}
	if _, err := t.ask(ctx, 1, 1); err != nil {
		return nil, fmt.Errorf("%s does not answer a chat: %w", o.URL, err)
	}
	for _, clients := range o.Clients {
		row, err := t.test(ctx, clients)
		rows = append(rows, row)
		if row.Failed == row.Requests || ctx.Err() != nil {
			return nil, cmp.Or(ctx.Err(), err)
		} else if err != nil {
			o.Progress.Warnf("%d of %d requests failed, such as with: %v", row.Failed, row.Requests, err)
		}
	}
	return rows, nil
}

func (t *tester) test(ctx context.Context, clients int) (row Row, failure error) {
	row = Row{Clients: clients, Requests: clients * t.Requests}
	var first, between, whole []time.Duration
	var group sync.WaitGroup
	var mutex sync.Mutex
	var done atomic.Int64
	began := time.Now()
	for range clients {
		group.Go(func() {
			for range t.Requests {
				a, err := t.ask(ctx, t.PromptWords, t.OutputTokens)
				mutex.Lock()
				t.Progress.Steps(fmt.Sprintf("%d clients", clients), done.Add(1), int64(row.Requests))
				if err != nil {
					row.Failed, failure = row.Failed+1, err
				} else {
					row.PromptTokens += a.Prompt
					row.OutputTokens += cmp.Or(a.Output, len(a.gaps))
					first = append(first, a.gaps[0])
					between = append(between, a.gaps[1:]...)
					whole = append(whole, a.whole)
				}
				mutex.Unlock()
			}
		})
	}
	group.Wait()
	row.Seconds = time.Since(began).Seconds()
	row.TokensPerSecond = float64(row.OutputTokens) / row.Seconds
	row.FirstToken, row.BetweenTokens, row.Whole = percentiles(first), percentiles(between), percentiles(whole)
	return row, failure
}

func (t *tester) send(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, t.URL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if t.Key != "" {
		request.Header.Set("Authorization", "Bearer "+t.Key)
	}
	response, err := t.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, 300)) // the status says enough
		return nil, errors.Join(fmt.Errorf("%s: %s", response.Status, bytes.TrimSpace(text)), response.Body.Close())
	}
	return response.Body, nil
}

func (t *tester) firstModel(ctx context.Context) string {
	var list struct{ Data []struct{ ID string } }
	if body, err := t.send(ctx, http.MethodGet, "/models", nil); err == nil {
		_ = errors.Join(json.NewDecoder(body).Decode(&list), body.Close()) // the chat will say what is wrong
	}
	if len(list.Data) == 0 {
		return "default"
	}
	return list.Data[0].ID
}

// words are drawn afresh for each prompt, so that no cache has it.
var words = strings.Fields("time year people way day man thing woman life child world school " +
	"state family student group country problem hand part place case week water")

type counts struct {
	Prompt int `json:"prompt_tokens"`
	Output int `json:"completion_tokens"`
}

type answered struct {
	counts
	gaps  []time.Duration // before each piece of text
	whole time.Duration
}

func (t *tester) ask(ctx context.Context, promptWords, tokens int) (a answered, err error) {
	var prompt strings.Builder
	for range promptWords {
		prompt.WriteString(" " + words[rand.IntN(len(words))])
	}
	request, _ := json.Marshal(map[string]any{ // it is only text and numbers
		"model": t.Model, "messages": []any{map[string]string{"role": "user", "content": prompt.String()}},
		"max_tokens": tokens, "ignore_eos": true,
		"temperature": 0, "stream": true, "stream_options": map[string]bool{"include_usage": true},
	})
	began := time.Now()
	body, err := t.send(ctx, http.MethodPost, "/chat/completions", request)
	if err != nil {
		return a, err
	}
	defer func() { _ = body.Close() }() // it was only read
	last, lines := began, bufio.NewScanner(body)
	for lines.Buffer(nil, 1<<20); lines.Scan(); {
		var chunk struct {
			Choices []struct{ Delta map[string]any }
			Usage   *counts
			Error   any
		}
		if data, ok := bytes.CutPrefix(lines.Bytes(), []byte("data:")); !ok || json.Unmarshal(data, &chunk) != nil {
			continue
		}
		a.counts = *cmp.Or(chunk.Usage, &a.counts)
		if chunk.Error != nil {
			return a, fmt.Errorf("%.300v", chunk.Error)
		}
		for _, choice := range chunk.Choices {
			if text, _ := cmp.Or(choice.Delta["reasoning_content"], choice.Delta["content"]).(string); text != "" {
				a.gaps, last = append(a.gaps, time.Since(last)), time.Now()
			}
		}
	}
	a.whole = time.Since(began)
	if a.gaps == nil {
		a.gaps = []time.Duration{a.whole}
	}
	return a, lines.Err()
}
