package engine

import (
	"errors"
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

// lane is one table in one target. Pipeline.mu guards it, though its holder
// may read the fields that only the holder writes.
type lane struct {
	branch *branch
	name   change.Name
	phase  phase
	state  State
	setback
	err error

	// table is the source's description, as read at seen; schema is that in the copy's types.
	table  connector.Table
	seen   time.Time
	schema *change.Schema
	text   []string

	// copy is what the target holds. At version, its rows are right up to position.
	copy     connector.Copy
	version  connector.Version
	position change.Position
	asOf     time.Time
	// reload says why the table needs a load that starts from nothing.
	reload string
	// cut is where the load under way needs the log from.
	cut change.Position
	// letGo is set once a lane that cannot advance retains the log no more.
	letGo     bool
	rechecked bool

	loaded  atomic.Int64
	changes int64
}

// errLookAgain releases a lane that has not failed.
var errLookAgain = errors.New("the table must be inspected again")

func (l *lane) attr() slog.Attr { return slog.String("table", l.name.String()) }

// observe takes in what the target holds. What was known of another version is void.
func (l *lane) observe(c connector.Copy) {
	var checkpoint connector.Checkpoint
	if l.copy = c; c.Checkpoint != nil {
		checkpoint = *c.Checkpoint
	}
	if checkpoint.Version != l.version {
		restored := checkpoint.Commits < l.version.Commits
		l.version, l.position, l.asOf, l.reload = checkpoint.Version, change.Position{}, time.Time{}, ""
		if restored {
			l.reload = "the target's table was deleted, or restored to an earlier state"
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
	next.Commits, next.Epoch = next.Commits+1, l.branch.epoch
	return connector.Step{Expected: l.version, Next: &next}
}

// committed takes in a checkpoint that is durable.
func (l *lane) committed(c *connector.Checkpoint) {
	l.copy.Checkpoint, l.version, l.position, l.asOf = c, c.Version, c.Position, c.AsOf
	l.reload, l.err, l.setback = "", nil, setback{}
}

// shape returns a discovered schema in the types of this copy.
func (l *lane) shape(s *change.Schema) (*change.Schema, error) {
	shaped, err := l.branch.p.cfg.Rules.Shape(s)
	if err != nil {
		return nil, &change.Fault{Class: change.StopTable, Err: err, Fix: change.FixOf(err)}
	}
	if len(l.text) == 0 {
		return shaped, nil
	}
	out := *shaped
	out.Columns = slices.Clone(out.Columns)
	for i, c := range out.Columns {
		// A type that the user has chosen since stands.
		if slices.Contains(l.text, c.Name) && c.Type.Equal(s.Columns[i].Type) {
			out.Columns[i].Type = change.Type{Kind: change.String}
		}
	}
	return &out, nil
}

// retains reports whether the lane keeps the source from discarding its log.
func (l *lane) retains() bool {
	return l.state != Dropped && !l.letGo && l.table.Capture != connector.ByReload
}

func (l *lane) entry() connector.Entry {
	e := connector.Entry{Name: l.name, Version: l.version, Position: l.position, AsOf: l.asOf, State: string(l.state), Reload: l.reload}
	if l.err != nil {
		e.Error, e.Fix = l.err.Error(), change.FixOf(l.err)
	}
	return e
}

// release hands lanes back to the rounds, or stops them, as err's class demands.
func (p *Pipeline) release(err error, lanes ...*lane) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.releaseLocked(err, lanes...)
}

func (p *Pipeline) releaseLocked(err error, lanes ...*lane) {
	defer p.nudge()
	class, now := change.ClassOf(err), time.Now()
	if class == change.StopJob || class == change.Usage {
		p.fail(err)
	}
	var retrying []*lane
	var retryAt time.Time
	for _, l := range lanes {
		l.phase, l.retryAt, l.rechecked = released, now, false
		switch {
		case errors.Is(err, errLookAgain), p.ctx.Err() != nil && class != change.BadValue && class != change.StopTable:
			l.state = Recovering
		case class == change.Reload && l.note(p.cfg.Retries):
			l.state, l.reload = Pending, err.Error()
			if l.failures == 1 {
				l.retryAt = now
			}
		case class == change.Passing && l.note(p.cfg.Retries):
			l.state, l.err = Recovering, err
			if retrying = append(retrying, l); l.retryAt.After(retryAt) {
				retryAt = l.retryAt
			}
		default:
			l.phase, l.state, l.err = resting, Stopped, err
			if class == change.BadValue {
				// The log would only bring the same value again.
				l.reload, l.letGo = "it had stopped at a value that did not fit", true
			}
			logFault(l.branch.log, slog.LevelError, "table stopped", err, l.attr())
		}
	}
	// Tables that were in step come back in step.
	for _, l := range retrying {
		l.retryAt = retryAt
	}
	if len(retrying) == 1 {
		logFault(retrying[0].branch.log, slog.LevelWarn, "failed; trying again", err, retrying[0].attr())
	} else if len(retrying) > 1 {
		logFault(p.cfg.Log, slog.LevelWarn, "failed; trying again", err, slog.Int("tables", len(retrying)))
	}
}

// ofTarget confines a target's fault to the lanes that meet it, so that other targets go on.
func ofTarget(err error) error {
	if class := change.ClassOf(err); class == change.StopJob || class == change.Usage {
		return &change.Fault{Class: change.StopTable, Err: err, Fix: change.FixOf(err)}
	}
	return err
}
