package postgres

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
	"github.com/tailrace/tailrace/internal/relational"
)

var columnTypes = map[change.Kind]string{
	change.Bool: "boolean", change.Int16: "smallint", change.Int32: "integer", change.Int64: "bigint",
	change.Float32: "real", change.Float64: "double precision", change.Date: "date",
	change.Timestamp: "timestamp without time zone", change.TimestampTZ: "timestamp with time zone",
	change.String: "text", change.Numeric: "numeric", change.UUID: "uuid", change.JSON: "json", change.Bytes: "bytea",
}

// ColumnType returns the column type that a PostgreSQL target gives a type from another system.
func ColumnType(t change.Type) string {
	switch t.Kind {
	case change.Decimal:
		return fmt.Sprintf("numeric(%d,%d)", t.Precision, t.Scale)
	case change.List:
		return ColumnType(*t.Elem) + "[]"
	}
	return columnTypes[t.Kind]
}

// byBytes makes the versions of rows sort as their bytes do.
const byBytes = ` COLLATE "C"`

func (*database) Column(s *change.Schema, column int) relational.Column {
	c := s.Columns[column]
	out := relational.Column{Type: ColumnType(c.Type), Holds: c.Type}
	if _, ok := native(s, column); ok {
		out.Type = c.Native
	} else if s.Versioned && column == s.Key[len(s.Key)-1] && c.Type.Kind == change.String {
		out.Type += byBytes
	}
	return out
}

// columnFacts is a row of columnsQuery.
type columnFacts struct {
	Number                              int
	Name, Type, Bare                    string // with and without modifiers
	Base                                uint32 // beneath any domains
	Typmod                              int32
	Enum, Bytewise                      bool
	Equals                              string
	NotNull, Optional, Generated, Fixed bool
	// Hashed is set if the index of a table with no key covers it.
	Hashed bool
}

const columnsQuery = `
WITH RECURSIVE based (attnum, oid, typmod) AS (
  SELECT attnum, atttypid, atttypmod FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
  UNION ALL SELECT attnum, typbasetype, typtypmod FROM based JOIN pg_type USING (oid) WHERE typtype = 'd')
SELECT a.attnum, a.attname, format_type(a.atttypid, a.atttypmod), format_type(a.atttypid, -1), t.oid, b.typmod, t.typtype = 'e',
  a.atttypid = 'text'::regtype AND a.attcollation = '"C"'::regcollation,
  CASE WHEN t.oid >= 16384 AND t.typtype = 'b' AND t.typcategory <> 'A' THEN format(' OPERATOR(%s.=) ', t.typnamespace::regnamespace) ELSE ' = ' END,
  a.attnotnull, a.atthasdef OR a.attidentity <> '', a.attgenerated <> '', a.attidentity = 'a',
  EXISTS (SELECT FROM pg_depend d WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = $1 AND d.refobjsubid = a.attnum AND d.classid = 'pg_class'::regclass AND d.objid = $2)
FROM based b JOIN pg_type t ON t.oid = b.oid AND t.typtype <> 'd' JOIN pg_attribute a ON a.attrelid = $1 AND a.attnum = b.attnum ORDER BY a.attnum`

// tableFacts is a row of tableQuery.
type tableFacts struct {
	OID          uint32
	Origin       string
	Plain, Owned bool
	// Index is ours, and Key the name of the primary key.
	Index          uint32
	IndexName, Key string
	Unique         [][]string
	Links          []relational.Link
}

// origin tells a database from every other, copies of it included.
const origin = `concat(extract(epoch FROM pg_postmaster_start_time()), '/', current_database())`

const tableQuery = `
SELECT c.oid, ` + origin + `, c.relkind IN ('r', 'p'), pg_has_role(c.relowner, 'USAGE'), coalesce(ours.oid, 0), coalesce(ours.relname, ''),
  coalesce((SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'), ''),
  (SELECT json_agg(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])))
   FROM pg_index i WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL),
  (SELECT json_agg(json_build_object(
     'Parent', (SELECT json_build_object('Schema', nspname, 'Table', relname) FROM pg_class r JOIN pg_namespace s ON s.oid = r.relnamespace WHERE r.oid = k.confrelid),
     'Guard', CASE WHEN k.confrelid = c.oid AND k.confdeltype NOT IN ('a', 'r') THEN format(' AND NOT EXISTS (SELECT FROM %s child WHERE %s)', k.conrelid::regclass,
       (SELECT string_agg(format('child.%I = t.%I', x.attname, y.attname), ' AND ') FROM unnest(k.conkey, k.confkey) u (x, y)
        JOIN pg_attribute x ON x.attrelid = k.conrelid AND x.attnum = u.x JOIN pg_attribute y ON y.attrelid = k.confrelid AND y.attnum = u.y)) END,
     'Drop', format('ALTER TABLE %s DROP CONSTRAINT %I', k.conrelid::regclass, k.conname),
     'Restore', format('ALTER TABLE %s ADD CONSTRAINT %I %s%s', k.conrelid::regclass, k.conname, pg_get_constraintdef(k.oid), CASE WHEN k.convalidated THEN ' NOT VALID' END),
     'Validate', format('ALTER TABLE %s VALIDATE CONSTRAINT %I', k.conrelid::regclass, k.conname),
     'Fix', format('GRANT SET ON PARAMETER session_replication_role TO %I;', current_user)) ORDER BY k.conrelid, k.conname)
   FROM pg_constraint k WHERE current_setting('session_replication_role') <> 'replica' AND k.contype = 'f' AND k.conparentid = 0 AND c.oid IN (k.conrelid, k.confrelid))
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN LATERAL (SELECT x.oid, x.relname FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
  WHERE i.indrelid = c.oid AND starts_with(x.relname, '` + relational.IndexPrefix + `') LIMIT 1) ours ON true
WHERE n.nspname = $1 AND c.relname = $2`

