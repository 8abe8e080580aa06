package engine

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// reader is the sink of one stream. It sorts changes into a batch for each
// seat, and passes them to a committer for each target. Its state belongs to
// the stream's goroutine, or to whoever has paused it.
type reader struct {
	p      *Pipeline
	ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{}
	pauses chan chan struct{}
	// atBoundary, if set, is called between transactions, and may end the stream.
	atBoundary func(idle bool) error

	seats   map[string][]*seat
	feeds   map[*branch]*feed
	batches []*change.Batch
	// buffered is the size of the seats' batches.
	buffered int

	// at is the open transaction. Everything up to through has been read, and the source had that at asOf.
	at, through change.Position
	asOf        time.Time
	// passed is a recent through, for other goroutines.
	passed atomic.Pointer[change.Position]
	// rewind holds lanes for which the stream is to start again, further back.
	rewind []*lane
}

// seat is a lane's place in a reader.
type seat struct {
	lane *lane
	feed *feed
	// from is how far the lane was when it was seated.
	from   change.Position
	schema *change.Schema
	batch  *change.Batch
	size   int
	// gone is set, by either side, once the seat wants no more changes.
	gone atomic.Bool
}

var batchPool = sync.Pool{New: func() any { return new(change.Batch) }}

func (p *Pipeline) newReader(ctx context.Context, from change.Position) *reader {
	r := &reader{p: p, through: from, done: make(chan struct{}), pauses: make(chan chan struct{}), seats: map[string][]*seat{}, feeds: map[*branch]*feed{}}
	r.ctx, r.cancel = context.WithCancel(ctx)
	r.passed.Store(&from)
	return r
}

// seat adds a lane that is not behind the reader.
func (r *reader) seat(l *lane) {
	f := r.feeds[l.branch]
	if f == nil || f.closed {
		f = newFeed(r, l.branch)
		r.feeds[l.branch] = f
	}
	s := &seat{lane: l, feed: f, from: l.position, schema: l.schema}
	r.seats[s.schema.ID] = append(r.seats[s.schema.ID], s)
	f.push(message{kind: join, seat: s, schema: s.schema})
}

// unseat has the committer drop what it holds of a lane, and release it.
func (r *reader) unseat(s *seat, err error) {
	s.gone.Store(true)
	s.feed.push(message{kind: leave, seat: s, err: err})
}

func (r *reader) allSeats() iter.Seq[*seat] {
	return func(yield func(*seat) bool) {
		for _, seats := range r.seats {
			for _, s := range seats {
				if !s.gone.Load() && !yield(s) {
					return
				}
			}
		}
	}
}

// run streams until that fails or is ended, and returns the lanes that are still seated.
func (r *reader) run(side bool) ([]*lane, error) {
	err := r.p.cfg.Source.Stream(r.ctx, r.through, side, r)
	r.cancel()
	var lanes []*lane
	for _, f := range r.feeds {
		lanes = append(lanes, f.finish()...)
	}
	return lanes, err
}

// pause waits for the end of a transaction, and holds the reader there until resume is called.
func (r *reader) pause(ctx context.Context) (resume func(), ok bool) {
	resumed := make(chan struct{})
	select {
	case r.pauses <- resumed:
		return func() { close(resumed) }, true
	case <-r.ctx.Done():
	case <-ctx.Done():
	}
	return nil, false
}

// Begin implements connector.Sink.
func (r *reader) Begin(at change.Position, committed time.Time) error {
	r.at, r.asOf = at, committed
	return nil
}

// wanting returns the seats that want the open transaction's changes to a table.
func (r *reader) wanting(table string) iter.Seq[*seat] {
	return func(yield func(*seat) bool) {
		seats, gone := r.seats[table], false
		for _, s := range seats {
			if s.gone.Load() {
				gone = true
			} else if s.from.Before(r.at) && !yield(s) {
				return
			}
		}
		if gone {
			r.seats[table] = slices.DeleteFunc(slices.Clone(seats), func(s *seat) bool { return s.gone.Load() })
		}
	}
}

// Batches implements connector.Sink.
func (r *reader) Batches(table string) ([]*change.Batch, error) {
	if r.buffered > int(r.p.cfg.Memory)/4 {
		for _, f := range r.feeds {
			r.sendAll(f)
		}
	}
	r.batches = r.batches[:0]
	for s := range r.wanting(table) {
		if s.batch != nil {
			size := s.batch.Size()
			if r.buffered, s.size = r.buffered+size-s.size, size; size >= connector.BatchBytes {
				r.send(s)
			}
		}
		if s.batch == nil {
			s.batch = batchPool.Get().(*change.Batch)
			s.batch.Reshape(s.schema)
			s.feed.open(s)
		}
		r.batches = append(r.batches, s.batch)
	}
	return r.batches, nil
}

// send passes a seat's batch on.
func (r *reader) send(s *seat) {
	b := s.batch
	r.buffered, s.size, s.batch = r.buffered-s.size, 0, nil
	if b != nil && b.Len() > 0 && !s.gone.Load() {
		s.feed.push(message{kind: rows, seat: s, batch: b})
	}
}

func (r *reader) sendAll(f *feed) {
	for s := range f.filling {
		r.send(s)
	}
	clear(f.filling)
}

// Truncate implements connector.Sink.
func (r *reader) Truncate(table string) error {
	for s := range r.wanting(table) {
		r.send(s)
		s.feed.push(message{kind: truncate, seat: s})
	}
	return nil
}

// Fail implements connector.Sink.
func (r *reader) Fail(b *change.Batch, fault error) error {
	for _, s := range r.seats[b.Schema.ID] {
		if s.batch == b && !s.gone.Load() {
			r.unseat(s, fault)
		}
	}
	return nil
}

// Commit implements connector.Sink.
func (r *reader) Commit(through change.Position) error { return r.boundary(through, false) }

// Idle implements connector.Sink.
func (r *reader) Idle(through change.Position) error {
	r.asOf = time.Now()
	return r.boundary(through, true)
}

func (r *reader) boundary(through change.Position, idle bool) error {
	r.through = change.Later(r.through, through)
	now, marked := time.Now(), idle
	for _, f := range r.feeds {
		if f.due(now, idle) {
			r.mark(f)
			marked = true
		}
	}
	if marked {
		passed := r.through
		r.passed.Store(&passed)
	}
	return r.atBoundary(idle)
}

// mark ends a target's commit here.
func (r *reader) mark(f *feed) {
	r.sendAll(f)
	f.push(message{kind: mark, position: r.through, asOf: r.asOf})
}

// drain commits all that has been read, and waits for that.
func (r *reader) drain() {
	for _, f := range r.feeds {
		r.mark(f)
	}
	for _, f := range r.feeds {
		f.wait()
	}
}

var errRewind = errors.New("the stream is to start again")

// serve is the main reader's atBoundary. It gives way to whoever wants to pause
// it, and in a run with Once it reads nothing past the head.
func (r *reader) serve(head change.Position) error {
	for {
		var resumed chan struct{}
		if !head.IsZero() && !r.through.Before(head) {
			for _, f := range r.feeds {
				r.mark(f)
			}
			select {
			case resumed = <-r.pauses:
			case <-r.ctx.Done():
				return r.ctx.Err()
			}
		} else {
			select {
			case resumed = <-r.pauses:
			default:
				return nil
			}
		}
		<-resumed
		if r.rewind != nil {
			return errRewind
		} else if r.ctx.Err() != nil {
			return r.ctx.Err()
		}
	}
}
