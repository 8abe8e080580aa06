package postgres

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace/tailrace/internal/connector"
)

// source implements connector.Source.
type source struct {
	log     *slog.Logger
	config  *pgxpool.Config
	catalog *pgxpool.Pool // for short queries; see ask

	// ownName is that of the slot and the publication that we make. The other
	// two are the ones in use, which a setting may have replaced with a DBA's.
	ownName, slot, publication string
	dbaSlot, dbaPublication    bool

	known     discovery
	retaining sync.Mutex

	acknowledged atomic.Uint64
	streaming    atomic.Bool // the main stream is open
	textOnly     atomic.Bool // a binary stream has met a type that it cannot carry
}

// catalogParams keeps catalog queries linear when statistics predate thousands
// of tables, and saves planning them again.
var catalogParams = map[string]string{
	"enable_seqscan":  "off",
	"plan_cache_mode": "force_generic_plan",
	"lock_timeout":    "5s",
}

func openSource(ctx context.Context, c connector.Config) (connector.Source, error) {
	config, err := configure(c.URL)
	if err != nil {
		return nil, err
	}
	name, slot, publication := ownName(c.Pipeline, config.ConnConfig.Database), c.Settings["slot"], c.Settings["publication"]
	s := &source{
		log: cmp.Or(c.Log, slog.Default()), config: config, ownName: name,
		slot: cmp.Or(slot, name), dbaSlot: slot != "",
		publication: cmp.Or(publication, name), dbaPublication: publication != "",
	}
	catalog := withParams(config, catalogParams)
	catalog.MaxConns = 4
	if s.catalog, err = pgxpool.NewWithConfig(ctx, catalog); err != nil {
		return nil, err
	}
	return s, nil
}

// ownName is valid for a slot and at most 63 bytes. Slots are named across a
// whole server, so the hash tells databases apart, as well as pipelines that
// differ only in what had to be replaced or cut.
func ownName(pipeline, database string) string {
	sum := sha256.Sum256([]byte(pipeline + "/" + database))
	return fmt.Sprintf("tailrace_%.40s_%x", strings.ToLower(strings.ReplaceAll(pipeline, "-", "_")), sum[:5])
}

// ask runs short queries, and gives up on a server that has gone silent.
func (s *source) ask(ctx context.Context, queries func(context.Context, *pgx.Conn) error) error {
	bounded, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err := s.catalog.AcquireFunc(bounded, func(conn *pgxpool.Conn) error { return queries(bounded, conn.Conn()) })
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case bounded.Err() != nil:
		return fmt.Errorf("PostgreSQL did not answer within %s", patience)
	}
	return connectFault(err)
}

// askRow scans the one row of a short query.
func (s *source) askRow(ctx context.Context, sql string, args []any, into ...any) error {
	return s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) error { return conn.QueryRow(ctx, sql, args...).Scan(into...) })
}

func (s *source) exec(ctx context.Context, sql string, args ...any) error {
	return s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql, args...)
		return err
	})
}

func (s *source) Close() error {
	s.catalog.Close()
	return nil
}
