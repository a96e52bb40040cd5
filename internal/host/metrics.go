package host

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/zenlm/zq/internal/schedule"
)

// Metrics are a host's. Their names are released: dashboards depend on them.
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
		return add.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.002, 2, 18)})
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return add.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	gauge := func(name, help string, of func(*loaded) int64) {
		add.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() (sum float64) {
			h.mutex.Lock()
			defer h.mutex.Unlock()
			for _, e := range h.entries {
				if e.model != nil && e.model.scheduler != nil {
					sum += float64(of(e.model))
				}
			}
			return sum
		})
	}
	m.firstToken = latency("zq_first_token_seconds", "Time from a request's arrival to its first token.")
	m.betweenTokens = latency("zq_between_tokens_seconds", "Time between two tokens of an answer.")
	m.requests = counter("zq_requests_total", "Requests, by route and HTTP status.", "route", "status")
	m.tokens = counter("zq_tokens_total", "Tokens of prompts and of output, and those drafted and accepted.", "kind")
	m.cached = counter("zq_cached_tokens_total", "Tokens of prompts that were found in a cache.", "tier")
	gauge("zq_sequences_running", "Sequences in the batch.", func(m *loaded) int64 { return int64(len(m.scheduler.Status().Running)) })
	gauge("zq_sequences_waiting", "Sequences in the queue.", func(m *loaded) int64 { return int64(m.scheduler.Status().Waiting) })
	gauge("zq_kv_used_bytes", "KV pages that sequences hold.", func(m *loaded) int64 { return int64(m.scheduler.Status().PagesInUse) * int64(m.pageBytes) })
	gauge("zq_kv_cached_bytes", "KV pages that are kept for reuse.", func(m *loaded) int64 { return int64(m.scheduler.Status().PagesCached) * int64(m.pageBytes) })
	gauge("zq_kv_limit_bytes", "The size of the KV pools.", func(m *loaded) int64 { return int64(m.pages) * int64(m.pageBytes) })
	m.count(schedule.Usage{}, 0) // so that each series is there from the start
	return m
}

func (m *Metrics) count(u schedule.Usage, output int) {
	for kind, count := range map[string]int{"prompt": u.Prompt, "output": output, "drafted": u.Drafted, "accepted": u.Accepted} {
		m.tokens.WithLabelValues(kind).Add(float64(count))
	}
	m.cached.WithLabelValues("memory").Add(float64(u.Memory))
	m.cached.WithLabelValues("disk").Add(float64(u.Disk))
}

// CountRequest notes one that has ended.
func (m *Metrics) CountRequest(route string, status int) {
	m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
}
