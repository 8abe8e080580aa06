package engine

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// setback counts failures in a row.
type setback struct {
	failures       int
	since, retryAt time.Time
}

// note counts a failure, and reports whether another try is allowed.
func (s *setback) note(retries int) bool {
	if s.failures == 0 {
		s.since = time.Now()
	}
	s.retryAt = time.Now().Add(backoff(s.failures))
	s.failures++
	return retries == Forever || s.failures <= retries
}

// stuck reports whether the failures have gone on for too long to be a hiccup.
func (s *setback) stuck() bool { return s.failures > 1 && time.Since(s.since) > 15*time.Second }

// old reports whether the last try has gone on for so long that a new failure is not one in a row.
func (s *setback) old() bool { return time.Since(s.retryAt) > time.Minute }

func backoff(failures int) time.Duration {
	return min(250*time.Millisecond<<min(failures, 7), 30*time.Second)
}

// sleep reports whether d has passed with ctx still live.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// errLookAgain releases a lane that has not failed.
var errLookAgain = errors.New("the table must be inspected again")

// release hands lanes back to the rounds, or stops them, as err's class demands.
func (p *Pipeline) release(err error, lanes ...*lane) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.releaseLocked(err, lanes...)
}

func (p *Pipeline) releaseLocked(err error, lanes ...*lane) {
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
			l.state, l.retryAt = Recovering, l.lookAgain()
			retrying = append(retrying, l)
		case class == change.Reload && l.reload == "":
			l.state, l.reload = Pending, err.Error()
			if l.note(Forever); l.failures == 1 {
				l.retryAt = now
			}
		case class == change.Reload && l.note(p.cfg.Retries):
			l.state, l.reload = Pending, err.Error()
		case class == change.Passing && l.note(p.cfg.Retries):
			l.state, l.err = Recovering, err
			retrying = append(retrying, l)
		default:
			l.phase, l.state, l.err = resting, Stopped, err
			if class == change.BadValue && !l.keepsPast() {
				// The log would only bring the same value again.
				l.reload = "it had stopped at a value that did not fit"
			}
			logFault(l.branch.log, slog.LevelError, "table stopped", err, l.attr())
		}
		if l.state == Recovering {
			retryAt = laterTime(retryAt, l.retryAt)
		}
		p.nudge()
	}
	// Tables that were in step come back in step.
	for _, l := range retrying {
		l.retryAt = retryAt
	}
	switch {
	case errors.Is(err, errLookAgain), p.ctx.Err() != nil:
	case len(retrying) == 1 && retrying[0].failures == 1 && errors.Is(err, connector.ErrConflict):
		retrying[0].branch.log.Info("another writer has committed to the table; reading it again", retrying[0].attr())
	case len(retrying) == 1:
		logFault(retrying[0].branch.log, slog.LevelWarn, "failed; trying again", err, retrying[0].attr())
	case len(retrying) > 1:
		logFault(p.cfg.Log, slog.LevelWarn, "failed; trying again", err, slog.Int("tables", len(retrying)))
	}
}

// lookAgain returns when to inspect a lane that has not failed: at once, unless that has just been done.
func (l *lane) lookAgain() time.Time {
	if l.looks.old() {
		l.looks = setback{}
	}
	l.looks.retryAt = time.Now()
	if l.looks.failures > 0 {
		l.looks.retryAt = time.Now().Add(min(backoff(l.looks.failures-1), pollEvery))
	}
	l.looks.failures++
	return l.looks.retryAt
}

// ofTarget confines a target's fault to the lanes that meet it, so that other targets go on.
func ofTarget(err error) error {
	if class := change.ClassOf(err); class == change.StopJob || class == change.Usage {
		return &change.Fault{Class: change.StopTable, Err: err, Fix: change.FixOf(err)}
	}
	return err
}

func isPassing(err error) bool { return err != nil && change.ClassOf(err) == change.Passing }

func laterTime(a, b time.Time) time.Time {
	if a.Before(b) {
		return b
	}
	return a
}

func logFault(log *slog.Logger, level slog.Level, msg string, err error, attrs ...slog.Attr) {
	attrs = append(attrs, slog.String("error", err.Error()))
	if fix := change.FixOf(err); fix != "" {
		attrs = append(attrs, slog.String("fix", fix))
	}
	log.LogAttrs(context.Background(), level, msg, attrs...)
}
