package delta

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake"
)

// parallelRequests bounds the requests that one call has under way.
const parallelRequests = 16

func (l *tableLog) Commit(ctx context.Context, c lake.Commit) error {
	if err := l.now.supported(); err != nil {
		return err
	}
	p, err := newPlan(l.now, c, time.Now())
	if err != nil {
		return err
	}
	if err := l.prepare(ctx, p); err != nil {
		return err
	}
	entry, err := encodeEntry(p.actions)
	if err != nil {
		return err
	}
	path := entryPath(p.state.Version)
	if err := l.publish(ctx, path, entry); err != nil {
		return err
	}
	// A log that was swept away just before the entry landed took no commit.
	if l.Exists() {
		if err := l.stillThere(ctx); err != nil {
			return err
		}
	}
	old := l.now.txns[appID]
	if err := l.now.apply(p.state.Version, newAnchor(path, entry), p.actions); err != nil {
		return err
	}
	if old != nil {
		l.superseded = append(l.superseded, statePath(old.Version))
	}
	l.state, l.reported = p.state, l.now.anchor
	return nil
}

// prepare does at once all that must come before the log entry.
func (l *tableLog) prepare(ctx context.Context, p *plan) error {
	state, err := json.Marshal(p.state)
	if err != nil {
		return fmt.Errorf("the table's state: %w", err)
	}
	var group errgroup.Group
	group.SetLimit(parallelRequests)
	group.Go(func() error { return l.write(ctx, statePath(p.state.Number), state, true) })
	if p.vectors.data != nil {
		path := (&vector{Storage: "u", Place: p.vectors.place}).path(l.table)
		group.Go(func() error { return l.write(ctx, path, p.vectors.data, false) })
	}
	for _, a := range p.fresh {
		group.Go(func() error { return l.stamp(ctx, a) })
	}
	gone := l.stillThere(ctx)
	if err := group.Wait(); gone == nil {
		return err
	}
	return gone
}

// stamp checks that a new file is there, and records the age by which vacuum will judge it.
func (l *tableLog) stamp(ctx context.Context, a *add) error {
	key := l.dir + l.resolve(a.URI)
	attributes, err := l.bucket.Attributes(ctx, key)
	if isMissing(err) || err == nil && attributes.Size != a.Size {
		return change.Faultf(change.Reload, "the data file %s was deleted or changed before its commit", key)
	} else if err != nil {
		return err
	}
	a.Modified = attributes.ModTime.UnixMilli()
	return nil
}

func (l *tableLog) stillThere(ctx context.Context) error {
	switch ok, err := l.holds(ctx, l.now.anchor); {
	case ok || err != nil:
		return err
	case !l.Exists():
		return connector.ErrConflict
	default:
		return fmt.Errorf("the Delta log in %s no longer has version %d: the table was deleted or replaced", l.dir, l.now.version)
	}
}

func (l *tableLog) publish(ctx context.Context, path string, entry []byte) error {
	err := l.write(ctx, path, entry, true)
	if !isTaken(err) {
		return err
	}
	// A store's client may repeat a request whose reply was lost, and so lose to itself.
	winner, err := l.read(ctx, path)
	if err == nil && !bytes.Equal(winner, entry) {
		return connector.ErrConflict
	}
	return err
}
