package host

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/zenlm/zq/internal/server/scheduler"
)

// Metrics are a host's Prometheus metrics. Their names are released: dashboards depend on them.
type Metrics struct {
	*prometheus.Registry
	firstToken, betweenTokens prometheus.Histogram
	requests, tokens, cached  *prometheus.CounterVec
}

func newMetrics(h *Host) *Metrics {
	m := &Metrics{Registry: prometheus.NewRegistry()}
	m.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	add := promauto.With(m.Registry)
	latency := func(name, help string) prometheus.Histogram {
		buckets := prometheus.ExponentialBuckets(0.002, 2, 18)
		return add.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets})
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return add.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	gauge := func(name, help string, of func(load) int) {
		add.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(of(h.load())) })
	}
	m.firstToken = latency("zq_first_token_seconds", "Time from a request's arrival to its first token.")
	m.betweenTokens = latency("zq_between_tokens_seconds", "Time between two tokens of an answer.")
	m.requests = counter("zq_requests_total", "Requests, by route and HTTP status.", "route", "status")
	m.tokens = counter("zq_tokens_total", "Tokens of prompts and of output, and those drafted and accepted.", "kind")
	m.cached = counter("zq_cached_tokens_total", "Tokens of prompts that were found in a cache.", "tier")
	gauge("zq_sequences_running", "Sequences in the batch.", func(l load) int { return l.running })
	gauge("zq_sequences_waiting", "Sequences in the queue.", func(l load) int { return l.waiting })
	gauge("zq_kv_used_bytes", "KV pages that sequences hold.", func(l load) int { return l.usedBytes })
	gauge("zq_kv_cached_bytes", "KV pages that are kept for reuse.", func(l load) int { return l.cachedBytes })
	gauge("zq_kv_limit_bytes", "The size of the KV pools.", func(l load) int { return l.poolBytes })
	m.count(scheduler.Usage{}, 0) // so that each series is there from the start
	return m
}

// load sums up the schedulers.
type load struct{ running, waiting, usedBytes, cachedBytes, poolBytes int }

func (h *Host) load() (sum load) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for _, e := range h.entries {
		m := e.model
		if m == nil || m.scheduler == nil {
			continue
		}
		status := m.scheduler.Status()
		sum.running += len(status.Running)
		sum.waiting += status.Waiting
		sum.usedBytes += status.PagesInUse*m.pageBytes + status.WindowsInUse*m.windowBytes
		sum.cachedBytes += status.PagesCached*m.pageBytes + status.WindowsCached*m.windowBytes
		sum.poolBytes += int(m.poolBytes())
	}
	return sum
}

func (m *Metrics) count(u scheduler.Usage, output int) {
	counts := map[string]int{"prompt": u.Prompt, "output": output, "drafted": u.Drafted, "accepted": u.Accepted}
	for kind, count := range counts {
		m.tokens.WithLabelValues(kind).Add(float64(count))
	}
	m.cached.WithLabelValues("memory").Add(float64(u.Memory))
	m.cached.WithLabelValues("disk").Add(float64(u.Disk))
}

// CountRequest counts a request that has ended.
func (m *Metrics) CountRequest(route string, status int) {
	m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
}
