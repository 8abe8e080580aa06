package sqlite

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// scanRows bounds a scan that is made under the write lock. What it cannot prove leads to a reload.
const scanRows = 100_000

func (s *source) Unlogged(ctx context.Context, was, now *change.Schema) (string, error) {
	lineage, _, _ := strings.Cut(was.Stamp, "?")
	if lineage != "" && now.Stamp == lineage {
		return "", nil
	}
	if strings.Contains(now.Stamp, "?") {
		// The schema has changed again since Retain, and only Retain can tell what that did.
		if _, err := s.retain(ctx, func(st *state, table string) bool { return st != nil && st.live[table] != nil }); err != nil {
			return "", err
		}
	}
	v, err := s.begin(ctx)
	if err != nil {
		return "", err
	}
	defer v.close()
	if v.state == nil || v.state.live[now.ID] == nil {
		return "it has no triggers", nil
	}
	if c := v.state.live[now.ID]; c.Schema.Stamp != lineage {
		return c.Why, nil
	}
	return "", nil
}

// interval describes what has happened since the triggers were last known to be right.
type interval struct {
	// entries counts the log's entries by capture, and uncounted those that may belong to any.
	entries   map[int64]int64
	uncounted int64
	// unexplained counts the schema changes that were not a new object or column.
	unexplained int64
}

func (v *view) sinceVerified(ctx context.Context, tables []*table) (interval, error) {
	st := v.state
	from := max(st.Verified, st.First, v.head.Seq-scanRows)
	since := interval{map[int64]int64{}, from - st.Verified, v.version - st.Version - int64(max(0, len(v.objects)-st.Objects))}
	if v.version < st.Version {
		// The file was rebuilt from a dump or by the backup API, and its count began again.
		since.unexplained = st.Version
	}
	for _, t := range tables {
		if c := st.live[t.ID]; c != nil && v.intact(c) {
			since.unexplained -= int64(max(0, len(t.Columns)-len(c.Schema.Columns)))
		}
	}
	sql := fmt.Sprintf("SELECT capture, count(*) FROM %s WHERE seq > %d GROUP BY capture", quote(v.src.log), from)
	return since, v.Query(ctx, sql, nil, func(row []relational.Value) error {
		since.entries[row[0].Int] = row[1].Int
		return nil
	})
}

// missed says how a table may have changed with no entry from its capture, or returns "".
func (v *view) missed(ctx context.Context, t *table, c *capture, since interval) (string, error) {
	if c == nil {
		return "it had no triggers for a while", nil
	}
	written := since.entries[c.ID] + since.uncounted
	later := v.laterTriggers(t, c)
	switch {
	case !v.intact(c):
		return "it was replaced, or its triggers were dropped or changed", nil
	case !t.Extends(c.Schema) || !grewFrom(c.SQL, t.sql) || t.SameShape(c.Schema) && c.SQL != t.sql:
		return "its definition or its key changed", nil
	case written > 0 && slices.ContainsFunc(t.uniqueSQL(), func(sql string) bool { return !slices.Contains(c.Unique, sql) }):
		return "REPLACE may have deleted rows through a new unique index", nil
	case written > 0 && len(t.Key) == 0 && len(later) > 0, slices.ContainsFunc(later, func(o object) bool { return skipsOthers(o.sql) }):
		return "a new trigger may have hidden changes", nil
	}
	last := len(c.Schema.Columns) - 1
	for i := last + 1; i < len(t.Columns); i++ {
		if d := t.details[i]; written == 0 && d.fallback == "NULL" && !d.generated {
			continue
		}
		empty, err := v.number(ctx, fmt.Sprintf("SELECT count(c) = 0 AND count(*) < %[3]d FROM (SELECT %[1]s AS c FROM %[2]s LIMIT %[3]d)",
			quote(t.Columns[i].Name), t.quoted(), scanRows))
		if err != nil || empty == 0 {
			return fmt.Sprintf("its new column %q may hold values that were not logged", t.Columns[i].Name), err
		}
	}
	if since.unexplained >= 2 {
		if kept, err := v.keptColumn(ctx, t, last, written); err != nil || !kept {
			return fmt.Sprintf("its column %q may have been dropped and added again", t.Columns[last].Name), err
		}
	}
	return "", nil
}

// keptColumn proves that a table's last column was not dropped and added again,
// which leaves no trace in the schema. After that, only rows that have been
// written since could hold anything but the default.
func (v *view) keptColumn(ctx context.Context, t *table, column int, written int64) (bool, error) {
	d := t.details[column]
	if column == 0 || d.generated || d.notNull && d.fallback == "NULL" || slices.ContainsFunc(t.primary, func(k term) bool { return k.column == column }) ||
		d.fallback[0] == '(' && strings.Count(d.fallback, "(") > 1 || strings.HasPrefix(fold(d.fallback), "current_") {
		return true, nil // SQLite adds no such column to a table with rows, or its values do not depend on it.
	}
	kept, err := v.number(ctx, fmt.Sprintf("SELECT count(*) > %[4]d OR %[4]d = 0 AND NOT EXISTS (SELECT 1 FROM %[2]s)"+
		" FROM (SELECT 1 FROM (SELECT %[1]s AS c FROM %[2]s LIMIT %[5]d) WHERE c IS NOT %[3]s COLLATE BINARY LIMIT %[4]d + 1)",
		quote(t.Columns[column].Name), t.quoted(), d.fallback, written, scanRows))
	return kept != 0, err
}

// grewFrom reports whether now is old with text added in at most one place, as ADD COLUMN does.
func grewFrom(old, now string) bool {
	same := 0
	for same < min(len(old), len(now)) && old[same] == now[same] {
		same++
	}
	return strings.HasSuffix(now[same:], old[same:])
}

// ownTriggers returns a capture's triggers on its table, in the order of their creation.
func (v *view) ownTriggers(c *capture) []object {
	prefix := v.src.triggerPrefix(c.ID)
	return slices.DeleteFunc(slices.Clone(v.owned[fold(c.Schema.ID)]), func(o object) bool { return !strings.HasPrefix(o.name, prefix) })
}

// intact reports whether a capture's triggers are the very ones that were installed.
func (v *view) intact(c *capture) bool {
	var text strings.Builder
	for _, o := range v.ownTriggers(c) {
		if text.WriteString(o.sql); o.order > v.find(v.src.state, v.src.seal).order {
			return false
		}
	}
	return xxh3.HashString(text.String()) == c.Triggers
}

// laterTriggers returns the application's triggers that are newer than a capture's, and so fire ahead of them.
func (v *view) laterTriggers(t *table, c *capture) []object {
	own := v.ownTriggers(c)
	return slices.DeleteFunc(slices.Clone(t.triggers), func(o object) bool { return len(own) == 0 || o.order < own[0].order })
}
