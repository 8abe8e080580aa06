package connector

import (
	"context"
	"errors"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Source is a system whose tables are copied. Its methods may be called at the
// same time, and they reconnect by themselves after a failure.
//
// Rows are delivered in the types of the schema that the engine passes. That is
// a discovered schema in which any column may have become a String, which gets
// the value as the source prints it, and a Numeric or Decimal may have become
// another Decimal. A value that does not fit is a change.BadValue fault.
type Source interface {
	// Discover reads the catalog as it is now, and returns the user tables that want accepts.
	Discover(ctx context.Context, want func(change.Name) bool) ([]Table, error)
	// Check returns every problem that a pipeline over these tables would meet,
	// and advice. With follow unset, the log is not needed. It changes nothing.
	Check(ctx context.Context, tables []Table, follow bool) ([]Finding, error)
	// Unlogged compares two discoveries of a table whose columns differ at most
	// by new ones at the end. It says how rows may have changed between the two
	// with no event in the log, or returns "" if they cannot have.
	Unlogged(ctx context.Context, was, now *change.Schema) (string, error)

	// Recognise fails with a change.StopJob fault if the position belongs to
	// another server, or to a history that this server no longer has.
	Recognise(ctx context.Context, latest change.Position) error
	// Retain makes the log record exactly these tables, setting it up afresh if
	// it is missing or lost. It returns the earliest position that Stream can
	// start from. It may change the tables' stamps.
	Retain(ctx context.Context, tables []Table) (change.Position, error)
	// Head returns a position that covers every transaction committed so far,
	// and that a stream reaches without any further write.
	Head(ctx context.Context) (change.Position, error)
	// Snapshot opens one point in time. With cut set, the tables are retained
	// and the snapshot has a position in the log.
	Snapshot(ctx context.Context, tables []change.Name, cut bool) (Snapshot, error)
	// Stream delivers the transactions after from, in commit order, until ctx
	// ends or sink fails, and returns that error. A slow sink does not break it.
	// It fails, and skips nothing, if from is before the retained log.
	// One stream at a time may have side unset. A side stream runs beside it and
	// leaves the retained log alone.
	Stream(ctx context.Context, from change.Position, side bool, sink Sink) error
	// Acknowledge lets the source discard its log up to pos. It takes effect at
	// the latest when the main stream that is open, or the next one, returns.
	Acknowledge(ctx context.Context, pos change.Position) error
	// Backlog describes the log that is retained for this pipeline. It changes nothing.
	Backlog(ctx context.Context, pos change.Position) (Backlog, error)
	// Remove undoes Retain, and returns the names of what it removed. What a DBA made stays.
	Remove(ctx context.Context) ([]string, error)
	Close() error
}

// ErrNoSideStream is returned by Stream when the source cannot spare a second reader.
var ErrNoSideStream = errors.New("the source cannot spare a second reader of its log")

// Capture is how a table's changes are found.
type Capture string

// The ways of capture.
const (
	ByLog     Capture = "log"
	ByTrigger Capture = "trigger"
	ByReload  Capture = "reload"
)

// Table is a discovered table.
type Table struct {
	*change.Schema
	Capture Capture
	// Why and Fix say why a table is captured ByReload, and what would make it stream.
	Why, Fix string
	// Notices tell of columns that are left out.
	Notices []string
	// Rows is an estimate, or 0.
	Rows int64
	// Fault is set, with the class change.StopTable, if the table cannot be read whole.
	Fault error
}

// Snapshot is the source at one point in time. Its methods may be called at the
// same time. They fail with a change.Reload fault if a table was rewritten or
// altered after that point.
type Snapshot interface {
	// Cut is the position whose transactions, and no others, the snapshot shows.
	Cut() change.Position
	// Tables returns those of the requested tables that exist, as of the snapshot.
	Tables() []Table
	// Split divides a table into one or more chunks that together cover it, sized for that
	// many workers. They also cover it in a later snapshot with an equal schema.
	Split(ctx context.Context, s *change.Schema, workers int) ([]Chunk, error)
	// Copy emits a chunk's rows as Inserts.
	Copy(ctx context.Context, s *change.Schema, chunk Chunk, emit Emit) error
	// Lookup emits, as Inserts, the rows that have the keys of the rows of keys.
	// A key that is given twice may be emitted twice.
	Lookup(ctx context.Context, keys *change.Batch, emit Emit) error
	Close() error
}

// Chunk names a part of a table. Only its source reads it.
type Chunk string

// Emit receives a batch of about BatchBytes, which is reused once it returns.
type Emit func(*change.Batch) error

// BatchBytes is the size at which a batch is passed on.
const BatchBytes = 512 << 10

// Sink receives a stream, from one goroutine. Tables are named by Schema.ID.
type Sink interface {
	// Begin opens a transaction. A source that cannot tell where transactions
	// end calls it for each change, and calls Commit only where one surely does.
	Begin(change.Txn) error
	// Batches returns the batches, one for each copy that wants it, to which the
	// table's next change is appended: one row, or a Before row and its Update.
	// Columns of a batch's schema that the log does not have yet are NULL.
	Batches(table string) ([]*change.Batch, error)
	// Drifted reports that the log's columns do not fit a batch's schema. The
	// caller then asks for the batches again, and calls Fail with a change.Reload
	// fault for each that still does not fit.
	Drifted(table string) error
	// Truncate empties a table.
	Truncate(table string) error
	// Fail gives up on the copy that b feeds. A half-written row does no harm.
	Fail(b *change.Batch, fault error) error
	// Commit closes the transaction. A stream from through starts with the next one.
	Commit(through change.Position) error
	// Idle reports, between transactions, that everything up to through has
	// been delivered and nothing more is ready. It is called as soon as that is
	// so, and then every IdleEvery. through is never before the stream's start.
	Idle(through change.Position) error
}

// IdleEvery is the longest that a quiet stream leaves its sink alone.
const IdleEvery = 50 * time.Millisecond

// Backlog describes a pipeline's retained log.
type Backlog struct {
	// Holder names what retains the log, such as `replication slot x`, or is "" if nothing does.
	Holder string `json:"holder,omitempty"`
	Bytes  int64  `json:"bytes"`
	// Pending is set if the log may hold changes after the given position.
	Pending bool `json:"pending"`
	// Lost is set if the holder is still there, but the log is not.
	Lost bool `json:"lost,omitempty"`
}
