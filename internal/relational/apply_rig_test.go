package relational_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/mysql"
	"github.com/tailrace/tailrace/internal/connector/postgres"
	"github.com/tailrace/tailrace/internal/connector/sqlite"
	. "github.com/tailrace/tailrace/internal/connector/targettest" //nolint:revive // The cases are made of its words.
	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

// rig is a target, and another way into its database.
type rig struct {
	*Driver
	t      *testing.T
	system string
	kind   connector.Kind
	url    string
}

var roles atomic.Int64

// each runs a test on every system, or on those that are named. The system "owner" is PostgreSQL with a role that has no special right.
func each(t *testing.T, test func(*rig), systems ...string) {
	t.Parallel()
	if systems == nil {
		systems = []string{"postgres", "owner", "sqlite", "mysql", "mariadb"}
	}
	for _, system := range systems {
		t.Run(system, func(t *testing.T) {
			t.Parallel()
			r := &rig{t: t, system: system, kind: postgres.Kind}
			switch system {
			case "postgres":
				r.url = lab.SharedPostgres(t, lab.Versions[1]).NewDatabase(t)
				r.sql("SELECT 1; CREATE SCHEMA main")
			case "owner":
				role, url := fmt.Sprint("owner", roles.Add(1)), lab.SharedPostgres(t, lab.Versions[0]).NewDatabase(t)
				lab.Exec(t, url, fmt.Sprintf("CREATE ROLE %s LOGIN; CREATE SCHEMA main AUTHORIZATION %[1]s; CREATE SCHEMA _tailrace AUTHORIZATION %[1]s", role))
				r.url = strings.Replace(url, "postgres@", role+"@", 1)
			case "sqlite":
				r.kind, r.url = sqlite.Kind, "sqlite:"+filepath.Join(t.TempDir(), "copy.db")
			default:
				r.kind, r.url = mysql.Kind, lab.SharedMySQL(t, system).NewDatabase(t)
			}
			r.Driver = NewDriver(t, r.open(0))
			test(r)
		})
	}
}

// tiny is a memory so small that each Write reaches the database.
const tiny = 6

func (r *rig) open(memory int64) connector.Target {
	target, err := r.kind.OpenTarget(r.t.Context(), connector.Config{URL: r.url, Pipeline: Pipeline, Memory: memory})
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = target.Close() })
	return target
}

func (r *rig) isPostgres() bool { return r.kind.Name == "postgres" }

// pick returns the text for PostgreSQL, SQLite or MySQL.
func (r *rig) pick(postgres, sqlite, mysql string) string {
	return map[string]string{"postgres": postgres, "sqlite": sqlite, "mysql": mysql}[strings.ToLower(r.kind.Name)]
}

func (r *rig) sql(statements string) []string {
	r.t.Helper()
	return lab.QuerySQL(r.t, r.url, r.pick("SET search_path = main;", "", "")+statements)
}

func (r *rig) expect(query string, want ...string) {
	r.t.Helper()
	if diff := cmp.Diff(want, slices.Sorted(slices.Values(r.sql(query)))); diff != "" {
		r.t.Fatalf("%s (-want +got):\n%s", query, diff)
	}
}

func (r *rig) stages() []string {
	return r.sql(r.pick("SELECT relname FROM pg_class WHERE relname", "SELECT name FROM sqlite_schema WHERE name",
		"SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name") + " LIKE '_tailrace_stage%'")
}

// rows returns a batch of rows, each an operation and its cells.
func rows(s *change.Schema, all ...[]any) *change.Batch {
	b := change.NewBatch(s)
	for _, row := range all {
		Append(b, row[0].(change.Op), row[1:]...)
	}
	return b
}

func op(o change.Op) func(cells ...any) []any {
	return func(cells ...any) []any { return append([]any{o}, cells...) }
}

var insert, update, remove, before = op(change.Insert), op(change.Update), op(change.Delete), op(change.Before)

// try commits batches of any tables in one transaction, and returns the first error.
func (r *rig) try(batches ...*change.Batch) error {
	txn := r.Begin()
	defer txn.Rollback()
	var schemas []*change.Schema
	for _, b := range batches {
		if err := txn.Write(r.t.Context(), b); err != nil {
			return err
		}
		if !slices.Contains(schemas, b.Schema) {
			schemas = append(schemas, b.Schema)
		}
	}
	return r.Commit(txn, schemas...)
}

func (r *rig) tryLoad(b *change.Batch) error {
	stager, err := r.Target.Stage(r.t.Context(), b.Schema)
	if err != nil {
		return err
	}
	defer stager.Abort()
	if err := stager.Write(r.t.Context(), b); err != nil {
		return err
	}
	staged, err := stager.Finish(r.t.Context())
	r.Must(err)
	txn := r.Begin()
	defer txn.Rollback()
	if err := txn.Replace(r.t.Context(), b.Schema, []connector.Staged{staged}); err != nil {
		return err
	}
	return r.Commit(txn, b.Schema)
}

func (r *rig) expectFault(err error, class change.Class, mentions ...string) {
	r.t.Helper()
	if err == nil || change.ClassOf(err) != class {
		r.t.Fatalf("got %v of class %d, want a fault of class %d", err, change.ClassOf(err), class)
	}
	for _, part := range mentions {
		if text := err.Error() + "\n" + change.FixOf(err); !strings.Contains(text, part) {
			r.t.Fatalf("%q is missing from: %s", part, text)
		}
	}
}
