package relational

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Replace sends the table's later writes and reads to its stage. The table takes the stage's rows at the commit.
func (x *txn) Replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	w := x.work(s.Name)
	if w.err != nil || x.broken != nil {
		return w.err
	}
	w.holding = w.holding || w.table == nil && (w.touched || w.read)
	w.window, w.table, w.indexed = window{}, nil, false
	err := x.look(ctx, func(session Session) (err error) {
		w.layout, err = x.lay(ctx, session, s, true)
		return err
	})
	if l := w.layout; err == nil {
		if err = x.db.Prepare(ctx, s, l.Place); err == nil {
			err = x.define(ctx, w, func(session Session) error { return x.takeStage(ctx, session, w, staged) })
		}
		err = x.fault(l, err)
	}
	x.fail(w, err)
	return err
}

// takeStage leaves exactly the given chunks in the stage, and makes that the place of a work's rows.
func (x *txn) takeStage(ctx context.Context, session Session, w *work, staged []connector.Staged) error {
	l, stage := w.layout, x.stageOf(w.layout)
	if err := x.fence(ctx, session); err != nil {
		return err
	}
	if len(staged) == 0 {
		if _, _, err := x.enterChunk(ctx, session, stage); err != nil {
			return err
		}
	}
	w.gained, w.counted = 0, true
	var strays []string
	wanted := map[string]bool{}
	for _, token := range staged {
		wanted[string(token)] = true
	}
	chunks := fmt.Sprintf(" AND stage = %s", x.Literal(stage.Table))
	query := "SELECT token, chunk, row_count FROM " + x.own(chunksTable) + " WHERE place = " + x.placeKey(l.Schema.Name) + chunks
	err := session.Query(ctx, query, nil, func(row []Value) error {
		if token := string(row[0].Bytes); wanted[token] && row[2].Class != Null {
			w.gained += row[2].number()
			delete(wanted, token)
		} else {
			strays = append(strays, fmt.Sprint(row[1].number()))
		}
		return nil
	})
	if err != nil {
		return err
	}
	found, err := x.db.Describe(ctx, session, stage.Place)
	if err != nil {
		return err
	} else if len(wanted) > 0 || found == nil && len(staged) > 0 {
		return change.Faultf(change.Reload, "the rows that were staged for it are gone")
	}
	if stage, err = x.makeStage(ctx, session, stage); err != nil {
		return err
	}
	if strays != nil {
		in := " IN (" + strings.Join(strays, ", ") + ")"
		err = exec(ctx, session, x.void(l.Schema.Name, chunks+" AND chunk"+in), "DELETE FROM "+stage.Quoted+" WHERE "+ChunkColumn+in)
	}
	stage.Schema, stage.Fields = l.Schema, stage.Fields[:len(l.Fields)]
	w.table, w.layout, w.indexed = l, stage, stage.Found.Indexed
	w.extend(l.Schema)
	return err
}

func (x *txn) indexStage(ctx context.Context, w *work) error {
	if !w.layout.Stage || w.indexed || len(w.layout.Key) == 0 {
		return nil
	}
	w.indexed = true
	return x.fault(w.table, x.define(ctx, w, func(session Session) error { return exec(ctx, session, x.db.Index(w.layout)...) }))
}

// land gives a table the rows of its stage.
func (x *txn) land(ctx context.Context, w *work) error {
	l, stage := w.table, w.layout
	if _, err := x.run(ctx, plain(x.Bulk...)); err != nil {
		return err
	}
	promoted := l.Found == nil && x.db.Promote(stage, l) != nil
	// Rows are matched by key only if there are some, and they have the new one.
	matched := l.Found != nil && l.state.identity != "" && l.Unique() && !l.alteration.Rekey
	if matched && x.db.Promote(stage, l) == nil {
		if err := x.indexStage(ctx, w); err != nil {
			return err
		}
	}
	if w.layout = l; w.bound() {
		if err := x.lift(ctx, w); err != nil {
			return err
		}
	}
	if x.DDLCommits && w.holding && !l.ready() {
		x.spoil(errDefinition)
	}
	err := x.define(ctx, w, func(session Session) (err error) {
		if promoted {
			w.table, err = x.build(ctx, session, l, stage)
		} else {
			w.table, err = x.build(ctx, session, l, nil)
		}
		return err
	})
	if err != nil || x.broken != nil {
		w.table = l
		return err
	}
	l, w.touched = w.table, true
	switch {
	case promoted:
	case matched:
		err = x.merge(ctx, l, stage, w.gained)
	default:
		err = exec(ctx, x.session, "DELETE FROM "+l.Quoted, x.copyRows(l, stage, ""))
	}
	if err == nil && !x.DDLCommits && !l.indexed() {
		err = exec(ctx, x.session, x.db.Index(l)...)
	}
	if err != nil {
		return err
	}
	return exec(ctx, x.session, x.setIdentity(l.Schema.Name, l.Found.Identity), x.void(l.Schema.Name, ""))
}

func (x *txn) copyRows(l, stage *Layout, where string) string {
	stored := l.stored()
	return "INSERT INTO " + l.Quoted + " (" + Names("", stored) + ")" + x.Overriding + " SELECT " + Names("s.", stored) + " FROM " + stage.Quoted + " s" + where
}

// merge changes only the rows that differ from the stage's, so that the user's own columns keep their values.
func (x *txn) merge(ctx context.Context, l, stage *Layout, rows int64) error {
	match := SameKey("s", "t", l.Key)
	vanished := "DELETE FROM " + l.Quoted + " WHERE NOT EXISTS (SELECT 1 FROM " + stage.Quoted + " s WHERE " + SameKey("s", l.Quoted, l.Key) + ")"
	stored := l.stored()
	fixed := slices.ContainsFunc(stored, func(f *Field) bool { return f.Fixed && !slices.Contains(l.Key, f) })
	// A key is set as well, since it may have another spelling that compares as equal.
	settable := filter(stored, func(f *Field) bool { return !f.Fixed })
	err := exec(ctx, x.session, vanished, savepoint)
	if err == nil && !fixed && len(settable) > 0 {
		err = exec(ctx, x.session, x.db.Refresh(l.Quoted, stage.Quoted, l.Key, settable))
	}
	if err == nil && fixed || x.db.Trouble(err) == Duplicate {
		var key []string
		for _, f := range l.Key {
			key = append(key, f.Quoted)
		}
		err = exec(ctx, x.session, slices.Concat([]string{undo}, x.db.Scratch("SELECT "+x.allColumns("", l)+" FROM "+l.Quoted, key),
			[]string{"DELETE FROM " + l.Quoted, x.db.Refresh(x.Scratch, stage.Quoted, l.Key, stored), x.putBack(l), x.DropScratch})...)
	}
	if err == nil {
		err = exec(ctx, x.session, x.copyRows(l, stage, " WHERE NOT EXISTS (SELECT 1 FROM "+l.Quoted+" t WHERE "+match+")"))
	}
	if err != nil {
		return err
	}
	if n, err := number(ctx, x.session, "SELECT count(*) FROM "+l.Quoted); err != nil || n == rows {
		return err
	}
	return change.Faultf(change.StopTable, "the target's table %s takes different keys of the source for the same", l.Quoted).
		WithFix("give the columns %s a collation that compares bytes", Names("", l.Key))
}
