package postgres

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
)

// A change.Column.Definition is the column's natural change.Type, then a space,
// and then a JSON list of the userTypes that its native type is built from. A
// column that has been given another type than ChooseTypes would is no longer native.

// userType is a type that another database has to be told of.
type userType struct {
	// Form is pg_type.typtype, or x for the types of an extension, which Name then names.
	Form   string `json:"form"`
	Schema string `json:"schema"`
	Name   string `json:"name"`
	// Parts holds an enum's labels, a composite's attributes, a domain's base or a range's options.
	Parts []string `json:"parts,omitempty"`
}

const attributeList = `ARRAY(SELECT format('%I %s', attname, format_type(atttypid, atttypmod))
	FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)`

// A type is left out if it cannot be made elsewhere, or if its values name objects of this database.
const definitionsQuery = `
WITH RECURSIVE tree (root, oid, depth) AS (
  SELECT oid, oid, 0 FROM unnest($1::oid[]) oid
  UNION
  SELECT root, part, depth + 1 FROM tree JOIN pg_type t USING (oid), LATERAL (
    SELECT t.typelem UNION SELECT t.typbasetype
    UNION SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid
    UNION SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid
    UNION SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped) p (part)
  WHERE part <> 0)
SELECT root, coalesce(json_agg(json_build_object(
    'form', CASE WHEN x.oid IS NULL THEN t.typtype::text ELSE 'x' END,
    'schema', (SELECT nspname FROM pg_namespace WHERE oid = coalesce(x.extnamespace, t.typnamespace)),
    'name', coalesce(x.extname, t.typname),
    'parts', CASE t.typtype
      WHEN 'e' THEN ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
      WHEN 'c' THEN ` + attributeList + `
      WHEN 'd' THEN ARRAY[format_type(t.typbasetype, t.typtypmod)]
      WHEN 'r' THEN ARRAY(SELECT format('subtype = %s, multirange_type_name = %s', rngsubtype::regtype, rngmultitypid::regtype)
        || coalesce((SELECT format(', collation = %s', oid::regcollation) FROM pg_collation WHERE oid = rngcollation AND collname IN ('C', 'POSIX')), '')
        FROM pg_range WHERE rngtypid = t.oid) END) ORDER BY depth DESC, t.oid)
  FILTER (WHERE t.oid >= 16384 AND t.typoutput <> 'array_out'::regproc AND t.typtype <> 'm' OR t.typtype = 'd' AND t.oid >= 16384), '[]')::jsonb::text
FROM (SELECT root, oid, max(depth) AS depth FROM tree GROUP BY 1, 2) tree JOIN pg_type t USING (oid)
LEFT JOIN pg_depend d ON d.classid = 'pg_type'::regclass AND d.objid = t.oid AND d.deptype = 'e'
LEFT JOIN pg_extension x ON x.oid = d.refobjid
GROUP BY root HAVING NOT bool_or(x.oid IS NULL AND CASE
  WHEN t.oid < 16384 THEN t.typname ~ '^(reg|aclitem$|pg_(node|ndist|depend|mcv|brin))' OR t.typtype = 'p'
  WHEN t.typtype = 'b' THEN t.typoutput <> 'array_out'::regproc
  WHEN t.typtype = 'c' THEN (SELECT relkind <> 'c' FROM pg_class WHERE oid = t.typrelid)
  ELSE false END)`

// readDefinitions returns, for those of the types that another database can have, the list of userTypes.
func readDefinitions(ctx context.Context, conn *pgx.Conn, oids []uint32) (map[uint32]string, error) {
	rows, err := collect[struct {
		OID  uint32
		List string
	}](ctx, conn, definitionsQuery, oids)
	if err != nil {
		return nil, fmt.Errorf("read the types' definitions from the catalog: %w", err)
	}
	lists := map[uint32]string{}
	for _, row := range rows {
		lists[row.OID] = row.List
	}
	return lists, nil
}

func define(c *change.Column, list string) {
	if list != "" {
		c.Definition = c.Type.String() + " " + list
	}
}

// native reports whether a column is to have the type that it has in a PostgreSQL source, and returns its list of userTypes.
func native(s *change.Schema, column int) (list string, ok bool) {
	c := &s.Columns[column]
	spelling, list, _ := strings.Cut(c.Definition, " ")
	chosen := c.Type.Kind == change.String && (strings.HasPrefix(spelling, string(change.Decimal)) || strings.HasPrefix(spelling, string(change.List)))
	return list, s.System == system && (chosen || spelling == c.Type.String())
}

