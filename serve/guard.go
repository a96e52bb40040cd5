package serve

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/server/api"
	"github.com/zenlm/zq/internal/server/host"
)

// recorder notes a reply's status.
type recorder struct {
	http.ResponseWriter
	status int
}

func (r *recorder) WriteHeader(status int) {
	r.status = status
	r.ResponseWriter.WriteHeader(status)
}

func (r *recorder) Unwrap() http.ResponseWriter { return r.ResponseWriter }

// openRoutes need no key, and quietRoutes are polled so often that they are not logged.
var (
	openRoutes  = []string{"GET /{$}", "GET /health", "GET /v1/health", "GET /ready"}
	quietRoutes = []string{"GET /health", "GET /v1/health", "GET /ready", "GET /metrics"}
)

// ServeHTTP logs a request by its route, since a path may hold anything.
func (s *server) ServeHTTP(writer http.ResponseWriter, r *http.Request) {
	began, w := time.Now(), &recorder{writer, http.StatusOK}
	_, route := s.routes.Handler(r)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if fault := s.refusal(w, r, route); fault != nil {
		api.RefuseUnread(w, r, fault)
	} else if r.Method == http.MethodOptions {
		w.WriteHeader(http.StatusNoContent)
	} else {
		s.dispatch(w, r)
	}
	s.requests.Add(1)
	s.host.Metrics.CountRequest(route, w.status)
	if !slices.Contains(quietRoutes, route) {
		seconds := time.Since(began).Seconds()
		s.Log.Info("request", "route", route, "status", w.status, "seconds", seconds, "client", r.RemoteAddr)
	}
}

func (s *server) dispatch(w http.ResponseWriter, r *http.Request) {
	if s.Timeout > 0 {
		ctx, cancel := context.WithTimeout(r.Context(), s.Timeout)
		defer cancel()
		r = r.WithContext(ctx)
	}
	s.routes.ServeHTTP(w, r)
}

func forbidden(format string, args ...any) *host.Fault {
	return &host.Fault{Status: http.StatusForbidden, Message: fmt.Sprintf(format, args...)}
}

func (s *server) refusal(w http.ResponseWriter, r *http.Request, route string) *host.Fault {
	origin := r.Header.Get("Origin")
	from, _ := url.Parse(origin)
	switch {
	// A page could point its own name at this machine, and then be of the same origin.
	case s.loopback && !isLocal(r.Host) && !listed(s.Hosts, hostName(r.Host)):
		return forbidden("the host name %.100q is not this server's: start it with --allow-host", r.Host)
	case origin != "" && listed(s.Origins, origin):
		w.Header().Set("Access-Control-Allow-Origin", origin)
		w.Header().Set("Access-Control-Allow-Methods", "GET, POST, DELETE")
		w.Header().Set("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
		w.Header().Set("Vary", "Origin")
	case origin != "" && (from == nil || from.Host != r.Host):
		return forbidden("pages from %.100q may not call this server: start it with --allow-origin", origin)
	}
	switch {
	case r.Method == http.MethodOptions || slices.Contains(openRoutes, route):
	case !s.hasKey(r):
		w.Header().Set("WWW-Authenticate", "Bearer")
		return &host.Fault{
			Status: http.StatusUnauthorized, Code: "invalid_api_key",
			Message: "the API key is wrong or missing: send the server's --api-key as a bearer token",
		}
	case route == "":
		return s.unknown(w, r)
	}
	return nil
}

func (s *server) unknown(w http.ResponseWriter, r *http.Request) *host.Fault {
	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodDelete} {
		if _, route := s.routes.Handler(&http.Request{Method: method, URL: r.URL}); route != "" {
			w.Header().Set("Allow", method)
			return &host.Fault{Status: http.StatusMethodNotAllowed, Message: "this route takes only " + method}
		}
	}
	if strings.HasPrefix(r.URL.Path, "/api/") && !s.Ollama {
		message := "Ollama's routes are off: start the server with --ollama-compat"
		return &host.Fault{Status: http.StatusNotFound, Message: message}
	}
	message := fmt.Sprintf("there is no route %.100q", r.URL.Path)
	return &host.Fault{Status: http.StatusNotFound, Code: "unknown_url", Message: message}
}

func (s *server) hasKey(r *http.Request) bool {
	_, bearer, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	wanted := sha256.Sum256([]byte(s.APIKey))
	return s.APIKey == "" || slices.ContainsFunc([]string{bearer, r.Header.Get("X-Api-Key")}, func(key string) bool {
		given := sha256.Sum256([]byte(key))
		return subtle.ConstantTimeCompare(given[:], wanted[:]) == 1
	})
}

func hostName(address string) string { return (&url.URL{Host: address}).Hostname() }

func isLocal(address string) bool {
	name := strings.ToLower(hostName(address))
	return name == "localhost" || net.ParseIP(name).IsLoopback()
}

func listed(allowed []string, name string) bool {
	return slices.ContainsFunc(allowed, func(own string) bool {
		return own == "*" || strings.EqualFold(strings.TrimSuffix(own, "/"), name)
	})
}
