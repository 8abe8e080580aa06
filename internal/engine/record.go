package engine

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// heartbeat is how often a record is saved just to show that its tables are still current.
const heartbeat = 30 * time.Second

var errSuperseded = change.Faultf(change.StopJob, "a later run of this pipeline has taken over, or it was removed").
	WithFix("none, if that was meant; one run of a pipeline writes at a time")

// refusal is an error of a claim that is not the target's, and so concerns the whole run.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// claim takes the next epoch, which fences every earlier run. A run that is
// about to be refused claims nothing, and so leaves a healthy one alone.
func (b *branch) claim(ctx context.Context, c *catalog) error {
	for {
		var stored connector.Record
		if r, err := b.Target.Record(ctx); err != nil {
			return err
		} else if r != nil {
			stored = *r
		}
		if err := b.admit(ctx, &stored); err != nil {
			return refusal{err}
		}
		b.p.mu.Lock()
		b.restore(&stored, c)
		next := b.draft()
		b.p.mu.Unlock()
		if next.Epoch = stored.Epoch; stored.Run != b.p.id { // or our own claim's reply was lost
			next.Epoch++
		}
		err := b.Target.SaveRecord(ctx, &next)
		if errors.Is(err, connector.ErrConflict) && ctx.Err() == nil {
			continue
		} else if err != nil {
			return err
		}
		b.p.mu.Lock()
		defer b.p.mu.Unlock()
		b.epoch, b.record, b.savedAt = next.Epoch, next, time.Now()
		return nil
	}
}

// admit refuses a run that would drop tables by accident, or that reads another server.
func (b *branch) admit(ctx context.Context, stored *connector.Record) error {
	var left []string
	latest := stored.Position
	for _, e := range stored.Tables {
		if !b.p.cfg.Rules.Selects(e.Name) && State(e.State) != Dropped {
			left = append(left, e.Name.String())
		}
		latest = change.Later(latest, e.Position)
	}
	if len(left) > 0 && !b.p.cfg.MayNarrow {
		if len(left) > 5 {
			left = append(left[:5], "more")
		}
		return change.Faultf(change.Usage, "the pipeline also copies %s, which would no longer be kept current", strings.Join(left, ", ")).
			WithFix("select those tables too, or add --change to let them go")
	}
	return b.p.recognise(ctx, latest)
}

// restore makes the lanes of a stored record, and of the tables that it lacks.
func (b *branch) restore(stored *connector.Record, c *catalog) {
	b.record = *stored
	clear(b.lanes)
	for _, e := range stored.Tables {
		if !b.p.cfg.Rules.Selects(e.Name) {
			continue
		}
		l := &lane{branch: b, name: e.Name, state: Pending, view: view{table: c.tables[e.Name]}, version: e.Version, position: e.Position, asOf: e.AsOf, reload: e.Reload, resync: e.Resync}
		if State(e.State) == Dropped {
			l.phase, l.state = resting, Dropped
		}
		b.lanes[e.Name] = l
	}
	b.track(c)
}

// draft returns the next record. Its position is the earliest that any lane needs.
func (b *branch) draft() connector.Record {
	r := connector.Record{Format: connector.Format, Serial: b.record.Serial + 1, Epoch: b.epoch, Run: b.p.id, Saved: time.Now().UTC()}
	position, retained := b.p.reached, false
	for _, l := range b.sortedLanes() {
		r.Tables = append(r.Tables, l.entry())
		if need := l.need(); l.retains() && (!retained || need.Before(position)) {
			position, retained = need, true
		}
	}
	r.Position = change.Later(b.record.Position, position)
	return r
}

// save stores the record if that is due. Either way it finds out if the run has been superseded.
func (b *branch) save(ctx context.Context, last bool) error {
	b.p.mu.Lock()
	next, saved, age := b.draft(), b.record, time.Since(b.savedAt)
	b.p.mu.Unlock()
	sameStates := slices.EqualFunc(next.Tables, saved.Tables, func(x, y connector.Entry) bool {
		return x.Name == y.Name && x.State == y.State && x.Reload == y.Reload && x.Error == y.Error && x.Resync == y.Resync
	})
	moved := next.Position != saved.Position || !slices.EqualFunc(next.Tables, saved.Tables, func(x, y connector.Entry) bool {
		return x.Version == y.Version && x.Position == y.Position
	})
	if !last && sameStates && age < max(heartbeat, b.Interval) && (!moved || age < b.Interval) {
		_, err := b.storedSerial(ctx)
		return err
	}
	err := b.Target.SaveRecord(ctx, &next)
	if errors.Is(err, connector.ErrConflict) {
		if next.Serial, err = b.storedSerial(ctx); err == nil {
			b.p.mu.Lock()
			b.record.Serial = next.Serial
			next = b.draft()
			b.p.mu.Unlock()
			err = b.Target.SaveRecord(ctx, &next)
		}
	}
	if err != nil {
		return err
	}
	b.p.mu.Lock()
	defer b.p.mu.Unlock()
	b.record, b.savedAt = next, time.Now()
	return nil
}

// storedSerial fails if the record is another run's. It may differ from the one
// that we saved and still be ours to replace: a reply was lost, the target was
// restored, or the user has asked for a resync.
func (b *branch) storedSerial(ctx context.Context) (int64, error) {
	stored, err := b.Target.Record(ctx)
	if err != nil || stored == nil {
		return 0, err
	}
	if stored.Run != b.p.id && stored.Epoch >= b.epoch {
		return 0, errSuperseded
	}
	b.takeRequests(stored)
	return stored.Serial, nil
}
