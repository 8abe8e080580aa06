package postgres

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

// postgresTarget adds connector.Chooser to the applier.
type postgresTarget struct{ connector.Target }

// database implements relational.Database.
type database struct {
	pool *pgxpool.Pool
	// mark is the advisory lock that each of the pipeline's transactions shares, by which a later run finds them.
	mark int32
	// preparing is held while schemas and types are made, since IF NOT EXISTS does not settle a race.
	preparing sync.Mutex
	// unknownLabels holds the errors about enum labels that have been met once.
	unknownLabels sync.Map
}

const (
	ownSchema = "_tailrace"
	markClass = 0x7461696c
	maxName   = 63
	// asReplica turns foreign keys and triggers off, as in a subscription.
	// Sessions find out by trying whether the role may do so.
	asReplica = "SET session_replication_role = replica"
)

var targetParams = map[string]string{
	// The pages of recent keys are in memory, which a scan of the table would not be.
	"random_page_cost":     "0.25",
	"enable_mergejoin":     "off",
	"maintenance_work_mem": "256MB",
	// A transaction waits for its source. A run that takes over ends it sooner.
	"idle_in_transaction_session_timeout": "15min",
	"client_min_messages":                 "error",
	"xmloption":                           "content",
	"array_nulls":                         "on",
}

func openTarget(ctx context.Context, c connector.Config) (connector.Target, error) {
	config, err := configure(c.URL)
	if err != nil {
		return nil, err
	}
	config = withParams(config, targetParams)
	// A commit is as durable as the server's owner has asked, and never less than flushed.
	delete(config.ConnConfig.RuntimeParams, "synchronous_commit")
	config.MaxConns = 32
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, "SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'")
		if err == nil {
			_, err = conn.Exec(ctx, asReplica)
		}
		if codeOf(err) == codeNoPrivilege {
			return nil
		}
		return err
	}
	d := &database{mark: int32(xxh3.HashString(c.Pipeline) & math.MaxInt32)}
	if d.pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return nil, err
	}
	return postgresTarget{relational.NewTarget(d, c)}, nil
}

func (d *database) Syntax() *relational.Syntax {
	return &relational.Syntax{
		Quote: func(name string) string { return quote(name) }, Literal: literal, Legal: legalName, Fold: func(name string) string { return name },
		Home: ownSchema, ShortText: "text", LongText: "text", ForShare: " FOR SHARE", Overriding: " OVERRIDING SYSTEM VALUE",
		// A deferred check would fail the commit, and name no table.
		Begin:   []string{"BEGIN", "SET CONSTRAINTS ALL IMMEDIATE", fmt.Sprintf("SELECT pg_advisory_xact_lock_shared(%d, %d)", markClass, d.mark)},
		Bulk:    []string{"SET LOCAL random_page_cost = 4", "SET LOCAL work_mem = '64MB'"},
		Scratch: "pg_temp._tailrace_scratch", DropScratch: "DROP TABLE IF EXISTS pg_temp._tailrace_scratch",
		Identity: func(p relational.Place) string {
			return "(SELECT oid::text FROM pg_class WHERE relnamespace = to_regnamespace(" + literal(quote(p.Schema)) + ") AND relname = " + literal(p.Table) + ")"
		},
	}
}

var systemColumns = []string{"", "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"}

func legalName(name string) string {
	if name = strings.ReplaceAll(name, "\x00", ""); slices.Contains(systemColumns, name) {
		return name + "_"
	}
	for len(name) > maxName {
		_, size := utf8.DecodeLastRuneInString(name)
		name = name[:len(name)-size]
	}
	return name
}

func (d *database) Open(ctx context.Context, _ bool) (relational.Session, error) {
	conn, err := d.pool.Acquire(ctx)
	if err != nil {
		return nil, connectFault(err)
	}
	return &session{db: d, pooled: conn, conn: conn.Conn().PgConn()}, nil
}

func (d *database) Close() error {
	d.pool.Close()
	return nil
}

