package postgres

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/url"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

func TestAddress(t *testing.T) {
	for raw, want := range map[string]string{
		"postgresql://app:s%40cret@db.example/shop?sslmode=disable":  "postgres://db.example:5432/shop",
		"postgres://[::1]:6000/a%20b?user=me@corp&password=s%40cret": "postgres://[::1]:6000/a%20b",
		"postgres://app@db.example:5432":                             "postgres://db.example:5432/app",
	} {
		t.Setenv("PGPORT", "")
		t.Setenv("PGDATABASE", "")
		if got, err := Kind.Address(raw); got != want || err != nil {
			t.Errorf("%s gives %q, %v", raw, got, err)
		}
	}
}

func TestBadURLsShowNoPassword(t *testing.T) {
	for _, raw := range []string{
		"postgres://app:MARK%zzMARK@127.0.0.1/shop",
		"postgres://app:MARK@MARK@127.0.0.1/shop",
		"postgres://app:12/MARK@127.0.0.1/shop",
		"postgres://app:12?MARK=x@127.0.0.1/shop",
		"postgres://app:MARK/x?MARK@127.0.0.1/shop",
		"postgres://app:12/MARK?MARK=@127.0.0.1/shop",
		"postgres://app:MARK@127.0.0.1:port/shop",
		"postgres://app:MARK/shop",
		"postgres://app:MARK@127.0.0.1/shop?sslmode=sometimes",
		"postgres://app@127.0.0.1/shop?password=MARK&connect_timeout=soon",
		"postgres://app@127.0.0.1/shop?password=MARK&MARK",
		"postgres://app:MARK@127.0.0.1/shop?sslmode=verify-full&sslrootcert=" + filepath.Join(t.TempDir(), "absent"),
	} {
		_, opening := Kind.OpenSource(t.Context(), connector.Config{URL: raw})
		_, naming := Kind.Address(raw)
		for _, err := range []error{opening, naming} {
			if change.ClassOf(err) != change.Usage || change.FixOf(err) == "" || strings.Contains(err.Error(), "MARK") {
				t.Errorf("%s gives %v", raw, err)
			}
		}
	}
}

// certificate returns a self-signed one for the loopback address, and its key.
func certificate(f *fixture) (cert, key []byte) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	f.must(err)
	template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
	cert, err = x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	f.must(err)
	key, err = x509.MarshalPKCS8PrivateKey(private)
	f.must(err)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})
}

func TestLoginAndTLS(t *testing.T) {
	eachPrivateServer(t, nil, func(p privateServer) {
		at := func(login, path string) string {
			return fmt.Sprintf("postgres://%s@127.0.0.1:%d/%s", login, p.pg.Port, path)
		}
		refused := func(url string, class change.Class, phrase string) {
			p.Helper()
			p.open(url, nil)
			_, err := p.src.Head(p.Context())
			if p.expectFault(err, class, phrase); strings.Contains(err.Error(), "MARK") {
				p.Fatalf("a password is in %q", err)
			}
		}
		refused(at("postgres", "postgres?sslmode=require"), change.StopJob, "turn on ssl")
		refused(at("postgres", "absent"), change.StopJob, "database's name")
		refused(at("nobody", "postgres"), change.StopJob, "role exists")
		refused(at("postgres", "postgres?slots=1"), change.Usage, `"slots"`)

		cert, key := certificate(p.fixture)
		stranger, _ := certificate(p.fixture)
		p.write("server.crt", cert)
		p.write("stranger.crt", stranger)
		p.write("key", key)
		p.exec(`CREATE ROLE app LOGIN SUPERUSER PASSWORD 'MARK/right'`, `ALTER SYSTEM SET ssl = on`, `INSERT INTO t SELECT g, repeat('x', g % 500) FROM generate_series(10, 9999) g`)
		p.restart(`umask 077; cat key > server.key; printf 'host all postgres all trust\nhostssl all app all scram-sha-256\n' > pg_hba.conf`)
		const right = "app:MARK%2Fright"
		trusting := func(file string) string {
			return "postgres?sslmode=verify-full&sslrootcert=" + filepath.Join(p.pg.Dir, file)
		}
		refused(at("app:MARK-wrong", trusting("server.crt")), change.StopJob, "password")
		refused(at(right, trusting("stranger.crt")), change.StopJob, "sslrootcert")
		refused(at(right, "postgres?sslmode=disable"), change.StopJob, "pg_hba.conf")

		p.open(at(right, trusting("server.crt")), nil)
		m, cut := p.load("t")
		sink := sourcetest.NewSink(m)
		finish := sourcetest.Follow(p, p.src, cut, false, sink)
		time.Sleep(3 * connector.IdleEvery) // TLS must outlive read deadlines.
		p.exec(`UPDATE t SET v = v || 'y'`)
		finish()
		p.expectExact(m)
		if len(m.Rows()) != 9992 || p.logged.has("MARK") {
			p.Fatalf("got %d rows, and the log %s", len(m.Rows()), &p.logged.text)
		}
	})
}

// gate drops what is written while it is shut.
type gate struct {
	to   io.Writer
	shut *atomic.Bool
}

func (g gate) Write(p []byte) (int, error) {
	if g.shut.Load() {
		return len(p), nil
	}
	return g.to.Write(p)
}

func TestHalfOpenStream(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		m, cut := f.load("t")
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		f.must(err)
		defer listener.Close()
		proxied, err := url.Parse(withQuery(f.admin, "wal_sender_timeout=1s"))
		f.must(err)
		var shut atomic.Bool
		go func(target string) {
			for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
				if server, err := net.Dial("tcp", target); err == nil {
					defer client.Close()
					defer server.Close()
					go func() { _, _ = io.Copy(gate{server, &shut}, client) }()
					go func() { _, _ = io.Copy(gate{client, &shut}, server) }()
				}
			}
		}(proxied.Host)
		proxied.Host = listener.Addr().String()

		f.open(proxied.String(), nil)
		sink := sourcetest.NewSink(m)
		sink.OnCommit = func() { shut.Store(true) }
		f.exec(`DELETE FROM t`)
		f.expectFault(f.src.Stream(f.Context(), cut, false, sink), change.Passing, "gone silent")
		f.await(`SELECT NOT active FROM pg_replication_slots WHERE database = current_database()`)
	})
}
