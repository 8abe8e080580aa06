package connector

import (
	"context"

	"github.com/tailrace/tailrace/internal/change"
)

// Finder is a Txn that can read its tables, as they are with its own writes.
// Every target that holds tables has it; the apply modes are built on it.
type Finder interface {
	// Find emits, in any order and as Inserts of the schema of keys, the rows that
	// have the keys of the rows of keys, which are all different. In a Versioned
	// table the version is ignored, and the row with the greatest is emitted. It
	// is meant for many keys at a time. emit may write to the table, as long as
	// it touches no key that is still to be emitted.
	Find(ctx context.Context, keys *change.Batch, emit Emit) error
	// Scan emits all rows of the table, in the columns of s. emit may not write to it.
	Scan(ctx context.Context, s *change.Schema, emit Emit) error
}

// Journal is a Target in which some tables record changes, and not only the
// current rows. In such a table, Replace records how the staged rows differ
// from the current ones, and erases nothing.
type Journal interface {
	// Mirrors reports whether a table is a plain one after all. The loads of the others are never resumed.
	Mirrors(table change.Name) bool
	// KeepsPast reports whether a table holds what a reload cannot bring back.
	// It stops where a mirror would reload, until the user resyncs it, and it
	// holds on to the log while stopped.
	KeepsPast(table change.Name) bool
}

// Forgetful is a Target that has no old rows to fill Unchanged cells from. The
// engine reads those from the source, and leaves a cell Unchanged only if its
// row is no longer there.
type Forgetful interface {
	Forgetful()
}

// Mapper is a Target that stores some values as others (see Copy.Mapped).
// Whoever compares a source's rows with stored ones maps them first.
type Mapper interface {
	// AsStored returns b, or a copy with the cells that reading it back would give.
	AsStored(b *change.Batch) (*change.Batch, error)
}

// Chooser is a Target that wants some columns in other types than their natural
// ones, so that every value survives. It may choose what Source allows.
type Chooser interface {
	ChooseTypes(s *change.Schema) *change.Schema
}

// Awaiter is a Source that can wait for logged transactions to show in its
// tables, which is far cheaper than a snapshot with a cut.
type Awaiter interface {
	AwaitVisible(ctx context.Context, origins []change.Origin) error
}
