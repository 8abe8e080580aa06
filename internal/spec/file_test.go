package spec

import (
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/text/encoding/unicode"

	"github.com/tailrace/tailrace/internal/change"
)

func systems(url string, role Role) ([]string, error) {
	switch Scheme(url) + " " + string(role) {
	case "postgres source", "sqlite source":
		return []string{"slot"}, nil
	case "delta target":
		return []string{"deletes", "retention"}, nil
	case "kafka target":
		return []string{"ssl.ca.location", "ssl.key.location", "ssl.certificate.location", "topic"}, nil
	}
	return nil, wrong("no connector takes this URL")
}

func parse(text string) (*Pipeline, error) {
	return Parse("/etc/shop.yaml", strings.NewReader(text), systems)
}

// explain returns every mistake in an error, with its fix.
func explain(err error) string {
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return fmt.Sprintf("%v; %s\n", err, change.FixOf(err))
	}
	var text string
	for _, err := range joined.Unwrap() {
		text += explain(err)
	}
	return text
}

const whole = `# Everything at once.
name: 007
source:
  url: postgres://app@db/shop?sslmode=require&slot=s%201&options=a%20b+c
targets:
  - url: delta:../lake
    mode: Merge
    interval: 5 min
    deletes: rewrite
  - url: DELTA:/raw?retention=48h
load: INITIAL
retry: 5
hold_log: 2GiB
tables:
  - match: public.*
  - {match: public.tmp_*, exclude: yes}
  - match: public.orders
    columns: &money
      total: {type: "Decimal(18, 4)"}
      no:
        type: string
  - match: refunds
    columns: *money
types:
  - {from: numeric, to: "decimal(38,9)"}
`

