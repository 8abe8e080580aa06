package mysql

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

var columnTypes = map[change.Kind]string{
	change.Bool: "tinyint(1)", change.Int16: "smallint", change.Int32: "int", change.Int64: "bigint", change.Float32: "float", change.Float64: "double",
	change.Date: "date", change.Timestamp: "datetime(6)", change.TimestampTZ: "datetime(6)", change.UUID: "char(36)", change.Bytes: "longblob",
}

const (
	maxScale    = 30
	maxKeyBytes = 3072
	// The years 1 to 9999, in days since 1970.
	firstDay, lastDay = -719162, 2932896
	dayMicros         = 86400e6
)

// ColumnType returns the column type that a MySQL target gives a type outside a key.
func ColumnType(t change.Type) string {
	if t.Kind == change.Decimal && t.Scale <= maxScale {
		return fmt.Sprintf("decimal(%d,%d)", t.Precision, t.Scale)
	} else if known, ok := columnTypes[t.Kind]; ok {
		return known
	}
	return "longtext"
}

func (d *database) Column(s *change.Schema, column int) relational.Column {
	t := s.Columns[column].Type
	c := relational.Column{Type: ColumnType(t), Holds: t, Finite: t.Kind != change.Numeric}
	if strings.HasPrefix(c.Type, "long") && slices.Contains(s.Key, column) {
		// The key's columns of varying length share what those of a fixed one, at most a UUID's, leave.
		room, varying := maxKeyBytes, 0
		for _, k := range s.Key {
			if strings.HasPrefix(ColumnType(s.Columns[k].Type), "long") {
				varying++
			} else {
				room -= 4 * 36
			}
		}
		if t.Kind == change.Bytes {
			c.Bytes, c.Type = room/varying, fmt.Sprintf("varbinary(%d)", room/varying)
		} else {
			c.Chars, c.Type = room/varying/4, fmt.Sprintf("varchar(%d)", room/varying/4)
		}
	}
	if c.Type == "longtext" || strings.Contains(c.Type, "char") {
		c.Type += " COLLATE " + d.server.Load().collation
	}
	boundTime(&c)
	return c
}

func boundTime(c *relational.Column) {
	switch c.Holds.Kind {
	case change.Date:
		c.Min, c.Max = firstDay, lastDay
	case change.Timestamp, change.TimestampTZ:
		c.Min, c.Max = firstDay*dayMicros, (lastDay+1)*dayMicros-1
	}
}

// tableFacts holds a table's comment, the name of its relational.IndexPrefix index, and the columns of its primary key.
type tableFacts struct {
	comment, index string
	key            []string
}

func (*database) Describe(ctx context.Context, s relational.Session, p relational.Place) (t *relational.Table, err error) {
	facts := new(tableFacts)
	err = s.Query(ctx, "SELECT engine, table_comment, "+identity+" FROM information_schema.tables WHERE "+named(p), nil, func(row []relational.Value) error {
		if string(row[0].Bytes) != "InnoDB" {
			return change.Faultf(change.StopTable, "the target's %s is not an InnoDB table, and so has no transactions", quote(p.Table)).
				WithFix("drop it, or run: ALTER TABLE %s ENGINE = InnoDB;", quote(p.Table))
		}
		t, facts.comment = &relational.Table{Identity: string(row[2].Bytes), Facts: facts}, string(row[1].Bytes)
		return nil
	})
	if err != nil || t == nil {
		return nil, err
	}
	err = s.Query(ctx, `SELECT column_name, column_type, data_type, collation_name, is_nullable, column_default IS NOT NULL, extra,
		character_maximum_length, numeric_precision, numeric_scale, datetime_precision FROM information_schema.columns WHERE `+named(p)+" ORDER BY ordinal_position", nil,
		func(row []relational.Value) error {
			t.Columns = append(t.Columns, describeColumn(row))
			return nil
		})
	if err != nil {
		return nil, err
	}
	unique := map[string][]string{}
	err = s.Query(ctx, "SELECT index_name, non_unique, column_name FROM information_schema.statistics WHERE "+named(p), nil, func(row []relational.Value) error {
		if index := string(row[0].Bytes); strings.HasPrefix(index, relational.IndexPrefix) {
			t.Indexed, facts.index = true, index
		} else if integer(row[1]) == 0 {
			unique[index] = append(unique[index], string(row[2].Bytes))
		}
		return nil
	})
	for _, columns := range unique {
		t.Unique = append(t.Unique, columns)
	}
	facts.key = unique["PRIMARY"]
	return t, err
}

