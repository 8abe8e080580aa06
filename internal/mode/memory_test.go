package mode

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// memory is a target of one table, which fails the test where a mode breaks a contract.
type memory struct {
	connector.Target
	t          *testing.T
	checkpoint []byte
	record     *connector.Record
	damage     string
	rows       []*change.Batch // of one row each
	staged     [][]*change.Batch
	// reads counts the calls of Find and Scan in transactions.
	reads int
}

type memoryTxn struct {
	*memory
	rows []*change.Batch
	// reading holds the keys that a Find has still to emit, or "" during a Scan.
	reading map[string]bool
}

type memoryStager struct {
	*memory
	n int
}

func split(b *change.Batch) (rows []*change.Batch) {
	for i := range b.Len() {
		r := change.NewBatch(b.Schema)
		r.AppendRange(b, i, i+1)
		r.Ops[0], rows = change.Insert, append(rows, r)
	}
	return rows
}

// emitRows emits rows in any order, in a batch that is reused.
func emitRows(s *change.Schema, rows []*change.Batch, emit connector.Emit) error {
	rows = slices.Clone(rows)
	rand.New(rand.NewPCG(uint64(len(rows)), 0)).Shuffle(len(rows), func(i, j int) { rows[i], rows[j] = rows[j], rows[i] })
	b := change.NewBatch(s)
	for part := range slices.Chunk(rows, 3) {
		b.Truncate(0)
		for _, r := range part {
			for c := range b.Columns {
				if c < len(r.Columns) {
					b.Columns[c].AppendRange(&r.Columns[c], 0, 1)
				} else {
					b.Columns[c].AppendEmpty(change.Null)
				}
			}
			b.Ops = append(b.Ops, change.Insert)
		}
		if err := emit(b); err != nil {
			return err
		}
	}
	return nil
}

func (m *memory) Together() bool { return false }
func (m *memory) Close() error   { return nil }

func (m *memory) Record(context.Context) (*connector.Record, error) { return m.record, nil }

func (m *memory) SaveRecord(_ context.Context, r *connector.Record) error {
	m.record = r
	return nil
}

func (m *memory) Inspect(context.Context, change.Name) (c connector.Copy, err error) {
	if c = (connector.Copy{Rows: int64(len(m.rows)), Damage: m.damage}); m.checkpoint != nil {
		c.Checkpoint, err = connector.Decode[connector.Checkpoint](m.checkpoint)
	}
	return c, err
}

func (m *memory) Scan(ctx context.Context, name change.Name, emit connector.Emit) error {
	c, err := m.Inspect(ctx, name)
	if err != nil {
		return err
	}
	return emitRows(c.Checkpoint.Schema, m.rows, emit)
}

func (m *memory) Stage(context.Context, *change.Schema) (connector.Stager, error) {
	m.staged = append(m.staged, nil)
	return memoryStager{m, len(m.staged) - 1}, nil
}

func (s memoryStager) Write(_ context.Context, b *change.Batch) error {
	s.staged[s.n] = append(s.staged[s.n], split(b)...)
	return nil
}

func (s memoryStager) Finish(context.Context) (connector.Staged, error) {
	return connector.Staged(rune('a' + s.n)), nil
}

func (memoryStager) Abort() {}

func (m *memory) Begin(context.Context) (connector.Txn, error) {
	return &memoryTxn{memory: m, rows: slices.Clone(m.rows)}, nil
}

func (x *memoryTxn) Replace(_ context.Context, _ *change.Schema, staged []connector.Staged) error {
	x.rows, x.damage = nil, ""
	for _, handle := range staged {
		x.rows = append(x.rows, x.staged[[]rune(handle)[0]-'a']...)
	}
	return nil
}

// identity leaves the version out.
func identity(r *change.Batch) string {
	columns := r.Schema.Identity()
	if r.Schema.Versioned {
		columns = columns[:len(columns)-1]
	}
	return "k" + string(r.AppendIdentity(nil, 0, columns))
}

func version(r *change.Batch) int64 {
	return change.Int(r.Columns[r.Schema.Key[len(r.Schema.Key)-1]].Cell(0))
}

// latest returns the position of the row with r's identity and the greatest version, or -1.
func (x *memoryTxn) latest(r *change.Batch) int {
	at, id := -1, identity(r)
	for i, other := range x.rows {
		if identity(other) == id && (at < 0 || r.Schema.Versioned && version(other) > version(x.rows[at])) {
			at = i
		}
	}
	return at
}

func (x *memoryTxn) Write(_ context.Context, b *change.Batch) error {
	for i, r := range split(b) {
		at, op, keyed := x.latest(r), b.Ops[i], len(b.Schema.Key) > 0
		switch {
		case x.reading[""], x.reading[identity(r)], r.HasUnchanged(0), op == change.Before, op == change.Truncate,
			op == change.Delete && (at < 0 || keyed),
			b.Schema.Versioned && op == change.Insert && at >= 0 && version(r) <= version(x.rows[at]),
			op == change.Update && (at < 0 || !b.Schema.Versioned || version(r) != version(x.rows[at])):
			x.t.Fatalf("operation %d on %v breaks a contract", op, literals(r, 0))
		case op == change.Delete:
			x.rows = slices.Delete(x.rows, at, at+1)
		case at >= 0 && keyed && (op == change.Update || !b.Schema.Versioned):
			x.rows[at] = r
		default:
			x.rows = append(x.rows, r)
		}
	}
	return nil
}

func (x *memoryTxn) Find(_ context.Context, keys *change.Batch, emit connector.Emit) error {
	var found []*change.Batch
	x.reads++
	x.reading = map[string]bool{}
	for _, key := range split(keys) {
		if x.reading[identity(key)] {
			return fmt.Errorf("the key %v is asked for twice", literals(key, 0))
		} else if at := x.latest(key); at >= 0 {
			found, x.reading[identity(key)] = append(found, x.rows[at]), true
		}
	}
	return emitRows(keys.Schema, found, func(b *change.Batch) error {
		for _, r := range split(b) {
			delete(x.reading, identity(r))
		}
		return emit(b)
	})
}

func (x *memoryTxn) Scan(_ context.Context, s *change.Schema, emit connector.Emit) error {
	x.reads++
	x.reading = map[string]bool{"": true}
	defer clear(x.reading)
	return emitRows(s, x.rows, emit)
}

func (x *memoryTxn) Commit(_ context.Context, steps []connector.Step) []error {
	data, err := json.Marshal(steps[0].Next)
	x.memory.rows, x.checkpoint = x.rows, data
	return []error{err}
}

func (*memoryTxn) Abandon(change.Name) {}
func (*memoryTxn) Rollback()           {}
