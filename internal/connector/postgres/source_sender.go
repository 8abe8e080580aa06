package postgres

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/tailrace/tailrace/internal/connector"
)

const (
	// A reader that takes each message as it arrives doubles the server's work.
	// So while changes are older than behindBy, we let the socket fill. That pays
	// only if enough piles up for the server's sends to merge, which takes a busy server longer.
	behindBy                = 100 * time.Millisecond
	gatherFor, gatherLonger = 20 * time.Millisecond, 50 * time.Millisecond
	gatherBytes             = 2 << 20
)

// sender is a replication connection.
type sender struct {
	source *source
	conn   *pgx.Conn
	pid    uint32
	broken bool

	// These are set by openSlot.
	slot      string
	here      point // the end of the server's log
	confirmed lsn   // the earliest start
	timeout   time.Duration

	// acknowledged, if set, is what the slot may discard.
	acknowledged *atomic.Uint64
	// sent is how far the server last said that it had read its log.
	sent atomic.Uint64
}

func (s *source) connectSender(ctx context.Context) (*sender, error) {
	config := withParams(s.config, map[string]string{"replication": "database", "lock_timeout": "0"}).ConnConfig
	config.DefaultQueryExecMode = pgx.QueryExecModeSimpleProtocol
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, connectFault(err)
	}
	return &sender{source: s, conn: conn, pid: conn.PgConn().PID()}, nil
}

// temporarySlot names a slot that ends with the connection.
func (w *sender) temporarySlot() string { return fmt.Sprint(temporaryPrefix, w.pid) }

const temporaryPrefix = "tailrace_temporary_"

// command runs a replication command that returns one row, of at least that many columns.
func (w *sender) command(ctx context.Context, command string, columns int) ([][]byte, error) {
	results, err := w.conn.PgConn().Exec(ctx, command).ReadAll()
	if err != nil {
		return nil, err
	}
	if len(results) != 1 || len(results[0].Rows) != 1 || len(results[0].Rows[0]) < columns {
		return nil, errMalformed
	}
	return results[0].Rows[0], nil
}

// close waits a little for the server's process to end, which shows that it has
// taken the last status and let go of its slot. Closing the socket first could
// discard that status. If the wait fails, the server's timeouts do the rest.
func (w *sender) close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	conn := w.conn.PgConn()
	defer conn.Conn().Close()
	if w.broken {
		return
	}
	if !conn.IsClosed() {
		_ = (&wire{conn: conn.Conn()}).send(&pgproto3.Terminate{})
	}
	for alive := true; alive && pause(ctx, time.Millisecond) == nil; {
		err := w.source.askRow(ctx, `SELECT EXISTS (SELECT FROM pg_stat_get_activity($1))
			OR EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = $1)`, []any{w.pid}, &alive)
		if err != nil {
			return
		}
	}
}

// openSlot connects to read the pipeline's slot or, on the side, a temporary copy of it.
func (s *source) openSlot(ctx context.Context, side bool) (*sender, error) {
	var sl slot
	if !side {
		var err error
		if sl, err = s.awaitSlot(ctx, s.slot); err != nil {
			return nil, err
		}
		if !sl.usable() {
			return nil, fmt.Errorf("the replication slot %s is gone or has lost its log", s.slot)
		}
	}
	w, err := s.connectSender(ctx)
	if err == nil {
		w.slot, w.confirmed = s.slot, sl.Confirmed
		if err = w.prepare(ctx, side); err != nil {
			w.close(ctx)
		}
	}
	if code := codeOf(err); side && (code == codeTooManyConnections || code == codeLimitExceeded) {
		return nil, connector.ErrNoSideStream
	}
	return w, err
}

func (w *sender) prepare(ctx context.Context, side bool) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var milliseconds int64
	err := w.conn.QueryRow(ctx, identifyQuery+`, (SELECT setting::int FROM pg_settings WHERE name = 'wal_sender_timeout')`).
		Scan(append(w.here.columns(), &milliseconds)...)
	if w.timeout = time.Duration(milliseconds) * time.Millisecond; w.timeout == 0 {
		w.timeout = patience
	}
	if err == nil && side {
		err = w.conn.QueryRow(ctx, `SELECT lsn - '0/0' FROM pg_copy_logical_replication_slot($1, $2, true)`, w.slot, w.temporarySlot()).Scan(&w.confirmed)
		w.slot = w.temporarySlot()
	}
	if err == nil && unencoded(w.conn) {
		err = w.conn.PgConn().Exec(ctx, "SET "+rawEncoding).Close()
	}
	if err != nil {
		return fmt.Errorf("open the replication slot %s: %w", w.source.slot, err)
	}
	return nil
}

