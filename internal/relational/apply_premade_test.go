package relational_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	. "github.com/tailrace/tailrace/internal/connector/targettest" //nolint:revive // The cases are made of its words.
	"github.com/tailrace/tailrace/internal/relational"
)

func TestTableMadeInAdvance(t *testing.T) {
	each(t, func(r *rig) {
		r.sql(`CREATE TABLE t (note varchar(9) NOT NULL DEFAULT 'none', c2 numeric(12,2), c1 varchar(20), c3 bigint GENERATED ALWAYS AS (c2 * 2) STORED, c0 ` +
			r.pick("int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY)", "INTEGER PRIMARY KEY)", "int AUTO_INCREMENT PRIMARY KEY)"))
		s := Table("t", 1, Int, Text, Int, Int)
		if findings, err := r.Target.Check(r.t.Context(), []*change.Schema{s}); findings != nil || err != nil {
			r.t.Fatalf("Check gives %v, %v", findings, err)
		}
		r.Load(s, rows(s, insert(0, "zero", 1, 2), insert(1, "a", 2, 4), insert(2, "b", 3, 6)))
		r.sql("UPDATE t SET note = 'mine' WHERE c0 > 0")
		r.Apply(rows(s, update(1, "A", 5, 10), before(2), update(20, Unchanged{}, 3, 6), insert(0, "again", 0, 0)))
		r.Check(s)
		r.Load(s, rows(s, insert(1, "reloaded", 5, 10), insert(20, "b", 3, 6), insert(7, nil, nil, nil)))
		r.Check(s)
		r.expect("SELECT c0, note FROM t", "1|mine", "20|mine", "7|none")
	})
}

func TestTableThatDoesNotSuit(t *testing.T) {
	each(t, func(r *rig) {
		r.sql("CREATE TABLE t (c0 bigint, must int NOT NULL); INSERT INTO t VALUES (1, 1)")
		s := Table("t", 1, Int, Text)
		r.expectFault(r.tryLoad(rows(s)), change.StopTable, "no column", "has no default", "no unique index", "holds rows", "ALTER TABLE")
		findings, err := r.Target.Check(r.t.Context(), []*change.Schema{s})
		if err != nil || len(findings) != 1 || !findings[0].Blocking {
			r.t.Fatalf("Check gives %v, %v", findings, err)
		}
		r.expect("SELECT * FROM t", "1|1")

		// Without a load, the rows that are there stay.
		r.sql("CREATE TABLE seeded (c0 bigint PRIMARY KEY, c1 text); INSERT INTO seeded VALUES (1, 'old'), (2, 'old')")
		s = Table("seeded", 1, Int, Text)
		r.Must(r.try(rows(s, update(2, "new"), update(3, "new"))))
		r.expect("SELECT * FROM seeded", "1|old", "2|new", "3|new")
		if c := r.Inspect(s); c.Rows != 3 || c.Damage != "" {
			r.t.Fatalf("got %+v", c)
		}
	})
}

func TestUniqueValuesSwap(t *testing.T) {
	each(t, func(r *rig) {
		r.sql(`CREATE TABLE t (c0 bigint PRIMARY KEY, c1 varchar(9) UNIQUE ` + r.pick("", "ON CONFLICT REPLACE", "") + `, c2 text, note varchar(9));
			CREATE TABLE mine (o bigint, FOREIGN KEY (o) REFERENCES t (c0) ON DELETE CASCADE)`)
		s := Table("t", 1, Int, Text, Text)
		r.Load(s, rows(s, insert(1, "a", "x"), insert(2, "b", "y"), insert(3, "c", "z")))
		r.sql("UPDATE t SET note = 'mine'; INSERT INTO mine VALUES (1), (2)")
		r.Apply(rows(s, update(1, "", Unchanged{}), update(2, "a", "Y"), update(1, "b", Unchanged{}), remove(3), insert(4, "c", nil)))
		r.Check(s)
		r.Load(s, rows(s, insert(1, "a", "x"), insert(2, "b", "y")))
		r.Check(s)
		r.expect("SELECT c0, note FROM t, mine WHERE o = c0", "1|mine", "2|mine")

		r.expectFault(r.try(rows(s, insert(5, "e"), insert(6, "a"), insert(7, "g"))), change.StopTable, "c0=6")
		r.Check(s)
	})
}

