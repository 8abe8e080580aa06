package engine

import (
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// phase tells who may act on a lane.
type phase uint8

const (
	released  phase = iota // a round will inspect it at retryAt
	inspected              // a round will decide what it needs
	held                   // by a load or a reader
	resting                // until the source changes or the user acts
)

// view is the source's description of a table, as read at seen, and its schema in a copy's types.
type view struct {
	table  connector.Table
	seen   time.Time
	schema *change.Schema
}

// lane is one table in one target. Pipeline.mu guards it, though its holder
// may read the fields that only the holder writes.
type lane struct {
	branch *branch
	name   change.Name
	phase  phase
	state  State
	setback
	err error
	// looks counts the releases that were not failures.
	looks setback

	view
	// text names the columns that are kept as text.
	text []string

	// copy is what the target holds. At version, its rows are right up to position.
	copy     connector.Copy
	version  connector.Version
	position change.Position
	asOf     time.Time
	// commits and generation are the highest seen, from which even a restored table counts on.
	commits, generation int64
	// reload says why the table needs a load that starts from nothing.
	reload string
	// resync is the generation that the user has asked for.
	resync int64
	// cut is where the load under way needs the log from.
	cut change.Position
	// letGo is set once a lane that cannot advance retains the log no more.
	letGo     bool
	rechecked bool

	loaded  atomic.Int64
	changes int64
}

func (l *lane) attr() slog.Attr { return slog.String("table", l.name.String()) }

const restoredReason = "the target's table was deleted, or restored to an earlier state"

// observe takes in what the target holds. What was known of another version is void.
func (l *lane) observe(c connector.Copy) {
	var checkpoint connector.Checkpoint
	if l.copy = c; c.Checkpoint != nil {
		checkpoint = *c.Checkpoint
	}
	l.commits, l.generation = max(l.commits, l.version.Commits), max(l.generation, l.version.Generation)
	if checkpoint.Version != l.version {
		restored := checkpoint.Commits < l.version.Commits
		l.version, l.position, l.asOf, l.reload = checkpoint.Version, change.Position{}, time.Time{}, ""
		if restored {
			l.reload = restoredReason
		}
	}
	if l.reload == "" {
		l.position = change.Later(l.position, checkpoint.Position)
	}
	if l.asOf.Before(checkpoint.AsOf) {
		l.asOf = checkpoint.AsOf
	}
	if len(l.text) < len(checkpoint.Text) {
		l.text = checkpoint.Text
	}
	if l.cut = (change.Position{}); checkpoint.Load != nil && l.reload == "" {
		l.cut = checkpoint.Load.Cut
	}
}

// next returns the step to a checkpoint that the caller fills in.
func (l *lane) next() connector.Step {
	var next connector.Checkpoint
	if l.copy.Checkpoint != nil {
		next = *l.copy.Checkpoint
	}
	next.Format, next.Pipeline, next.Text = connector.Format, l.branch.p.cfg.Name, l.text
	next.Commits, next.Epoch = max(next.Commits, l.commits)+1, l.branch.epoch
	return connector.Step{Expected: l.version, Next: &next}
}

// committed takes in a checkpoint that is durable.
func (l *lane) committed(c *connector.Checkpoint) {
	l.copy.Checkpoint, l.version, l.position, l.asOf = c, c.Version, c.Position, c.AsOf
	l.reload, l.err, l.setback, l.letGo = "", nil, setback{}, false
}

// shape returns a discovered schema in the types of a copy that keeps some columns as text.
func (b *branch) shape(s *change.Schema, text []string) (*change.Schema, error) {
	shaped, err := b.p.cfg.Rules.Shape(s)
	if err != nil {
		return nil, &change.Fault{Class: change.StopTable, Err: err, Fix: change.FixOf(err)}
	}
	chosen := shaped
	if chooser, ok := b.Target.(connector.Chooser); ok {
		chosen = chooser.ChooseTypes(shaped)
	}
	if len(text) == 0 && chosen == shaped {
		return shaped, nil
	}
	out := *shaped
	out.Columns = slices.Clone(out.Columns)
	for i, c := range out.Columns {
		switch {
		case !c.Type.Equal(s.Columns[i].Type): // the user's choice stands
		case slices.Contains(text, c.Name):
			out.Columns[i].Type = change.Type{Kind: change.String}
		default:
			out.Columns[i].Type = chosen.Columns[i].Type
		}
	}
	return &out, nil
}

// keepsPast reports whether a reload cannot stand in for changes that the copy has missed.
func (l *lane) keepsPast() bool {
	journal, ok := l.branch.Target.(connector.Journal)
	return ok && journal.KeepsPast(l.name)
}

// mirrors reports whether the copy is plain rows, which can be corrected without a trace.
func (l *lane) mirrors() bool {
	journal, ok := l.branch.Target.(connector.Journal)
	return !ok || journal.Mirrors(l.name)
}

// resyncing reports whether the user has asked for a load that has not finished.
func (l *lane) resyncing() bool { return l.version.Generation < l.resync }

// need returns the position from which the lane needs the log, or zero if that is not known yet.
func (l *lane) need() change.Position { return change.Later(l.position, l.cut) }

// retains reports whether the lane keeps the source from discarding its log.
func (l *lane) retains() bool {
	// After a passing error the target may hold more than we know of.
	if l.state == Stopped && !isPassing(l.err) && (l.reload != "" && (!l.keepsPast() || l.position.IsZero()) || l.need().Before(l.branch.p.floor)) {
		return false // it will start afresh anyway
	}
	return l.state != Dropped && !l.letGo && l.table.Capture != connector.ByReload
}

// partial reports whether the copy follows the log without a load to start from.
func (l *lane) partial() bool {
	c := l.copy.Checkpoint
	return c == nil || c.Partial || c.Position.IsZero()
}

func (l *lane) entry() connector.Entry {
	e := connector.Entry{Name: l.name, Version: l.version, Position: l.position, AsOf: l.asOf, State: string(l.state), Reload: l.reload}
	if l.resyncing() {
		e.Resync = l.resync
	}
	if l.err != nil {
		e.Error, e.Fix = l.err.Error(), change.FixOf(l.err)
	}
	return e
}
