package sqlite

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// format is the version of all that a pipeline keeps in the database.
const format = 1

// names holds the names of what one pipeline installs.
type names struct {
	prefix string
	// The tables: changes, rows that REPLACE may delete, and the state.
	log, held, state string
	// seal is a trigger that does nothing. It is created after all the others,
	// so one that follows it was dropped and put back by someone else.
	seal string
}

func namesFor(pipeline string) names {
	// SQLite ignores case, and one pipeline's name may start another's.
	prefix := fmt.Sprintf("%s_%s_%08x_", ours, strings.ReplaceAll(pipeline, "-", "_"), uint32(xxh3.HashString(pipeline)))
	return names{prefix, prefix + "log", prefix + "held", prefix + "state", prefix + "seal"}
}

func (n names) triggerPrefix(capture int64) string { return fmt.Sprint(n.prefix, capture, "_") }

func (n names) installedIn(cat *catalog) bool {
	return slices.ContainsFunc(cat.objects, func(o object) bool { return strings.HasPrefix(o.name, n.prefix) })
}

// state is row 0 of the state table. The other rows are captures.
type state struct {
	Format int   `json:"format"`
	Epoch  int64 `json:"epoch"`
	// Follows holds the epochs of the lost logs that this one took over from.
	Follows []int64 `json:"follows,omitempty"`
	// First and Mark name the entry up to which the log is acknowledged. It
	// stays, so that numbers are never used again.
	First int64 `json:"first"`
	Mark  int64 `json:"mark"`
	// Version is the schema_version for which the triggers are right. When the
	// log ended at Verified, the schema still had that version and that many Objects.
	Version  int64 `json:"version"`
	Verified int64 `json:"verified"`
	Objects  int   `json:"objects"`
	// Captures counts those ever made.
	Captures int64 `json:"captures"`

	// live holds the captures that have triggers, by table.
	live map[string]*capture
}

// capture is one set of triggers on one table.
type capture struct {
	ID int64 `json:"-"`
	// Schema has as its Stamp a name that the table's next capture keeps only if no change can have been missed.
	Schema *change.Schema `json:"schema"`
	// Why says why the Stamp differs from that of the capture before.
	Why string `json:"why"`
	// SQL and Unique define the table and the indexes that the triggers were made for.
	SQL    string   `json:"sql"`
	Unique []string `json:"unique,omitempty"`
	// Triggers is a hash of the triggers' SQL.
	Triggers uint64 `json:"triggers"`
	// Keyless is set if the table has a primary key that cannot serve as a key.
	Keyless bool `json:"keyless,omitempty"`
}

func (st *state) first() relational.Point {
	return relational.Point{Epoch: st.Epoch, Seq: st.First, Mark: st.Mark}
}

// readState returns nil if the pipeline has no log here, or only the remains of one.
func (n names) readState(ctx context.Context, cat *catalog) (*state, error) {
	for _, name := range []string{n.log, n.held, n.state} {
		if cat.find(name, name).kind == "" {
			return nil, nil
		}
	}
	st := &state{live: map[string]*capture{}}
	err := cat.Query(ctx, "SELECT id, json FROM "+quote(n.state)+" WHERE retired IS NULL ORDER BY id", nil, func(row []relational.Value) error {
		if row[0].Int == 0 {
			return decodeState(row[1].Bytes, st)
		}
		c := &capture{ID: row[0].Int}
		if err := decodeState(row[1].Bytes, c); err != nil || c.Schema == nil {
			return err
		}
		st.live[c.Schema.ID] = c
		return nil
	})
	if st.Format > format {
		return nil, change.Faultf(change.StopJob, "the change log has format %d, and this release reads up to %d", st.Format, format).WithFix("upgrade Tailrace")
	}
	if err != nil {
		return nil, err
	}
	first, err := (&logReader{conn: cat.conn, names: n, epoch: st.Epoch}).Find(ctx, st.First)
	if err != nil || first.Position() != st.first().Position() {
		return nil, err
	}
	return st, nil
}

func decodeState(data []byte, into any) error {
	if err := json.Unmarshal(data, into); err != nil {
		return change.Faultf(change.StopJob, "the state of the change log is damaged: %w", err).WithFix(fixStartOver)
	}
	return nil
}

const fixStartOver = "run `tailrace remove`, then run again to reload"

func (n names) save(ctx context.Context, c *conn, id int64, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return c.Query(ctx, "REPLACE INTO "+quote(n.state)+"(id, json) VALUES (?, ?)", []relational.Value{relational.Int(id), relational.String(string(data))}, nil)
}

// stamp returns a table's Stamp. After any change to the schema it has a
// question mark, until Retain has looked into what the change did.
func (v *view) stamp(t *table) string {
	if v.state == nil || v.state.live[t.ID] == nil {
		return ""
	}
	c := v.state.live[t.ID]
	doubt := fmt.Sprint("?", v.version)
	if v.src.retaining.Load() {
		// No two looks agree, so a change just after Retain still leads to another call of it.
		doubt += fmt.Sprint(".", v.src.doubts.Add(1))
	}
	switch {
	case !c.Schema.SameShape(t.Schema):
		return doubt
	case v.state.Version != v.version:
		return c.Schema.Stamp + doubt
	}
	return c.Schema.Stamp
}
