package relational

import (
	"context"
	"fmt"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// reading returns the start of a query for those of the fields that the table has,
// and what appends a row of it to b. b's other columns are NULL.
func reading(l *Layout, fields []*Field, b *change.Batch) (string, func([]Value) error) {
	fields = filter(fields, func(f *Field) bool { return !f.absent && f.Index < len(b.Columns) })
	return "SELECT " + Join(fields, ", ", func(_ int, f *Field) string { return f.Read }), func(row []Value) error {
		for i, f := range fields {
			if err := f.Decode(&b.Columns[f.Index], &row[i]); err != nil {
				return change.Faultf(change.Reload, "the column %s of the target's table %s holds a value that is no %s: %w", f.Quoted, l.Quoted, f.From, err)
			}
		}
		for c := range b.Columns {
			if len(b.Columns[c].States) == b.Len() {
				b.Columns[c].AppendEmpty(change.Null)
			}
		}
		b.Ops = append(b.Ops, change.Insert)
		return nil
	}
}

func scan(ctx context.Context, q Querier, l *Layout, s *change.Schema, emit connector.Emit) error {
	b := change.NewBatch(s)
	query, add := reading(l, l.Fields, b)
	err := q.Query(ctx, query+" FROM "+l.Quoted+" t", nil, func(row []Value) error {
		if err := add(row); err != nil || b.Size() < connector.BatchBytes {
			return err
		}
		defer b.Reshape(s)
		return emit(b)
	})
	if err != nil || b.Len() == 0 {
		return err
	}
	return emit(b)
}

// settled applies what is pending for a table, and returns where its rows are, or nil if it has none.
func (x *txn) settled(ctx context.Context, s *change.Schema) (*Layout, error) {
	w := x.work(s.Name)
	if w.layout == nil && x.widen(ctx, w, s) == nil && x.DDLCommits && w.layout.Found != nil {
		x.fail(w, x.open(ctx, w)) // Once it has been read, the table cannot be altered.
	}
	if w.pending() {
		x.flush(ctx)
	}
	if w.err != nil {
		return nil, w.err
	} else if x.broken != nil {
		return nil, x.broken
	} else if w.layout.Found == nil {
		return nil, nil
	}
	if err := x.indexStage(ctx, w); err != nil {
		return nil, err
	}
	w.read = true
	return w.layout, x.begin(ctx)
}

// Scan implements connector.Finder.
func (x *txn) Scan(ctx context.Context, s *change.Schema, emit connector.Emit) error {
	l, err := x.settled(ctx, s)
	if l == nil || err != nil {
		return err
	}
	x.scanning = true
	defer func() { x.scanning = false }()
	return scan(ctx, x.session, l, s, emit)
}

// Find implements connector.Finder. It asks for a page of keys at a time, so that emit has the session to itself.
func (x *txn) Find(ctx context.Context, keys *change.Batch, emit connector.Emit) error {
	s, found := keys.Schema, change.NewBatch(keys.Schema)
	for start, page := 0, 256; start < keys.Len(); {
		l, err := x.settled(ctx, s)
		if l == nil || err != nil {
			return err
		}
		rows := sequence(start, min(start+page, keys.Len()))
		statement := &Statement{Verb: Select, Table: l.Quoted, Match: l.Key, Batch: keys, Rows: rows, Keys: rows}
		if statement.SQL, statement.Each = reading(l, l.Fields, found); s.Versioned {
			keepLatest(statement, l, found)
		}
		if _, err := x.session.Run(ctx, []*Statement{statement}); err != nil {
			x.spoil(err)
			return x.fault(l, err)
		}
		start, page = start+page, max(1, min(8192, 4*page, 2*connector.BatchBytes*len(rows)/(1+found.Size())))
		if found.Len() > 0 {
			if err := emit(found); err != nil {
				return err
			}
		}
		found.Reshape(s)
	}
	return nil
}

// keepLatest narrows a Select to one row of the greatest version for each key.
func keepLatest(statement *Statement, l *Layout, found *change.Batch) {
	last := len(l.Key) - 1
	statement.Match = l.Key[:last]
	statement.Where = fmt.Sprintf(" AND t.%[1]s = (SELECT max(n.%[1]s) FROM %[2]s n WHERE %[3]s)", l.Key[last].Quoted, l.Quoted, SameKey("n", "t", statement.Match))
	add, seen := statement.Each, map[string]bool{}
	statement.Each = func(row []Value) error {
		if err := add(row); err != nil {
			return err
		}
		key := string(found.AppendIdentity(nil, found.Len()-1, l.Schema.Key))
		if seen[key] {
			found.Truncate(found.Len() - 1)
		}
		seen[key] = true
		return nil
	}
}

func sequence(from, to int) []int32 {
	rows := make([]int32, to-from)
	for i := range rows {
		rows[i] = int32(from + i)
	}
	return rows
}
