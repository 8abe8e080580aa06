package codec

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
)

// Types describes some types of one database. It never changes once loaded.
type Types struct {
	types   map[uint32]pgType
	version int // server_version_num
}

// pgType is what we know of a type. The zero value is a type known only by its text.
type pgType struct {
	form form
	// parts holds a domain's base, an array's element, a range's subtype, a
	// multirange's range or a composite's attributes.
	parts     []uint32
	typmod    int32 // that a domain gives its base
	dims      int   // that a domain gives its base
	delimiter byte  // between an array's elements
	facts     []string

	kind   change.Kind // of a scalar that is no String by nature
	decode Decoder     // from the binary form to a cell of that kind, unless it is text
	print  Decoder     // from the binary form to the server's text; nil if unknown
}

// form is pg_type.typtype, with two kinds of base type set apart.
type form string

const (
	array      form = "array"
	plainText  form = "text" // sent and printed by the functions of text, as citext is
	composite  form = "c"
	domain     form = "d"
	enum       form = "e"
	rangeOf    form = "r"
	multirange form = "m"
)

// Querier is a connection or a transaction.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// A composite's fact has the attributes' numbers, which show a drop and an
// add, but not their names, which do not print. OIDs below 16384 are built in.
const typesQuery = `
SELECT t.oid,
  CASE WHEN t.typtype <> 'b' THEN t.typtype::text
       WHEN t.typoutput = 'array_out'::regproc THEN 'array'
       WHEN (SELECT prosrc FROM pg_proc WHERE oid = t.typoutput AND probin IS NULL) = 'textout'
        AND (SELECT prosrc FROM pg_proc WHERE oid = t.typsend AND probin IS NULL) = 'textsend' THEN 'text'
       ELSE 'b' END,
  CASE t.typtype
    WHEN 'b' THEN array_remove(ARRAY[t.typelem], 0::oid)
    WHEN 'd' THEN ARRAY[t.typbasetype]
    WHEN 'r' THEN ARRAY(SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
    WHEN 'm' THEN ARRAY(SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid)
    WHEN 'c' THEN a.types END,
  t.typtypmod, t.typndims, t.typdelim::int,
  CASE WHEN t.oid < 16384 THEN NULL
       WHEN t.typtype = 'e' THEN
         ARRAY(SELECT format('enum %s label %s %s', t.oid, e.oid, e.enumlabel) FROM pg_enum e WHERE e.enumtypid = t.oid)
       WHEN t.typtype = 'c' THEN ARRAY[format('composite %s attributes %s types %s', t.oid, a.numbers, a.types)] END,
  current_setting('server_version_num')::int
FROM pg_type t, LATERAL (
  SELECT array_agg(attnum ORDER BY attnum) AS numbers, array_agg(atttypid ORDER BY attnum) AS types
  FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped) a
WHERE t.oid = ANY ($1::oid[])`

// Load reads the given types and all that they are built from, with one query
// for each level of nesting. An OID that no longer exists is known only by its text.
func Load(ctx context.Context, q Querier, oids []uint32) (*Types, error) {
	t := &Types{types: maps.Clone(scalars)}
	for len(oids) > 0 {
		parts, err := t.read(ctx, q, oids)
		if err != nil {
			return nil, fmt.Errorf("read the column types from the catalog: %w", err)
		}
		oids = slices.DeleteFunc(parts, func(oid uint32) bool { _, known := t.types[oid]; return known })
	}
	t.complete()
	return t, nil
}

// complete gives each type the printer that suits the server's version and the type's parts.
func (t *Types) complete() {
	if t.printsRawChar() {
		delete(t.types, pgtype.QCharOID)
	}
	if t.version >= 170000 {
		t.types[pgtype.IntervalOID] = pgType{print: printIntervalOrInfinity}
	}
	linked := map[uint32]bool{}
	for oid := range t.types {
		t.link(oid, linked)
	}
}

// read adds the types that are new, and returns their parts.
func (t *Types) read(ctx context.Context, q Querier, oids []uint32) (parts []uint32, err error) {
	rows, err := q.Query(ctx, typesQuery, oids)
	if err != nil {
		return nil, err
	}
	var oid uint32
	var p pgType
	_, err = pgx.ForEachRow(rows, []any{&oid, &p.form, &p.parts, &p.typmod, &p.dims, &p.delimiter, &p.facts, &t.version}, func() error {
		if _, known := t.types[oid]; !known {
			t.types[oid] = p
			parts = append(parts, p.parts...)
		}
		return nil
	})
	return parts, err
}

// link gives a type its printer if all of its parts have one, and returns it.
func (t *Types) link(oid uint32, linked map[uint32]bool) Decoder {
	p := t.types[oid]
	if linked[oid] || p.form == "" {
		return p.print
	}
	linked[oid] = true
	var part Decoder
	for _, partOID := range p.parts {
		if part = t.link(partOID, linked); part == nil {
			return nil
		}
	}
	switch p.form {
	case enum, plainText:
		p.print = verbatim
	case domain:
		p.print = part
	case array:
		p.print = arrayPrinter(part, p.delimiter)
	case rangeOf:
		p.print = rangePrinter(part)
	case multirange:
		p.print = multirangePrinter(part)
	case composite:
		p.print = t.compositePrinter(p.parts)
	}
	t.types[oid] = p
	return p.print
}

// base returns a type, or for a domain the type beneath it.
func (t *Types) base(oid uint32) pgType {
	p := t.types[oid]
	if p.form == domain {
		return t.base(p.parts[0])
	}
	return p
}

// closure returns the set of a type and all that it is built from.
func (t *Types) closure(oid uint32) map[uint32]bool {
	set := map[uint32]bool{}
	for todo := []uint32{oid}; len(todo) > 0; todo = todo[1:] {
		if !set[todo[0]] {
			set[todo[0]] = true
			todo = append(todo, t.types[todo[0]].parts...)
		}
	}
	return set
}

// printsRawChar reports whether the server prints a "char" above 127 as that
// byte in the database's encoding, a text that its binary form does not tell.
func (t *Types) printsRawChar() bool { return t.version < 150000 }
