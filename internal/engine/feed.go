package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tailrace/tailrace/internal/change"
)

type messageKind uint8

const (
	join     messageKind = iota // seat, schema
	reshape                     // seat, schema
	rows                        // seat, batch
	truncate                    // seat
	leave                       // seat, err
	mark                        // position, asOf: a transaction ends here
)

// message is what a reader tells a committer.
type message struct {
	kind     messageKind
	seat     *seat
	schema   *change.Schema
	batch    *change.Batch
	err      error
	position change.Position
	asOf     time.Time
	cost     int64
}

// feed is the queue, bounded in bytes, from a reader to one target's committer.
type feed struct {
	reader *reader
	branch *branch
	limit  int64
	budget *semaphore.Weighted
	abort  context.CancelCauseFunc
	done   chan struct{}
	// kept is set by the committer before done is closed.
	kept []*lane

	// These are the reader's.
	filling map[*seat]struct{}
	// since is when the first change after the last mark came, if any has.
	since time.Time
	// markedAt is the time of the last mark, and committedAt of the last with changes.
	markedAt, committedAt time.Time

	mu     sync.Mutex
	ready  sync.Cond
	queue  []message
	marks  int
	closed bool
}

func newFeed(r *reader, b *branch) *feed {
	limit := r.p.cfg.Memory / 2 / int64(len(r.p.branches))
	f := &feed{reader: r, branch: b, limit: limit, budget: semaphore.NewWeighted(limit), done: make(chan struct{}), filling: map[*seat]struct{}{}}
	f.ready.L = &f.mu
	c := &committer{feed: f, p: r.p, writes: map[*seat]*write{}}
	c.ctx, f.abort = context.WithCancelCause(r.p.lasting)
	r.p.readers.Go(func() {
		defer close(f.done)
		defer f.abort(nil)
		f.kept = c.run()
	})
	return f
}

// open notes that a seat has started a batch.
func (f *feed) open(s *seat) {
	f.filling[s] = struct{}{}
	f.touch()
}

func (f *feed) touch() {
	if f.since.IsZero() {
		f.since = time.Now()
	}
}

// due reports whether a commit should end at this boundary. It waits for the
// source to run dry, or for a while, so that a burst makes one commit.
func (f *feed) due(now time.Time, idle bool) bool {
	if f.since.IsZero() {
		return now.Sub(f.markedAt) >= time.Second // a mark with no changes only moves positions
	}
	return now.Sub(f.committedAt) >= f.branch.Interval && (idle || now.Sub(f.since) >= max(f.branch.Interval, 100*time.Millisecond))
}

var errTooSlow = errors.New("the target is not keeping up with the others, and will catch up alone")

// push queues a message. It waits for room, unless that would hold up other targets for long.
func (f *feed) push(m message) {
	if m.kind != mark {
		f.touch()
	} else if f.markedAt = time.Now(); !f.since.IsZero() {
		f.since, f.committedAt = time.Time{}, f.markedAt
	}
	if m.cost = 256; m.batch != nil {
		m.cost = min(f.limit, m.cost+int64(m.batch.Size()))
	}
	if f.closed {
		if m.seat != nil {
			m.seat.gone.Store(true)
		}
		return
	}
	if !f.budget.TryAcquire(m.cost) && !f.waitForRoom(m.cost) {
		m.cost = 0
		f.abort(errTooSlow)
		defer f.close()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.queue = append(f.queue, m); m.kind == mark {
		f.marks++
	}
	f.ready.Signal()
}

func (f *feed) waitForRoom(cost int64) bool {
	ctx := context.Background()
	if len(f.reader.feeds) > 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, slowTarget)
		defer cancel()
	}
	return f.budget.Acquire(ctx, cost) == nil
}

// pop returns the next message, and whether a later mark is queued already.
func (f *feed) pop() (m message, laterMark, ok bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for len(f.queue) == 0 {
		if f.closed {
			return m, false, false
		}
		f.ready.Wait()
	}
	m, f.queue[0] = f.queue[0], message{}
	if f.queue = f.queue[1:]; m.kind == mark {
		f.marks--
	}
	return m, f.marks > 0, true
}

// wait returns when every message has been handled.
func (f *feed) wait() {
	if !f.closed {
		_ = f.budget.Acquire(context.Background(), f.limit)
		f.budget.Release(f.limit)
	}
}

func (f *feed) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.ready.Signal()
}

// finish lets the committer end, and returns the lanes that it has not released.
func (f *feed) finish() []*lane {
	if f.closed {
		return nil // it was aborted, and releases its lanes when the target lets it
	}
	f.close()
	<-f.done
	return f.kept
}
