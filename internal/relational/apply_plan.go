package relational

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
)

// care is how much a table's window is applied with. Each step up follows a failure.
type care uint8

const (
	// trusting takes the source's word for which keys the table has.
	trusting care = iota
	// checking has looked the keys up.
	checking
	// circuitous takes rows out of the table to update them, so that they can swap unique values.
	circuitous
)

// step is a statement of a flush.
type step struct {
	*Statement
	work *work
	// least is the count below which the table is not as was thought. gain is what each counted row adds to it.
	least, gain int64
}

// plan holds the steps that apply a window. All tables' removals run before any of their additions.
type plan struct {
	*target
	w                   *work
	l                   *Layout
	removals, additions []step
	// displaces is set if rows leave the table that others may rightly refer to.
	displaces bool
}

// rowSet is the rows of a statement, with the rows that hold their keys.
type rowSet struct{ rows, keys []int32 }

func (s *rowSet) add(row, key int32) { s.rows, s.keys = append(s.rows, row), append(s.keys, key) }

func (p *plan) step(to *[]step, s Statement, set rowSet, exact bool, gain int64) {
	if len(set.rows) == 0 {
		return
	}
	s.Table, s.Batch, s.Rows, s.Keys = cmp.Or(s.Table, p.l.Quoted), p.w.rows, set.rows, set.keys
	next := step{Statement: &s, work: p.w, gain: gain}
	if exact {
		next.least = int64(len(set.rows))
	}
	*to = append(*to, next)
}

func (p *plan) sql(to *[]step, gain int64, texts ...string) {
	for _, s := range plain(texts...) {
		*to = append(*to, step{Statement: s, work: p.w, gain: gain})
	}
}

func (t *target) plan(w *work) *plan {
	p := &plan{target: t, w: w, l: w.layout, displaces: w.emptied}
	if w.gather(); w.emptied {
		p.sql(&p.removals, 0, "DELETE FROM "+p.l.Quoted)
	}
	if len(p.l.Key) == 0 {
		p.keyless()
	} else {
		p.keyed()
	}
	return p
}

func (p *plan) keyless() {
	var gone, added rowSet
	var copies []int32
	var total int64
	for _, e := range p.w.entries {
		if e.copies < 0 {
			gone.add(e.key, e.key)
			copies, total = append(copies, -e.copies), total-int64(e.copies)
		}
		for range e.copies {
			added.add(e.row, e.row)
		}
	}
	if p.step(&p.removals, Statement{Verb: Remove, Match: p.l.stored(), Copies: copies}, gone, true, -1); total > 0 {
		p.removals[len(p.removals)-1].least = total
		p.displaces = p.displaces || p.w.guard() != ""
	}
	p.step(&p.additions, Statement{Verb: Insert, Set: p.l.stored()}, added, false, 1)
}

// updates holds rows by which of their cells are Unchanged.
type updates struct {
	masks []string
	sets  map[string]*rowSet
	mask  []byte
}

func (u *updates) add(b *change.Batch, e *entry, key int32) {
	u.mask = u.mask[:0]
	for c := 0; e.base != none && c < len(b.Columns); c++ {
		u.mask = append(u.mask, byte(b.Columns[c].States[e.row]/change.Unchanged))
	}
	set := u.sets[string(u.mask)]
	if set == nil {
		if set = new(rowSet); u.sets == nil {
			u.sets = map[string]*rowSet{}
		}
		u.masks, u.sets[string(u.mask)] = append(u.masks, string(u.mask)), set
	}
	set.add(e.row, key)
}

// changed returns the fields that rows with a mask set.
func changed(fields []*Field, mask string) []*Field {
	return filter(fields, func(f *Field) bool { return mask == "" || mask[f.Index] == 0 })
}