// follow passes each pgoutput message after start to handle, until that fails.
// Whenever nothing more is ready it calls idle, with a place before which every
// commit has been passed on.
func (w *sender) follow(ctx context.Context, start lsn, binary bool, idle func(lsn) error, handle func([]byte) error) error {
	in, err := openWire(ctx, w.conn.PgConn(), fmt.Sprintf(
		"START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', publication_names %s, messages 'true', binary '%t')",
		quote(w.slot), start, literal(quote(w.source.publication)), binary))
	if err != nil {
		return err
	}
	defer in.release()
	if err := w.awaitStart(ctx, in); err != nil {
		return err
	}
	// A failure to send shows as a failure to read.
	var reported lsn
	report := func() { reported, _ = w.report(in, reported) }
	defer report()
	defer every(min(w.timeout/4, 500*time.Millisecond), report)()

	var pace pace
	for emptied, silence := false, time.Duration(0); ; {
		if err := w.drain(in, &pace, handle); err != nil {
			return err
		}
		if emptied && pace.behind {
			pace.gather()
		} else if emptied {
			if err := idle(lsn(w.sent.Load())); err != nil {
				return err
			}
		}
		if emptied, err = w.fill(ctx, in, &silence); err != nil {
			return err
		}
		pace.behind = pace.behind && silence == 0
	}
}

func (w *sender) awaitStart(ctx context.Context, in *wire) error {
	for silence := time.Duration(0); ; {
		kind, _, err := in.next()
		if err == nil && kind == 0 {
			_, err = w.fill(ctx, in, &silence)
		}
		if err != nil || kind == 'W' {
			return err
		}
	}
}

// fill reads on, and reports whether that emptied the socket. Each of our
// reports asks for an answer, so a long silence means a dead connection.
func (w *sender) fill(ctx context.Context, in *wire, silence *time.Duration) (emptied bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	n, err := in.fill(connector.IdleEvery)
	if *silence += connector.IdleEvery; n > 0 {
		*silence = 0
	}
	if *silence > 2*w.timeout {
		err = errSilent
	}
	if err != nil {
		w.broken = true
		return false, fmt.Errorf("read the replication stream: %w", err)
	}
	return n < shortRead, nil
}

// pace compares the server's clock at sending with the same clock at commit.
type pace struct {
	committed int64
	behind    bool
	gathered  int // bytes since the last pause
}

func (p *pace) gather() {
	wait := gatherFor
	if p.gathered < gatherBytes {
		wait = gatherLonger
	}
	p.gathered = 0
	time.Sleep(wait)
}

// drain handles the messages that have arrived.
func (w *sender) drain(in *wire, pace *pace, handle func([]byte) error) error {
	for {
		kind, body, err := in.next()
		switch {
		case err != nil:
			return fmt.Errorf("read the replication stream: %w", err)
		case kind == 0:
			return nil
		case kind == 'N', kind == 'S':
			continue
		case kind != 'd':
			return errors.New("the server ended the replication stream")
		}
		f := fields{rest: body}
		switch kind, place := f.byte(), f.uint64(); {
		case kind == 'k' && !f.short:
			w.sent.Store(place)
			pace.behind = false
		case kind == 'w' && len(f.rest) > 16:
			f.uint64()
			now := int64(f.uint64())
			if committed, ok := commitTime(f.rest); ok {
				pace.committed = committed
			}
			pace.gathered += len(body)
			pace.behind = pace.committed != 0 && now-pace.committed > behindBy.Microseconds()
			if err := handle(f.rest); err != nil {
				return err
			}
		default:
			return errMalformed
		}
	}
}

// report confirms what has been acknowledged since reported, and then tells of
// no flush position at all. With one, the server would wait at shutdown until we
// had confirmed its whole log, and could count us as a synchronous standby.
func (w *sender) report(out *wire, reported lsn) (lsn, error) {
	status := func(flushed lsn, answer byte) pgproto3.FrontendMessage {
		data := []byte{'r'}
		for _, n := range []uint64{w.sent.Load(), uint64(flushed), 0, uint64(time.Now().UnixMicro() - epoch)} {
			data = binary.BigEndian.AppendUint64(data, n)
		}
		return &pgproto3.CopyData{Data: append(data, answer)}
	}
	if w.acknowledged != nil {
		if flushed := lsn(w.acknowledged.Load()); flushed > max(reported, w.confirmed) {
			return flushed, out.send(status(flushed, 0), status(0, 1))
		}
	}
	return reported, out.send(status(0, 1))
}

// lacksPublication reports whether the log holds a change from a time when the
// publication did not exist. Before version 18 the server cannot get past it.
func lacksPublication(err error) bool {
	pg, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pg.Code == codeUndefinedObject && strings.Contains(pg.Routine, "publication")
}
