package codec

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lab"
)

var (
	texts = []string{"", "a", "NULL", "nUlL", "nulls", " a ", `"`, `\`, `a\"b""`, "{", "}", "(", ")", "[", "]", ",", ";", "'", "\t", "\n", "\v", "\f", "\r", "é€😀", "\u00a0\u0085"}
	times = []string{"1970-01-01", "1999-12-31 23:59:59.999999", "2024-02-29 01:02:03.0405", "0001-01-01", "0001-12-31 23:59:59.5 BC",
		"0005-02-29 BC", "4714-11-24 00:00:00 BC", "12026-01-01 10:00:00.000001", "294247-01-10 04:00:54.775806", "infinity", "-infinity"}
	jsons = []string{`null`, `""`, `{"b": 1.50,  "a": [true, "é\n\"\\"], "a": {}}`, `1e400`}
)

// binarySamples holds inputs for each type that has a binary decoder.
var binarySamples = map[string][]string{
	"bool":   {"t", "f"},
	"int2":   {"0", "-1", "32767", "-32768"},
	"int4":   {"0", "-1", "2147483647", "-2147483648"},
	"int8":   {"0", "-1", "9007199254740993", "9223372036854775807", "-9223372036854775808"},
	"oid":    {"0", "4294967295"},
	"xid":    {"3", "4294967295"},
	"cid":    {"0", "4294967295"},
	"float4": {"0", "-0", "0.1", "1e-45", "3.4028235e38", "7.038531e-26", "NaN", "Infinity", "-Infinity"},
	"float8": {"0", "-0", "0.1", "1e23", "5e-324", "1.7976931348623157e308", "NaN", "-NaN", "Infinity", "-Infinity"},
	"numeric": {"0", "0.000", "-0.00001", "1", "10000", "9999.9999", "-12.50", "1e-45", "1e50", "100000001.00010",
		"1e131071", "1e-16383", "NaN", "Infinity", "-Infinity"},
	"money":       {"0", "-0.01", "999.99", "1000", "-123456.7", "92233720368547758.07", "-92233720368547758.08"},
	"date":        append([]string{"5874897-12-31"}, times...),
	"timestamp":   times,
	"timestamptz": append([]string{"1900-01-01 00:00 Europe/Amsterdam"}, times...),
	"time":        {"00:00", "24:00", "01:02:03.000004", "23:59:50.10"},
	"timetz":      {"00:00+00", "24:00-15:59:59", "01:02:03.5+05:45", "12:00-08", "12:00+01:00:30", "12:00-00:00:01", "12:00+00:10"},
	"interval": {"0", "1 year 1 mon 1 day 1 sec", "-1 year -1 mon -1 day -1 sec", "-1 mon 2 days -3 hours", "-1 day 0.000001 sec",
		"-1 year 2 days 3 hours", "100 hours", "-0.5 sec", "178956970 years 7 mons 2147483647 days"},
	"bytea":    {"", `\x00ff5c22`},
	"uuid":     {"00000000-0000-0000-0000-000000000000", "01234567-89AB-CDEF-FEDC-BA9876543210"},
	"json":     jsons,
	"jsonb":    jsons,
	"jsonpath": {`$.a[*] ? (@ > 1)`, `strict $."é"`},
	"xml": {"", "text", `<a b="é">&amp;</a>`, "<?xml version=\"1.0\" encoding=\"LATIN1\"?>\n<a>é</a>",
		`<?xml version="1.1" encoding="UTF-8" standalone="yes"?><a/>`},
	"text": texts, "varchar": texts, "bpchar": texts, "name": texts, "refcursor": texts, "char(8)": texts,
	`"char"`: {"", "a", `\`, `"`, " ", "é"},
	"inet": {"1.2.3.4", "1.2.3.4/8", "0.0.0.0/0", "::", "::1", "::2", "::1.2.3.4", "::0.0.3.4", "::ffff:1.2.3.4/100", "::ffff:0.0.0.0", "::fffe:1.2.3.4",
		"1::", "1:0:2:0:3:0:4:0", "1:0:0:2:0:0:3:4", "1:0:0:2:0:0:0:3/32", "2001:DB8::/64"},
	"cidr":           {"10.0.0.0/8", "1.2.3.4/32", "0.0.0.0/0", "::/0", "::1/128", "::ffff:1.2.3.0/120", "2001:db8::/32"},
	"macaddr":        {"08:00:2B:01:02:ff"},
	"macaddr8":       {"08:00:2b:01:02:03:04:ff"},
	`"bit"`:          {"1", "0"},
	"varbit":         {"", "1", "10000001", "100000011"},
	"tsvector":       {"", "a b", `'it''s':1A,2B,3C,16383 'back\\slash' 'é ü':7`},
	"int4range":      {"empty", "(,)", "[1,5]", "(,-3)"},
	"int8range":      {"[9007199254740993,)"},
	"numrange":       {"(1.50,2]", "[-Infinity,NaN]"},
	"daterange":      {"[0044-03-15 BC,infinity]"},
	"tsrange":        {"[2020-01-01,2020-01-02 03:04:05.6)"},
	"tstzrange":      {"(-infinity,294276-12-31 23:59:59.999999]"},
	"int4multirange": {"{}", "{(,1),[3,4],[9,)}"},
	"int8multirange": {"{[1,2]}"},
	"nummultirange":  {"{(1.0,2.00],[3,3]}"},
	"datemultirange": {"{[2020-01-01,2020-02-01)}"},
	"tsmultirange":   {"{[2020-01-01,2020-02-01),[2021-01-01,)}"},
	"tstzmultirange": {"{[2020-01-01,2020-02-01)}"},

	"numeric(12,2)":      {"0", "-9999999999.99", "0.01"},
	"numeric(38,10)":     {"-9999999999999999999999999999.9999999999", "1.5"},
	"public.citext":      texts,
	"public.mood":        {"ok", "", "NULL", `so "so", é`},
	"public.small_price": {"1.5"},
	"public.counter":     {"7"},
	"public.prices":      {"{}", "{1.25,NULL}"},
	"public.grid":        {"{{1,2},{3,NULL}}"},
	"public.words":       {`["",a)`, `["a b","c\"d\\e"]`, `["(","[")`, `[NULL,"{}"]`},
	"public.many_words":  {`{["","a,b"),[c,)}`},
	"public.nothing":     {"()"},
	"public.item":        {"(,,)", `(1,"","")`, `(1,NULL,NULL)`, `(2,"a""b\\c (d)","so ""so"", é")`, `(3,{[]},ok)`},
	"public.parcel":      {"(,,,,,,)", `("(1,""a b"",ok)","{""(2,\\""\\\\\\\\\\"",)"",NULL}",1.5,2020-01-01,\\x00,"[a,b)",t)`},
	"public.person":      {"(1,Ann)"},
}

// textSamples holds inputs for each type that is known only by its text.
var textSamples = map[string][]string{
	"point": {"(1.5,1e23)"}, "line": {"{1,2,3}"}, "lseg": {"[(0,0),(1,1)]"}, "box": {"(1,1),(0,0)"},
	"path": {"[(0,0),(1,1)]"}, "polygon": {"((0,0),(1,1),(1,0))"}, "circle": {"<(0,0),1>"},
	"tsquery": {"a & !(b | c:*A)"}, "pg_lsn": {"1/A"}, "tid": {"(1,2)"}, "xid8": {"18446744073709551615"},
	"pg_snapshot": {"10:20:11,12"}, "txid_snapshot": {"10:20:"}, "int2vector": {"", "1 2"}, "oidvector": {"1 2"},
	"aclitem": {"=r/pg_monitor"}, "regclass": {"public.person"}, "regcollation": {`"C"`}, "regconfig": {"english"},
	"regdictionary": {"simple"}, "regnamespace": {"public"}, "regoper": {"||/"}, "regoperator": {"+(int,int)"},
	"regproc": {"now"}, "regprocedure": {"abs(int)"}, "regrole": {"pg_monitor"}, "regtype": {"public.mood"},

	"public.hstore": {"", `a=>1, "b c"=>NULL`}, "public.frame": {"(1,1),(0,0)"}, "public.span": {"[0.1,1e23)"}, "public.place": {`(home,"(1,2)")`},
}

func TestEveryBuiltInTypeHasSamples(t *testing.T) {
	// These serve the server's own catalogs and indexes, and accept no input.
	internal := []string{"gtsvector", "pg_node_tree", "pg_ndistinct", "pg_dependencies", "pg_mcv_list", "pg_brin_bloom_summary", "pg_brin_minmax_multi_summary"}
	onEachServer(t, func(s server) {
		rows, _ := s.conn.Query(s.Context(), `SELECT typname FROM pg_type
			WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype NOT IN ('p', 'c') AND typoutput <> 'array_out'::regproc`)
		names, err := pgx.CollectRows(rows, pgx.RowTo[string])
		if err != nil || len(names) < 70 {
			s.Fatalf("%d types: %v", len(names), err)
		}
		for _, name := range names {
			if slices.Contains(internal, name) {
				if _, err := s.conn.Exec(s.Context(), "SELECT ''::"+name); err == nil || !strings.Contains(err.Error(), "0A000") {
					s.Errorf("%s takes input: %v", name, err)
				}
			} else if binarySamples[name] == nil && binarySamples[`"`+name+`"`] == nil && textSamples[name] == nil {
				s.Errorf("%s has no samples", name)
			}
		}
	})
}

func TestBinaryAndTextAgree(t *testing.T) {
	onEachServer(t, func(s server) {
		for declared, inputs := range binarySamples {
			s.checkSamples(declared, inputs, true)
		}
		for declared, inputs := range textSamples {
			s.checkSamples(declared, inputs, false)
		}
	})
}

// checkSamples checks each input alone, and all of them in arrays of several shapes.
func (s server) checkSamples(declared string, inputs []string, wantBinary bool) {
	c := s.declare(declared)
	values := c.parse("0", inputs...)
	var want []byte
	for _, v := range values {
		cell, err := c.checkValue(v, wantBinary)
		if err != nil {
			s.Errorf("%s %.200q: %v", declared, v.text, err)
		}
		want = change.AppendElement(want, cell)
	}
	want = change.AppendNullElement(want)

	if slices.Contains([]string{"public.prices", "public.grid", "int2vector", "oidvector"}, declared) {
		// These are arrays themselves, which array_agg would join into one of more dimensions.
		c = s.declare(declared + "[]")
		c.requireServerText(c.parse("0", `{"`+inputs[len(inputs)-1]+`",NULL}`)[0])
		return
	}
	s.exec("CREATE TEMP TABLE elements AS SELECT array_agg(v) AS a FROM (TABLE sample UNION ALL SELECT NULL) s")
	defer s.exec("DROP TABLE elements")
	c = s.declare(declared + "[]")
	for _, shape := range []struct {
		sql  string
		cell []byte
		err  error
	}{{"a", want, nil}, {"a[1:0]", nil, nil}, {"ARRAY[a, a]", nil, errNotList}, {"array_fill(a[1], '{2}', '{0}')", nil, errNotList},
		{"array_fill(a[1], '{1,2,1,1,1,2}', '{1,-5,1,1,1,2147483645}')", nil, errNotList}} {
		v := c.query("(SELECT "+shape.sql+" AS v FROM elements) s", "0")[0]
		if cell, err := c.checkValue(v, wantBinary); !bytes.Equal(cell, shape.cell) || !errors.Is(err, shape.err) {
			s.Errorf("%s %.200q: got %.200q, %v; want %.200q, %v", c.declared, v.text, cell, err, shape.cell, shape.err)
		}
	}
}

func (c column) checkValue(v value, wantBinary bool) ([]byte, error) {
	_, asNatural := c.types.Binary(c.oid, c.natural)
	_, asText := c.types.Binary(c.oid, asString)
	if asNatural != wantBinary || asText != (wantBinary && !strings.HasPrefix(c.declared, "float")) {
		c.Errorf("%s: has a binary decoder: %t; for a string: %t", c.declared, asNatural, asText)
	}
	c.requireServerText(v)
	for _, to := range []change.Type{c.natural, asString} {
		damage(c.T, c.types.Text(c.oid, to), to, v.text)
		if decode, ok := c.types.Binary(c.oid, to); ok {
			damage(c.T, decode, to, v.binary)
		}
	}
	return c.decode(v, c.natural)
}

// damage runs a decoder on a real value that is cut short or has a wrong byte.
func damage(t *testing.T, decode Decoder, to change.Type, src []byte) {
	if len(src) > 300 {
		return
	}
	for i := range src {
		_, _ = run(t, decode, to, src[:i])
		wrong := bytes.Clone(src)
		wrong[i] ^= 0xff
		_, _ = run(t, decode, to, wrong)
	}
}

func TestDatabaseInAnotherEncoding(t *testing.T) {
	for _, version := range lab.Versions {
		pg := lab.SharedPostgres(t, version)
		url := pg.NewDatabase(t)
		lab.Exec(t, url, "CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
		t.Cleanup(func() { lab.Exec(t, url, "DROP DATABASE latin WITH (FORCE)") })
		s := connect(t, pg.URL(connect(t, url, version).conn.Config().User, "latin"), version)
		for declared, input := range map[string]string{"text": "é", "name": "é", `"char"`: "é", "jsonb": `"é"`, "jsonpath": `$."é"`,
			"tsvector": "é:1", "xml": `<?xml version="1.0" encoding="UTF-8" standalone="no"?><a/>`} {
			s.checkSamples(declared, []string{input}, true)
		}
	}
}
