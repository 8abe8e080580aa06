package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const resyncReason = "a resync was asked for"

// Resync asks for the tables that want accepts to be loaded again, and returns
// them. The request is left in each target's record, where the run under way,
// or else the next one, finds it.
func Resync(ctx context.Context, cfg Config, want func(change.Name) bool) ([]change.Name, error) {
	var asked []change.Name
	for _, d := range cfg.Targets {
		names, err := requestResync(ctx, d.Target, want)
		if err != nil {
			return asked, fmt.Errorf("%s: %w", d.Address, err)
		}
		asked = append(asked, slices.DeleteFunc(names, func(n change.Name) bool { return slices.Contains(asked, n) })...)
	}
	return asked, nil
}

func requestResync(ctx context.Context, target connector.Target, want func(change.Name) bool) ([]change.Name, error) {
	// The tables are read first, so that a running pipeline has little time to save in between.
	generations := map[change.Name]int64{}
	for {
		r, err := target.Record(ctx)
		if err != nil || r == nil {
			return nil, err
		}
		var names []change.Name
		fresh := true
		for i, e := range r.Tables {
			if !want(e.Name) || State(e.State) == Dropped {
				continue
			}
			if _, known := generations[e.Name]; !known {
				c, err := target.Inspect(ctx, e.Name)
				if isPassing(err) {
					return nil, err
				}
				if generations[e.Name], fresh = max(e.Generation, e.Resync), false; c.Checkpoint != nil {
					generations[e.Name] = max(generations[e.Name], c.Checkpoint.Generation)
				}
			}
			r.Tables[i].Resync, names = generations[e.Name]+1, append(names, e.Name)
		}
		if len(names) == 0 {
			return nil, nil
		} else if !fresh {
			continue
		}
		r.Serial++
		if err := target.SaveRecord(ctx, r); !errors.Is(err, connector.ErrConflict) {
			return names, err
		}
	}
}

// takeRequests notes the resyncs that a stored record asks for. A lane that is
// streaming is released when it is next watched.
func (b *branch) takeRequests(stored *connector.Record) {
	b.p.mu.Lock()
	defer b.p.mu.Unlock()
	for _, e := range stored.Tables {
		l := b.lanes[e.Name]
		if l == nil || e.Resync <= l.resync {
			continue
		}
		if l.resync = e.Resync; l.phase != inspected && (l.state == Stopped || l.state == Loaded) {
			l.phase, l.state, l.err, l.setback = released, Pending, nil, setback{retryAt: time.Now()}
		}
	}
}
