package codec

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
)

func TestNaturalCells(t *testing.T) {
	cases := []struct{ declared, input, natural, want string }{
		{"bool", "t", "boolean", "true"},
		{"bool", "f", "boolean", "false"},
		{"int2", "-32768", "int16", "-32768"},
		{"int4", "-2147483648", "int32", "-2147483648"},
		{"int8", "9007199254740993", "int64", "9007199254740993"},
		{"oid", "4294967295", "int64", "4294967295"},
		{"xid", "4294967295", "int64", "4294967295"},
		{"xid8", "18446744073709551615", "string", "18446744073709551615"},
		{"float4", "0.12345679", "float32", "0.12345679"},
		{"float8", "0.30000000000000004", "float64", "0.30000000000000004"},
		{"float8", "-0", "float64", "-0"},
		{"float8", "-Infinity", "float64", "-Inf"},
		{"float4", "NaN", "float32", "NaN"},
		{"numeric", "1.500", "numeric", "1.500"},
		{"numeric", "-Infinity", "numeric", "-Infinity"},
		{"numeric(39)", "1", "numeric", "1"},
		{"numeric(5)", "-12", "decimal(5,0)", "-12"},
		{"numeric(8,3)", "1.5", "decimal(8,3)", "1.500"},
		{"numeric(8,3)", "NaN", "decimal(8,3)", "error: it is not a finite number"},
		{"numeric(38,38)", "-1e-38", "decimal(38,38)", "-0." + strings.Repeat("0", 37) + "1"},
		{"numeric(3,-2)", "99900", "decimal(5,0)", "99900"},
		{"numeric(2,5)", "0.00099", "decimal(5,5)", "0.00099"},
		{"numeric(30,-9)", "1e9", "numeric", "1000000000"},
		{"numeric(2,39)", "NaN", "numeric", "NaN"},
		{"numeric(1000,-1000)", "0", "numeric", "0"},
		{"date", "1969-12-31", "date", "1969-12-31"},
		{"date", "0044-03-15 BC", "date", "-0043-03-15"},
		{"date", "5874897-12-31", "date", "5874897-12-31"},
		{"date", "infinity", "date", "infinity"},
		{"date", "-infinity", "date", "-infinity"},
		{"timestamp", "12026-01-01 01:02:03.04", "timestamp", "12026-01-01T01:02:03.04"},
		{"timestamp", "-infinity", "timestamp", "-infinity"},
		{"timestamp", "294247-01-10 04:00:54.775806", "timestamp", "294247-01-10T04:00:54.775806"},
		{"timestamp", "294247-01-10 04:00:54.775807", "timestamp", "error: " + errTooLate.Error()},
		{"timestamptz", "294276-12-31 23:59:59.999999", "timestamptz", "error: " + errTooLate.Error()},
		{"timestamptz", "2024-01-01 00:00+05:45", "timestamptz", "2023-12-31T18:15:00Z"},
		{"timestamptz", "infinity", "timestamptz", "infinity"},
		{"interval", "14 mons", "string", "1 year 2 mons"},
		{"bytea", `a\000`, "bytes", `\x6100`},
		{"uuid", "0123456789ABCDEFFEDCBA9876543210", "uuid", "01234567-89ab-cdef-fedc-ba9876543210"},
		{"json", `{"a":1,"a":2}`, "json", `{"a":1,"a":2}`},
		{"jsonb", `{"a":1,"a":2}`, "json", `{"a": 2}`},
		{"char(3)", "é", "string", "é  "},
		{`"char"`, "é", "string", `\303`},
		{"regclass", "public.person", "string", "public.person"},
		{"public.counter", "7", "int32", "7"},
		{"public.small_price", "1.5", "decimal(10,2)", "1.50"},
		{"public.price[]", "{1.5}", "list<decimal(10,2)>", "[1.50]"},
		{"public.prices", "{1,NULL}", "list<decimal(6,1)>", "[1.0,NULL]"},
		{"public.prices[]", `{"{1}"}`, "string", `{"{1.0}"}`},
		{"public.grid", "{1}", "string", "{1}"},
		{"int[][]", "{{7,NULL},{8,9}}", "string", "{{7,NULL},{8,9}}"},
		{"int[]", "[0:1]={5,6}", "list<int32>", "error: " + errNotList.Error()},
		{"numeric(4,1)[]", "{1,NaN}", "list<decimal(4,1)>", "error: it is not a finite number"},
		{"text[]", `{NULL,"NULL","","a\"\\,"}`, "list<string>", `[NULL,"NULL","","a\"\\,"]`},
		{"public.mood[]", "{ok}", "list<string>", `["ok"]`},
		{"public.frame[]", "{(1,1),(0,0);NULL}", "list<string>", `["(1,1),(0,0)",NULL]`},
		{"int2vector", "1 2", "string", "1 2"},
		{"int2vector[]", `{"1 2",3}`, "list<string>", `["1 2","3"]`},
	}
	onEachServer(t, func(s server) {
		for _, tc := range cases {
			c := s.declare(tc.declared)
			cell, err := c.decode(c.parse("0", tc.input)[0], c.natural)
			var got string
			if err != nil {
				got = "error: " + err.Error()
			} else {
				got = c.natural.Format(cell)
			}
			if c.natural.String() != tc.natural || got != tc.want {
				s.Errorf("%s %q: got %s %s, want %s %s", tc.declared, tc.input, c.natural, got, tc.natural, tc.want)
			}
		}
	})
}

