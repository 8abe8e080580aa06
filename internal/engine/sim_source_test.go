package engine_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// source is a process's connector.Source.
type source struct {
	pr *process
	db *database
}

func (s *source) call(ctx context.Context, op string, effect func() error) error {
	return s.pr.call(ctx, &s.db.system, op, effect)
}

func (s *source) describe(tables map[string]*table, want func(change.Name) bool) (list []connector.Table) {
	for _, name := range slices.Sorted(maps.Keys(tables)) {
		if t := tables[name]; want(nameOf(name)) {
			list = append(list, t.describe())
			s.pr.refused[name] = s.pr.refused[name] || t.denied
		}
	}
	return list
}

func (s *source) Discover(ctx context.Context, want func(change.Name) bool) (list []connector.Table, err error) {
	err = s.call(ctx, "Discover", func() error {
		s.pr.w.checkPace(s.pr)
		list = s.describe(s.db.tables(), want)
		return nil
	})
	// The catalog may be out of date by the time it arrives.
	sleep(ctx, 2*time.Millisecond)
	return list, err
}

func (s *source) Check(ctx context.Context, _ []connector.Table, _ bool) ([]connector.Finding, error) {
	return nil, s.call(ctx, "Check", func() error { return nil })
}

// gravePart returns the part of a stamp that changes when rows do with no event.
func gravePart(s *change.Schema) string {
	grave, _, _ := strings.Cut(s.Stamp, "/")
	return grave
}

func (s *source) Unlogged(ctx context.Context, was, now *change.Schema) (why string, err error) {
	if gravePart(was) != gravePart(now) {
		why = "it was rewritten, or out of the log for a while"
	}
	return why, s.call(ctx, "Unlogged "+now.Name.Table, func() error { return nil })
}

func (s *source) Recognise(ctx context.Context, latest change.Position) error {
	return s.call(ctx, "Recognise", func() error {
		if latest.Proof != s.db.server || indexOf(latest) > s.db.head() {
			return change.Faultf(change.StopJob, "this is another server")
		}
		return nil
	})
}

func (s *source) Retain(ctx context.Context, tables []connector.Table) (earliest change.Position, err error) {
	db := s.db
	err = s.pr.write(ctx, &db.system, "Retain", func() error {
		for _, name := range slices.Sorted(maps.Keys(db.tables())) {
			t := db.tables()[name]
			wanted := !t.reloadOnly && slices.ContainsFunc(tables, func(x connector.Table) bool { return x.ID == t.id })
			if wanted != (t.published != 0) {
				db.transact(func(tx *transaction) {
					if tx.edit(name).published = 0; wanted {
						tx.edit(name).published = tx.at
					}
				})
				db.w.note("%s publishes %s at %d: %t", s.pr.name, name, db.head(), wanted)
				db.w.cause(name)
			}
		}
		if db.slot == 0 {
			db.transact(func(*transaction) {})
			db.slot, db.earliest, db.acknowledged = db.head(), db.head(), db.head()
			db.w.note("%s starts the log at %d", s.pr.name, db.slot)
			db.w.cause(everything)
		}
		earliest = db.position(db.earliest)
		return nil
	})
	return earliest, err
}

func (s *source) Head(ctx context.Context) (head change.Position, err error) {
	err = s.call(ctx, "Head", func() error {
		head = s.db.position(s.db.head())
		return nil
	})
	return head, err
}

// Acknowledge takes effect when a main stream next looks at the log.
func (s *source) Acknowledge(ctx context.Context, pos change.Position) error {
	return s.pr.write(ctx, &s.db.system, "Acknowledge", func() error {
		if at := indexOf(pos); at > s.db.acknowledged {
			s.db.w.note("%s acknowledges %d", s.pr.name, at)
			s.db.w.checkAcknowledgement(s.pr, at)
			s.db.acknowledged = at
		}
		return nil
	})
}

func (s *source) Backlog(ctx context.Context, pos change.Position) (b connector.Backlog, err error) {
	err = s.call(ctx, "Backlog", func() error {
		if s.db.slot != 0 {
			b = connector.Backlog{Holder: "the slot", Bytes: s.db.backlog(), Pending: indexOf(pos) < s.db.head()}
		}
		s.pr.overBudget = s.pr.overBudget || b.Bytes > s.pr.cfg.HoldLog
		return nil
	})
	return b, err
}

func (s *source) Remove(ctx context.Context) (removed []string, err error) {
	err = s.call(ctx, "Remove", func() error {
		if s.db.slot != 0 {
			removed = []string{"the slot"}
		}
		s.db.loseLog()
		s.db.transact(func(tx *transaction) {
			for name := range tx.tables {
				tx.edit(name).published = 0
			}
		})
		return nil
	})
	return removed, err
}

func (*source) Close() error { return nil }

type snapshot struct {
	*source
	at   int
	cut  change.Position
	list []connector.Table
}

