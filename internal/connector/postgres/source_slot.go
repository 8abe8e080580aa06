package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// slotPatience outlasts both an older run's noticing that it is fenced and the
// server's noticing that a reader is dead.
const slotPatience = 90 * time.Second

// slot is a row of slotQuery.
type slot struct {
	Exists bool
	// Suits is unset for another kind of slot, or one of another database.
	Suits bool
	Lost  bool
	// Confirmed is 0 while the slot is being made.
	Confirmed lsn
	Retained  int64
	Holder    string
}

const slotQuery = `
SELECT s.slot_name IS NOT NULL, (s.plugin = 'pgoutput' AND s.database = current_database() AND NOT s.two_phase) IS TRUE,
  (s.wal_status = 'lost' OR to_jsonb(s)->>'conflicting' = 'true' OR to_jsonb(s)->>'invalidation_reason' IS NOT NULL) IS TRUE,
  coalesce(s.confirmed_flush_lsn - '0/0', 0), greatest(` + endOfLog + ` - s.restart_lsn, 0)::bigint,
  CASE WHEN s.active_pid IS NULL THEN '' ELSE concat('process ', s.active_pid, ' (' || a.application_name || ')', ' at ' || host(a.client_addr)) END
FROM (SELECT) one LEFT JOIN pg_replication_slots s ON s.slot_name = $1 LEFT JOIN pg_stat_activity a ON a.pid = s.active_pid`

func (sl slot) usable() bool { return sl.Suits && !sl.Lost && sl.Confirmed != 0 }

func (s *source) readSlot(ctx context.Context, name string) (sl slot, err error) {
	err = s.ask(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		rows, err := collect[slot](ctx, conn, slotQuery, name)
		if err == nil {
			sl = rows[0]
		}
		return err
	})
	return sl, err
}

// awaitSlot returns a slot once no process holds it.
func (s *source) awaitSlot(ctx context.Context, name string) (slot, error) {
	for start, logged := time.Now(), false; ; {
		sl, err := s.readSlot(ctx, name)
		if err != nil || sl.Holder == "" {
			return sl, err
		}
		waited := time.Since(start)
		if waited > slotPatience {
			return sl, change.Faultf(change.Passing, "the replication slot %s is held by %s", name, sl.Holder).
				WithFix("stop that process; if it is another run of this pipeline, leave only one")
		}
		if waited > time.Second && !logged {
			s.log.Warn("waiting for the replication slot", "slot", name, "holder", sl.Holder)
			logged = true
		}
		if err := pause(ctx, 50*time.Millisecond); err != nil {
			return sl, err
		}
	}
}

// prepareSlot returns the slot if it can go on. Otherwise it clears the way for
// a new one, or fails before anything has been changed.
func (s *source) prepareSlot(ctx context.Context, e *environment, tables []connector.Table) (slot, error) {
	sl, err := s.readSlot(ctx, s.slot)
	if err == nil && sl.Suits && !sl.Lost && sl.Confirmed == 0 {
		sl, err = s.awaitSlot(ctx, s.slot)
	}
	if err != nil || sl.usable() && e.Publication != 0 {
		return sl, err
	}
	findings, err := s.checkLog(ctx, sl)
	if err != nil {
		return sl, err
	}
	if err := refusal(append(findings, e.missing(tables)...)); err != nil || s.dbaSlot || !sl.Exists {
		return sl, err
	}
	// A slot that has outlived its publication holds changes that cannot be decoded.
	if s.streaming.Load() {
		return sl, fmt.Errorf("the replication slot %s or its publication was lost while it was read", s.slot)
	}
	s.log.Warn("replacing the replication slot, whose log is lost", "slot", s.slot)
	_, err = s.dropOwnSlot(ctx)
	return slot{}, err
}

// refusal returns the blocking findings as one fault, or nil.
func refusal(findings []connector.Finding) error {
	var texts, fixes []string
	for _, f := range findings {
		if f.Blocking {
			texts, fixes = append(texts, f.Text), append(fixes, f.Fix)
		}
	}
	if texts == nil {
		return nil
	}
	return &change.Fault{Class: change.StopJob, Err: errors.New(strings.Join(texts, "; ")), Fix: strings.Join(fixes, "\n")}
}

// abortOwnSlot ends the making of our slot. That waits for other sessions for as
// long as they take, and meanwhile its run cannot notice that it was removed.
func (s *source) abortOwnSlot(ctx context.Context) error {
	err := s.exec(ctx, `SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots
		WHERE slot_name = $1 AND database = current_database() AND confirmed_flush_lsn IS NULL`, s.ownName)
	if codeOf(err) == codeNoPrivilege {
		return nil // Another role's run is waited for.
	}
	return err
}