func (*database) Describe(ctx context.Context, s relational.Session, p relational.Place) (*relational.Table, error) {
	conn := s.(*session).pooled.Conn()
	tables, err := collect[tableFacts](ctx, conn, tableQuery, p.Schema, p.Table)
	if err != nil || len(tables) == 0 {
		return nil, err
	}
	facts := &tables[0]
	if !facts.Plain {
		return nil, change.Faultf(change.StopTable, "the target's %s is not a table", quote(p.Schema, p.Table)).WithFix("drop it or rename it")
	}
	// Only its owner can index a table. Without an index, each commit that deletes scans it once.
	t := &relational.Table{Identity: tableID(facts.OID), Unique: facts.Unique, Indexed: facts.Index != 0 || !facts.Owned, Links: facts.Links, Facts: facts}
	columns, err := collect[columnFacts](ctx, conn, columnsQuery, facts.OID, facts.Index)
	for i := range columns {
		t.Columns = append(t.Columns, columns[i].column())
	}
	return t, err
}

var kinds = map[uint32]change.Kind{
	pgtype.BoolOID: change.Bool, pgtype.Int2OID: change.Int16, pgtype.Int4OID: change.Int32, pgtype.Int8OID: change.Int64,
	pgtype.Float4OID: change.Float32, pgtype.Float8OID: change.Float64, pgtype.NumericOID: change.Numeric, pgtype.DateOID: change.Date,
	pgtype.TimestampOID: change.Timestamp, pgtype.TimestamptzOID: change.TimestampTZ, pgtype.ByteaOID: change.Bytes, pgtype.UUIDOID: change.UUID,
	pgtype.JSONOID: change.JSON, pgtype.JSONBOID: change.JSON,
	pgtype.TextOID: change.String, pgtype.VarcharOID: change.String, pgtype.BPCharOID: change.String,
}

func (c *columnFacts) column() relational.Column {
	out := relational.Column{
		Name: c.Name, Type: c.Type, Holds: change.Type{Kind: kinds[c.Base]},
		NotNull: c.NotNull, Optional: c.Optional, Generated: c.Generated, Fixed: c.Fixed, Facts: c,
	}
	if c.Bytewise {
		out.Type += byBytes
	}
	switch kind := out.Holds.Kind; {
	case kind == change.Int16:
		out.Min, out.Max = math.MinInt16, math.MaxInt16
	case kind == change.Int32:
		out.Min, out.Max = math.MinInt32, math.MaxInt32
	case c.Base == pgtype.NameOID:
		out.Bytes = maxName
	case c.Typmod < 0:
	case kind == change.String:
		out.Chars, out.Padded = int(c.Typmod-4), c.Base == pgtype.BPCharOID
	case kind == change.Numeric:
		out.Holds = change.Type{Kind: change.Decimal, Precision: int(c.Typmod-4) >> 16, Scale: int((c.Typmod-4)&0x7ff^1024) - 1024}
	case kind == change.Timestamp, kind == change.TimestampTZ:
		out.Tick = int64(math.Pow10(6 - int(c.Typmod)))
	default:
		// The modifier may round or cut a value, so only the very same type is compatible.
		out.Holds.Kind = "modified"
	}
	return out
}

func (*database) IsSource(s *change.Schema, t *relational.Table) bool {
	return s.System == system && s.Origin == t.Facts.(*tableFacts).Origin && s.ID == t.Identity
}

// maxKeyBytes is what an index entry is sure to hold.
const maxKeyBytes = 2600

var errNUL = errors.New("it has a NUL character")