var (
	displayWidth = regexp.MustCompile(`^(smallint|int|bigint)\(\d+\)`)
	integerBits  = map[string]int{"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
)

func describeColumn(row []relational.Value) relational.Column {
	family, extra := string(row[2].Bytes), strings.ToLower(string(row[6].Bytes))
	c := relational.Column{
		Name: string(row[0].Bytes), Type: displayWidth.ReplaceAllString(string(row[1].Bytes), "$1"), Finite: true, Facts: family,
		NotNull: string(row[4].Bytes) == "NO", Optional: integer(row[5]) == 1 || strings.Contains(extra, "auto_increment"), Generated: strings.Contains(extra, " generated"),
	}
	switch length := integer(row[7]); {
	case integerBits[family] > 0:
		c.Holds.Kind, c.Max = change.Int64, math.MaxInt64>>(64-integerBits[family])
		if c.Min = ^c.Max; strings.Contains(c.Type, "unsigned") {
			c.Min, c.Max = 0, (2*c.Max+1)&math.MaxInt64
		}
	case family == "decimal":
		c.Holds = change.Type{Kind: change.Decimal, Precision: integer(row[8]), Scale: integer(row[9])}
	case c.Type == "float":
		c.Holds.Kind = change.Float32
	case c.Type == "double":
		c.Holds.Kind = change.Float64
	case family == "date":
		c.Holds.Kind = change.Date
	case family == "datetime", family == "timestamp":
		c.Holds.Kind, c.Tick = change.Timestamp, int64(math.Pow10(6-integer(row[10])))
	case family == "char", family == "varchar":
		c.Holds.Kind, c.Chars, c.Padded = change.String, length, family == "char"
	case strings.HasSuffix(family, "text"):
		c.Holds.Kind, c.Bytes = change.String, length
	case strings.HasSuffix(family, "blob"), family == "varbinary", family == "binary":
		c.Holds.Kind, c.Bytes = change.Bytes, length
	case family == "json":
		c.Holds.Kind = change.JSON
	case family == "uuid":
		c.Holds.Kind = change.UUID
	case family != "enum" && c.Type != "time(6)":
		c.Holds.Kind = "other" // It may round or reorder a value, so none is compatible.
	}
	if boundTime(&c); row[3].Class != relational.Null {
		c.Type += " COLLATE " + string(row[3].Bytes)
	}
	return c
}

func (*database) Bind(_ *change.Schema, f *relational.Field) {
	from := f.From
	f.Read = "t." + f.Quoted
	f.Decode = relational.CellDecoder(func(dst []byte, v *relational.Value) ([]byte, error) {
		if f.Holds.Kind == change.Bytes {
			return append(dst, v.Bytes...), nil
		}
		return relational.ParseText(dst, from, v.Bytes)
	})
	switch family, _ := f.Facts.(string); {
	case f.Holds.Kind == change.Float32:
		f.Read += " + 0e0" // A FLOAT prints with six digits.
	case f.Holds.Kind == change.Numeric:
		f.Finite = false // It is kept as text.
	case f.Holds.Kind == change.Timestamp && from.Kind == change.TimestampTZ, f.Holds.Kind == change.JSON && from.Kind == change.List:
		f.Holds = from
	case family == "binary":
		f.Check = func(cell []byte) error { return unless(len(cell) == f.Bytes, "it would be padded") }
	case family == "enum":
		f.Check = func(cell []byte) error {
			labels := "," + f.Type[len("enum("):strings.LastIndex(f.Type, ")")] + ","
			return unless(strings.Contains(labels, ","+literal(string(cell))+","), "it is none of the labels")
		}
	}
}

func unless(ok bool, why string) error {
	if ok {
		return nil
	}
	return errors.New(why)
}

func comment(text string) string {
	return " COMMENT = " + literal(strings.TrimSpace(text+" "+markPrefix+rand.Text()))
}

func (*database) Create(l *relational.Layout) []string {
	key := ""
	if l.Unique() {
		key = ", PRIMARY KEY (" + relational.Names("", l.Key) + ")"
	}
	return []string{"CREATE TABLE " + l.Quoted + " (" + l.Definitions() + key + ") ENGINE = InnoDB ROW_FORMAT = DYNAMIC" + comment("")}
}

func (*database) Index(l *relational.Layout) []string {
	if l.Unique() {
		return []string{"ALTER TABLE " + l.Quoted + " ADD PRIMARY KEY (" + relational.Names("", l.Key) + ")"}
	}
	const maxColumns, prefix = 8, 64
	fields := l.Key
	if len(fields) == 0 {
		fields = slices.DeleteFunc(slices.Clone(l.Fields), func(f *relational.Field) bool { return f.Generated || f.Facts == "json" })
		fields = fields[:min(len(fields), maxColumns)]
	}
	return []string{"ALTER TABLE " + l.Quoted + " ADD INDEX " + l.IndexName() + " (" + relational.Join(fields, ", ", func(_ int, f *relational.Field) string {
		if family := f.Facts.(string); strings.HasSuffix(family, "text") || strings.HasSuffix(family, "blob") || len(l.Key) == 0 && max(f.Chars, f.Bytes) > prefix {
			return fmt.Sprintf("%s(%d)", f.Quoted, prefix)
		}
		return f.Quoted
	}) + ")"}
}

func (*database) Mark(l *relational.Layout) []string {
	return []string{"ALTER TABLE " + l.Quoted + comment(l.Found.Facts.(*tableFacts).comment)}
}

func (d *database) Alter(ctx context.Context, s relational.Session, l *relational.Layout, a relational.Alteration) error {
	var err error
	alter := func(clause string) {
		if err == nil {
			err = s.Query(ctx, "ALTER TABLE "+l.Quoted+" "+clause, nil, nil)
		}
	}
	facts := l.Found.Facts.(*tableFacts)
	if a.Rekey && facts.index != "" {
		alter("DROP INDEX " + facts.index)
	}
	if a.Rekey && facts.key != nil {
		clause := "DROP PRIMARY KEY"
		for _, c := range l.Found.Columns {
			if slices.Contains(facts.key, c.Name) {
				clause += ", MODIFY " + quote(c.Name) + " " + c.Type + " NULL"
			}
		}
		alter(clause)
	}
	for _, name := range a.Drop {
		alter("DROP " + quote(name))
	}
	for _, names := range a.Rename {
		alter("RENAME COLUMN " + quote(names[0]) + " TO " + quote(names[1]))
	}
	for _, f := range a.Retype {
		// Readers see this before the load's commit, so the values stay if they can.
		if alter("MODIFY " + f.Quoted + " " + f.Type); d.Trouble(err) == relational.BadData {
			err = nil
			alter("DROP " + f.Quoted + ", ADD " + f.Quoted + " " + f.Type + after(l, f))
		}
	}
	for _, f := range a.Add {
		alter("ADD " + f.Quoted + " " + f.Type)
	}
	return err
}

// after returns the clause that puts a column back in its place.
func after(l *relational.Layout, f *relational.Field) string {
	if f.Index == 0 {
		return " FIRST"
	} else if before := l.Fields[f.Index-1]; before.Facts != nil {
		return " AFTER " + before.Quoted
	}
	return ""
}

// Promote has nothing to offer: adding a primary key copies the rows anyway, and would commit them early.
func (*database) Promote(_, _ *relational.Layout) []string { return nil }

func (*database) Scratch(query string, key []string) []string {
	index := ""
	if key != nil {
		index = " (INDEX (" + strings.Join(key, ", ") + "))"
	}
	return []string{dropScratch, "CREATE TEMPORARY TABLE " + scratch + index + " " + query}
}

// Refresh leaves it to the server to skip the rows that do not change.
func (*database) Refresh(table, stage string, key, fields []*relational.Field) string {
	return "UPDATE " + table + " t JOIN " + stage + " s ON " + relational.SameKey("s", "t", key) + " SET " +
		relational.Join(fields, ", ", func(_ int, f *relational.Field) string { return "t." + f.Quoted + " = s." + f.Quoted })
}
