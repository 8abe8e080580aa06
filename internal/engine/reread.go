package engine

import (
	"context"
	"errors"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

var errNotVisible = errors.New("the source's log has transactions that its tables do not show yet")

// snapshotCovering opens a snapshot that shows all that the log has up to a
// position. A commit can be in the log before a query sees it.
func (p *Pipeline) snapshotCovering(ctx context.Context, names []change.Name, position change.Position) (connector.Snapshot, error) {
	for tries := 0; ; tries++ {
		snapshot, err := p.cfg.Source.Snapshot(ctx, names, true)
		if err != nil || !snapshot.Cut().Before(position) {
			return snapshot, err
		}
		if _ = snapshot.Close(); tries == 4 || !sleep(ctx, backoff(tries)) {
			return nil, errNotVisible
		}
	}
}

// mend brings a load that was resumed to the snapshot's point in time. Its
// chunks come from several snapshots since first, so a row that changed in
// between may be stale, missing or doubled, and replaying the changes could give
// it another row's unchanged values. Every key that they touch is read again.
func mend(ctx context.Context, source connector.Source, snapshot connector.Snapshot, txn connector.Txn, s *change.Schema, first change.Position) error {
	if !first.Before(snapshot.Cut()) {
		return nil
	}
	m := &mender{ctx: ctx, snapshot: snapshot, txn: txn, changes: []*change.Batch{change.NewBatch(s)}, keys: change.NewBatch(s)}
	switch err := source.Stream(ctx, first, true, m); {
	case errors.Is(err, errCaughtUp):
		return m.flush()
	case errors.Is(err, connector.ErrNoSideStream):
		return change.Faultf(change.Reload, "the load cannot resume: %w", err)
	default:
		return err
	}
}

// mender is the sink for the changes between two snapshots.
type mender struct {
	ctx      context.Context
	snapshot connector.Snapshot
	txn      connector.Txn
	changes  []*change.Batch // one
	keys     *change.Batch
}

func (m *mender) flush() error {
	changes := m.changes[0]
	m.keys.Reshape(changes.Schema)
	for row := range changes.Len() {
		m.keys.AppendDelete(changes, row)
	}
	changes.Reshape(changes.Schema)
	write := func(b *change.Batch) error { return ofTarget(m.txn.Write(m.ctx, b)) }
	if m.keys.Len() == 0 {
		return nil
	} else if err := write(m.keys); err != nil {
		return err
	}
	return m.snapshot.Lookup(m.ctx, m.keys, write)
}

func (m *mender) Begin(txn change.Txn) error {
	if m.snapshot.Cut().Before(txn.At) {
		return errCaughtUp
	}
	return nil
}

func (m *mender) Batches(table string) ([]*change.Batch, error) {
	if table != m.keys.Schema.ID {
		return nil, nil
	} else if m.changes[0].Size() >= connector.BatchBytes {
		return m.changes, m.flush()
	}
	return m.changes, nil
}

func (m *mender) Drifted(string) error { return nil }

func (m *mender) Truncate(table string) error {
	if table != m.keys.Schema.ID {
		return nil
	}
	return change.Faultf(change.Reload, "it was truncated during its load")
}

func (m *mender) Fail(_ *change.Batch, fault error) error {
	return change.Faultf(change.Reload, "the load cannot resume: %s", fault.Error())
}

func (m *mender) Commit(through change.Position) error { return m.Idle(through) }

func (m *mender) Idle(through change.Position) error {
	if through.Before(m.snapshot.Cut()) {
		return nil
	}
	return errCaughtUp
}
