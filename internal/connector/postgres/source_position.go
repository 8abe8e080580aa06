package postgres

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// lsn is a place in the write-ahead log.
type lsn uint64

// String has a fixed width, so that texts sort as places do.
func (l lsn) String() string { return fmt.Sprintf("%08X/%08X", uint32(l>>32), uint32(l)) }

func parseLSN(text string) (lsn, error) {
	high, low, _ := strings.Cut(text, "/")
	h, errHigh := strconv.ParseUint(high, 16, 32)
	l, errLow := strconv.ParseUint(low, 16, 32)
	if errHigh != nil || errLow != nil {
		return 0, change.Faultf(change.StopJob, "%q is not a position in a PostgreSQL log", text).WithFix(fixAnotherServer)
	}
	return lsn(h<<32 | l), nil
}

// lineage names a history of one database.
type lineage struct {
	system             int64
	database, timeline uint32
}

// witness is a record that another history would not have at the same place: a
// commit with its time, or a message of ours with the time in its text.
type witness struct {
	// at is just past the start of a commit, and at the end of a message. Either
	// way a stream that starts before at delivers the record.
	at   lsn
	time int64
}

// point is a change.Position. It covers every transaction whose commit record starts before at.
type point struct {
	lineage
	at      lsn
	witness witness // or zero
	// quiet is a place from which up to at the stream has no commit.
	quiet lsn
}

const proofFormat = "pg1 %d %d %d %X %d %X"

func (p point) position() change.Position {
	return change.Position{
		At:    p.at.String(),
		Proof: fmt.Sprintf(proofFormat, p.system, p.database, p.timeline, uint64(p.witness.at), p.witness.time, uint64(p.quiet)),
	}
}

// parsePoint gives a position with no proof, as a user may write one, a zero lineage.
func parsePoint(pos change.Position) (p point, err error) {
	if p.at, err = parseLSN(pos.At); err != nil || pos.Proof == "" {
		p.quiet = p.at
		return p, err
	}
	if _, err := fmt.Sscanf(pos.Proof, proofFormat, &p.system, &p.database, &p.timeline, &p.witness.at, &p.witness.time, &p.quiet); err != nil {
		return p, anotherServer("the position was not written by this release's PostgreSQL source")
	}
	return p, nil
}

const fixAnotherServer = "point the pipeline at the right server; or `tailrace remove` and run again to reload from this server"

func anotherServer(format string, args ...any) error {
	return change.Faultf(change.StopJob, "the copy cannot go on from this server: "+format, args...).WithFix(fixAnotherServer)
}

const (
	endOfLog = `CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END`
	// The last checkpoint's timeline is out of date after a promotion.
	lineageColumns = `(SELECT system_identifier FROM pg_control_system()), (SELECT oid FROM pg_database WHERE datname = current_database()),
		CASE WHEN pg_is_in_recovery() THEN (SELECT timeline_id FROM pg_control_checkpoint())
		ELSE ('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::int END`
	identifyQuery = `SELECT ` + lineageColumns + `, ` + endOfLog + ` - '0/0'`
)

func (p *point) columns() []any { return []any{&p.system, &p.database, &p.timeline, &p.at} }

// identify returns the end of the server's log.
func (s *source) identify(ctx context.Context) (here point, err error) {
	err = s.askRow(ctx, identifyQuery, nil, here.columns()...)
	return here, err
}

const messagePrefix = "tailrace"

// mark writes a witness into the log, and returns the point just after it. The
// transaction ID makes the commit flush it, with all that came before.
func (s *source) mark(ctx context.Context) (p point, err error) {
	now := time.Now().UnixMicro()
	err = s.askRow(ctx, `SELECT `+lineageColumns+`, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
		WHEN pg_current_xact_id() IS NOT NULL THEN pg_logical_emit_message(false, $1, $2::text) END - '0/0'`,
		[]any{messagePrefix, strconv.FormatInt(now, 10)}, p.columns()...)
	if codeOf(err) == codeNoPrivilege {
		return p, change.Faultf(change.StopJob, "mark a place in the log: %w", err).WithFix("grant the role EXECUTE on that function")
	}
	p.witness, p.quiet = witness{p.at, now}, p.at
	return p, err
}

func (s *source) Head(ctx context.Context) (change.Position, error) {
	p, err := s.mark(ctx)
	return p.position(), err
}
