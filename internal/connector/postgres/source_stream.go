package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

func (s *source) Acknowledge(_ context.Context, pos change.Position) error {
	if pos.IsZero() {
		return nil
	}
	at, err := parseLSN(pos.At)
	for err == nil {
		if old := s.acknowledged.Load(); uint64(at) <= old || s.acknowledged.CompareAndSwap(old, uint64(at)) {
			break
		}
	}
	return err
}

var errNeedsText = errors.New("a column has no binary form that we can read")

func (s *source) Stream(ctx context.Context, from change.Position, side bool, sink connector.Sink) error {
	start, err := parsePoint(from)
	if err != nil {
		return err
	}
	if !side {
		s.streaming.Store(true)
		defer s.streaming.Store(false)
	}
	st := &stream{sink: sink, point: start, loadTypes: func(oids []uint32) (types *codec.Types, err error) {
		err = s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) error {
			types, err = codec.Load(ctx, conn, oids)
			return err
		})
		return types, err
	}}
	err = s.read(ctx, st, side)
	// The server fails in the same way on a type that has no binary form at all.
	if st.binary && (errors.Is(err, errNeedsText) || codeOf(err) == codeUndefinedFunction) {
		s.log.Debug("reading the log as text from here on", "cause", err)
		s.textOnly.Store(true)
		err = s.read(ctx, st, side)
	}
	if lacksPublication(err) && !side {
		return s.abandonLog(ctx, err)
	}
	return err
}

// read runs the stream over one connection, from wherever it has got to.
func (s *source) read(ctx context.Context, st *stream, side bool) error {
	w, err := s.openSlot(ctx, side)
	if err != nil {
		return err
	}
	defer w.close(ctx)
	if err := admits(w.here, st.point); err != nil {
		return err
	}
	if err := w.checkFork(ctx, st.point, w.here.timeline); err != nil {
		return err
	}
	if st.at < w.confirmed {
		// The server would skip the difference in silence.
		return fmt.Errorf("the replication slot %s starts at %s, after the position %s", s.slot, w.confirmed, st.at)
	}
	if !side {
		w.acknowledged = &s.acknowledged
	}
	st.lineage, st.binary, st.unencoded = w.here.lineage, !s.textOnly.Load(), unencoded(w.conn)
	st.tables, st.described, st.skip = map[uint32]*logTable{}, nil, st.delivered
	return w.follow(ctx, st.at, st.binary, st.idle, st.handle)
}

// abandonLog gives up a slot that cannot be decoded, so that Retain starts afresh.
func (s *source) abandonLog(ctx context.Context, cause error) error {
	if s.dbaSlot {
		return change.Faultf(change.StopJob, "the replication slot %s is older than its publication: %w", s.slot, cause).
			WithFix("drop the slot and create it again; the next run reloads the tables")
	}
	_, err := s.dropOwnSlot(ctx)
	return errors.Join(cause, err)
}

// stream turns pgoutput messages into calls of a sink.
type stream struct {
	sink              connector.Sink
	loadTypes         func(oids []uint32) (*codec.Types, error)
	binary, unencoded bool
	point             // how far the sink has got

	tables map[uint32]*logTable
	// described is the last layout since the previous change. The server sends
	// that of a partition just before its first change, which goes by the table's OID.
	described *layout

	// commit is that of the open transaction, or zero. The sink hears of it with the first change.
	commit witness
	xid    uint32
	begun  bool
	// delivered counts the open transaction's changes, and skip those of them
	// that a new connection has yet to repeat.
	delivered, skip int

	m       message
	batches []*change.Batch
}

// logTable is a relation that the log has described.
type logTable struct {
	*layout
	id    string
	plans []*plan
}

func (st *stream) idle(sent lsn) error {
	if st.commit != (witness{}) {
		return nil
	}
	st.at = max(st.at, sent)
	return st.sink.Idle(st.position())
}