func (s *source) Snapshot(ctx context.Context, names []change.Name, cut bool) (connector.Snapshot, error) {
	snap, db := &snapshot{source: s}, s.db
	err := s.call(ctx, fmt.Sprint("Snapshot ", names), func() error {
		if snap.at = db.visible(); snap.at < db.head() {
			db.w.seen["snapshot behind the log"]++
		}
		snap.list = s.describe(db.log[snap.at].tables, func(n change.Name) bool { return slices.Contains(names, n) })
		if cut {
			snap.cut = db.position(snap.at)
		}
		if db.cutAt[snap.at].IsZero() {
			db.cutAt[snap.at] = time.Now()
		}
		s.pr.open++
		return nil
	})
	if err != nil {
		return nil, err
	}
	return snap, nil
}

func (s *snapshot) Cut() change.Position { return s.cut }

func (s *snapshot) Tables() []connector.Table { return s.list }

func (s *snapshot) Close() error {
	s.db.w.locked(func() { s.pr.open-- })
	return nil
}

func (s *snapshot) Split(ctx context.Context, schema *change.Schema, _ int) (chunks []connector.Chunk, err error) {
	err = s.call(ctx, "Split "+schema.Name.Table, func() error {
		n := 1 + len(s.db.log[s.at].tables[schema.Name.Table].rows)/4
		for i := range n {
			chunks = append(chunks, connector.Chunk(fmt.Sprint(i, " ", n)))
		}
		return nil
	})
	return chunks, err
}

func (s *snapshot) Copy(ctx context.Context, schema *change.Schema, chunk connector.Chunk, emit connector.Emit) error {
	var i, n int
	if _, err := fmt.Sscan(string(chunk), &i, &n); err != nil {
		return err
	}
	sleep(ctx, s.db.w.chunkTime+time.Duration(i))
	return s.read(ctx, fmt.Sprint("Copy ", schema.Name.Table, " ", i), schema, func(r row) bool { return r.page%n == i }, emit)
}

func (s *snapshot) Lookup(ctx context.Context, keys *change.Batch, emit connector.Emit) error {
	wanted := map[string]bool{}
	for i := range keys.Len() {
		wanted[cellsOf(keys, i)[idColumn]] = true
	}
	return s.read(ctx, "Lookup "+keys.Schema.Name.Table, keys.Schema, func(r row) bool { return wanted[r.cells[idColumn]] }, emit)
}

// read emits rows three at a time, in a batch that it reuses.
func (s *snapshot) read(ctx context.Context, op string, schema *change.Schema, want func(row) bool, emit connector.Emit) error {
	name := schema.Name.Table
	var rows []row
	err := s.call(ctx, op, func() error {
		then, now := s.db.log[s.at].tables[name], s.db.tables()[name]
		if then == nil || now == nil || now.id != schema.ID || now.rewritten != then.rewritten || !now.describe().Extends(&change.Schema{Columns: then.columns, Key: schema.Key}) ||
			len(then.columns) < len(schema.Columns) {
			s.db.w.cause(name)
			return change.Faultf(change.Reload, "%s was altered after the snapshot", name)
		}
		rows = slices.DeleteFunc(slices.Clone(then.rows), func(r row) bool { return !want(r) })
		return nil
	})
	if err != nil {
		return err
	}
	b := change.NewBatch(schema)
	for some := range slices.Chunk(rows, 3) {
		b.Reshape(schema)
		for _, r := range some {
			if err := s.appendRow(b, change.Insert, r.cells); err != nil {
				return err
			}
		}
		if err := emit(b); err != nil {
			return err
		}
	}
	return nil
}

// appendRow leaves a half-written row if a value does not fit.
func (s *source) appendRow(b *change.Batch, op change.Op, cells []string) error {
	for c, column := range b.Schema.Columns {
		v := &b.Columns[c]
		switch {
		case c >= len(cells) || cells[c] == null:
			v.AppendEmpty(change.Null)
		case cells[c] == unchanged:
			v.AppendEmpty(change.Unchanged)
		case column.Type.Kind == change.String:
			v.Append([]byte(cells[c]))
		default:
			n, err := strconv.ParseInt(cells[c], 10, 64)
			if err != nil {
				w, name := s.db.w, b.Schema.Name.Table
				w.locked(func() { w.cause(name); s.pr.refused[name] = true })
				return &change.Fault{Class: change.BadValue, Err: err, Column: column.Name}
			}
			v.Append(binary.LittleEndian.AppendUint64(nil, uint64(n)))
		}
	}
	b.Ops = append(b.Ops, op)
	return nil
}

func cellsOf(b *change.Batch, i int) []string {
	cells := make([]string, len(b.Columns))
	for c := range cells {
		switch v := &b.Columns[c]; v.States[i] {
		case change.Null:
			cells[c] = null
		case change.Unchanged:
			cells[c] = unchanged
		default:
			cells[c] = b.Schema.Columns[c].Type.Format(v.Cell(i))
		}
	}
	return cells
}
