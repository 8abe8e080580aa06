package postgres

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// discovery remembers the catalog for as long as it stays the same.
type discovery struct {
	sync.Mutex
	moment, sum string
	environment *environment
	all         []listed
	tables      map[uint32]connector.Table
}

// The moment changes when any transaction ends. Only then is the catalog summed
// up: a sum changes with each new version of a row that describe depends on.
const changedQuery = `
SELECT moment, CASE WHEN moment <> $1 THEN concat_ws(' ', pg_postmaster_start_time(),
  (SELECT (count(*), sum(hashtext(xmin::text)), sum(reltuples::bigint)) FROM pg_class WHERE relpersistence <> 't'),
  (SELECT md5(string_agg((oid, rolname, rolsuper, rolinherit, rolbypassrls)::text, '')) FROM pg_roles), %s) END
FROM (SELECT concat(pg_postmaster_start_time(), pg_current_snapshot()) AS moment) m`

func changedSQL(e *environment) string {
	catalogs := []string{"attribute", "index", "inherits", "namespace", "type", "enum", "database", "auth_members",
		"publication", "publication_rel", "depend WHERE deptype = 'e'"}
	if e != nil && e.Version >= 150000 {
		catalogs = append(catalogs, "publication_namespace")
	}
	sums := "''"
	for _, c := range catalogs {
		sums += ", (SELECT (count(*), sum(hashtext(xmin::text))) FROM pg_" + c + ")"
	}
	return fmt.Sprintf(changedQuery, sums)
}

func (s *source) Discover(ctx context.Context, want func(change.Name) bool) ([]connector.Table, error) {
	_, tables, err := s.discover(ctx, want)
	return tables, err
}

func (s *source) discover(ctx context.Context, want func(change.Name) bool) (*environment, []connector.Table, error) {
	d := &s.known
	d.Lock()
	defer d.Unlock()
	var oids []uint32
	err := s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		var moment string
		var sum *string
		if err := conn.QueryRow(ctx, changedSQL(d.environment), d.moment).Scan(&moment, &sum); err != nil {
			return fmt.Errorf("read the catalog: %w", err)
		}
		now := *cmp.Or(sum, &d.sum)
		oids = choose(d.all, want)
		if now != d.sum || slices.ContainsFunc(oids, func(oid uint32) bool { return d.tables[oid].Schema == nil }) {
			var err error
			if oids, err = s.readAgain(ctx, conn, want); err != nil {
				return err
			}
		}
		d.moment, d.sum = moment, now
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	tables := make([]connector.Table, len(oids))
	for i, oid := range oids {
		tables[i] = d.tables[oid]
	}
	return d.environment, tables, nil
}

// readAgain replaces what is known with one consistent reading of the wanted tables.
func (s *source) readAgain(ctx context.Context, conn *pgx.Conn, want func(change.Name) bool) (oids []uint32, err error) {
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(pgx.Tx) error {
		e, all, tables, err := s.readCatalog(ctx, conn, want)
		if err != nil {
			return err
		}
		d := &s.known
		d.environment, d.all, d.tables, oids = e, all, map[uint32]connector.Table{}, choose(all, want)
		for oid, t := range tables {
			d.tables[oid] = t.Table
		}
		return nil
	})
	return oids, err
}

// readCatalog lists all user tables and describes the wanted ones, in the caller's transaction.
func (s *source) readCatalog(ctx context.Context, conn *pgx.Conn, want func(change.Name) bool) (*environment, []listed, map[uint32]described, error) {
	e, err := s.readEnvironment(ctx, conn)
	if err != nil {
		return nil, nil, nil, err
	}
	all, err := collect[listed](ctx, conn, userTablesQuery)
	if err != nil {
		return nil, nil, nil, fmt.Errorf("list the tables: %w", err)
	}
	tables, err := e.describe(ctx, conn, choose(all, want))
	return e, all, tables, err
}
