package postgres

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

// relation is what the catalog says of a table, a view or a partition. The
// fields up to Partitions are the columns of relationsQuery.
type relation struct {
	Root, OID      uint32
	Schema, Name   string
	Kind, Identity string // relkind and relreplident
	Logged         bool
	Populated      bool
	File           uint32
	Attributes     int // dropped ones included
	Rows           int64

	Owned, MayUse, MaySelect, Filtered bool

	// Key is that of the replica identity index, or else a primary key that is
	// not deferrable. KeyID survives a REINDEX CONCURRENTLY where it can.
	Key             []string
	KeyIndex, KeyID uint32
	// Stored and Virtual name generated columns. Filled names those whose
	// default stands in for a value in older rows.
	Stored, Virtual, Filled []string

	// Listing is the publication's entry for the relation. Partial is set if
	// that has a row filter or a column list. BySchema is set instead if the
	// publication has the whole schema, and changes when the relation moves.
	Listing  uint32
	Partial  bool
	BySchema string

	// Attached changes when a partition is attached again. Born is set if it
	// has been a partition since it was made.
	Attached string
	Born     bool

	Partitions []*relation `db:"-"` // at every level
	Columns    []attribute `db:"-"`
}

// attribute is a row of attributesQuery.
type attribute struct {
	Relation uint32
	Number   int
	Name     string
	Type     uint32
	Typmod   int32
	Dims     int
	Native   string
	Xmin     uint32
}

func (r *relation) name() change.Name { return change.Name{Schema: r.Schema, Table: r.Name} }
func (r *relation) quoted() string    { return quote(r.Schema, r.Name) }

// from names the relation's own rows in a query: those of its partitions, and not those of its heirs.
func (r *relation) from() string {
	if r.Kind == "p" {
		return r.quoted()
	}
	return "ONLY " + r.quoted()
}

// leaves returns the relations that hold the rows.
func (r *relation) leaves() []*relation {
	if r.Kind != "p" {
		return []*relation{r}
	}
	return slices.DeleteFunc(slices.Clone(r.Partitions), func(p *relation) bool { return p.Kind == "p" })
}

const userTablesQuery = `
SELECT c.oid, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
  AND n.nspname !~ '^(pg_|information_schema$|_tailrace)' AND c.relname !~ '^_tailrace'
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype = 'e')
ORDER BY n.nspname, c.relname`

// No function here takes a lock on a table. ATTACH PARTITION updates the row of
// every user column in pg_attribute, so a column whose row came from the same
// command as that of ctid shows a partition that was never attached.
// IS TRUE keeps the planner off the index that would visit every entry for each table.
const relationsQuery = `
WITH RECURSIVE tree (root, oid, attached) AS (
  SELECT oid, oid, '' FROM unnest($1::oid[]) oid
  UNION ALL
  SELECT t.root, i.inhrelid, i.xmin::text FROM tree t
  JOIN pg_class p ON p.oid = t.oid AND p.relkind = 'p'
  JOIN pg_inherits i ON i.inhparent = t.oid AND NOT i.inhdetachpending)
SELECT t.root, c.oid, n.nspname, c.relname, c.relkind::text, c.relreplident::text,
  c.relpersistence = 'p', c.relispopulated, c.relfilenode, c.relnatts, greatest(c.reltuples, 0)::bigint,
  pg_has_role(c.relowner, 'USAGE'), has_schema_privilege(n.oid, 'USAGE') IS NOT FALSE,
  has_table_privilege(c.oid, 'SELECT') IS NOT FALSE, c.relrowsecurity AND row_security_active(c.oid),
  k.names, coalesce(k.indexrelid, 0), coalesce(k.primary_key, k.indexrelid, 0), a.stored, a.virtual, a.filled,
  coalesce(l.oid, 0), l.partial IS TRUE, coalesce(%s, ''), t.attached,
  t.attached <> '' AND c.relfilenode IN (0, c.oid) AND EXISTS (
    SELECT FROM pg_attribute u JOIN pg_attribute s ON s.attrelid = u.attrelid AND s.attnum = -1
    WHERE u.attrelid = c.oid AND u.attnum > 0 AND u.attinhcount > 0 AND u.xmin::text = t.attached
      AND u.xmin = s.xmin AND u.cmin = s.cmin AND u.xmax = '0'::xid)
FROM tree t JOIN pg_class c ON c.oid = t.oid JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN LATERAL (
  SELECT i.indexrelid,
    (SELECT oid FROM pg_constraint WHERE i.indisprimary AND conrelid = c.oid AND contype = 'p') AS primary_key,
    ARRAY(SELECT (SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum = i.indkey[place])
          FROM generate_series(0, i.indnkeyatts - 1) place ORDER BY place) AS names
  FROM pg_index i WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
    AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END LIMIT 1) k ON true
LEFT JOIN LATERAL (
  SELECT r.oid, ` + partialListing + ` AS partial
  FROM pg_publication_rel r WHERE r.prrelid = c.oid AND (r.prpubid = $2) IS TRUE LIMIT 1) l ON true,
LATERAL (
  SELECT array_agg(attname::text) FILTER (WHERE attgenerated = 's') AS stored,
    array_agg(attname::text) FILTER (WHERE attgenerated = 'v') AS virtual,
    array_agg(attname::text) FILTER (WHERE atthasmissing) AS filled
  FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a
ORDER BY c.oid <> t.root, c.oid`

