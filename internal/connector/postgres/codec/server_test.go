package codec

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"testing"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

var asString = change.Type{Kind: change.String}

// setup gives the database defaults that Settings must override, and the types that the tests use.
const setup = `
DO $$ DECLARE s text; BEGIN
  FOREACH s IN ARRAY ARRAY['DateStyle = "SQL, DMY"', 'TimeZone = "Asia/Kathmandu"', 'IntervalStyle = iso_8601',
    'extra_float_digits = -3', 'bytea_output = escape', 'client_encoding = LATIN1', 'quote_all_identifiers = on',
    'standard_conforming_strings = off']
  LOOP EXECUTE format('ALTER DATABASE %I SET %s', current_database(), s); END LOOP;
END $$;
CREATE EXTENSION hstore;
CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('ok', '', 'NULL', 'so "so", é');
CREATE DOMAIN price AS numeric(10,2);
CREATE DOMAIN small_price AS price CHECK (VALUE < 100);
CREATE DOMAIN counter AS int;
CREATE DOMAIN prices AS numeric(6,1)[];
CREATE DOMAIN grid AS int[][];
CREATE DOMAIN frame AS box;
CREATE TYPE words AS RANGE (subtype = text, collation = "C", multirange_type_name = many_words);
CREATE TYPE span AS RANGE (subtype = float8);
CREATE TYPE nothing AS ();
CREATE TYPE item AS (id int, gone point, name text, mood mood);
ALTER TYPE item DROP ATTRIBUTE gone;
CREATE TYPE parcel AS (item item, more item[], cost price, at timestamptz, blob bytea, span words, ok bool);
CREATE TYPE place AS (name text, at point);
CREATE TABLE person (id int, name varchar(5));`

// server is a connection with Settings pinned.
type server struct {
	*testing.T
	conn    *pgx.Conn
	version int
}

func onEachServer(t *testing.T, test func(server)) {
	for _, version := range lab.Versions {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			url := lab.SharedPostgres(t, version).NewDatabase(t)
			lab.Exec(t, url, setup)
			test(connect(t, url, version))
		})
	}
}

func connect(t *testing.T, url string, version int) server {
	config, err := pgx.ParseConfig(url)
	if err != nil {
		t.Fatal(err)
	}
	maps.Copy(config.RuntimeParams, Settings)
	conn, err := pgx.ConnectConfig(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close(t.Context()) })
	return server{t, conn, version}
}

func (s server) exec(sql string) {
	s.Helper()
	if _, err := s.conn.Exec(s.Context(), sql); err != nil {
		s.Fatalf("%s: %v", sql, err)
	}
}

func (s server) load(oids ...uint32) *Types {
	s.Helper()
	types, err := Load(s.Context(), s.conn, oids)
	if err != nil {
		s.Fatal(err)
	}
	return types
}

// column is the one column, v, of the table sample.
type column struct {
	server
	declared string
	oid      uint32
	types    *Types
	natural  change.Type
}

// declare makes the table sample anew.
func (s server) declare(declared string) column {
	s.Helper()
	s.exec("DROP TABLE IF EXISTS sample; CREATE TEMP TABLE sample (v " + declared + ")")
	c := column{server: s, declared: declared}
	var typmod int32
	var dims int
	err := s.conn.QueryRow(s.Context(), "SELECT atttypid, atttypmod, attndims FROM pg_attribute WHERE attrelid = 'sample'::regclass AND attnum = 1").
		Scan(&c.oid, &typmod, &dims)
	if err != nil {
		s.Fatal(err)
	}
	c.types = s.load(c.oid)
	c.natural = c.types.Natural(c.oid, typmod, dims)
	return c
}

// value is a value as the server sends it, and its reference, a text that the server worked out from it.
type value struct {
	binary, text []byte
	reference    string
}

// query returns the values of the column v of from. reference is an expression of v.
func (c column) query(from, reference string) []value {
	c.Helper()
	formats := []int16{0, 0, 0}
	if _, ok := c.types.Binary(c.oid, c.natural); ok {
		formats[0] = 1
	}
	sql := fmt.Sprintf("SELECT v, v, %s FROM %s", reference, from)
	result := c.conn.PgConn().ExecParams(c.Context(), sql, nil, nil, nil, formats).Read()
	if result.Err != nil || len(result.Rows) == 0 {
		c.Fatalf("%s: %.200s: %d rows: %v", c.declared, sql, len(result.Rows), result.Err)
	}
	var values []value
	for _, row := range result.Rows {
		values = append(values, value{row[0], row[1], string(row[2])})
	}
	return values
}

// parse returns the values that the server reads from the given texts.
func (c column) parse(reference string, inputs ...string) []value {
	c.Helper()
	var lines bytes.Buffer
	for _, input := range inputs {
		fmt.Fprintf(&lines, "\"%s\"\n", bytes.ReplaceAll([]byte(input), []byte(`"`), []byte(`""`)))
	}
	c.exec("DELETE FROM sample")
	if _, err := c.conn.PgConn().CopyFrom(c.Context(), &lines, "COPY sample FROM STDIN (FORMAT csv)"); err != nil {
		c.Fatalf("%s: %v", c.declared, err)
	}
	return c.query("sample", reference)
}

// decode returns a value's cell, having checked that both decoders agree on it or on the error.
func (c column) decode(v value, to change.Type) ([]byte, error) {
	c.Helper()
	cell, err := run(c.T, c.types.Text(c.oid, to), to, v.text)
	if to.IsText() && !utf8.Valid(cell) {
		c.Errorf("%s %q: the cell is not UTF-8", c.declared, v.text)
	}
	if decode, ok := c.types.Binary(c.oid, to); ok {
		other, otherErr := run(c.T, decode, to, v.binary)
		if !bytes.Equal(cell, other) || fmt.Sprint(err) != fmt.Sprint(otherErr) {
			c.Errorf("%s %.200q as %s: text gives %.200q, %v; binary gives %.200q, %v", c.declared, v.text, to, cell, err, other, otherErr)
		}
	}
	return cell, err
}

// requireServerText checks that a value's String cell is the server's text.
func (c column) requireServerText(v value) {
	c.Helper()
	if cell, err := c.decode(v, asString); err != nil || !bytes.Equal(cell, v.text) {
		c.Errorf("%s %.200q as a string: got %.200q, %v", c.declared, v.text, cell, err)
	}
}

// run calls a decoder and checks what holds for any input.
func run(t *testing.T, decode Decoder, to change.Type, src []byte) ([]byte, error) {
	const earlier = "earlier cells:00"
	input := bytes.Clone(src)
	out, err := decode(append(make([]byte, 0, 24), earlier...), input[:len(input):len(input)])
	cell, kept := bytes.CutPrefix(out, []byte(earlier))
	switch {
	case !kept || !bytes.Equal(input, src):
		t.Fatalf("%.200q as %s: the decoder changed its input or earlier cells", src, to)
	case err != nil && len(cell) > 0:
		t.Fatalf("%.200q as %s: the decoder left %.200q behind with its error", src, to, cell)
	case err == nil:
		requireShape(t, to, cell)
	}
	return cell, err
}

func requireShape(t *testing.T, to change.Type, cell []byte) {
	if to.Width() > 0 && len(cell) != to.Width() {
		t.Fatalf("a cell of %s has %d bytes", to, len(cell))
	}
	if to.Kind == change.List {
		for elem, present := range change.Elements(cell) {
			if present {
				requireShape(t, *to.Elem, elem)
			}
		}
	}
}
