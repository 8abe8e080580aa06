package relational

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// txn implements connector.Txn. It holds no session, and so no lock, until its
// windows are full, a table is read, or it commits.
type txn struct {
	*target
	session Session
	// prelude goes ahead of the next statements, to save a round trip.
	prelude []string
	works   map[change.Name]*work
	order   []*work
	// held is the size of the windows.
	held int
	// lifted holds the foreign keys that the commit has to restore.
	lifted   []Link
	scanning bool
	// broken is why the database's transaction was rolled back. Writes are then
	// dropped, and it is the commit that tells, so that each table hears of its own fault.
	broken error
}

// work is what a transaction does to one table.
type work struct {
	window
	// layout is where the rows go: the table, or after a Replace the stage, which table then takes at the commit.
	layout, table *Layout
	// gained is the change in the number of rows, or with counted set, that number.
	gained  int64
	counted bool
	// touched is set once the database's transaction has changed the table, and read once it has read it.
	touched, read bool
	// holding is set if it did either to the table itself before a Replace.
	holding bool
	lifted  bool
	// indexed is set once the stage has an index.
	indexed   bool
	care      care
	strayKeys bool
	err       error
}

func (t *target) Begin(context.Context) (connector.Txn, error) {
	return &txn{target: t, works: map[change.Name]*work{}}, nil
}

func (x *txn) work(name change.Name) *work {
	w := x.works[name]
	if w == nil {
		w = new(work)
		x.works[name], x.order = w, append(x.order, w)
	}
	return w
}

// run starts the database's transaction if need be, and returns as Session.Run does.
func (x *txn) run(ctx context.Context, statements []*Statement) (done int, err error) {
	if x.broken != nil {
		return 0, x.broken
	}
	if x.session == nil {
		if x.session, err = x.db.Open(ctx, true); err != nil {
			return 0, err
		}
		x.prelude = slices.Clone(x.Syntax.Begin)
	}
	prelude := plain(x.prelude...)
	x.prelude = nil
	done, err = x.session.Run(ctx, append(prelude, statements...))
	return done - len(prelude), err
}

// begin makes x.session ready for use.
func (x *txn) begin(ctx context.Context) error {
	_, err := x.run(ctx, nil)
	return err
}

// look lends a session that sees what the transaction has done.
func (x *txn) look(ctx context.Context, use func(Session) error) error {
	if x.session == nil || x.scanning {
		return x.with(ctx, false, use)
	}
	return use(x.session)
}

// define lends a session in which a work may change definitions.
func (x *txn) define(ctx context.Context, w *work, use func(Session) error) error {
	if x.DDLCommits {
		return x.with(ctx, true, use)
	}
	err := x.begin(ctx)
	if w.touched = true; err == nil {
		err = use(x.session)
	}
	return err
}

var errUndone = errors.New("the transaction was undone for the sake of another table")

func (x *txn) spoil(cause error) {
	if x.broken == nil {
		// The cause may be one table's fault, and must not stop the others.
		x.broken = fmt.Errorf("%s", cause.Error())
	}
	x.end()
}

// fail gives up on a table, unless err is nil.
func (x *txn) fail(w *work, err error) {
	if err == nil {
		return
	}
	w.err = cmp.Or(w.err, err)
	if w.clear(); w.layout != nil {
		x.forget(w.layout.Schema.Name)
	}
	if change.ClassOf(err) == change.Passing {
		x.spoil(err)
	} else if w.touched {
		x.spoil(errUndone)
	}
}

// widen gives a work a layout that has the columns of s.
func (x *txn) widen(ctx context.Context, w *work, s *change.Schema) error {
	if w.err != nil || w.layout != nil && (w.layout.Schema == s || len(w.layout.Schema.Columns) > len(s.Columns) || w.layout.Schema.Equal(s)) {
		return w.err
	}
	if w.table != nil {
		return change.Faultf(change.Reload, "its columns changed during its load")
	}
	x.mu.Lock()
	l := x.layouts[s.Name]
	x.mu.Unlock()
	if l == nil || l.Schema != s && !l.Schema.Equal(s) || time.Since(l.readAt) > layoutLife || w.touched {
		err := x.look(ctx, func(session Session) (err error) {
			l, err = x.lay(ctx, session, s, false)
			return err
		})
		if err == nil {
			err = x.fault(l, x.db.Prepare(ctx, s, l.Place))
		}
		if x.fail(w, err); err != nil {
			return err
		}
		// What this transaction has changed or lifted is not what the next will find.
		if l.ready() && !w.touched && x.lifted == nil {
			x.mu.Lock()
			x.layouts[s.Name] = l
			x.mu.Unlock()
		}
	}
	w.layout = l
	w.extend(s)
	return nil
}

// errDefinition undoes a transaction whose own locks would keep a change of definition waiting. The replay finds it made.
var errDefinition = errors.New("a table has to be altered before the transaction that writes it")

// open makes a work's table take rows.
func (x *txn) open(ctx context.Context, w *work) error {
	l := w.layout
	if x.broken != nil {
		return nil
	} else if l.ready() {
		return x.indexStage(ctx, w)
	}
	if x.DDLCommits && (w.touched || w.read) {
		x.spoil(errDefinition)
	}
	return x.fault(l, x.define(ctx, w, func(session Session) error {
		built, err := x.build(ctx, session, l, nil)
		if err != nil {
			return err
		}
		if w.layout = built; l.Found != nil && l.state.identity == "" {
			w.gained, err = number(ctx, session, "SELECT count(*) FROM "+l.Quoted)
			w.counted = true
		}
		if err == nil && x.DDLCommits && l.state.identity != "" {
			err = exec(ctx, session, x.setIdentity(l.Schema.Name, built.Found.Identity))
		} else if err == nil {
			_, err = x.run(ctx, plain(x.setIdentity(l.Schema.Name, built.Found.Identity)))
			w.touched = true
		}
		return err
	}))
}

func (x *txn) Write(ctx context.Context, b *change.Batch) error {
	w := x.work(b.Schema.Name)
	if x.broken != nil {
		return w.err
	}
	if err := x.widen(ctx, w, b.Schema); err != nil {
		return err
	}
	err := cmp.Or(w.table, w.layout).vet(b)
	if err == nil {
		err = w.add(b)
	}
	x.fail(w, err)
	if x.held += b.Size() + entryBytes*b.Len(); x.held > x.window && !x.scanning {
		x.flush(ctx)
	}
	return w.err
}

func (x *txn) Abandon(table change.Name) {
	if w := x.works[table]; w != nil {
		if w.touched {
			x.spoil(errUndone)
		}
		*w = work{}
	}
}

func (x *txn) Rollback() { x.spoil(errors.New("the transaction has ended")) }

func (x *txn) end() {
	if x.session != nil {
		x.session.Release()
		x.session = nil
	}
}
