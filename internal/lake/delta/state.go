package delta

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
)

const (
	appID       = "tailrace"
	stateFormat = 1
	statePrefix = stateDir + "state-"
	// randomBits is how much of a state's number is random. The rest is its
	// version, so that numbers rise, and those of racing writers differ.
	randomBits = 30
)

// state is the file that a txn action names. It is written first and never changed.
type state struct {
	Format int   `json:"format"`
	Number int64 `json:"number"`
	// Version is the commit that the file was written for. Shape and Files
	// are digests of the schema and the live files at that version.
	Version int64           `json:"version"`
	Shape   uint64          `json:"shape"`
	Files   fileSum         `json:"files"`
	State   json.RawMessage `json:"state"`
}

func newStateNumber(version int64) int64 { return version<<randomBits | rand.Int64N(1<<randomBits) }

func statePath(number int64) string { return fmt.Sprintf("%s%020d.json", statePrefix, number) }

// current returns the state that the log names, or nil if it names none or it is lost.
func (l *tableLog) current() *state {
	if txn := l.now.txns[appID]; txn == nil || l.state == nil || l.state.Number != txn.Version {
		return nil
	}
	return l.state
}

func (l *tableLog) State() []byte {
	if s := l.current(); s != nil {
		return s.State
	}
	return nil
}

func (l *tableLog) lostState() error {
	return change.Faultf(change.Reload, "the state file %s%s is missing or damaged", l.dir, statePath(l.now.txns[appID].Version))
}

func (l *tableLog) readState(ctx context.Context) error {
	for l.now.txns[appID] != nil && l.current() == nil {
		number := l.now.txns[appID].Version
		data, err := l.read(ctx, statePath(number))
		if isMissing(err) {
			if err = l.lookForNewerState(ctx, number); err != nil {
				return err
			}
			continue
		} else if err != nil {
			return err
		}
		var s state
		err = json.Unmarshal(data, &s)
		if s.Format > stateFormat {
			return change.Faultf(change.StopTable, "the state of the table in %s has format %d, which this release cannot read", l.dir, s.Format).
				WithFix("upgrade Tailrace")
		}
		if err != nil || s.Format != stateFormat || s.Number != number || s.State == nil {
			return l.lostState()
		}
		l.state = &s
	}
	return nil
}

// lookForNewerState moves on from a version whose state file is gone. Usually a
// writer has just replaced it; failing that, only a listing shows commits beyond a gap.
func (l *tableLog) lookForNewerState(ctx context.Context, gone int64) error {
	moved := func() bool { return l.now.txns[appID] == nil || l.now.txns[appID].Version != gone }
	if err := l.advance(ctx); err != nil {
		return err
	}
	if !moved() && l.now.anchor != l.reported {
		s, err := l.loadByListing(ctx, newest)
		if err != nil {
			return err
		}
		l.reset(s)
	}
	if err := l.now.supported(); err != nil || moved() {
		return err
	}
	return l.lostState()
}

func (l *tableLog) Foreign(ctx context.Context) (removed, added []lake.File, err error) {
	ours := l.current()
	switch {
	case l.now.txns[appID] == nil:
		return nil, l.Files(), nil
	case ours == nil:
		return nil, nil, l.lostState()
	case ours.Shape != l.now.shape:
		return nil, nil, change.Faultf(change.Reload, "another engine changed the columns of the table in %s", l.dir)
	case ours.Files == l.now.sum:
		return nil, nil, nil
	}
	then, err := l.loadByListing(ctx, ours.Version)
	if err != nil && !isUnusable(err) {
		return nil, nil, err
	}
	if err != nil || then.sum != ours.Files {
		return nil, nil, change.Faultf(change.Reload, "another engine changed the table in %s, and its log no longer has version %d to show how", l.dir, ours.Version)
	}
	return then.without(l.now), l.now.without(then), nil
}
