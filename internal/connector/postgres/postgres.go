// Package postgres connects to PostgreSQL 14 and later. As a source it loads
// tables by binary COPY and follows them through the pgoutput plugin. As a
// target it is a dialect of package relational.
package postgres

import (
	"errors"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Kind describes PostgreSQL.
var Kind = connector.Kind{
	Name:       "postgres",
	Schemes:    []string{"postgres", "postgresql"},
	Settings:   []string{"publication", "slot"},
	Abilities:  "source: parallel, resumable load; logical replication. target: tables, in whole transactions",
	TestedOn:   "PostgreSQL 15 and 18",
	Address:    address,
	OpenSource: openSource,
	OpenTarget: openTarget,
}

// system is the change.Schema.System of our tables.
const system = "postgres"

func address(raw string) (string, error) {
	config, err := parseURL(raw)
	if err != nil {
		return "", err
	}
	c := config.ConnConfig
	u := url.URL{Scheme: "postgres", Host: net.JoinHostPort(c.Host, strconv.Itoa(int(c.Port))), Path: "/" + c.Database}
	return u.String(), nil
}

// parseURL quotes no part of a URL that it refuses, since an unescaped
// password can spill into any of them.
func parseURL(raw string) (*pgxpool.Config, error) {
	malformed := change.Faultf(change.Usage, "the PostgreSQL URL is malformed").
		WithFix("write postgres://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, and percent-encode any of @ : / ? # %% in the password")
	if hasStrayAt(raw) {
		return nil, malformed
	}
	config, err := pgxpool.ParseConfig(raw)
	if parse, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
		cause := *parse
		cause.ConnString = ""
		text := strings.TrimPrefix(cause.Error(), "cannot parse ``: ")
		if _, err := url.Parse(raw); err == nil && !strings.HasPrefix(text, "failed to parse as") {
			return nil, change.Faultf(change.Usage, "the PostgreSQL URL has a wrong parameter: %s", text).
				WithFix("correct the parameter, or the PG variable that stands for it")
		}
	}
	if err != nil {
		return nil, malformed
	}
	if c := config.ConnConfig; c.Database == "" {
		c.Database = c.User
	}
	return config, nil
}

// hasStrayAt reports an @ that may end a password which the driver would read as a host, a database or a parameter.
func hasStrayAt(raw string) bool {
	_, rest, _ := strings.Cut(raw, "://")
	place, query, _ := strings.Cut(rest, "?")
	authority, path, _ := strings.Cut(place, "/")
	switch ats := strings.Count(authority, "@"); {
	case ats > 1, strings.Contains(path, "@"):
		return true
	case ats == 1:
		return false
	}
	return slices.ContainsFunc(strings.Split(query, "&"), func(parameter string) bool {
		name, _, _ := strings.Cut(parameter, "=")
		return strings.Contains(parameter, "@") && name != "user" && name != "password"
	})
}

// quote returns a name, or the parts of a qualified one, as SQL.
func quote(parts ...string) string { return pgx.Identifier(parts).Sanitize() }

// literal returns text as SQL, given standard_conforming_strings.
func literal(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }
