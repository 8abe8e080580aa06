package relational

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
)

// Layout ties a source's schema to a table. It is not changed once shared.
type Layout struct {
	Schema *change.Schema
	Place
	// Quoted is the table's name as SQL.
	Quoted string
	// Found is the table as it is, or nil if it has yet to be made.
	Found *Table
	// Fields has one for each column of Schema, and Key one for each of its key.
	Fields, Key []*Field
	// Stage is set if the table holds the chunks of a load.
	Stage bool

	state      state
	alteration Alteration
	readAt     time.Time
}

// Unique reports whether the key is a constraint.
func (l *Layout) Unique() bool { return len(l.Key) > 0 && !l.Schema.Versioned && !l.Stage }

// IndexName is the name of the index that a table gets in place of a unique key.
func (l *Layout) IndexName() string { return IndexPrefix + digest(l.Quoted) }

// IndexPrefix starts every IndexName.
const IndexPrefix = "_tailrace_find_"

// Names returns the fields' quoted names, each after a prefix, with commas between.
func Names(prefix string, fields []*Field) string {
	return Join(fields, ", ", func(_ int, f *Field) string { return prefix + f.Quoted })
}

// Join returns a text for each field, with a separator between.
func Join(fields []*Field, separator string, text func(i int, f *Field) string) string {
	texts := make([]string, len(fields))
	for i, f := range fields {
		texts[i] = text(i, f)
	}
	return strings.Join(texts, separator)
}

// SameKey returns the condition that the rows of two tables have the same key.
func SameKey(a, b string, key []*Field) string {
	return Join(key, " AND ", func(_ int, f *Field) string { return a + "." + f.Quoted + f.Equals + b + "." + f.Quoted })
}

// Definitions returns the list of columns in a CREATE TABLE.
func (l *Layout) Definitions() string {
	return Join(l.Fields, ", ", func(_ int, f *Field) string {
		if slices.Contains(l.Key, f) && !l.Schema.Versioned {
			return f.Quoted + " " + f.Type + " NOT NULL"
		}
		return f.Quoted + " " + f.Type
	})
}

func filter(fields []*Field, keep func(*Field) bool) []*Field {
	return slices.DeleteFunc(slices.Clone(fields), func(f *Field) bool { return !keep(f) })
}

// stored returns the fields that an INSERT sets.
func (l *Layout) stored() []*Field {
	return filter(l.Fields, func(f *Field) bool { return !f.Generated })
}

// indexed reports whether the table has what finds its rows, or needs nothing.
func (l *Layout) indexed() bool {
	if !l.Unique() {
		return l.Found.Indexed || len(l.Key) == 0 && !l.Schema.WholeOld
	}
	return slices.ContainsFunc(l.Found.Unique, func(columns []string) bool {
		return len(columns) == len(l.Key) && !slices.ContainsFunc(l.Key, func(f *Field) bool { return !slices.Contains(columns, f.Name) })
	})
}

func digest(parts ...string) string {
	return fmt.Sprintf("%x", xxh3.HashString128(strings.Join(parts, "\x00")).Bytes())
}

// legal returns a name that the database takes and that is not taken. One that has to change ends in a hash of itself.
func (x *Syntax) legal(name string, taken map[string]bool) string {
	out := name
	for seed := name; x.Legal(out) != out || taken[x.Fold(out)]; seed += "\x00" {
		suffix := "_" + digest(seed)[:8]
		stem := []rune(x.Legal(name))
		for len(stem) > 0 && x.Legal(string(stem)+suffix) != string(stem)+suffix {
			stem = stem[:len(stem)-1]
		}
		out = string(stem) + suffix
	}
	return out
}

// columnNames depends, for each column, only on those before it, so adding one renames none.
func (x *Syntax) columnNames(s *change.Schema) []string {
	names, taken := make([]string, len(s.Columns)), map[string]bool{}
	for i, c := range s.Columns {
		names[i] = x.legal(c.Name, taken)
		taken[x.Fold(names[i])] = true
	}
	return names
}

func (x *Syntax) place(name change.Name) Place {
	p := Place{Table: x.legal(name.Table, nil)}
	if x.Home != "" {
		p.Schema = x.legal(name.Schema, nil)
	}
	return p
}

// Name returns a table's name as SQL.
func (x *Syntax) Name(p Place) string {
	if p.Schema == "" {
		return x.Quote(p.Table)
	}
	return x.Quote(p.Schema) + "." + x.Quote(p.Table)
}

// bind ties a schema to the columns of a table, by their folded names. A column that is lacking is taken to be as we would make it.
func (t *target) bind(s *change.Schema, p Place, found *Table, columns map[string]Column) *Layout {
	l := &Layout{Schema: s, Place: p, Quoted: t.Name(p), Found: found, readAt: time.Now()}
	for i, name := range t.columnNames(s) {
		ours := t.db.Column(s, i)
		f := &Field{Column: ours, Index: i, From: s.Columns[i].Type, Exact: true, Equals: " = ", absent: true}
		f.Name = name
		if c, ok := columns[t.Fold(name)]; ok {
			f.Column, f.absent = c, false
			if f.Exact = c.Type == ours.Type; f.Exact {
				f.Holds, f.Chars, f.Bytes, f.Padded, f.Min, f.Max, f.Tick = ours.Holds, ours.Chars, ours.Bytes, ours.Padded, ours.Min, ours.Max, ours.Tick
			}
		}
		f.Quoted = t.Quote(f.Name)
		t.db.Bind(s, f)
		f.fits = limits(f)
		l.Fields = append(l.Fields, f)
	}
	for _, c := range s.Key {
		l.Key = append(l.Key, l.Fields[c])
	}
	return l
}

func (t *target) columnsOf(found *Table) map[string]Column {
	columns := map[string]Column{}
	if found != nil {
		for _, c := range found.Columns {
			columns[t.Fold(c.Name)] = c
		}
	}
	return columns
}

// lay works out how a table holds rows of s, or will once it has been altered. It changes nothing.
// With load set, the table's rows are about to be replaced.
func (t *target) lay(ctx context.Context, session Session, s *change.Schema, load bool) (*Layout, error) {
	p := t.place(s.Name)
	st, err := t.readState(ctx, session, s.Name)
	if err != nil {
		return nil, err
	}
	found, err := t.db.Describe(ctx, session, p)
	if err != nil {
		return nil, err
	}
	if found != nil && t.db.IsSource(s, found) {
		return nil, change.Faultf(change.StopTable, "%s would be copied onto itself", s.Name).WithFix("name another database as the target")
	}
	if damage := st.damage(); damage != "" && !load {
		return nil, change.Faultf(change.Reload, "%s", damage)
	}
	columns, was := t.columnsOf(found), st.schema()
	var a Alteration
	var retyped []int
	if load && found != nil && was != nil {
		a, retyped = t.alter(was, s, columns)
	}
	l := t.bind(s, p, found, columns)
	for _, f := range l.Fields {
		switch {
		case slices.Contains(retyped, f.Index):
			a.Retype = append(a.Retype, f)
		case found == nil, !f.absent:
		case !load && was != nil && f.Index < len(was.Columns):
			return nil, change.Faultf(change.Reload, "the column %s was dropped from the target's table", f.Quoted)
		default:
			a.Add = append(a.Add, f)
		}
	}
	l.state, l.alteration = st, a
	if found == nil {
		return l, nil
	}
	return l, t.admit(ctx, session, l, columns, load)
}

// admit returns the fault of a table that cannot serve as it is.
func (t *target) admit(ctx context.Context, session Session, l *Layout, columns map[string]Column, load bool) error {
	var whys, fixes []string
	refuse := func(why, fix string) { whys, fixes = append(whys, why), append(fixes, fix) }
	foreign := l.state.identity == ""
	for _, f := range l.Fields {
		delete(columns, t.Fold(f.Name))
		switch {
		case f.absent && foreign:
			refuse("it has no column "+f.Quoted, fmt.Sprintf("ALTER TABLE %s ADD %s %s;", l.Quoted, f.Quoted, f.Type))
		case !compatible(f):
			refuse(fmt.Sprintf("its column %s is %s, which cannot hold %s", f.Quoted, f.Type, f.From),
				fmt.Sprintf("give the column %s the type %s", f.Quoted, t.db.Column(l.Schema, f.Index).Type))
		}
	}
	for _, c := range l.Found.Columns {
		if _, extra := columns[t.Fold(c.Name)]; extra && foreign && c.NotNull && !c.Optional && !c.Generated {
			refuse("its column "+t.Quote(c.Name)+" is NOT NULL and has no default", "give the column "+t.Quote(c.Name)+" a default")
		}
	}
	if foreign && l.Unique() && !l.indexed() {
		refuse("it has no unique index on the source's key", fmt.Sprintf("give it the primary key (%s)", Names("", l.Key)))
	}
	if foreign && load {
		if n, err := number(ctx, session, "SELECT 1 FROM "+l.Quoted+" LIMIT 1"); err != nil {
			return t.fault(l, err)
		} else if n > 0 {
			refuse("it holds rows that this pipeline did not write", "empty it or drop it; or keep its rows, and apply only later changes, with `--load incremental`")
		}
	}
	if whys == nil {
		return nil
	}
	return change.Faultf(change.StopTable, "the target's table %s cannot take %s: %s", l.Quoted, l.Schema.Name, strings.Join(whys, ", and ")).
		WithFix("%s", strings.Join(fixes, "\n"))
}