// ChooseTypes implements connector.Chooser. A numeric(p,s) may hold NaN, and
// an array may have any dimensions, which only their text can tell.
func (postgresTarget) ChooseTypes(s *change.Schema) *change.Schema {
	chosen := *s
	chosen.Columns = slices.Clone(s.Columns)
	for i := range chosen.Columns {
		c := &chosen.Columns[i]
		if _, ok := native(s, i); ok && (c.Type.Kind == change.Decimal || c.Type.Kind == change.List) {
			c.Type = change.Type{Kind: change.String}
		}
	}
	return &chosen
}

func userTypes(s *change.Schema) (all []userType, err error) {
	for i := range s.Columns {
		var types []userType
		if list, ok := native(s, i); ok {
			if err := json.Unmarshal([]byte(list), &types); err != nil {
				return nil, fmt.Errorf("read the type of the column %q: %w", s.Columns[i].Name, err)
			}
		}
		all = append(all, types...)
	}
	return all, nil
}

// madeByUs is the comment on the composite types that we keep like their source's.
const madeByUs = "copied by Tailrace"

// make creates the type, or gives the one that is there what it lacks.
func (u *userType) make(ctx context.Context, conn *pgx.Conn) error {
	if err := makeSchema(ctx, conn, u.Schema); err != nil {
		return err
	}
	name := quote(u.Schema, u.Name)
	if u.Form == "x" {
		_, err := conn.Exec(ctx, "CREATE EXTENSION IF NOT EXISTS "+quote(u.Name)+" SCHEMA "+quote(u.Schema)+" CASCADE")
		return err
	}
	found, err := collect[struct {
		Labels, Attributes []string
		Ours               bool
	}](ctx, conn, `SELECT ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid), `+attributeList+`,
		obj_description(t.oid, 'pg_type') IS NOT DISTINCT FROM $2 FROM pg_type t WHERE t.oid = to_regtype($1)`, name, madeByUs)
	if err != nil {
		return err
	}
	var statements []string
	switch {
	case len(found) == 0:
		statements = []string{u.create(name)}
	case u.Form == "e":
		statements = u.addLabels(name, found[0].Labels)
	case u.Form == "c" && found[0].Ours:
		statements = u.alterAttributes(name, found[0].Attributes)
	}
	if len(statements) > 0 {
		err = conn.PgConn().Exec(ctx, strings.Join(statements, ";")).Close()
	}
	return err
}

func (u *userType) create(name string) string {
	parts := strings.Join(u.Parts, ", ")
	switch u.Form {
	case "e":
		labels := make([]string, len(u.Parts))
		for i, label := range u.Parts {
			labels[i] = literal(label)
		}
		return "CREATE TYPE " + name + " AS ENUM (" + strings.Join(labels, ", ") + ")"
	case "c":
		return "CREATE TYPE " + name + " AS (" + parts + "); COMMENT ON TYPE " + name + " IS " + literal(madeByUs)
	case "d":
		return "CREATE DOMAIN " + name + " AS " + parts
	}
	return "CREATE TYPE " + name + " AS RANGE (" + parts + ")"
}

func (u *userType) addLabels(name string, have []string) (statements []string) {
	place := ""
	for _, label := range slices.Backward(u.Parts) {
		if !slices.Contains(have, label) {
			statements = append(statements, "ALTER TYPE "+name+" ADD VALUE IF NOT EXISTS "+literal(label)+place)
		}
		place = " BEFORE " + literal(label)
	}
	return statements
}

// alterAttributes keeps those that are in their right order, from the first on. Values are read by position.
func (u *userType) alterAttributes(name string, have []string) (statements []string) {
	split := func(attribute string) (name, typ string) {
		for i, c := range attribute {
			if c == ' ' && strings.Count(attribute[:i], `"`)%2 == 0 {
				return attribute[:i], attribute[i:]
			}
		}
		return attribute, ""
	}
	wanted := u.Parts
	for i, attribute := range have {
		old, typ := split(attribute)
		if len(wanted) > 0 {
			// An attribute of the same type, where no other has come or gone, was renamed.
			if next, nextType := split(wanted[0]); nextType == typ && (next == old || len(have) == len(u.Parts) && !slices.Contains(have[i:], wanted[0])) {
				if wanted = wanted[1:]; next != old {
					statements = append(statements, "ALTER TYPE "+name+" RENAME ATTRIBUTE "+old+" TO "+next)
				}
				continue
			}
		}
		statements = append(statements, "ALTER TYPE "+name+" DROP ATTRIBUTE "+old)
	}
	for _, attribute := range wanted {
		statements = append(statements, "ALTER TYPE "+name+" ADD ATTRIBUTE "+attribute)
	}
	return statements
}

// makeSchema asks first, because IF NOT EXISTS needs the right to create one.
func makeSchema(ctx context.Context, conn *pgx.Conn, name string) error {
	var exists bool
	err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", name).Scan(&exists)
	if err == nil && !exists {
		_, err = conn.Exec(ctx, "CREATE SCHEMA IF NOT EXISTS "+quote(name))
	}
	return err
}
