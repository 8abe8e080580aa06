package connector

import (
	"context"
	"errors"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Target is a system that holds copies. Its methods may be called at the same
// time, but a table is written by one Txn at a time.
type Target interface {
	// Check returns every problem that writing these tables would meet. It changes nothing.
	Check(ctx context.Context, tables []*change.Schema) ([]Finding, error)
	// Interval is the default for the least time between commits.
	Interval() time.Duration
	// Together reports whether a commit is atomic across its tables.
	Together() bool

	// Record returns the pipeline's record, or nil if there is none.
	Record(ctx context.Context) (*Record, error)
	// SaveRecord stores r if its Serial is one more than the stored record's
	// (1 for the first), and otherwise fails with ErrConflict.
	SaveRecord(ctx context.Context, r *Record) error
	// Inspect returns what the target now holds of a table. It fails with a
	// change.StopTable fault if the table exists and is not this pipeline's.
	Inspect(ctx context.Context, table change.Name) (Copy, error)

	// Stage starts storing loaded rows where no reader sees them.
	Stage(ctx context.Context, s *change.Schema) (Stager, error)
	// Discard deletes staged rows that no commit will use.
	Discard(ctx context.Context, table change.Name, staged []Staged) error
	// Begin starts a transaction.
	Begin(ctx context.Context) (Txn, error)
	// Scan emits a table's committed rows, in the schema of its checkpoint.
	Scan(ctx context.Context, table change.Name, emit Emit) error
	Close() error
}

// ErrConflict means that another writer came first, and nothing was stored.
var ErrConflict = errors.New("another writer has committed since")

// Copy is the state of one table in a target.
type Copy struct {
	// Checkpoint is nil if the table has none.
	Checkpoint *Checkpoint
	Rows       int64
	// Mapped counts the values that the target could not hold and stored by a documented mapping.
	Mapped int64
	// Damage says how the rows came to differ from what the checkpoint
	// describes. Only a Replace makes such a table writable again.
	Damage string
}

// Stager stores the rows of one chunk.
type Stager interface {
	// Write neither changes b nor keeps it.
	Write(ctx context.Context, b *change.Batch) error
	// Finish makes the rows durable.
	Finish(ctx context.Context) (Staged, error)
	// Abort releases the stager, and does nothing after Finish.
	Abort()
}

// Staged is a handle to staged rows that any process can use. Only its target reads it.
type Staged string

// Txn is a set of writes that no reader sees before Commit. Its size is not
// bounded by memory. After an error that names one table, the caller abandons
// that table and may go on with the others.
type Txn interface {
	// Replace makes the staged rows, which may be none, the table's whole
	// content. If they hold a key more than once, a later write to that key
	// removes every copy. It fails with a change.Reload fault if they are gone.
	Replace(ctx context.Context, s *change.Schema, staged []Staged) error
	// Write applies changes in order. Their schema equals or extends the
	// table's. It neither changes b nor keeps it. It fails with a change.Reload
	// fault if no old row can fill an Unchanged cell.
	Write(ctx context.Context, b *change.Batch) error
	// Abandon forgets all that this transaction did to a table.
	Abandon(table change.Name)
	// Commit ends the transaction, and returns an error or nil for each step.
	// There is a step for every table that was written. A table's writes and its
	// next checkpoint become durable together, and only if its checkpoint is
	// still the expected one and no later epoch is in the record: otherwise the
	// error is ErrConflict. After a change.Passing error, Inspect tells the outcome.
	Commit(ctx context.Context, steps []Step) []error
	// Rollback ends the transaction, and does nothing after Commit.
	Rollback()
}

// Step moves one table from a checkpoint to the next. Next.Schema equals or
// extends the table's schema, unless the table was replaced.
type Step struct {
	// Expected is the zero Version for a table with no checkpoint.
	Expected Version
	Next     *Checkpoint
}
