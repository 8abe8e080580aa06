package sqlite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"time"

	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

// logColumns come first in the log. The values follow, in columns that convert nothing.
const (
	logColumns = "seq INTEGER PRIMARY KEY, mark, at, capture, op"
	firstValue = 5
)

var errNoLog = errors.New("the change log has been removed from the database")

// logReader implements relational.Log.
type logReader struct {
	*conn
	names
	epoch int64
	// path and file, in a stream, notice that the connection reads a file that has been replaced.
	path string
	file os.FileInfo
}

func (l *logReader) point(row []relational.Value) relational.Point {
	const unixDay, dayMillis = 2440587.5, 24 * 60 * 60 * 1000
	written := time.UnixMilli(int64(math.Round((row[2].Float - unixDay) * dayMillis)))
	return relational.Point{Epoch: l.epoch, Seq: row[0].Int, Mark: row[1].Int, Time: written}
}

func (l *logReader) Head(ctx context.Context) (relational.Point, error) {
	if l.file != nil {
		if now, err := os.Stat(l.path); err != nil || !os.SameFile(l.file, now) {
			return relational.Point{}, fmt.Errorf("%s has been replaced or deleted: %w", l.path, relational.ErrMoved)
		}
	}
	return l.Find(ctx, math.MaxInt64)
}

// Find returns the last entry up to seq.
func (l *logReader) Find(ctx context.Context, seq int64) (p relational.Point, err error) {
	sql := "SELECT seq, mark, at FROM " + quote(l.log) + " WHERE seq <= ? ORDER BY seq DESC LIMIT 1"
	err = l.Query(ctx, sql, []relational.Value{relational.Int(seq)}, func(row []relational.Value) error {
		p = l.point(row)
		return nil
	})
	return p, err
}

func (l *logReader) Read(ctx context.Context, after, through int64, each func(*relational.Entry) error) error {
	var e relational.Entry
	sql := "SELECT * FROM " + quote(l.log) + " WHERE seq > ? AND seq <= ? ORDER BY seq"
	return l.Query(ctx, sql, []relational.Value{relational.Int(after), relational.Int(through)}, func(row []relational.Value) error {
		op, known := ops[string(row[4].Bytes)]
		if !known {
			return relational.ErrHole
		}
		e = relational.Entry{Point: l.point(row), Capture: row[3].Int, Op: op, Values: row[firstValue:]}
		return each(&e)
	})
}

func (l *logReader) Schema(ctx context.Context, id int64) (*change.Schema, error) {
	var c capture
	err := l.Query(ctx, fmt.Sprintf("SELECT json FROM %s WHERE id = %d", quote(l.state), id), nil, func(row []relational.Value) error {
		return decodeState(row[0].Bytes, &c)
	})
	if err == nil && c.Schema == nil {
		err = relational.ErrHole
	}
	return c.Schema, err
}

func (s *source) Stream(ctx context.Context, from change.Position, _ bool, sink connector.Sink) error {
	start, err := relational.ParsePoint(from)
	if err != nil {
		return err
	}
	file, err := os.Stat(s.path)
	if err != nil {
		return err
	}
	c, err := connect(s.path)
	if err != nil {
		return err
	}
	defer c.close()
	reached, err := relational.Stream(ctx, s.dialect(), &logReader{c, s.names, start.Epoch, s.path, file}, start, sink)
	if s.reach(reached); errors.Is(err, relational.ErrMoved) || hasCode(err, lib.SQLITE_ERROR) {
		if v, failure := s.begin(ctx); failure == nil {
			defer v.close()
			return cmp.Or(v.recognise(ctx, reached), err)
		}
	}
	if errors.Is(err, relational.ErrHole) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.holed = start.Epoch
	}
	return err
}

func (s *source) Head(ctx context.Context) (change.Position, error) {
	v, err := s.begin(ctx)
	if err != nil {
		return change.Position{}, err
	}
	defer v.close()
	if v.state == nil {
		return change.Position{}, errNoLog
	}
	return v.head.Position(), nil
}

func (s *source) Recognise(ctx context.Context, latest change.Position) error {
	if latest.IsZero() {
		return nil
	}
	p, err := relational.ParsePoint(latest)
	if err != nil {
		return err
	}
	v, err := s.begin(ctx)
	if err != nil {
		return err
	}
	defer v.close()
	if err := v.recognise(ctx, p); err != nil {
		return err
	}
	s.reach(p)
	return nil
}