// Version 14 has neither these two columns nor publications of whole schemas.
const (
	partialListing = `coalesce(to_jsonb(r)->>'prqual', to_jsonb(r)->>'prattrs') IS NOT NULL`
	schemaListing  = `(SELECT s.oid || '.' || (SELECT xmin FROM pg_type WHERE oid = c.reltype)
		FROM pg_publication_namespace s WHERE s.pnnspid = n.oid AND s.pnpubid = $2)`
)

const attributesQuery = `
SELECT attrelid, attnum, attname, atttypid, atttypmod, attndims, format_type(atttypid, atttypmod), xmin
FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum`

// listed is a row of userTablesQuery.
type listed struct {
	OID           uint32
	Schema, Table string
}

// collect reads rows into structs, by position.
func collect[T any](ctx context.Context, conn *pgx.Conn, sql string, args ...any) ([]T, error) {
	rows, err := conn.Query(ctx, sql, args...)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowToStructByPos[T])
}

// choose returns the OIDs of the tables that want accepts.
func choose(all []listed, want func(change.Name) bool) []uint32 {
	var oids []uint32
	for _, l := range all {
		if want(change.Name{Schema: l.Schema, Table: l.Table}) {
			oids = append(oids, l.OID)
		}
	}
	return oids
}

// described is a table with what it was derived from.
type described struct {
	connector.Table
	relation *relation
	types    *codec.Types
}

// describe returns those of the tables that exist.
func (e *environment) describe(ctx context.Context, conn *pgx.Conn, oids []uint32) (map[uint32]described, error) {
	bySchema := schemaListing
	if e.Version < 150000 {
		bySchema = "NULL"
	}
	relations, err := collect[relation](ctx, conn, fmt.Sprintf(relationsQuery, bySchema), oids, e.Publication)
	if err != nil {
		return nil, fmt.Errorf("read the tables from the catalog: %w", err)
	}
	roots := map[uint32]*relation{}
	for i := range relations {
		if r := &relations[i]; r.OID == r.Root {
			roots[r.OID] = r
		} else {
			roots[r.Root].Partitions = append(roots[r.Root].Partitions, r)
		}
	}
	attributes, err := collect[attribute](ctx, conn, attributesQuery, oids)
	if err != nil {
		return nil, fmt.Errorf("read the columns from the catalog: %w", err)
	}
	var typeOIDs []uint32
	for _, a := range attributes {
		if r := roots[a.Relation]; r != nil {
			r.Columns = append(r.Columns, a)
			typeOIDs = append(typeOIDs, a.Type)
		}
	}
	slices.Sort(typeOIDs)
	typeOIDs = slices.Compact(typeOIDs)
	types, err := codec.Load(ctx, conn, typeOIDs)
	if err != nil {
		return nil, err
	}
	definitions, err := readDefinitions(ctx, conn, typeOIDs)
	if err != nil {
		return nil, err
	}
	tables := make(map[uint32]described, len(roots))
	for oid, r := range roots {
		tables[oid] = described{e.table(r, types, definitions), r, types}
	}
	return tables, nil
}
