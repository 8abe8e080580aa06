package sqlite

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

func (s *source) Retain(ctx context.Context, tables []connector.Table) (change.Position, error) {
	wanted := map[string]bool{}
	for _, t := range tables {
		wanted[t.Name.Table] = true
	}
	return s.retain(ctx, func(_ *state, table string) bool { return wanted[table] })
}

func (s *source) retain(ctx context.Context, want func(st *state, table string) bool) (change.Position, error) {
	s.mu.Lock()
	reached := s.reached
	s.mu.Unlock()
	// Look before taking the write lock: most calls have nothing to do.
	v, err := s.begin(ctx)
	if err != nil {
		return change.Position{}, err
	}
	defer v.close()
	// Nothing is installed in a file that has taken the place of ours.
	if reached.Epoch != 0 {
		if err := v.recognise(ctx, reached); err != nil {
			return change.Position{}, err
		}
	}
	_, settled, err := v.toRetain(ctx, want)
	if err == nil && !settled {
		err = v.retain(ctx, want)
	}
	if err != nil {
		return change.Position{}, err
	}
	s.retaining.Store(true)
	s.reach(v.head, v.state.Follows...)
	return v.state.first().Position(), nil
}

// toRetain returns the wanted tables that can have triggers, and whether just those have the right ones.
func (v *view) toRetain(ctx context.Context, want func(*state, string) bool) (tables []*table, settled bool, err error) {
	v.src.mu.Lock()
	if v.state != nil && v.state.Epoch == v.src.holed {
		v.state = nil
	}
	v.src.mu.Unlock()
	st := v.state
	tables, err = v.discover(ctx, func(n change.Name) bool { return want(st, n.Table) })
	tables = slices.DeleteFunc(tables, func(t *table) bool { return t.Fault != nil || t.Capture == connector.ByReload })
	return tables, st != nil && st.Version == v.version && len(st.live) == len(tables) &&
		!slices.ContainsFunc(tables, func(t *table) bool { return st.live[t.ID] == nil || st.live[t.ID].Schema.Stamp != t.Stamp }), err
}

func (v *view) retain(ctx context.Context, want func(*state, string) bool) error {
	if err := v.lock(ctx); err != nil {
		return err
	}
	tables, _, err := v.toRetain(ctx, want)
	width := 1
	for _, t := range tables {
		width = max(width, len(t.Columns))
	}
	if err == nil && v.state == nil {
		err = v.startLog(ctx, width)
	}
	if err == nil {
		err = v.renew(ctx, tables, width)
	}
	if err == nil {
		err = v.exec(ctx, "COMMIT")
	}
	return err
}

// startLog replaces whatever is left of a log by one whose positions are later than all that were seen.
func (v *view) startLog(ctx context.Context, width int) error {
	if _, err := v.uninstall(ctx); err != nil {
		return err
	}
	s := v.src
	s.mu.Lock()
	st := &state{Format: format, Epoch: time.Now().UnixNano(), Follows: slices.Clone(s.epochs), First: 1}
	s.mu.Unlock()
	for _, epoch := range st.Follows {
		st.Epoch = max(st.Epoch, epoch+1)
	}
	tables := s.valueTables(width)
	err := v.exec(ctx, tables[s.log], tables[s.held],
		fmt.Sprintf("CREATE INDEX %s ON %s(tag)", quote(s.held+"_tag"), quote(s.held)),
		fmt.Sprintf("CREATE INDEX %s ON %s(who)", quote(s.held+"_who"), quote(s.held)),
		fmt.Sprintf("CREATE INDEX %s ON %s(cause)", quote(s.held+"_cause"), quote(s.held)),
		fmt.Sprintf("CREATE TABLE %s(id INTEGER PRIMARY KEY, json, retired)", quote(s.state)))
	if err == nil {
		st.Mark, err = v.number(ctx, "INSERT INTO "+quote(s.log)+"(seq, mark, at) VALUES (1, random(), julianday('now')) RETURNING mark")
	}
	if err == nil {
		err = s.save(ctx, v.conn, 0, st)
	}
	if err == nil {
		err = v.refresh(ctx)
	}
	return err
}

// valueTables defines, by name, the tables that hold the application's values.
func (n names) valueTables(width int) map[string]string {
	values := list(slots(firstColumns(width)))
	return map[string]string{
		n.log:  fmt.Sprintf("CREATE TABLE %s(%s, %s)", quote(n.log), logColumns, values),
		n.held: fmt.Sprintf("CREATE TABLE %s(tag, who, place, cause, %s)", quote(n.held), values),
	}
}

func firstColumns(n int) []int { return (&change.Schema{Columns: make([]change.Column, n)}).All() }