func TestReadsEverySetting(t *testing.T) {
	money := []ColumnRule{
		{"/etc/shop.yaml:19", "total", change.Type{Kind: change.Decimal, Precision: 18, Scale: 4}},
		{"/etc/shop.yaml:20", "no", change.Type{Kind: change.String}},
	}
	want := &Pipeline{
		Name: "007", Load: "initial", Retry: new(5), HoldLog: 2 << 30,
		Source: Endpoint{At: "/etc/shop.yaml:4", URL: "postgres://app@db/shop?sslmode=require&options=a%20b+c", Settings: map[string]string{"slot": "s 1"}},
		Targets: []Target{
			{Endpoint{At: "/etc/shop.yaml:6", URL: "delta:/lake", Settings: map[string]string{"deletes": "rewrite"}}, new(5 * time.Minute), ApplyRule{Mode: new(Merge)}},
			{Endpoint{At: "/etc/shop.yaml:10", URL: "delta:/raw", Settings: map[string]string{"retention": "48h"}}, nil, ApplyRule{}},
		},
		Tables: []TableRule{
			{"/etc/shop.yaml:15", Pattern{text: "public.*"}, new(false), nil, ApplyRule{}},
			{"/etc/shop.yaml:16", Pattern{text: "public.tmp_*"}, new(true), nil, ApplyRule{}},
			{"/etc/shop.yaml:17", Pattern{text: "public.orders"}, nil, money, ApplyRule{}},
			{"/etc/shop.yaml:22", Pattern{text: "refunds"}, nil, money, ApplyRule{}},
		},
		Types: []TypeRule{{change.Numeric, change.Type{Kind: change.Decimal, Precision: 38, Scale: 9}}},
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(whole)
	if err != nil {
		t.Fatal(err)
	}
	for form, text := range map[string]string{
		"plain": whole, "BOM": "\uFEFF" + whole, "UTF-16": utf16, "CRLF": strings.ReplaceAll(whole, "\n", "\r\n"),
		"trailing blanks": strings.ReplaceAll(whole, "\n", " \t\n"), "end marker": whole + "...\n",
	} {
		got, err := parse(text)
		if err != nil {
			t.Errorf("%s: %s", form, explain(err))
		} else if diff := cmp.Diff(want, got, cmp.Transformer("text", Pattern.String), cmpopts.IgnoreUnexported(Endpoint{})); diff != "" {
			t.Errorf("%s:\n%s", form, diff)
		}
	}
}

const least = "source: {url: 'sqlite:a.db'}\ntargets:\n  - url: delta:lake\n"

func TestMistakes(t *testing.T) {
	t.Setenv("SECRET", "hunter2")
	rule := least + "tables:\n  - match: a.b\n"
	for _, c := range [][2]string{
		{"", "the file is empty"},
		{"# only this\n", "the file is empty"},
		{"postgres://u:hunter2@db/x", ":1: expected keys with values"},
		{"name: x\n", `:1: the key "targets" is missing`},
		{"source: {url: 'sqlite:a'}\ntargets: []\n", ":2: there is no target"},
		{"source:\n  ulr: postgres://u:hunter2@db/x\n", `:2: unknown key "ulr"; did you mean "url"?`},
		{"source:\n  url:postgres://u:hunter2@db/x\n", ":2: expected keys with values"},
		{"source: {url: 'sqlite:a', hunter2}\n", ":1: unknown key;"},
		{"source:\n  url: \"postgres://u:hunter2@db/x\n", ":2: not valid YAML"},
		{"source:\n  url: postgres://u:1/hunter2@db/x\n", ":2: the URL does not show where its password ends"},
		{"source:\n  url: postgres://u:${UNSET_HERE}@db/x\n", ":2: the environment variable UNSET_HERE is not set"},
		{"source:\n  url: postgres://u:${hunter2:-x}@db/x\n", ":2: a ${ is not followed"},
		{"source: {url: ${SECRET}}\n", "put the value that holds ${...} in quotes"},
		{"source:\n\turl: postgres://u:hunter2@db/x\n", "use spaces, not tabs"},
		{"source:\n  url: *hunter2\n", ":2: YAML takes this for an alias"},
		{"targets:\n  url: delta:lake\n", ":2: expected a list"},
		{least + "tabels: []\n", `:4: unknown key "tabels"; did you mean "tables"?`},
		{least + "    delets: rewrite\n", `:4: unknown key "delets"; did you mean "deletes"?`},
		{least + "  - {url: 'delta:b?deletes=a', deletes: b}\n", ":4: deletes is set both here and in the URL"},
		{least + "  - url: delta:b?deletes=a&deletes=b\n", ":4: the URL does not give deletes one value"},
		{least + "load: both\nload: initial\n", `:5: the key "load" is given twice, first at /etc/shop.yaml:4`},
		{least + "load: initiall\n", `:4: unknown load type; did you mean "initial"?`},
		{least + "load: ${SECRET}\n", ":4: unknown load type; use one of: both,"},
		{least + "load:\n", ":4: the value is missing"},
		{least + "load: [both]\n", ":4: expected a single value"},
		{least + "load: !!str both\n", ":4: YAML tags are not supported"},
		{least + "name: ${SECRET}!\n", ":4: not a valid pipeline name"},
		{least + "retry: -1\n", ":4: not a number of retries"},
		{least + "hold_log: 1,5GiB\n", ":4: not a size"},
		{least + "    interval: 5\n", ":4: not a length of time"},
		{least + "    mode: soft_delete\n", `:4: unknown mode; did you mean "soft-delete"?`},
		{least + "mode: audit\naudit_columns: [op, olds]\n", `:5: unknown added column; did you mean "old"?`},
		{least + "mode: audit\naudit_columns:\n", ":5: the value is missing"},
		{least + "mode: history\naudit_columns: [old]\n", ":5: audit_columns is for the modes audit and soft-delete"},
		{least + "column_prefix: 1a\n", ":4: not a valid prefix"},
		{least + "drift: {drop: ignore}\n", `:4: this release does not support "drift"`},
		{least + "mask_key: hunter2\n", `:4: this release does not support "mask_key"`},
		{least + "---\n" + least, ":5: a second YAML document"},
		{least + "<<: {load: both}\n", ":4: YAML merge keys"},
		{least + "tables:\n  - public.a\n", ":5: expected keys with values"},
		{least + "tables:\n  - exclude: true\n", `:5: the key "match" is missing`},
		{least + "tables:\n  - match: *.orders\n", "starts with * in quotes"},
		{least + "tables:\n  - match: *\n", "starts with * in quotes"},
		{least + "tables:\n  - match: public.\n", ":5: not a table pattern"},
		{rule + "    exclude: ture\n", `:6: unknown truth value; did you mean "true"?`},
		{rule + "    where: a > 1\n", `:6: this release does not support "where"`},
		{rule + "    columns: {a: {mask: hash}}\n", `:6: this release does not support "mask"`},
		{rule + "    columns: {a: {type: strng}}\n", `:6: unknown type; did you mean "string"?`},
		{rule + "    columns: {a: {type: decimal(9,2)}}\n", "in quotes"},
		{rule + "    columns: {a: {type: 'decimal(39,2)'}}\n", ":6: no such decimal"},
		{rule + "    columns: {a: {type: string}, a: {type: string}}\n", `:6: the key "a" is given twice`},
		{least + "types: [{from: json, to: 'decimal(9,2)'}]\n", ":4: json cannot become a decimal"},
		{least + "name: \xff\n", "not text in UTF-8"},
		{least + strings.Repeat("# padding\n", maxFile/10), "up to 1 MiB"},
		{"a: " + strings.Repeat("[", 10_000), ":1: nested more deeply"},
		{strings.Repeat("- ", 10_000), ":1: nested more deeply"},
		{least + "tables: &a [*a]\n", ":4: expected keys with values"},
		{strings.Repeat("a: 1\n", maxTokens/2), "too many keys and values"},
		{strings.Repeat("-\n", 50_000), "too many empty values"},
		{strings.Repeat("a:\n", 30_000), "too many empty values"},
		{"{" + strings.Repeat("a,", 30_000) + "}", "too many empty values"},
		{strings.Repeat("k", 2000) + ": 1", "the key is too long"},
		{least + "  - url: delta:postgres:/u:hunter2@db/x\n", ":4: the URL has a server's address where a path belongs"},
		{strings.Repeat("a: {b: 1}\n", maxKeys+1), "the mapping has too many keys"},
		{aliasBomb(), "aliases make the file too large"},
	} {
		_, err := parse(c[0])
		if got := explain(err); change.ClassOf(err) != change.Usage || !strings.Contains(got, c[1]) || strings.Contains(got, "hunter2") {
			t.Errorf("%.200q\n got %swant %s", c[0], got, c[1])
		}
	}
}

func aliasBomb() string {
	text := least + "tables:\n  - &rule\n    match: a.b\n    columns:\n"
	for i := range 1000 {
		text += fmt.Sprintf("      c%d: {type: string}\n", i)
	}
	return text + strings.Repeat("  - *rule\n", 1000)
}

func TestVariablesStayOneValue(t *testing.T) {
	const password = "p@ss:/?#%41 &=+'\"\n${X}: [ü"
	t.Setenv("PW", password)
	t.Setenv("HOST", "db:5432")
	t.Setenv("URL", "delta:/a%20b?deletes=rewrite")
	p, err := parse("source:\n  url: postgres://app:${PW}@${HOST}/$${x}?sslpassword=${PW}&slot=${PW}\ntargets:\n  - url: ${URL}\n")
	if err != nil {
		t.Fatal(explain(err))
	}
	u, err := url.Parse(p.Source.URL)
	if err != nil {
		t.Fatal(err)
	}
	inURL, _ := u.User.Password()
	got := []string{inURL, u.Query().Get("sslpassword"), p.Source.Settings["slot"], u.Host, u.Path, p.Targets[0].URL}
	if diff := cmp.Diff([]string{password, password, password, "db:5432", "/${x}", "delta:/a%20b"}, got); diff != "" {
		t.Error(diff)
	}
}

func TestPaths(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	for text, want := range map[string]string{
		"delta:lake":         "delta:" + filepath.FromSlash("/etc/lake"),
		"delta:./a b?x=%2F":  "delta:" + filepath.FromSlash("/etc/a b") + "?x=%2F",
		"delta:~/lake":       "delta:" + filepath.FromSlash("/home/me/lake"),
		"delta:s3://b/lake":  "delta:s3://b/lake",
		"delta:///me@x/lake": "delta:///me@x/lake",
		"delta:":             "delta:",
	} {
		if e, err := ParseEndpoint(text, "/etc", AsTarget, systems); err != nil || e.URL != want {
			t.Errorf("%s: got %s, %v; want %s", text, e.URL, err, want)
		}
	}
}

func TestWithoutSecrets(t *testing.T) {
	e, err := ParseEndpoint("postgres://app:a@b:c@db/shop?slot=s&pass%77ord=d&sslmode=require", "", AsSource, systems)
	if err != nil {
		t.Fatal(err)
	}
	for stand, want := range map[string]string{
		"":  "postgres://app@db/shop?sslmode=require&slot=s",
		"X": "postgres://app:X@db/shop?password=X&sslmode=require&slot=s",
	} {
		if got := e.WithoutSecrets(func(string) string { return stand }); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(whole)
	f.Add(least + "tables: [&a {match: '*', columns: {? a : {type: string}}}, *a]\nname: >\n  x\n")
	f.Fuzz(func(t *testing.T, text string) {
		p, err := parse(text)
		if err != nil && change.ClassOf(err) != change.Usage {
			t.Fatalf("not a usage error: %v", err)
		}
		if err == nil && (p.Source.URL == "" || len(p.Targets) == 0 || p.Targets[0].URL == "" || p.Load == "" || p.HoldLog <= 0) {
			t.Fatalf("accepted an incomplete pipeline: %+v", p)
		}
	})
}

func FuzzPattern(f *testing.F) {
	f.Add("public", "orders")
	f.Add(`a.b\`, "*.?://\n")
	f.Fuzz(func(t *testing.T, schema, table string) {
		_, _ = ParsePattern(schema + table)
		name := change.Name{Schema: strings.ToValidUTF8(schema, "?"), Table: strings.ToValidUTF8(table, "?")}
		if schema == "" || table == "" || len(schema)+len(table) > maxPattern/2 {
			return
		}
		p, err := ParsePattern(PatternFor(name))
		if got, exact := p.Exact(); err != nil || !exact || got != name || !p.Matches(name) {
			t.Fatalf("the pattern for %q names %q: %v", name, got, err)
		}
	})
}

func TestFilesInSettingsStartAtTheFilesFolder(t *testing.T) {
	p, err := parse(`{source: {url: "sqlite:a"}, targets: [{url: "kafka://b?ssl.ca.location=ca.pem", ssl.key.location: tls/key.pem, ssl.certificate.location: /c.pem, topic: t}]}`)
	if err != nil {
		t.Fatal(err)
	}
	want := map[string]string{"ssl.ca.location": "/etc/ca.pem", "ssl.key.location": "/etc/tls/key.pem", "ssl.certificate.location": "/c.pem", "topic": "t"}
	if diff := cmp.Diff(want, p.Targets[0].Settings); diff != "" {
		t.Error(diff)
	}
}
