// Package serve answers the clients of OpenAI, Anthropic, Ollama and llama-server over HTTP, and those of MCP.
package serve

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/server/api"
	"github.com/zenlm/zq/internal/server/host"
	"github.com/zenlm/zq/internal/server/mcp"
	"github.com/zenlm/zq/internal/server/scheduler"
)

// Result says what a server did.
type Result struct {
	Requests int64 `json:"requests"`
}

type server struct {
	Options
	host     *host.Host
	bodies   *api.Bodies
	routes   *http.ServeMux
	loopback bool
	ready    atomic.Bool
	requests atomic.Int64
}

// open returns the host, and a function that closes it.
func (o *Options) open(ctx context.Context) (*host.Host, func(), error) {
	settings, err := o.settle()
	if err != nil {
		return nil, nil, err
	}
	disconnect := func() {}
	if o.MCPConfig != "" {
		settings.Toolbox, disconnect, err = mcp.Connect(ctx, o.MCPConfig, cmp.Or(o.MCPRounds, 8), o.Log)
		if err != nil {
			return nil, nil, err
		}
	}
	h, err := host.New(settings)
	if err != nil {
		disconnect()
		return nil, nil, err
	}
	return h, func() {
		h.Close()
		disconnect()
	}, nil
}

// Run serves until ctx ends, which is no error, or until a GPU fails for good. It then lets the requests under
// way finish.
func Run(ctx context.Context, o Options) (Result, error) {
	failed := make(chan error, 1)
	defer cuda.NotifyFatal(failed)()
	h, closeHost, err := o.open(ctx)
	if err != nil {
		return Result{}, err
	}
	defer closeHost()
	s := &server{Options: o, host: h, bodies: o.bodies(host.MemoryLimit())}
	listener, url, err := s.listen()
	if err != nil {
		return Result{}, err
	}
	s.route()
	work, abandon := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abandon(scheduler.ErrClosed)
	web := &http.Server{
		Handler: s, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 1 << 16,
		BaseContext: func(net.Listener) context.Context { return work },
		ErrorLog:    slog.NewLogLogger(o.Log.Handler(), slog.LevelWarn),
	}
	ended := make(chan error, 1)
	go func() { ended <- web.Serve(listener) }()
	err = h.Preload(ctx)
	if err == nil {
		s.ready.Store(true)
		o.Log.Info("ready", "url", url, "body_limit", s.bodies.Limit, "bodies_in_flight", s.bodies.InFlight)
		if o.Ready != nil {
			o.Ready(url)
		}
		select {
		case <-ctx.Done():
		case err = <-ended:
		case err = <-failed:
		}
	}
	s.ready.Store(false)
	if ctx.Err() != nil {
		err = nil
	}
	if !drain(web, cmp.Or(o.Drain, 30*time.Second)) {
		o.Log.Warn("requests are cut off, since --drain-timeout has passed")
		abandon(scheduler.ErrClosed)
		drain(web, time.Second) // for their last words
	}
	_ = web.Close() // the listener is closed already
	return Result{s.requests.Load()}, err
}

func drain(web *http.Server, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return web.Shutdown(ctx) == nil
}

// RunMCP offers the models as tools to the MCP client at the other end of two streams, until that leaves.
func RunMCP(ctx context.Context, o Options, in io.Reader, out io.Writer) error {
	h, closeHost, err := o.open(ctx)
	if err != nil {
		return err
	}
	defer closeHost()
	return mcp.Serve(ctx, h, in, out)
}

// loadKeyPair is tls.LoadX509KeyPair for files that may have a byte order mark, as Windows saves them.
func loadKeyPair(certificate, key string) (tls.Certificate, error) {
	var texts [2][]byte
	for i, path := range []string{certificate, key} {
		data, err := os.ReadFile(path)
		if err != nil {
			return tls.Certificate{}, err
		}
		texts[i], err = pyjson.Text(data)
		if err != nil {
			return tls.Certificate{}, fmt.Errorf("%s: %w", path, err)
		}
	}
	return tls.X509KeyPair(texts[0], texts[1])
}

func (s *server) listen() (listener net.Listener, url string, err error) {
	var certificate tls.Certificate
	if s.Certificate != "" {
		certificate, err = loadKeyPair(s.Certificate, s.Key)
		if err != nil {
			return nil, "", fmt.Errorf("--tls-cert and --tls-key must be a pair of PEM files: %w", err)
		}
	}
	listener, err = net.Listen("tcp", cmp.Or(s.Address, "127.0.0.1:3690"))
	if err != nil {
		return nil, "", fmt.Errorf("%w: choose another --host or --port", err)
	}
	address := listener.Addr().(*net.TCPAddr)
	s.loopback = address.IP.IsLoopback()
	if !s.loopback && s.APIKey == "" {
		s.Log.Warn("anyone who can reach this address can use the server: set --api-key", "address", address.String())
	}
	if s.Certificate == "" {
		return listener, "http://" + address.String(), nil
	}
	config := &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	return tls.NewListener(listener, config), "https://" + address.String(), nil
}

func (s *server) route() {
	s.routes = http.NewServeMux()
	api.Register(s.routes, api.Options{
		Host: s.host, Log: s.Log, Bodies: s.bodies, Ignore: s.IgnoreFields, Ollama: s.Ollama, Manage: s.OllamaManage,
	})
	s.host.Metrics.MustRegister(prometheus.NewGaugeFunc(
		prometheus.GaugeOpts{Name: "zq_bodies_in_flight_bytes", Help: "Bodies of the requests under way."},
		func() float64 { return float64(s.bodies.Held()) },
	))
	s.routes.Handle("GET /metrics", promhttp.HandlerFor(s.host.Metrics, promhttp.HandlerOpts{}))
	s.routes.HandleFunc("GET /{$}", servePage)
	for _, pattern := range []string{"GET /health", "GET /v1/health"} {
		s.routes.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) {
			api.Reply(w, http.StatusOK, map[string]string{"status": "ok"})
		})
	}
	s.routes.HandleFunc("GET /ready", func(w http.ResponseWriter, r *http.Request) {
		if s.ready.Load() {
			api.Reply(w, http.StatusOK, map[string]string{"status": "ready"})
		} else {
			message := "the server is loading its model, or shutting down"
			api.Refuse(w, r, &host.Fault{Status: http.StatusServiceUnavailable, Message: message})
		}
	})
	if s.MCPServer {
		s.routes.Handle("/mcp", s.bodies.Admit(mcp.Handler(s.host)))
	}
}