func (p *plan) keyed() {
	w, l := p.w, p.l
	stored := l.stored()
	values := filter(stored, func(f *Field) bool { return !slices.Contains(l.Key, f) })
	roundabout := w.care == circuitous || slices.ContainsFunc(values, func(f *Field) bool { return f.Fixed })
	doubled := l.Stage && !l.Schema.Versioned
	var gone, saved, added rowSet
	var inPlace, aside updates
	for _, i := range w.order() {
		e := &w.entries[i]
		moved := e.base != none && e.base != i
		switch whole := e.base == none; {
		case e.row == none:
		case whole && (!e.stored || doubled):
			added.add(e.row, e.row)
			if !doubled {
				continue
			}
		case moved:
			saved.add(e.row, w.entries[e.base].key)
			aside.add(w.rows, e, w.entries[e.base].key)
		case roundabout:
			saved.add(e.row, e.key)
			aside.add(w.rows, e, e.key)
		default:
			inPlace.add(w.rows, e, e.key)
			continue
		}
		if e.stored || w.care == trusting || doubled {
			gone.add(e.key, e.key)
		}
	}

	oldKey := p.saveAside(saved)
	guard := w.guard()
	p.step(&p.removals, Statement{Verb: Delete, Match: l.Key, Where: guard}, gone, guard != "", -1)
	for _, mask := range inPlace.masks {
		set := changed(values, mask)
		if len(set) == 0 {
			// Nothing changes, but the row has to be there.
			s := Statement{Verb: Select, SQL: "SELECT 1", Match: l.Key, Each: func([]Value) error { return nil }}
			p.step(&p.additions, s, *inPlace.sets[mask], true, 0)
			continue
		}
		p.step(&p.additions, Statement{Verb: Update, Set: set, Match: l.Key}, *inPlace.sets[mask], true, 0)
	}
	if oldKey != nil {
		for _, mask := range aside.masks {
			p.step(&p.removals, Statement{Verb: Update, Table: p.Scratch, Set: changed(stored, mask), Match: oldKey}, *aside.sets[mask], true, 0)
		}
		// The one scratch table is needed by the next table's removals.
		p.removals, p.additions = append(p.removals, p.additions...), nil
		p.sql(&p.removals, 1, p.putBack(l))
		p.sql(&p.removals, 0, p.DropScratch)
	}
	p.step(&p.additions, Statement{Verb: Insert, Set: stored}, added, false, 1)
}

// saveAside copies stored rows to the scratch table, and returns its fields for the keys that they had.
func (p *plan) saveAside(saved rowSet) (oldKey []*Field) {
	if len(saved.rows) == 0 {
		return nil
	}
	var names []string
	list := Join(p.l.Key, "", func(i int, f *Field) string {
		old := *f
		old.Quoted = p.Quote(fmt.Sprint("_tailrace_key", i))
		oldKey, names = append(oldKey, &old), append(names, old.Quoted)
		return "t." + f.Quoted + " AS " + old.Quoted + ", "
	}) + p.allColumns("t.", p.l)
	p.displaces = true
	p.sql(&p.removals, 0, p.db.Scratch("SELECT "+list+" FROM "+p.l.Quoted+" t WHERE 1 = 0", names)...)
	p.step(&p.removals, Statement{Verb: Select, SQL: "INSERT INTO " + p.Scratch + " SELECT " + list, Match: p.l.Key}, saved, true, 0)
	return oldKey
}

// allColumns lists those that an INSERT can set, the user's own included.
func (t *target) allColumns(prefix string, l *Layout) string {
	var fields []*Field
	for _, c := range l.Found.Columns {
		if !c.Generated {
			fields = append(fields, &Field{Quoted: t.Quote(c.Name)})
		}
	}
	return Names(prefix, fields)
}

func (t *target) putBack(l *Layout) string {
	list := t.allColumns("", l)
	return "INSERT INTO " + l.Quoted + " (" + list + ")" + t.Overriding + " SELECT " + list + " FROM " + t.Scratch
}

// order returns the entries by their key's first column, if that is a number or a time, which keeps the table's pages warm.
func (w *window) order() []int32 {
	order := sequence(0, len(w.entries))
	if v := &w.rows.Columns[w.rows.Schema.Key[0]]; v.Width == 4 || v.Width == 8 {
		keys := make([]int64, len(order))
		for i, e := range w.entries {
			keys[i] = change.Int(v.Cell(int(e.key)))
		}
		slices.SortFunc(order, func(a, b int32) int { return cmp.Or(cmp.Compare(keys[a], keys[b]), cmp.Compare(a, b)) })
	}
	return order
}

// lookUp replaces the guesses of which keys the table has.
func (w *work) lookUp(ctx context.Context, session Session) error {
	l, keys := w.layout, make([]int32, len(w.entries))
	for i := range w.entries {
		keys[i], w.entries[i].stored = w.entries[i].key, false
	}
	if w.care = checking; w.emptied || len(l.Key) == 0 {
		return nil
	}
	found := change.NewBatch(l.Schema)
	query, add := reading(l, l.Key, found)
	_, err := session.Run(ctx, []*Statement{{Verb: Select, SQL: query, Table: l.Quoted, Match: l.Key, Batch: w.rows, Rows: keys, Keys: keys, Each: func(row []Value) error {
		found.Truncate(0)
		if err := add(row); err != nil {
			return err
		}
		w.key = found.AppendIdentity(w.key[:0], 0, l.Schema.Key)
		if i, ok := w.index[string(w.key)]; ok {
			w.entries[i].stored = true
		} else {
			w.strayKeys = true
		}
		return nil
	}}})
	// A key that reads back in another spelling may be any of ours, so all are deleted.
	for i := 0; w.strayKeys && i < len(w.entries); i++ {
		w.entries[i].stored = w.entries[i].stored || w.entries[i].row == none
	}
	return err
}