// TestComputedValues covers stored forms that no input text gives.
func TestComputedValues(t *testing.T) {
	onEachServer(t, func(s server) {
		for declared, sql := range map[string]string{
			"float4": "-('NaN'::float4)",
			"float8": "'Infinity'::float8 - 'Infinity'::float8",
			"oid[]":  "''::oidvector::oid[]", // one dimension of length zero
			`"char"`: `generate_series(-128, 127)::"char"`,
		} {
			c := s.declare(declared)
			for _, v := range c.query("(SELECT "+sql+" AS v) s", "0") {
				c.requireServerText(v)
				if _, err := c.decode(v, c.natural); err != nil {
					s.Errorf("%s: %v", sql, err)
				}
			}
		}
	})
}

func TestExtremeIntervals(t *testing.T) {
	onEachServer(t, func(s server) {
		inputs := []string{"9223372036854775807 us", "-9223372036854775808 us", "infinity", "-infinity"}
		if s.version < 17 {
			inputs[2] = "2147483647 mons 2147483647 days 9223372036854775807 us"
			inputs[3] = "-2147483648 mons -2147483648 days -9223372036854775808 us"
		}
		s.checkSamples("interval", inputs, true)
	})
}

func TestRawCharOfPostgreSQL14(t *testing.T) {
	const chars = pgtype.QCharArrayOID
	types := &Types{version: 140000, types: map[uint32]pgType{chars: {form: array, parts: []uint32{pgtype.QCharOID}, delimiter: ','}}}
	if cell, err := types.Text(pgtype.QCharOID, asString)(nil, []byte("\xc3")); string(cell) != `\303` || err != nil {
		t.Errorf("alone: got %q, %v", cell, err)
	}
	list := types.Natural(chars, -1, 1)
	if cell, err := types.Text(chars, list)(nil, []byte("{a,\xc3}")); list.Format(cell) != `["a","\\303"]` || err != nil {
		t.Errorf("in a list: got %q, %v", cell, err)
	}
	if _, err := types.Text(chars, asString)(nil, []byte("{a,\xc3}")); !errors.Is(err, errRawChar) {
		t.Errorf("in an array's literal: got %v", err)
	}
}

func TestDroppedTypeIsKnownByItsText(t *testing.T) {
	onEachServer(t, func(s server) {
		oid := s.declare("public.counter").oid
		s.exec("DROP DOMAIN public.counter CASCADE")
		types := s.load(oid)
		if _, ok := types.Binary(oid, asString); ok || types.Natural(oid, -1, 0) != asString || types.Facts(oid) != nil {
			s.Errorf("the dropped type is still known")
		}
		// A checkpoint remembers what the catalog has forgotten.
		list := change.Type{Kind: change.List, Elem: &change.Type{Kind: change.Int32}}
		if cell, err := types.Text(oid, list)(nil, []byte("{1,2}")); err != nil || list.Format(cell) != "[1,2]" {
			s.Errorf("got %q, %v", cell, err)
		}
	})
}