func (s *source) dropOwnSlot(ctx context.Context) (dropped bool, err error) {
	sl, err := s.awaitSlot(ctx, s.ownName)
	if err != nil || !sl.Suits {
		return false, err
	}
	if err := s.exec(ctx, "SELECT pg_drop_replication_slot($1)", s.ownName); err != nil {
		fault := change.Faultf(change.Passing, "drop the replication slot %s: %w", s.ownName, err)
		if codeOf(err) == codeNoPrivilege {
			fault.Class, fault.Fix = change.StopJob, "SELECT pg_drop_replication_slot("+literal(s.ownName)+"); -- as a role with REPLICATION"
		}
		return false, fault
	}
	return true, nil
}

func (s *source) createMainSlot(ctx context.Context) (lsn, error) {
	w, err := s.connectSender(ctx)
	if err != nil {
		return 0, err
	}
	defer w.close(ctx)
	start, _, err := w.createSlot(ctx, s.slot+" LOGICAL pgoutput NOEXPORT_SNAPSHOT")
	return start, err
}

// createSlot returns a new slot's consistent point and the name of its snapshot.
// The server first waits for the transactions that are writing, for as long as they take.
func (w *sender) createSlot(ctx context.Context, arguments string) (start lsn, snapshot string, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var reported string
	var idle time.Duration
	const interval = time.Second
	defer every(interval, func() {
		var blockers string
		var busy bool
		err := w.source.askRow(ctx, "SELECT "+blockersOf("SELECT $1::int")+", "+isBusy, []any{w.pid}, &blockers, &busy)
		if blockers != "" && blockers != reported {
			w.source.log.Warn("the load waits for an open transaction to end", "reason", blockers)
			reported = blockers
		}
		if idle += interval; err == nil && busy {
			idle = 0
		}
		if idle > patience || err != nil && ctx.Err() == nil && codeOf(err) == "" {
			cancel(errSilent)
		}
	})()
	row, err := w.command(ctx, "CREATE_REPLICATION_SLOT "+arguments, 3)
	if err != nil {
		if ctx.Err() != nil {
			return 0, "", context.Cause(ctx)
		}
		fault := change.Faultf(change.Passing, "create a replication slot: %w", err)
		if codeOf(err) == codeLimitExceeded {
			fault.Fix = "drop an unused slot, or raise max_replication_slots and restart the server; a load needs one slot besides the pipeline's own"
		}
		return 0, "", fault
	}
	start, err = parseLSN(string(row[1]))
	return start, string(row[2]), err
}

// blockersOf describes, in SQL, the transactions for which the processes that a query returns are waiting.
func blockersOf(processes string) string {
	return `(SELECT coalesce(string_agg(DISTINCT CASE b WHEN 0 THEN 'a prepared transaction' ELSE concat('process ', b,
		' of ' || a.usename, ' (' || nullif(a.application_name, '') || ')', ', open since ' || date_trunc('second', a.xact_start)) END, '; '), '')
		FROM (` + processes + `) waiting (pid), unnest(pg_blocking_pids(waiting.pid)) b LEFT JOIN pg_stat_activity a ON a.pid = b)`
}

// slotMakers are the processes that are making the slot $1, or a load's.
const slotMakers = `SELECT active_pid FROM pg_replication_slots WHERE confirmed_flush_lsn IS NULL
	AND database = current_database() AND (slot_name = $1 OR starts_with(slot_name, '` + temporaryPrefix + `'))`

// isBusy tells a server process $1 that is at work from one whose answer is not getting through.
const isBusy = `EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1 AND state NOT LIKE 'idle%' AND wait_event IS DISTINCT FROM 'ClientWrite')`

var errSilent = errors.New("the connection to PostgreSQL has gone silent")

func (s *source) Backlog(ctx context.Context, pos change.Position) (connector.Backlog, error) {
	sl, err := s.readSlot(ctx, s.slot)
	if err != nil {
		return connector.Backlog{}, err
	}
	var blockers string
	if err := s.askRow(ctx, "SELECT "+blockersOf(slotMakers), []any{s.slot}, &blockers); err != nil {
		return connector.Backlog{}, err
	}
	here, err := s.identify(ctx)
	backlog := connector.Backlog{Lost: sl.Lost, Bytes: sl.Retained, Pending: pos.At < here.at.String()}
	switch name := "replication slot " + s.slot; {
	case sl.Lost:
		backlog.Holder = name + ", which has lost its log, so the tables need a reload"
	case sl.Exists && blockers != "":
		backlog.Holder = name + ", while a load waits for an open transaction to end: " + blockers
	case sl.Exists:
		backlog.Holder = name
	}
	return backlog, err
}
