package postgres

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

// patience is how long a server may take over a short query.
const patience = time.Minute

// pinned overrides whatever the server, the role or the URL sets.
var pinned = map[string]string{
	"row_security":                  "off", // an error, rather than fewer rows
	"statement_timeout":             "0",
	"default_transaction_isolation": "read committed",
	"default_transaction_read_only": "off",
	"synchronous_commit":            "local", // flush, and wait for no standby
	"jit":                           "off",
}

// preset may be overridden in the URL. The timeouts free the slot and the
// locks of a process that is frozen or cut off.
var preset = map[string]string{
	"application_name":                    "tailrace",
	"lock_timeout":                        "30s",
	"wal_sender_timeout":                  "30s",
	"idle_in_transaction_session_timeout": "60s",
	"tcp_user_timeout":                    "120s",
	"tcp_keepalives_idle":                 "60s",
}

// configure returns the settings that every connection starts from.
func configure(url string) (*pgxpool.Config, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	c := config.ConnConfig
	params := map[string]string{}
	for _, layer := range []map[string]string{preset, c.RuntimeParams, pinned, codec.Settings} {
		for name, value := range layer {
			params[strings.ToLower(name)] = value
		}
	}
	c.RuntimeParams = params
	if c.ConnectTimeout == 0 {
		c.ConnectTimeout = 15 * time.Second
	}
	dial := c.DialFunc
	c.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return newSocket(conn), nil
	}
	c.AfterConnect = prepareSession
	return config, nil
}

// withParams returns a copy of config with more session settings.
func withParams(config *pgxpool.Config, params map[string]string) *pgxpool.Config {
	config = config.Copy()
	maps.Copy(config.ConnConfig.RuntimeParams, params)
	return config
}

// prepareSession checks the version, and turns off the timeouts that not every version has.
func prepareSession(ctx context.Context, conn *pgconn.PgConn) error {
	var major int
	version := conn.ParameterStatus("server_version")
	if _, err := fmt.Sscanf(version, "%d", &major); err != nil || major < 14 {
		return change.Faultf(change.StopJob, "the server is PostgreSQL %s", version).WithFix("upgrade it to version 14 or later")
	}
	return conn.Exec(ctx, `SELECT set_config(name, '0', false)
		FROM unnest(ARRAY['idle_session_timeout', 'transaction_timeout']) name WHERE current_setting(name, true) <> '0'`).Close()
}

// The error codes that we act on.
const (
	codeNoPrivilege        = "42501"
	codeUndefinedObject    = "42704"
	codeUndefinedFunction  = "42883"
	codeTooManyConnections = "53300"
	codeLimitExceeded      = "53400"
	codeObjectInUse        = "55006"
)

// codeOf returns the server's code for err, or "" if the server did not raise it.
func codeOf(err error) string {
	if pg, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pg.Code
	}
	return ""
}

// connectFault classes an error from connecting. Those that it does not know may pass.
func connectFault(err error) error {
	if _, ok := errors.AsType[*pgconn.ConnectError](err); !ok || change.ClassOf(err) != change.Passing {
		return err
	}
	stop := &change.Fault{Class: change.StopJob, Err: err}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch code := codeOf(err); {
	case code == "28P01":
		return stop.WithFix("correct the user or the password, in the URL, PGPASSWORD or ~/.pgpass")
	case code == "28000":
		return stop.WithFix("check that the role exists and may log in, and that pg_hba.conf admits it from this host with this sslmode")
	case code == "3D000":
		return stop.WithFix("correct the database's name in the URL")
	case code == codeNoPrivilege:
		return stop.WithFix("grant the role CONNECT on the database, and REPLICATION (on Amazon RDS, the role rds_replication)")
	case code == codeUndefinedObject, code == "22023", code == "55P02":
		stop.Class = change.Usage
		return stop.WithFix("correct or remove that parameter of the URL")
	case code != "":
		return err
	case untrusted, strings.Contains(err.Error(), "x509: "):
		return stop.WithFix("set sslrootcert to the authority that signed the server's certificate, and use a host name that the certificate has")
	case strings.Contains(err.Error(), "server refused TLS") && !strings.Contains(err.Error(), "\n"):
		return stop.WithFix("turn on ssl in the server, or lower sslmode in the URL")
	}
	return err
}

// pause waits for d, or until ctx ends.
func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// every calls f at intervals until stop is called, which waits for it.
func every(interval time.Duration, f func()) (stop func()) {
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-quit:
				return
			case <-ticker.C:
				f()
			}
		}
	}()
	return func() {
		close(quit)
		<-done
	}
}
