package lab

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
)

// StoreProxy stands on loopback between a test's client and its object store.
type StoreProxy struct {
	// Endpoint replaces the store's.
	Endpoint string

	mu       sync.Mutex
	meddle   Meddler
	requests []string
}

// Meddler handles a request. store passes it on.
type Meddler func(w http.ResponseWriter, r *http.Request, store http.Handler)

// NewProxy returns a proxy that lasts as long as the test, and at first passes everything on.
func (s *ObjectStore) NewProxy(t testing.TB) *StoreProxy {
	t.Helper()
	to, err := url.Parse(s.Endpoint)
	must(t, err)
	transport := &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 32}
	store := &httputil.ReverseProxy{
		Transport: transport,
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = to.Scheme, to.Host }, // Host is signed, and stays
		ModifyResponse: func(r *http.Response) error {
			if next := r.Header.Get("Location"); next != "" { // where an upload goes on
				r.Header.Set("Location", strings.Replace(next, to.Host, r.Request.Host, 1))
			}
			return nil
		},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { HangUp() },
	}
	p := &StoreProxy{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		target, _ := url.QueryUnescape(r.RequestURI)
		p.mu.Lock()
		meddle := p.meddle
		p.requests = append(p.requests, r.Method+" "+target)
		p.mu.Unlock()
		if meddle == nil {
			store.ServeHTTP(w, r)
		} else {
			meddle(w, r, store)
		}
	}))
	t.Cleanup(func() {
		server.Close()
		transport.CloseIdleConnections()
	})
	p.Endpoint = server.URL + to.Path
	return p
}

// Meddle hands the requests from now on to m, which may be nil.
func (p *StoreProxy) Meddle(m Meddler) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.meddle = m
}

// Requests returns the method and target of each request since the last call.
func (p *StoreProxy) Requests() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	requests := p.requests
	p.requests = nil
	return requests
}

// HangUp, in a Meddler, closes the connection with no reply.
func HangUp() { panic(http.ErrAbortHandler) }