func TestForeignKeys(t *testing.T) {
	each(t, func(r *rig) {
		r.sql(`CREATE TABLE parent (c0 bigint PRIMARY KEY, c1 bigint, FOREIGN KEY (c1) REFERENCES parent (c0));
			CREATE TABLE child (c0 bigint PRIMARY KEY, c1 bigint, FOREIGN KEY (c1) REFERENCES parent (c0) ON DELETE CASCADE ON UPDATE CASCADE)`)
		parent, child := Table("parent", 1, Int, Int), Table("child", 1, Int, Int)
		apply := func(batches ...*change.Batch) {
			r.t.Helper()
			r.Must(r.try(batches...))
			r.Remember(batches...)
			r.Check(parent)
			r.Check(child)
		}
		r.Load(child, rows(child, insert(10, 1), insert(20, 2)))
		r.Load(parent, rows(parent, insert(1, 2)), rows(parent, insert(2, nil)))
		const constraints = "SELECT oid, convalidated FROM pg_constraint WHERE contype = 'f' ORDER BY 1"
		var untouched []string
		if r.isPostgres() {
			untouched = r.sql(constraints)
		}
		apply(rows(child, insert(30, 3)), rows(parent, insert(3, 4), insert(4, nil)))
		apply(rows(parent, remove(3)), rows(child, remove(30)))
		if r.isPostgres() && (!slices.Equal(untouched, r.sql(constraints)) || strings.Contains(fmt.Sprint(untouched), "|f")) {
			r.t.Fatalf("the foreign keys were %v and are %v", untouched, r.sql(constraints))
		}
		apply(rows(parent, before(1), update(5, 2)), rows(child, update(10, 5)))
		r.Load(parent, rows(parent, insert(5, nil)))
		r.Check(child)
		apply(rows(parent, insert(2, nil)))

		// The halves of a large transaction reach the database apart.
		r.Use(r.open(tiny))
		apply(rows(child, insert(60, 6)), rows(parent, insert(6, nil)))
		apply(rows(parent, remove(6)), rows(parent, insert(6, 2)))
		r.Must(r.try(rows(parent, op(change.Truncate)()), rows(parent, insert(2), insert(5), insert(6))))
		r.Check(child)
		if r.Must(r.Target.Close()); r.isPostgres() {
			r.expect("SELECT convalidated FROM pg_constraint WHERE contype = 'f'", "t", "t")
		}
	})
}

func cell(t change.Type, text string) []byte {
	out, err := relational.ParseText(nil, t, []byte(text))
	if err != nil {
		panic(err)
	}
	return out
}

func TestValuesThatDoNotFit(t *testing.T) {
	each(t, func(r *rig) {
		kind := func(k change.Kind) change.Type { return change.Type{Kind: k} }
		decimal := change.Type{Kind: change.Decimal, Precision: 30, Scale: 4}
		for i, c := range []struct {
			systems, column string
			t               change.Type
			good, bad       string
		}{
			{"postgres mysql", "varchar(3)", Text, "ééé", "abc "},
			{"postgres mysql", "char(3)", Text, "a", "a "},
			{"postgres mysql", "smallint", Int, "-32768", "32768"},
			{"postgres mysql", "bigint", decimal, "12", "12.5"},
			{"postgres mysql", "numeric(5,2)", decimal, "-999.99", "1.001"},
			{"postgres mysql", "numeric(5,2)", Int, "999", "1000"},
			{"postgres mysql", "float4", kind(change.Float64), "0.5", "0.1"},
			{"postgres mysql", "json", Text, "[1]", "[1"},
			{"postgres", "timestamp(3)", kind(change.Timestamp), "2024-01-01 00:00:00.001", "2024-01-01 00:00:00.0001"},
			{"postgres", "jsonb", kind(change.JSON), `"a"`, `"\u0000"`},
			{"postgres", "", Text, "a", "a\x00b"},
			{"postgres", "", kind(change.Date), "-infinity", "-5000-01-01"},
			{"mysql", "datetime", kind(change.TimestampTZ), "2024-01-01 00:00:01", "2024-01-01 00:00:00.5"},
			{"mysql", "enum('a','b')", Text, "a", "A"},
			{"mysql", "varchar(9) CHARACTER SET latin1", Text, "é", "𝄞"},
			{"mysql", "", kind(change.Date), "0001-01-01", "infinity"},
			{"mysql", "", kind(change.Float64), "1e308", "Inf"},
			{"mysql sqlite", "", kind(change.Float32), "0.1", "NaN"},
			{"sqlite", "NUMERIC", decimal, "12.25", "12345678901234567890.1234"},
			{"sqlite", "INTEGER", Text, "12", "007"},
			{"sqlite", "REAL", Int, "12", fmt.Sprint(math.MaxInt64 - 1)},
		} {
			// MariaDB's json is text with a constraint.
			if !strings.Contains(c.systems, strings.ToLower(r.kind.Name)) || r.system == "mariadb" && c.column == "json" {
				continue
			}
			s := Table(fmt.Sprint("t", i), 1, Int, c.t)
			if c.column != "" {
				r.sql(fmt.Sprintf("CREATE TABLE t%d (c0 bigint PRIMARY KEY, c1 %s)", i, c.column))
			}
			batch := func(bad int) *change.Batch {
				b := change.NewBatch(s)
				for key := range 200 {
					b.Ops = append(b.Ops, change.Insert)
					b.Columns[0].Append(cell(Int, fmt.Sprint(key)))
					b.Columns[1].Append(cell(c.t, map[bool]string{true: c.bad, false: c.good}[key == bad]))
				}
				return b
			}
			r.t.Log(c)
			r.expectFault(r.tryLoad(batch(150)), change.BadValue, "c0=150", `"c1"`)
			r.Load(s, batch(-1))
			r.expectFault(r.try(batch(77)), change.BadValue, "c0=77", `"c1"`)
			r.Check(s)
		}
	})
}

