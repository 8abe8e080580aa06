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

	// memory is the bytes that its batches and feeds may take.
	memory int64

	// seats is by table ID. A lane's last seat, in seatOf, may be gone.
	seats   map[string][]*seat
	seatOf  map[*lane]*seat
	feeds   []*feed
	batches []*change.Batch
	// buffered is the size of the seats' batches.
	buffered int

	// txn is the open transaction. Everything up to through has been read, and the source had that at asOf.
	txn     change.Txn
	through change.Position
	asOf    time.Time
	// Up to replay the reader goes over old ground for lanes that have no other way
	// to catch up, and so waits for every target.
	replay change.Position
	// head is where the main reader of a run with Once stops.
	head change.Position
	// rewind holds lanes for which the stream is to start again, further back.
	rewind []*lane
}

// seat is a lane's place in a reader. The committer may release the lane at
// any time, so the reader works from what is copied here.
type seat struct {
	lane *lane
	feed *feed
	// from is how far the lane was when it was seated.
	from   change.Position
	schema *change.Schema
	seen   time.Time
	text   []string

	batch *change.Batch
	size  int
	// next is the origin that a further row of the last batch's last transaction would have.
	next change.Origin
	// filling is set while the feed lists the seat, and busy if its last batch was large.
	filling, busy bool
	// gone is set, by either side, once the seat wants no more changes.
	gone atomic.Bool
}

// batchPool holds large batches. If quiet tables took them too, each would tie one up.
var batchPool = sync.Pool{New: func() any { return new(change.Batch) }}

func isLarge(b *change.Batch) bool { return b.Size() >= connector.BatchBytes/8 }

func (p *Pipeline) newReader(ctx context.Context, from change.Position, memory int64) *reader {
	r := &reader{
		p: p, through: from, memory: memory, done: make(chan struct{}), pauses: make(chan chan struct{}),
		seats: map[string][]*seat{}, seatOf: map[*lane]*seat{},
	}
	r.ctx, r.cancel = context.WithCancel(ctx)
	return r
}

// seat adds a lane that is not behind the reader.
func (r *reader) seat(l *lane) {
	r.feeds = slices.DeleteFunc(r.feeds, func(f *feed) bool { return f.closed })
	i := slices.IndexFunc(r.feeds, func(f *feed) bool { return f.branch == l.branch })
	if i < 0 {
		i, r.feeds = len(r.feeds), append(r.feeds, newFeed(r, l.branch))
	}
	if !r.head.IsZero() && r.head.Before(l.position) {
		// The run ends with all its tables at one point in time.
		r.p.mu.Lock()
		r.head, r.p.head = l.position, change.Later(r.p.head, l.position)
		r.p.mu.Unlock()
	}
	s := &seat{lane: l, feed: r.feeds[i], from: l.position, schema: l.schema, seen: l.seen, text: l.text}
	r.seats[s.schema.ID], r.seatOf[l] = append(present(r.seats[s.schema.ID]), s), s
	s.feed.seated.Add(1)
	untied := l.copy.Checkpoint == nil || l.copy.Checkpoint.Position.IsZero()
	if s.feed.push(message{kind: join, seat: s}); untied {
		// Until a checkpoint ties a schema to the log, a change that leaves no event could go unnoticed.
		r.mark(s.feed)
	}
}

// present returns a copy of seats without those that are gone.
func present(seats []*seat) []*seat {
	return slices.DeleteFunc(slices.Clone(seats), func(s *seat) bool { return s.gone.Load() })
}

// empty reports whether every lane has left.
func (r *reader) empty() bool {
	return !slices.ContainsFunc(r.feeds, func(f *feed) bool { return !f.closed && f.seated.Load() > 0 })
}

// starves reports whether waiting for a feed leaves another with nothing to do.
func (r *reader) starves(f *feed) bool {
	return !r.through.Before(r.replay) && slices.ContainsFunc(r.feeds, func(o *feed) bool { return o != f && o.idle() })
}

// unseat has the committer drop what it holds of a lane, and release it.
func (r *reader) unseat(s *seat, err error) {
	s.gone.Store(true)
	s.feed.push(message{kind: leave, seat: s, err: err})
}

// end stops the committers, and returns the lanes that are still seated.
func (r *reader) end() (lanes []*lane) {
	r.cancel()
	for _, f := range r.feeds {
		lanes = append(lanes, f.finish()...)
	}
	return lanes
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
func (r *reader) Begin(txn change.Txn) error {
	r.txn, r.asOf = txn, txn.Time
	return nil
}

// wanting returns the seats that want the open transaction's changes to a table.
func (r *reader) wanting(table string) iter.Seq[*seat] {
	return func(yield func(*seat) bool) {
		seats, gone := r.seats[table], false
		for _, s := range seats {
			if s.gone.Load() {
				gone = true
			} else if s.from.Before(r.txn.At) && !yield(s) {
				return
			}
		}
		if gone {
			r.seats[table] = present(seats)
		}
	}
}

// Batches implements connector.Sink.
func (r *reader) Batches(table string) ([]*change.Batch, error) {
	if int64(r.buffered) > r.memory/4 {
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
			s.open()
		}
		s.enter(r.txn)
		r.batches = append(r.batches, s.batch)
	}
	return r.batches, nil
}

// open starts a batch.
func (s *seat) open() {
	if s.busy {
		s.batch = batchPool.Get().(*change.Batch)
		s.batch.Reshape(s.schema)
	} else {
		s.batch = change.NewBatch(s.schema)
	}
	if s.feed.touch(); !s.filling {
		s.filling, s.feed.filling = true, append(s.feed.filling, s)
	}
}

// enter notes the transaction that the batch's next row comes from.
func (s *seat) enter(txn change.Txn) {
	b := s.batch
	if n := len(b.Origins); n == 0 && s.next.At == txn.At {
		b.Origins = append(b.Origins, s.next)
	} else if n == 0 || b.Origins[n-1].At != txn.At {
		b.Origins = append(b.Origins, change.Origin{Row: b.Len(), Txn: txn})
	}
}

// send passes a seat's batch on.
func (r *reader) send(s *seat) {
	b := s.batch
	r.buffered, s.size, s.batch = r.buffered-s.size, 0, nil
	if b != nil && b.Len() > 0 && !s.gone.Load() {
		s.busy, s.next = isLarge(b), b.Origins[len(b.Origins)-1].From(b.Len(), 0)
		s.feed.push(message{kind: rows, seat: s, batch: b})
	}
}

func (r *reader) sendAll(f *feed) {
	for _, s := range f.filling {
		r.send(s)
		s.filling = false
	}
	f.filling = f.filling[:0]
}

// Truncate implements connector.Sink.
func (r *reader) Truncate(table string) error {
	for s := range r.wanting(table) {
		r.send(s)
		s.open()
		s.enter(r.txn)
		for c := range s.batch.Columns {
			s.batch.Columns[c].AppendEmpty(change.Null)
		}
		s.batch.Ops = append(s.batch.Ops, change.Truncate)
		r.send(s)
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
	now := time.Now()
	for _, f := range r.feeds {
		if f.due(now, idle) {
			r.mark(f)
		}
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

func (r *reader) atHead() bool { return !r.head.IsZero() && !r.through.Before(r.head) }

var errRewind = errors.New("the stream is to start again")

// serve is the main reader's atBoundary. It gives way to whoever wants to pause
// it, and in a run with Once it reads nothing past the head.
func (r *reader) serve() error {
	for {
		var resumed chan struct{}
		if r.atHead() {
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