func (*database) Bind(s *change.Schema, f *relational.Field) {
	f.Read = "t." + f.Quoted
	if c, ok := f.Facts.(*columnFacts); ok {
		f.Equals = c.Equals
	}
	if f.From.Kind == change.List && f.Type == ColumnType(f.From) {
		f.Holds = f.From
	} else if !f.Exact && f.From.Kind == change.Bool {
		f.Read += "::text::boolean"
	} else if !f.Exact && (!f.From.IsText() || f.Padded) {
		f.Read += "::" + ColumnType(f.From)
	}
	decode := new(codec.Types).Text(0, f.From)
	f.Decode = relational.CellDecoder(func(dst []byte, v *relational.Value) ([]byte, error) { return decode(dst, v.Bytes) })
	if s.System == system {
		return
	}
	limit := math.MaxInt
	if slices.Contains(s.Key, f.Index) {
		limit = maxKeyBytes / len(s.Key)
	}
	if text := f.From.IsText(); text || f.From.Kind == change.Bytes {
		f.Check = func(cell []byte) error {
			if len(cell) > limit {
				return fmt.Errorf("it has %d bytes, and the most in this key is %d", len(cell), limit)
			} else if text && bytes.IndexByte(cell, 0) >= 0 {
				return errNUL
			}
			return nil
		}
	}
}

func (d *database) Create(l *relational.Layout) []string {
	return []string{"CREATE TABLE " + l.Quoted + " (" + l.Definitions() + ")"}
}

// hashed lists the columns by whose hash the rows of a table with no key are found, in the table's order.
func hashed(fields []*relational.Field, keep func(*columnFacts) bool) []*relational.Field {
	fields = slices.DeleteFunc(slices.Clone(fields), func(f *relational.Field) bool { return !keep(factsOf(f)) })
	slices.SortFunc(fields, func(a, b *relational.Field) int { return factsOf(a).Number - factsOf(b).Number })
	return fields
}

func factsOf(f *relational.Field) *columnFacts { return f.Facts.(*columnFacts) }

func hashOf(list string) string { return "hash_record_extended(ROW(" + list + "), 0)" }

func (*database) Index(l *relational.Layout) []string {
	list := relational.Names("", l.Key)
	switch {
	case l.Unique():
		return []string{"ALTER TABLE " + l.Quoted + " ADD PRIMARY KEY (" + list + ")"}
	case len(l.Key) == 0:
		list = "(0)"
		if fields := hashed(l.Fields, func(c *columnFacts) bool { return kinds[c.Base] != "" && c.Base != pgtype.JSONOID && !c.Generated }); len(fields) > 0 {
			list = hashOf(relational.Names("", fields))
		}
	}
	return []string{"CREATE INDEX IF NOT EXISTS " + l.IndexName() + " ON " + l.Quoted + " (" + list + ")"}
}

func (*database) Mark(*relational.Layout) []string { return nil }

func (*database) Alter(ctx context.Context, s relational.Session, l *relational.Layout, a relational.Alteration) error {
	var statements []*relational.Statement
	add := func(sql string) { statements = append(statements, &relational.Statement{SQL: sql}) }
	alter, facts := "ALTER TABLE "+l.Quoted, l.Found.Facts.(*tableFacts)
	if a.Rekey && facts.Index != 0 {
		add("DROP INDEX " + quote(l.Place.Schema, facts.IndexName))
	}
	if a.Rekey && facts.Key != "" {
		add(alter + " DROP CONSTRAINT " + quote(facts.Key))
		for _, c := range l.Found.Columns {
			if c.NotNull && !c.Optional && slices.ContainsFunc(facts.Unique, func(key []string) bool { return slices.Contains(key, c.Name) }) {
				add(alter + " ALTER " + quote(c.Name) + " DROP NOT NULL")
			}
		}
	}
	for _, name := range a.Drop {
		add(alter + " DROP " + quote(name))
	}
	for _, names := range a.Rename {
		add(alter + " RENAME " + quote(names[0]) + " TO " + quote(names[1]))
	}
	if len(a.Retype) > 0 {
		add(alter + relational.Join(a.Retype, ",", func(_ int, f *relational.Field) string {
			return " ALTER " + f.Quoted + " DROP NOT NULL, ALTER " + f.Quoted + " TYPE " + f.Type + " USING NULL"
		}))
	}
	for _, f := range a.Add {
		add(alter + " ADD " + f.Quoted + " " + f.Type)
	}
	_, err := s.Run(ctx, statements)
	return err
}

func (*database) Promote(stage, table *relational.Layout) []string {
	return []string{
		"DROP INDEX IF EXISTS " + quote(stage.Place.Schema, stage.IndexName()),
		"ALTER TABLE " + stage.Quoted + " DROP " + relational.ChunkColumn,
		"ALTER TABLE " + stage.Quoted + " RENAME TO " + quote(table.Table),
	}
}

func (*database) Scratch(query string, _ []string) []string {
	return []string{"CREATE TEMPORARY TABLE _tailrace_scratch AS " + query}
}

// Refresh compares texts, which every type has, and which tell 1.0 from 1.00.
func (*database) Refresh(table, stage string, key, fields []*relational.Field) string {
	set := relational.Join(fields, ", ", func(_ int, f *relational.Field) string { return f.Quoted + " = s." + f.Quoted })
	return strings.Join([]string{"UPDATE", table, "t SET", set, "FROM", stage, "s WHERE", relational.SameKey("s", "t", key),
		"AND", rowText(relational.Names("t.", fields)), "<>", rowText(relational.Names("s.", fields))}, " ")
}

func rowText(list string) string { return "ROW(" + list + ")::text" + byBytes }