func (*database) Trouble(err error) relational.Trouble {
	switch code := codeOf(err); {
	case code == "":
		return relational.Passing
	case code == "23505", code == "23P01":
		return relational.Duplicate
	case code == "23503", code == "23001":
		return relational.Dangling
	case code == "42P01", code == "42703", code == "3F000":
		return relational.Missing
	case code == "42P07", code == "42710": // another run has just made it
		return relational.Passing
	case code[:2] == "22", code == "23502", code == "54000":
		return relational.BadData
	case code == "25006", slices.Contains([]string{"0A", "23", "2B", "42", "44", "54", "P0"}, code[:2]), code == "55000":
		return relational.Refused
	}
	return relational.Passing
}

func (d *database) Evict(ctx context.Context, s relational.Session) error {
	err := s.Query(ctx, fmt.Sprintf(`SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND classid = %d AND objid = %d AND objsubid = 2
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid <> pg_backend_pid()`, markClass, d.mark), nil, nil)
	if codeOf(err) == codeNoPrivilege {
		return nil // The old run had another role. Its locks last until its session times out.
	}
	return err
}

func (d *database) Prepare(ctx context.Context, s *change.Schema, p relational.Place) error {
	types, err := userTypes(s)
	if err != nil {
		return err
	}
	d.preparing.Lock()
	defer d.preparing.Unlock()
	return connectFault(d.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		err := makeSchema(ctx, conn.Conn(), p.Schema)
		for i := 0; i < len(types) && err == nil; i++ {
			if err = types[i].make(ctx, conn.Conn()); err != nil && codeOf(err) != "" && (types[i].Form == "x" || d.Trouble(err) == relational.Refused) {
				return change.Faultf(change.StopTable, "make %s in the target: %w", quote(types[i].Schema, types[i].Name), err).
					WithFix("make that type or extension there as it is in the source, or give the column the type `string` in a pipeline file")
			}
		}
		return err
	}))
}

// Each row is a fix: a right on the database, a schema or a table that the role lacks.
const rightsQuery = `
SELECT DISTINCT CASE
  WHEN n.oid IS NULL THEN CASE WHEN NOT has_database_privilege(current_database(), 'CREATE') THEN format('CREATE SCHEMA %I AUTHORIZATION %I;', p.schema, current_user) END
  WHEN NOT has_schema_privilege(n.oid, 'USAGE') OR c.oid IS NULL AND NOT has_schema_privilege(n.oid, 'CREATE')
    THEN format('GRANT USAGE, CREATE ON SCHEMA %I TO %I;', p.schema, current_user)
  WHEN EXISTS (SELECT FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) r WHERE NOT has_table_privilege(c.oid, r))
    THEN format('GRANT SELECT, INSERT, UPDATE, DELETE ON %I.%I TO %I;', p.schema, p.name, current_user)
  WHEN c.relrowsecurity AND row_security_active(c.oid) THEN format('ALTER ROLE %I BYPASSRLS;', current_user) END
FROM unnest($1::text[], $2::text[]) p (schema, name)
LEFT JOIN pg_namespace n ON n.nspname = p.schema::name LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = p.name::name
UNION SELECT 'Name the primary server in the URL.' WHERE pg_is_in_recovery() ORDER BY 1`

func (*database) Rights(ctx context.Context, s relational.Session, tables []relational.Place) (faults []*change.Fault, err error) {
	schemas, names := []string{ownSchema}, []string{""}
	for _, p := range tables {
		schemas, names = append(schemas, p.Schema), append(names, p.Table)
	}
	fixes, err := collect[struct{ Fix *string }](ctx, s.(*session).pooled.Conn(), rightsQuery, schemas, names)
	for _, row := range fixes {
		if row.Fix != nil {
			faults = append(faults, change.Faultf(change.StopJob, "the role may not write all that it has to in the target").WithFix("%s", *row.Fix))
		}
	}
	return faults, err
}
