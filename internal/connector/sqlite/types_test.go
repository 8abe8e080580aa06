package sqlite

import (
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

// TestValues sends each value through the load and the stream, in its own type and as a String.
func TestValues(t *testing.T) {
	const bad = "does not fit"
	for _, c := range []struct{ declared, sql, typed, text string }{
		{"BIGINT", "-9223372036854775808", "-9223372036854775808", `"-9223372036854775808"`},
		{"INT", "'abc'", bad, `"abc"`},
		{"INT", "1.5", bad, `"1.5"`},
		{"REAL", "0.1 + 0.2", "0.30000000000000004", `"0.30000000000000004"`},
		{"REAL", "3", "3", `"3.0"`},
		{"REAL", "-0.0", "0", `"0.0"`},
		{"DOUBLE", "-9e999", "-Inf", `"-9.0e+999"`},
		{"FLOAT", "1e21", "1e+21", `"1e+21"`},
		{"TEXT", "'a' || char(0) || 'é'", `"a\x00é"`, `"a\x00é"`},
		{"VARCHAR(1)", "''", `""`, `""`},
		{"TEXT", "CAST(x'ff' AS TEXT)", bad, bad},
		{"TEXT", "x'00ff'", `"X'00FF'"`, `"X'00FF'"`},
		{"BLOB", "x'00ff'", `\x00ff`, `"X'00FF'"`},
		{"BLOB", "x''", `\x`, `"X''"`},
		{"BLOB", "'a'", `\x61`, `"a"`},
		{"BLOB", "1", bad, `"1"`},
		{"BOOLEAN", "true", "true", `"1"`},
		{"BOOLEAN", "2", bad, `"2"`},
		{"DECIMAL(10, 2)", "19.99", "19.99", `"19.99"`},
		{"numeric(30,2)", "9223372036854775807", "9223372036854775807.00", `"9223372036854775807"`},
		{"DECIMAL(10,2)", "0.1 + 0.2", bad, `"0.30000000000000004"`},
		{"NUMERIC", "1e-7", `"0.0000001"`, `"1e-07"`},
		{"DATETIME", "'2024-01-02T03:04:05.000+01:00'", `"2024-01-02T03:04:05.000+01:00"`, `"2024-01-02T03:04:05.000+01:00"`},
		{"DATE", "1700000000", `"1700000000"`, `"1700000000"`},
		{"", "1.0", `"1.0"`, `"1.0"`},
	} {
		for _, key := range []string{"INTEGER PRIMARY KEY", "INT"} {
			t.Run(c.declared+" "+c.sql+" "+key, func(t *testing.T) {
				a := newApp(t, "wal", "CREATE TABLE t (id "+key+", v "+c.declared+")")
				m := a.mirror()
				a.exec("INSERT INTO t VALUES (2, "+c.sql+")", "UPDATE t SET id = 1")
				models := []*sourcetest.Model{m.Model, sourcetest.NewModel(sourcetest.AsText(m.Schema, "v"))}
				sourcetest.CatchUp(t, a.src, m.at, models...)
				snap, _ := sourcetest.Snapshot(t, a.src, false, "t")
				defer snap.Close()
				for i, want := range []string{c.typed, c.text} {
					loaded, err := sourcetest.Copy(t.Context(), snap, models[i].Schema)
					if want == bad {
						expectClass(t, err, change.BadValue, `column "v"`)
						expectClass(t, models[i].Fault, change.BadValue, `column "v"`)
						continue
					}
					must(t, err)
					loaded.Expect(t, "1|"+want)
					models[i].Expect(t, "1|"+want)
				}
			})
		}
	}
}

func TestLookupFindsEveryKindOfKey(t *testing.T) {
	for declared, values := range map[string]string{
		"INT":                 "(-9223372036854775807), (5)",
		"REAL":                "(0.1 + 0.2), (3), (1e300), (-9e999)",
		"TEXT COLLATE NOCASE": "('A'), ('007'), (''), ('a' || char(0))",
		"BLOB":                "(x''), (x'00ff')",
		"BOOLEAN":             "(0), (1)",
		"DECIMAL(30,2)":       "(19.99), (9223372036854775807)",
		"DATE":                "('2024-01-02'), (17), (2.5), ('inf')",
		"":                    "('1'), ('a')",
	} {
		a := newApp(t, "wal", "CREATE TABLE t (k "+declared+" PRIMARY KEY); INSERT INTO t VALUES "+values)
		snap, schemas := sourcetest.Snapshot(t, a.src, false, "t")
		for _, s := range []*change.Schema{schemas[0], sourcetest.AsText(schemas[0], "k")} {
			keys, found := change.NewBatch(s), sourcetest.NewModel(s)
			must(t, snap.Copy(t.Context(), s, "{}", func(b *change.Batch) error {
				keys.AppendRange(b, 0, b.Len())
				return nil
			}))
			must(t, snap.Lookup(t.Context(), keys, found.Apply))
			if len(s.Key) == 0 || keys.Len() < 2 || len(found.Rows()) != keys.Len() {
				t.Errorf("%s as %s: of %s, found %q", declared, s.Columns[0].Type, values, found.Rows())
			}
		}
		must(t, snap.Close())
	}
}
