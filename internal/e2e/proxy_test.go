package e2e

import (
	"net"
	"net/url"
	"sync"
	"testing"
)

// proxy stands between the program and a test's server, and holds traffic back on demand.
type proxy struct {
	// url is the server's, with the proxy's address.
	url string

	mu      sync.Mutex
	changed *sync.Cond
	links   []*link
	// bulk is the bytes that a new link carries to its client before it is held, or 0.
	bulk int
}

// link is one connection. While it is held, both its sockets stay open and nothing passes.
type link struct {
	client, server net.Conn
	held           bool
	allowance      int
}

func startProxy(t *testing.T, serverURL string) *proxy {
	u, err := url.Parse(serverURL)
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	address := u.Host
	u.Host = listener.Addr().String()
	p := &proxy{url: u.String()}
	p.changed = sync.NewCond(&p.mu)
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			if server, err := net.Dial("tcp", address); err == nil {
				p.join(&link{client: client, server: server})
			} else {
				_ = client.Close()
			}
		}
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		p.releaseAll()
	})
	return p
}

func (p *proxy) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
	p.changed.Broadcast()
}

func (p *proxy) join(l *link) {
	p.change(func() { l.allowance, p.links = p.bulk, append(p.links, l) })
	go p.forward(l, l.client, l.server)
	go p.forward(l, l.server, l.client)
}

func (p *proxy) forward(l *link, from, to net.Conn) {
	defer from.Close()
	defer to.Close()
	for buffer := make([]byte, 64<<10); ; {
		n, err := from.Read(buffer)
		p.change(func() {
			if from == l.server && l.allowance > 0 {
				l.allowance -= n
				l.held = l.held || l.allowance <= 0
			}
			for l.held {
				p.changed.Wait()
			}
		})
		if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
			return
		}
	}
}

// holdBulk holds each new connection once it has brought 512 KiB, which stops a load in mid-chunk.
func (p *proxy) holdBulk() { p.change(func() { p.bulk = 512 << 10 }) }

// holdOpen leaves the present connections half-open, as a failed router does. New ones work.
func (p *proxy) holdOpen() {
	p.change(func() {
		for _, l := range p.links {
			l.held = true
		}
	})
}

func (p *proxy) held() (n int) {
	p.change(func() {
		for _, l := range p.links {
			if l.held {
				n++
			}
		}
	})
	return n
}

func (p *proxy) releaseOne() {
	p.change(func() {
		for _, l := range p.links {
			if l.held {
				l.held = false
				return
			}
		}
	})
}

func (p *proxy) releaseAll() {
	p.change(func() {
		p.bulk = 0
		for _, l := range p.links {
			l.held, l.allowance = false, 0
		}
	})
}