func TestLoadOverTheSimpleProtocol(t *testing.T) {
	onEachServer(t, func(s server) {
		c := s.declare("public.parcel[]")
		config := s.conn.Config()
		config.DefaultQueryExecMode = pgx.QueryExecModeSimpleProtocol
		conn, err := pgx.ConnectConfig(s.Context(), config)
		if err != nil {
			s.Fatal(err)
		}
		defer conn.Close(s.Context())
		s.conn = conn
		if got, want := s.load(c.oid).Facts(c.oid), c.types.Facts(c.oid); len(got) == 0 || !slices.Equal(got, want) {
			s.Errorf("got %q, want %q", got, want)
		}
	})
}

// TestTextUnderOtherSettingsIsRefused keeps a connection that lacks Settings from giving wrong cells.
func TestTextUnderOtherSettingsIsRefused(t *testing.T) {
	for kind, texts := range map[change.Kind][]string{
		change.Date:        {"03/04/2024", "03-04-2024", "03.04.2024", "2024-01-01 00:00:00"},
		change.Timestamp:   {"Mon Jan 01 00:00:00 2024", "2024-01-01 00:00:00+00"},
		change.TimestampTZ: {"2024-01-01 05:45:00+05:45", "2024-01-01 00:00:00+00:10", "2024-01-01 00:00:00"},
		change.Bytes:       {"ab", `\000`},
		change.Int32:       {"", "-", "2147483648", "-2147483649", "1.5"},
		change.Int64:       {"9223372036854775808", "-9223372036854775809", "18446744073709551617"},
	} {
		for _, text := range texts {
			to := change.Type{Kind: kind}
			if _, err := run(t, offlineTypes().Text(0, to), to, []byte(text)); !errors.Is(err, errMalformed) {
				t.Errorf("%q as %s: got %v", text, kind, err)
			}
		}
	}
}

func TestFacts(t *testing.T) {
	onEachServer(t, func(s server) {
		for _, declared := range []string{"int", "text[]", "tstzmultirange", "pg_am", "public.price"} {
			if c := s.declare(declared); len(c.types.Facts(c.oid)) > 0 {
				s.Errorf("%s has facts: %q", declared, c.types.Facts(c.oid))
			}
		}
		oid := s.declare("public.parcel[]").oid
		for _, step := range []struct {
			sql      string
			harmless bool
		}{
			{"ALTER TYPE public.mood ADD VALUE 'new' BEFORE 'ok'", true},
			{"ALTER TYPE public.item RENAME ATTRIBUTE name TO title", true},
			{"ALTER TYPE public.item RENAME TO article", true},
			{"ALTER TYPE public.mood RENAME VALUE 'new' TO 'newer'", false},
			{`ALTER TYPE public.mood RENAME VALUE 'ok' TO 'x'; ALTER TYPE public.mood RENAME VALUE 'newer' TO 'ok';
			  ALTER TYPE public.mood RENAME VALUE 'x' TO 'newer'`, false},
			{"ALTER TYPE public.article ADD ATTRIBUTE extra int", false},
			{"ALTER TYPE public.article DROP ATTRIBUTE extra, ADD ATTRIBUTE extra int", false},
			{"ALTER TYPE public.parcel DROP ATTRIBUTE ok", false},
		} {
			before := s.load(oid).Facts(oid)
			s.exec(step.sql)
			after := s.load(oid).Facts(oid)
			lost := slices.ContainsFunc(before, func(fact string) bool { return !slices.Contains(after, fact) })
			if lost == step.harmless || !slices.IsSorted(after) {
				s.Errorf("%s: the facts were %q and are %q", step.sql, before, after)
			}
		}
	})
}

func TestCompositeAlteredAfterLoad(t *testing.T) {
	onEachServer(t, func(s server) {
		c := s.declare("public.item")
		s.exec("ALTER TYPE public.item ADD ATTRIBUTE born date, ADD ATTRIBUTE at point")
		c.requireServerText(c.parse("0", "(1,a,ok,2020-01-01,)")[0])
		decode, _ := c.types.Binary(c.oid, asString)
		if _, err := run(s.T, decode, asString, c.parse("0", `(1,a,ok,,"(1,2)")`)[0].binary); change.ClassOf(err) != change.Reload {
			s.Errorf("an attribute of an unknown type gives %v", err)
		}
	})
}