func TestLongKeys(t *testing.T) {
	each(t, func(r *rig) {
		s := Table("t", 1, Text)
		r.Load(s, rows(s, insert(strings.Repeat("𝄞", 640))))
		r.Check(s)
		r.expectFault(r.try(rows(s, insert(strings.Repeat("x", 3000)))), change.BadValue, `"c0"`, "xxx")
	}, "postgres", "mysql", "mariadb")
}

func TestKeysThatTheTargetTakesForOne(t *testing.T) {
	each(t, func(r *rig) {
		r.sql("CREATE TABLE t (c0 varchar(9) " + r.pick("", "COLLATE NOCASE", "") + " PRIMARY KEY, c1 text)")
		s := Table("t", 1, Text, Text)
		r.Load(s, rows(s, insert("ab", "1")))
		r.Apply(rows(s, before("ab"), update("aB", Unchanged{})))
		r.Check(s)
		r.expectFault(r.try(rows(s, insert("AB", "2"))), change.StopTable, "AB")
		r.expectFault(r.tryLoad(rows(s, insert("aB", "1"), insert("AB", "2"))), change.StopTable)
		r.Check(s)
	}, "sqlite", "mysql", "mariadb")
}

func TestMissingRightsAreListed(t *testing.T) {
	each(t, func(r *rig) {
		admin, user := r.url, "weak_"+r.system
		r.sql(r.pick("CREATE ROLE "+user+" LOGIN", "", "CREATE USER "+user+"@'127.0.0.1'; GRANT SELECT ON * TO "+user+"@'127.0.0.1'"))
		r.url = strings.NewReplacer("postgres@", user+"@", "root@", user+"@").Replace(admin)
		r.Target = r.open(0)
		r.url = admin
		r.sql(r.pick("DROP SCHEMA _tailrace CASCADE", "", "DROP TABLE _tailrace_records, _tailrace_tables, _tailrace_chunks"))
		s := Table("t", 1, Int)
		findings, err := r.Target.Check(r.t.Context(), []*change.Schema{s})
		if r.Must(err); len(findings) == 0 {
			r.t.Fatal("Check finds nothing")
		}
		r.expectFault(r.Target.SaveRecord(r.t.Context(), &connector.Record{Serial: 1}), change.StopJob, "tailrace check")
		for _, f := range findings {
			r.sql(f.Fix)
		}
		r.url = strings.NewReplacer("postgres@", user+"@", "root@", user+"@").Replace(admin)
		r.Use(r.open(0))
		r.Load(s, rows(s, insert(1)))
		r.Check(s)
	}, "postgres", "mysql", "mariadb")
}
