// Package lake keeps tables as Parquet files under a table format's log. It
// appends new rows, finds old ones through a key index, and marks them deleted.
package lake

import (
	"context"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// Format is a table format, such as Delta Lake.
type Format interface {
	// Fields returns how data files name the columns of s. It depends on s
	// alone, and columns added at the end leave the earlier fields as they are.
	Fields(s *change.Schema) []datafile.Field
	// Log returns the log of the table in dir, a key prefix that ends in a
	// slash. The log is empty until its first Refresh.
	Log(dir string) Log
}

// Log is the metadata of one table, used by one goroutine at a time. A log that
// is damaged, or that needs a feature we lack, is a change.StopTable fault.
type Log interface {
	// Refresh reads what was committed since, and reports whether the table
	// differs from what this Log last read or wrote. It is cheap when it does
	// not, and also notices a table that was deleted or put back from a backup.
	Refresh(ctx context.Context) (changed bool, err error)
	// Exists reports whether the table has any commit.
	Exists() bool
	// State returns what our last commit stored, or nil if we made none. If we
	// did and the state is gone, Refresh fails with a change.Reload fault, after
	// which Files and Commit still work.
	State() []byte
	// Files returns the live files, ordered by path.
	Files() []File
	// HasChangeFeed reports whether commits must describe their changes.
	HasChangeFeed() bool
	// Foreign returns how other engines have changed the live files since our
	// last commit, whatever they claim of their commits. It fails with a
	// change.Reload fault if they changed the schema, or if it cannot tell.
	Foreign(ctx context.Context) (removed, added []File, err error)
	// Deleted returns the positions of a file's deleted rows, in a bitmap that
	// the caller owns. f came from Files or Foreign. A missing or damaged
	// vector is a change.Reload fault.
	Deleted(ctx context.Context, f File) (*roaring.Bitmap, error)
	// Commit makes c durable as the version after the last that this Log read
	// or wrote, or fails with connector.ErrConflict if that version is taken.
	// After any other error the outcome is unknown until Refresh.
	Commit(ctx context.Context, c Commit) error
	// Tidy does what upkeep is due: log checkpoints, log clean-up, and deleting
	// files that nothing has needed for the retention time. It spares the paths
	// in keep, makes no commit, and is cheap when nothing is due.
	Tidy(ctx context.Context, keep []string) error
}

// File is a live data file.
type File struct {
	// Path is the file's key below the table's folder.
	Path string
	Size int64
	// Rows counts deleted rows too. It is -1 if another engine did not record it.
	Rows int64
	// Dead counts the deleted rows, and Vector names that set; it is "" for none.
	Dead   int64
	Vector string
}

// Commit is one atomic change to a table.
type Commit struct {
	// Schema is the table's schema from this commit on.
	Schema *change.Schema
	// Add holds durable files written with the Fields of Schema, or of a schema that it extends.
	Add    []datafile.Info
	Remove []File
	// Delete gives, by path, all the deleted rows of live or added files.
	Delete map[string]*roaring.Bitmap
	// ChangeFeed turns the table's change feed on. Changes then holds the files
	// that describe this commit, unless it only adds whole files.
	ChangeFeed bool
	Changes    []datafile.Info
	// Rearranged is set if the table's rows stay the same.
	Rearranged bool
	// State is a JSON value.
	State []byte
}
