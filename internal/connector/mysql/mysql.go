// Package mysql connects to MySQL 8 and MariaDB 10.5, and later versions. As a
// target it is a dialect of package relational.
package mysql

import (
	"cmp"
	"crypto/tls"
	"errors"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	driver "github.com/go-sql-driver/mysql"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Kind describes MySQL and MariaDB.
var Kind = connector.Kind{
	Name:      "mysql",
	Schemes:   []string{"mysql", "mariadb"},
	Abilities: "target: tables, in whole transactions",
	TestedOn:  "MySQL 9 and MariaDB 10.11",
	Address: func(raw string) (string, error) {
		config, err := parseURL(raw)
		if err != nil {
			return "", err
		}
		return (&url.URL{Scheme: "mysql", Host: config.Addr, Path: "/" + config.DBName}).String(), nil
	},
	OpenTarget: openTarget,
}

// parseURL quotes no part of a URL that it refuses, since an unescaped password can spill into any of them.
func parseURL(raw string) (*driver.Config, error) {
	const form = "write mysql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, and percent-encode any of @ : / ? # %% in the password"
	u, err := url.Parse(raw)
	if err != nil || u.Opaque != "" || u.Fragment != "" || strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, change.Faultf(change.Usage, "the MySQL URL is malformed").WithFix(form)
	}
	query, err := url.ParseQuery(u.RawQuery)
	if len(u.Path) < 2 || err != nil {
		return nil, change.Faultf(change.Usage, "the MySQL URL is malformed, or names no database").WithFix(form)
	}
	socket := query.Get("socket")
	if query.Del("socket"); !query.Has("tls") && socket == "" {
		query.Set("tls", "preferred")
	}
	address := net.JoinHostPort(cmp.Or(u.Hostname(), "localhost"), cmp.Or(u.Port(), "3306"))
	config, err := parseOptions(address, query)
	if err != nil {
		return nil, change.Faultf(change.Usage, "the MySQL URL has a wrong parameter: %w", err).WithFix("correct the parameter")
	}
	if socket != "" {
		config.Net, config.Addr = "unix", socket
	}
	password, _ := u.User.Password()
	config.User, config.Passwd, config.DBName = u.User.Username(), cmp.Or(password, os.Getenv("MYSQL_PWD")), u.Path[1:]
	config.Timeout = cmp.Or(config.Timeout, 15*time.Second)
	config.Logger = &driver.NopLogger{}
	return config, nil
}

func parseOptions(address string, query url.Values) (*driver.Config, error) {
	if query.Has("strict") { // The driver panics at it.
		return nil, errors.New("strict is not one")
	}
	return driver.ParseDSN("tcp(" + address + ")/?" + query.Encode())
}

// codeOf returns the server's number for err, or 0 if the server did not raise it.
func codeOf(err error) uint16 {
	if e, ok := errors.AsType[*driver.MySQLError](err); ok {
		return e.Number
	}
	return 0
}

// connectFault classes an error from connecting. Those that it does not know may pass.
func connectFault(err error) error {
	stop := change.Faultf(change.StopJob, "connect to MySQL: %w", err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch code := codeOf(err); {
	case code == 1045, code == 1698, code == 1130:
		return stop.WithFix("correct the user or the password, in the URL or MYSQL_PWD")
	case code == 1044, code == 1049:
		return stop.WithFix("create the URL's database, and grant the user ALL on it")
	case code == 1193, code == 1231, code == 1232, code == 1064:
		stop.Class = change.Usage
		return stop.WithFix("correct or remove that parameter of the URL")
	case untrusted, errors.Is(err, driver.ErrNoTLS):
		return stop.WithFix("turn on TLS in the server, and name the authority that signed its certificate in SSL_CERT_FILE")
	}
	return stop.Err
}

func quote(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func literal(text string) string { return string(appendLiteral(nil, []byte(text))) }

// appendLiteral relies on a UTF-8 session without NO_BACKSLASH_ESCAPES.
func appendLiteral(dst, text []byte) []byte {
	dst = append(dst, '\'')
	for _, c := range text {
		switch c {
		case '\'', '\\':
			dst = append(dst, c, c)
		case 0:
			dst = append(dst, '\\', '0')
		default:
			dst = append(dst, c)
		}
	}
	return append(dst, '\'')
}
