package relational

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Entry is one row of a trigger log. A Before entry is followed by its Update.
type Entry struct {
	Point
	// Capture names the set of triggers that wrote the entry.
	Capture int64
	Op      change.Op
	// Values holds the table's columns in order, and may go on with NULLs.
	Values []Value
}

// Log reads a trigger log for one stream. It holds no lock between calls.
type Log interface {
	// Head returns the last committed entry.
	Head(ctx context.Context) (Point, error)
	// Find returns an entry, or a Point with another Seq if there is none.
	Find(ctx context.Context, seq int64) (Point, error)
	// Read calls each, in order, for the entries after one and up to another.
	Read(ctx context.Context, after, through int64, each func(*Entry) error) error
	// Schema returns the table as it was when a capture was set up.
	Schema(ctx context.Context, capture int64) (*change.Schema, error)
}

var (
	// ErrHole means that entries were deleted from the middle of a log.
	ErrHole = errors.New("entries are missing from the change log")
	// ErrMoved means that the log was trimmed past a stream, or replaced by another.
	ErrMoved    = errors.New("the change log no longer holds the stream's position")
	errPageFull = errors.New("the page is full")
)

const (
	// A quiet log is polled ever more slowly, from the first pause to the last.
	firstPause = time.Millisecond
	lastPause  = connector.IdleEvery / 2
	// pageBytes is how much is read at a time, and so bounds how long a read holds its lock.
	pageBytes = 512 << 10
	// valueBytes is about the size of a Value or an Entry.
	valueBytes = 64
)

// Stream implements connector.Source.Stream over a trigger log, and also returns how far it came.
func Stream(ctx context.Context, d Dialect, log Log, from Point, sink connector.Sink) (Point, error) {
	s := &stream{dialect: d, log: log, sink: sink, at: from, captures: map[int64]*capture{}}
	err := s.follow(ctx)
	return s.at, err
}

func (s *stream) follow(ctx context.Context) error {
	for pause := firstPause; ctx.Err() == nil; {
		head, err := s.log.Head(ctx)
		if err != nil {
			return err
		}
		if here, err := s.log.Find(ctx, s.at.Seq); err != nil || here.Position() != s.at.Position() {
			return cmp.Or(err, ErrMoved)
		}
		if head.Seq > s.at.Seq {
			if err := s.advance(ctx, head); err != nil {
				return err
			}
			pause = firstPause
			continue
		}
		if err := s.sink.Idle(s.at.Position()); err != nil {
			return err
		}
		time.Sleep(pause)
		pause = min(pause+pause/4, lastPause)
	}
	return ctx.Err()
}

type stream struct {
	dialect  Dialect
	log      Log
	sink     connector.Sink
	at       Point
	captures map[int64]*capture

	// The page, whose entries point into values and bytes.
	entries []Entry
	values  []Value
	bytes   []byte
}

type capture struct {
	schema *change.Schema
	// plans holds nil for a schema that the capture's entries do not fit.
	plans map[*change.Schema]decoders
}

// advance delivers the entries up to the end of the log. A trigger cannot tell
// where a transaction ends, and that is the only point where one surely does.
func (s *stream) advance(ctx context.Context, end Point) error {
	for s.at.Seq < end.Seq {
		if err := s.readPage(ctx, end); err != nil {
			return err
		}
		for rest := s.entries; len(rest) > 0; {
			n := 1
			if rest[0].Op == change.Before {
				n = 2
			}
			if err := s.sink.Begin(change.Txn{At: change.Position{At: rest[0].order()}, Time: rest[n-1].Time}); err != nil {
				return err
			}
			if err := s.deliver(ctx, rest[:n]); err != nil {
				return err
			}
			s.at, rest = rest[n-1].Point, rest[n:]
		}
	}
	return s.sink.Commit(end.Position())
}

// readPage copies the next entries, so that a slow sink keeps no lock on the database.
func (s *stream) readPage(ctx context.Context, end Point) error {
	s.entries, s.values, s.bytes = s.entries[:0], s.values[:0], s.bytes[:0]
	err := s.log.Read(ctx, s.at.Seq, end.Seq, func(e *Entry) error {
		if e.Seq != s.at.Seq+int64(len(s.entries))+1 {
			return ErrHole
		}
		values, start := e.Values, len(s.values)
		for len(values) > 0 && values[len(values)-1].Class == Null {
			values = values[:len(values)-1]
		}
		for _, v := range values {
			s.bytes = append(s.bytes, v.Bytes...)
			v.Bytes = s.bytes[len(s.bytes)-len(v.Bytes):]
			s.values = append(s.values, v)
		}
		s.entries = append(s.entries, Entry{e.Point, e.Capture, e.Op, s.values[start:]})
		if e.Op != change.Before && len(s.bytes)+valueBytes*(len(s.values)+len(s.entries)) >= pageBytes {
			return errPageFull
		}
		return nil
	})
	if err != nil && !errors.Is(err, errPageFull) {
		return err
	}
	// The database may have been restored since the last read.
	if still, err := s.log.Find(ctx, end.Seq); err != nil || still.Mark != end.Mark {
		return cmp.Or(err, ErrMoved)
	}
	if n := len(s.entries); n == 0 || s.entries[n-1].Op == change.Before {
		return ErrHole
	}
	return nil
}

// deliver appends one change to every batch that wants it.
func (s *stream) deliver(ctx context.Context, entries []Entry) error {
	c := s.captures[entries[0].Capture]
	if c == nil {
		schema, err := s.log.Schema(ctx, entries[0].Capture)
		if err != nil {
			return err
		}
		c = &capture{schema, map[*change.Schema]decoders{}}
		s.captures[entries[0].Capture] = c
	}
	batches, err := s.sink.Batches(c.schema.ID)
	if err == nil && slices.ContainsFunc(batches, func(b *change.Batch) bool { return c.plan(s.dialect, b.Schema) == nil }) {
		if err = s.sink.Drifted(c.schema.ID); err == nil {
			batches, err = s.sink.Batches(c.schema.ID)
		}
	}
	if err != nil {
		return err
	}
	for _, b := range batches {
		if fault := c.append(s.dialect, b, entries); fault != nil {
			if err := s.sink.Fail(b, fault); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *capture) append(d Dialect, b *change.Batch, entries []Entry) error {
	plan := c.plan(d, b.Schema)
	if plan == nil {
		return change.Faultf(change.Reload, "the columns or the key of %s have changed", c.schema.Name)
	}
	for i := range entries {
		if err := plan.append(b, entries[i].Op, entries[i].Values); err != nil {
			return err
		}
	}
	return nil
}

func (c *capture) plan(d Dialect, s *change.Schema) decoders {
	plan, known := c.plans[s]
	if known {
		return plan
	}
	logged := c.schema.Columns
	if len(logged) <= len(s.Columns) && slices.Equal(c.schema.Key, s.Key) &&
		slices.EqualFunc(logged, s.Columns[:len(logged)], func(a, b change.Column) bool { return a.Name == b.Name && a.Native == b.Native }) {
		plan = newDecoders(d, s)
	}
	c.plans[s] = plan
	return plan
}
