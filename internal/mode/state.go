package mode

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// counters are what a table carries from one commit to the next.
type counters struct {
	// Seq is the last _tr_seq that was given out, and Truncated that of the last TRUNCATE.
	Seq       int64 `json:"seq"`
	Truncated int64 `json:"truncated,omitempty"`
	// Clock is the time of the last transaction or load in microseconds, raised to
	// be later than the one before. It is 0 until the table has had one.
	Clock int64 `json:"clock"`
	// Loaded is set once the table has had all of the source's rows.
	Loaded bool `json:"loaded,omitempty"`
	// Logged is set if the last rows came from the log, or from a load that is tied to it.
	Logged bool `json:"logged,omitempty"`
}

// state is a table with a mode other than merge.
type state struct {
	*layout
	counters
}

// stateFile is the content of Checkpoint.ModeState.
type stateFile struct {
	Format int    `json:"format"`
	Layout layout `json:"layout"`
	counters
}

// stored is what the inner target holds of a table. It is never changed once shared.
type stored struct {
	// checkpoint is the physical one, or nil.
	checkpoint *connector.Checkpoint
	damage     string
	// state has no layout if the table is merged, or has no checkpoint.
	state
}

func decode(c connector.Copy) (*stored, error) {
	s := &stored{checkpoint: c.Checkpoint, damage: c.Damage}
	if c.Checkpoint == nil || c.Checkpoint.Mode == "" {
		return s, nil
	}
	file, err := connector.Decode[stateFile](c.Checkpoint.ModeState)
	if err != nil {
		return nil, err
	}
	s.state = state{&file.Layout, file.counters}
	if s.attach(c.Checkpoint.Schema); !s.sound() || s.String() != c.Checkpoint.Mode {
		return nil, change.Faultf(change.StopTable, "the stored state of the mode %s does not fit the table", c.Checkpoint.Mode).
			WithFix("restore the table, or drop it to start anew")
	}
	return s, nil
}

// sound reports whether a layout that was read points at the right columns.
func (l *layout) sound() bool {
	for i, at := range l.own {
		if wanted := l.Added()&(1<<i) != 0; wanted != (at >= 0) || wanted && l.physical.Columns[at].Type.Kind != ownKinds[i] {
			return false
		}
	}
	fit := func(positions []int) bool {
		return slices.EqualFunc(positions, l.Source.Columns, func(at int, c change.Column) bool {
			return at >= 0 && at < len(l.physical.Columns) && l.physical.Columns[at].Type.Kind == c.Type.Kind
		})
	}
	return l.Source != nil && fit(l.Values) && (l.Olds == nil || fit(l.Olds))
}

// encode makes c a physical checkpoint.
func (s state) encode(c *connector.Checkpoint) (err error) {
	c.Schema, c.Mode = s.physical, s.String()
	c.ModeState, err = json.Marshal(stateFile{connector.Format, *s.layout, s.counters})
	return err
}

// changesTo reports whether the table was written under other settings.
func (s *stored) changesTo(settings spec.Apply) bool {
	return s.checkpoint != nil && s.settings() != settings.String()
}

func (s *stored) settings() string { return cmp.Or(s.checkpoint.Mode, string(spec.Merge)) }