// recognise fails unless the database has the history that leads to p. The
// remains of a log will do, because Retain then shows the gap.
func (v *view) recognise(ctx context.Context, p relational.Point) error {
	switch st := v.state; {
	case st == nil && v.src.installedIn(v.catalog), st != nil && slices.Contains(st.Follows, p.Epoch):
		return nil
	case st == nil, st.Epoch != p.Epoch:
		return change.Faultf(change.StopJob, "%s is not the database that the target was copied from, or is a backup from before that", v.src.path).
			WithFix(fixStartOver)
	}
	// An entry that is missing from the middle is a hole, which the stream reports.
	found, err := v.reader().Find(ctx, p.Seq)
	if err == nil && (p.Seq > v.head.Seq || found.Seq == p.Seq && found.Mark != p.Mark) {
		return change.Faultf(change.StopJob, "%s lacks changes that the target has, as a restored backup would", v.src.path).WithFix(fixStartOver)
	}
	return err
}

// trimEntries is the most that one transaction deletes, so that writers wait little.
const trimEntries = 20_000

func (s *source) Acknowledge(ctx context.Context, pos change.Position) error {
	if pos.IsZero() {
		return nil
	}
	p, err := relational.ParsePoint(pos)
	if err != nil {
		return err
	}
	// Look before taking the write lock: an idle database is left alone.
	v, err := s.begin(ctx)
	if err != nil {
		return err
	}
	defer v.close()
	if due, err := v.holdsUnacknowledged(ctx, p); err != nil || !due {
		return err
	}
	if err := v.lock(ctx); err != nil {
		return err
	}
	if due, err := v.holdsUnacknowledged(ctx, p); err != nil || !due {
		return err
	}
	st, log := v.state, quote(s.log)
	if st.First, st.Mark = p.Seq, p.Mark; st.Version == v.version {
		st.Verified = v.head.Seq
	}
	if err := s.save(ctx, v.conn, 0, st); err != nil {
		return err
	}
	trim := fmt.Sprintf("DELETE FROM %[1]s WHERE seq < min(%[2]d, (SELECT min(seq) FROM %[1]s) + %[3]d)", log, p.Seq, trimEntries)
	err = v.exec(ctx, trim, "DELETE FROM "+quote(s.held), fmt.Sprintf("DELETE FROM %s WHERE retired <= %d", quote(s.state), p.Seq),
		fmt.Sprintf("REPLACE INTO %[1]s(seq, mark, at) SELECT seq, mark, at FROM %[1]s WHERE seq = %[2]d", log, p.Seq), "COMMIT")
	for err == nil {
		var oldest int64
		if oldest, err = v.number(ctx, "SELECT min(seq) FROM "+log); err != nil || oldest >= p.Seq || oldest == 0 {
			break
		}
		time.Sleep(10 * time.Millisecond) // Writers that are waiting get their turn.
		err = v.exec(ctx, trim)
	}
	return err
}

func (v *view) holdsUnacknowledged(ctx context.Context, p relational.Point) (bool, error) {
	if v.state == nil || p.Seq <= v.state.First {
		return false, nil
	}
	found, err := v.reader().Find(ctx, p.Seq)
	return found.Position() == p.Position(), err
}

func (s *source) Backlog(ctx context.Context, pos change.Position) (connector.Backlog, error) {
	v, err := s.begin(ctx)
	if err != nil {
		return connector.Backlog{}, err
	}
	defer v.close()
	if v.state == nil {
		return connector.Backlog{}, nil
	}
	// The size is estimated from the last entries.
	const sample, entryBytes, numberBytes = 100, 32, 4
	var entries, size int64
	err = v.reader().Read(ctx, max(v.state.First, v.head.Seq-sample), v.head.Seq, func(e *relational.Entry) error {
		entries, size = entries+1, size+entryBytes
		for _, value := range e.Values {
			if size += 1 + int64(len(value.Bytes)); value.Class == relational.Integer || value.Class == relational.Real {
				size += numberBytes
			}
		}
		return nil
	})
	return connector.Backlog{
		Holder:  "change log " + s.log,
		Bytes:   size * (v.head.Seq - v.state.First) / max(1, entries),
		Pending: pos.Before(v.head.Position()) || v.state.Version != v.version,
	}, err
}