// renew leaves exactly these tables with triggers that are right for them.
func (v *view) renew(ctx context.Context, tables []*table, width int) error {
	s, st := v.src, v.state
	since, err := v.sinceVerified(ctx, tables)
	if err != nil {
		return err
	}
	stale, fresh := maps.Clone(st.live), map[*table]*capture{}
	for _, t := range tables {
		old := st.live[t.ID]
		why, err := v.missed(ctx, t, old, since)
		if err != nil {
			return err
		}
		if why == "" && old.SQL == t.sql && slices.Equal(old.Unique, t.uniqueSQL()) && len(v.laterTriggers(t, old)) == 0 {
			delete(stale, t.ID)
			continue
		}
		schema := *t.Schema
		c := &capture{Schema: &schema, Why: why, SQL: t.sql, Unique: t.uniqueSQL(), Keyless: len(t.Key) == 0 && t.primary != nil}
		if schema.Stamp, fresh[t] = rand.Text(), c; why == "" {
			schema.Stamp, c.Why = old.Schema.Stamp, old.Why
		}
	}
	for _, c := range stale {
		if err := v.retire(ctx, c); err != nil {
			return err
		}
	}
	if err := v.widen(ctx, width); err != nil {
		return err
	}
	for _, t := range tables {
		if c := fresh[t]; c != nil {
			if err := v.install(ctx, t, c); err != nil {
				return err
			}
		}
	}
	if len(fresh) > 0 {
		err = v.exec(ctx, "DROP TRIGGER IF EXISTS "+quote(s.seal), fmt.Sprintf("CREATE TRIGGER %s AFTER DELETE ON %s BEGIN SELECT 1; END", quote(s.seal), quote(s.state)))
	}
	if err != nil {
		return err
	}
	now, err := readCatalog(ctx, v.conn)
	if err != nil {
		return err
	}
	st.Version, st.Objects, st.Verified = now.version, len(now.objects), v.head.Seq
	return s.save(ctx, v.conn, 0, st)
}

func (t *table) uniqueSQL() []string {
	var definitions []string
	for _, x := range t.unique {
		definitions = append(definitions, x.name+" "+x.sql)
	}
	return definitions
}

// retire drops a capture's triggers, wherever a rename has taken them. Its row stays while the log has its entries.
func (v *view) retire(ctx context.Context, c *capture) error {
	statements := []string{fmt.Sprintf("UPDATE %s SET retired = %d WHERE id = %d", quote(v.src.state), v.head.Seq, c.ID)}
	prefix := v.src.triggerPrefix(c.ID)
	for _, o := range v.objects {
		if o.kind == "trigger" && strings.HasPrefix(o.name, prefix) {
			statements = append(statements, "DROP TRIGGER "+quote(o.name))
		}
	}
	return v.exec(ctx, statements...)
}

// widen makes room for that many values. Each ALTER reads the whole schema
// again, so all new columns but the last are written into the definition directly.
func (v *view) widen(ctx context.Context, width int) error {
	columns, err := v.number(ctx, "SELECT count(*) FROM pragma_table_info("+literal(v.src.log)+")")
	if err != nil || int(columns)-firstValue >= width {
		return err
	}
	for name, sql := range v.src.valueTables(width - 1) {
		err := v.exec(ctx, "PRAGMA writable_schema = ON", "UPDATE sqlite_master SET sql = "+literal(sql)+" WHERE name = "+literal(name),
			"PRAGMA writable_schema = RESET", fmt.Sprint("ALTER TABLE ", quote(name), " ADD v", width-1))
		if err != nil {
			return err
		}
	}
	return nil
}

// install creates a capture's triggers, and makes sure that they leave the table writable.
func (v *view) install(ctx context.Context, t *table, c *capture) error {
	v.state.Captures++
	c.ID = v.state.Captures
	triggers := script{t, v.src.names, c.ID}.triggers()
	c.Triggers = xxh3.HashString(strings.Join(triggers, ""))
	name := quote(t.Columns[slices.IndexFunc(t.details, func(d detail) bool { return !d.generated })].Name)
	writes := []string{"EXPLAIN INSERT INTO " + t.quoted() + " DEFAULT VALUES", "EXPLAIN DELETE FROM " + t.quoted(), "EXPLAIN UPDATE " + t.quoted() + " SET " + name + " = 1"}
	// Some tables need functions or collations that only their application has.
	writable := v.exec(ctx, writes...) == nil
	if err := v.exec(ctx, triggers...); err != nil {
		return fmt.Errorf("create the triggers of %s: %w", t.Name, err)
	}
	if err := v.exec(ctx, writes...); err != nil && writable && ctx.Err() == nil {
		return change.Faultf(change.StopJob, "triggers would keep %s from being written, so none were installed: %w", t.Name, err).WithFix("exclude the table")
	}
	return v.src.save(ctx, v.conn, c.ID, c)
}

func (s *source) Remove(ctx context.Context) ([]string, error) {
	c, err := connect(s.path)
	if err != nil {
		return nil, err
	}
	defer c.close()
	s.mu.Lock()
	s.reached = relational.Point{}
	s.mu.Unlock()
	// The state is not read, so that a damaged one can be removed.
	cat, err := readCatalog(ctx, c)
	if err != nil || !s.installedIn(cat) {
		return nil, err
	}
	if err := c.exec(ctx, "BEGIN IMMEDIATE"); err != nil {
		return nil, err
	}
	if cat, err = readCatalog(ctx, c); err != nil {
		return nil, err
	}
	removed, err := (&view{catalog: cat, src: s}).uninstall(ctx)
	if err != nil {
		return nil, err
	}
	return removed, c.exec(ctx, "COMMIT")
}

func (v *view) uninstall(ctx context.Context) (removed []string, err error) {
	for _, kind := range []string{"trigger", "table"} {
		for _, o := range v.objects {
			if o.kind == kind && strings.HasPrefix(o.name, v.src.prefix) {
				if err := v.exec(ctx, "DROP "+kind+" "+quote(o.name)); err != nil {
					return nil, err
				}
				removed = append(removed, kind+" "+o.name)
			}
		}
	}
	return removed, nil
}
