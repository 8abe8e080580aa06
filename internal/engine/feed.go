package engine

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tailrace/tailrace/internal/change"
)

type messageKind uint8

const (
	join    messageKind = iota // seat
	reshape                    // seat, view
	rows                       // seat, batch
	leave                      // seat, err
	mark                       // position, asOf: a transaction ends here
)

// message is what a reader tells a committer.
type message struct {
	kind     messageKind
	seat     *seat
	view     *view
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
	// seated counts the lanes that the committer has, or is about to.
	seated atomic.Int32
	// evicted is set if the reader has gone on without this feed.
	evicted atomic.Bool
	// commitTook is the duration of the last commit.
	commitTook atomic.Int64
	done       chan struct{}
	// kept is set by the committer before done is closed.
	kept []*lane

	// These are the reader's.
	filling []*seat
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

// messageCost is about the bytes that a message takes without its batch.
const messageCost = 256

func newFeed(r *reader, b *branch) *feed {
	limit := max(r.memory/2/int64(len(r.p.branches)), 4*messageCost)
	f := &feed{reader: r, branch: b, limit: limit, budget: semaphore.NewWeighted(limit), done: make(chan struct{})}
	f.ready.L = &f.mu
	c := &committer{feed: f, p: r.p, writes: map[*seat]*write{}}
	r.p.readers.Go(func() {
		defer close(f.done)
		f.kept = c.run()
	})
	return f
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
	// In a backlog, dear commits are spaced out, so that most of the time goes to rows.
	busyFor := max(f.branch.Interval, 100*time.Millisecond, min(4*time.Duration(f.commitTook.Load()), 10*time.Second))
	return now.Sub(f.committedAt) >= f.branch.Interval && (idle || now.Sub(f.since) >= busyFor)
}

var errTooSlow = fmt.Errorf("the target is not keeping up with the others: %w", errLookAgain)

// push queues a message. It waits for room, unless that would hold up other targets for long.
func (f *feed) push(m message) {
	if f.closed {
		return
	}
	if m.kind != mark {
		f.touch()
	} else if f.markedAt = time.Now(); !f.since.IsZero() {
		f.since, f.committedAt = time.Time{}, f.markedAt
	}
	switch m.kind {
	case rows:
		m.cost = min(f.limit, messageCost+int64(m.batch.Size()))
	case mark:
		m.cost = messageCost
	default: // the number of tables bounds these
	}
	if m.cost > 0 && !f.budget.TryAcquire(m.cost) && !f.reserve(m.cost) {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.queue = append(f.queue, m); m.kind == mark {
		f.marks++
	}
	f.ready.Signal()
}

// reserve waits for room in the queue. It evicts the feed, and fails, if another one starves meanwhile.
func (f *feed) reserve(cost int64) bool {
	for {
		ctx, cancel := context.WithTimeout(context.Background(), slowTarget)
		err := f.budget.Acquire(ctx, cost)
		if cancel(); err == nil {
			return true
		} else if f.reader.starves(f) {
			f.evict()
			return false
		}
	}
}

// idle reports whether the committer has lanes, and nothing to do for them.
func (f *feed) idle() bool {
	if f.closed || f.seated.Load() == 0 || !f.budget.TryAcquire(f.limit) {
		return false
	}
	f.budget.Release(f.limit)
	return true
}

// evict has the committer finish what is queued, and then release its lanes to catch up alone.
func (f *feed) evict() {
	f.branch.log.Warn("the target is not keeping up with the others, and will catch up alone")
	p := f.reader.p
	p.mu.Lock()
	defer p.mu.Unlock()
	for l, s := range f.reader.seatOf {
		if s.feed == f && !s.gone.Swap(true) {
			l.state = CatchingUp
		}
	}
	f.evicted.Store(true)
	f.close()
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

// wait returns when all up to the last mark has been handled, or the feed is evicted.
func (f *feed) wait() {
	if !f.closed && f.reserve(f.limit) {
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
		return nil // it was evicted, and releases its lanes when the target lets it
	}
	f.close()
	<-f.done
	return f.kept
}