func (st *stream) handle(data []byte) error {
	m := &st.m
	if err := m.parse(data); err != nil {
		return err
	}
	switch m.kind {
	case 'B':
		if st.begun && st.commit != m.witness() {
			return errMalformed
		}
		st.commit, st.xid = m.witness(), m.xid
	case 'R':
		st.described, st.tables[m.layout.oid] = m.layout, &logTable{layout: m.layout, id: tableID(m.layout.oid)}
	case 'I', 'U', 'D', 'T':
		return st.deliver(m)
	case 'C':
		begun := st.begun
		st.at, st.quiet, st.witness = m.at, m.at, st.commit
		st.commit, st.begun, st.delivered = witness{}, false, 0
		if begun {
			return st.sink.Commit(st.position())
		}
	}
	return nil
}

func (st *stream) deliver(m *message) error {
	partition := st.described
	if st.described = nil; st.skip > 0 {
		st.skip--
		return nil
	}
	if !st.begun {
		st.begun = true
		txn := change.Txn{At: change.Position{At: st.commit.at.String()}, Time: time.UnixMicro(st.commit.time + epoch), ID: strconv.FormatUint(uint64(st.xid), 10)}
		if err := st.sink.Begin(txn); err != nil {
			return err
		}
	}
	if m.kind != 'T' {
		if partition != nil && partition.oid == m.relation {
			partition = nil
		}
		if err := st.deliverRow(m, partition); err != nil {
			return err
		}
	} else {
		for _, oid := range m.emptied {
			if err := st.sink.Truncate(tableID(oid)); err != nil {
				return err
			}
		}
	}
	st.delivered++
	return nil
}

func (st *stream) deliverRow(m *message, partition *layout) error {
	t := st.tables[m.relation]
	if t == nil || m.kind != 'D' && len(m.new) != len(t.columns) || (m.kind == 'D' || len(m.old) > 0) && len(m.old) != len(t.columns) {
		return errMalformed
	}
	fits, err := st.collect(t, partition)
	if err == nil && !fits {
		if err = st.sink.Drifted(t.id); err == nil {
			_, err = st.collect(t, partition)
		}
	}
	if err != nil {
		return err
	}
	// A large value that did not change is sent only as part of an old row's identity.
	if m.kind == 'U' {
		for i, old := range m.old {
			if m.new[i].kind == unchangedCell && old.hasValue() {
				m.new[i] = old
			}
		}
	}
	for _, b := range st.batches {
		if err := st.write(t, b, m, partition); err != nil {
			return err
		}
	}
	return nil
}

// collect gets the batches for a change and plans them all, so that a change to text comes before any is written.
func (st *stream) collect(t *logTable, partition *layout) (fits bool, err error) {
	batches, err := st.sink.Batches(t.id)
	if err != nil {
		return false, err
	}
	st.batches, fits = append(st.batches[:0], batches...), true
	for _, b := range st.batches {
		p, err := st.plan(t, b.Schema)
		if err != nil {
			return false, err
		}
		if st.binary && p.needsText {
			return false, errNeedsText
		}
		fits = fits && p.misfitFrom(partition) == ""
	}
	return fits, nil
}

func (st *stream) write(t *logTable, b *change.Batch, m *message, partition *layout) error {
	p, err := st.plan(t, b.Schema)
	if err != nil {
		return err
	}
	if why := p.misfitFrom(partition); why != "" {
		return st.sink.Fail(b, reload(b.Schema, why))
	}
	if fault := p.apply(b, m); fault != nil {
		return st.sink.Fail(b, fault)
	}
	return nil
}

// plan returns the plan for a schema. Making one drops those of schemas that the sink no longer uses.
func (st *stream) plan(t *logTable, s *change.Schema) (*plan, error) {
	for _, p := range t.plans {
		if p.schema == s {
			return p, nil
		}
	}
	var oids []uint32
	for _, c := range t.columns {
		oids = append(oids, c.oid)
	}
	if stamp := stampOf(s); stamp != nil {
		for _, c := range stamp.Columns {
			oids = append(oids, c.Type)
		}
	}
	types, err := st.loadTypes(oids)
	if err != nil {
		return nil, err
	}
	t.plans = slices.DeleteFunc(t.plans, func(p *plan) bool {
		return !slices.ContainsFunc(st.batches, func(b *change.Batch) bool { return b.Schema == p.schema })
	})
	p := newPlan(t.layout, s, types, st.unencoded)
	t.plans = append(t.plans, p)
	return p, nil
}
