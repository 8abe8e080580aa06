// Package engine runs a pipeline: it loads tables, hands over to the log,
// commits, and recovers. It knows the contracts and no system.
package engine

import (
	"log/slog"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// LoadType says which of a table's past and future a pipeline copies.
type LoadType string

// The load types.
const (
	Both        LoadType = "both"
	Initial     LoadType = "initial"
	Incremental LoadType = "incremental"
)

// Rules chooses and shapes tables.
type Rules interface {
	// Selects reports whether the pipeline copies a table.
	Selects(change.Name) bool
	// Shape returns s with the column types that the user asked for. It fails
	// if a rule cannot apply to this table.
	Shape(s *change.Schema) (*change.Schema, error)
}

// Forever is the value of Config.Retries that never gives up.
const Forever = -1

// Config describes a pipeline. The caller opens and closes its source and targets.
type Config struct {
	Name    string
	Source  connector.Source
	Targets []Destination
	Rules   Rules
	Load    LoadType
	// Once ends the run when it has caught up with the source as of its start.
	Once bool
	// MayNarrow allows the rules to select fewer tables than the last run's did.
	MayNarrow bool
	// Retries is how many passing failures in a row are tried again, or Forever.
	Retries int
	// Memory is the bytes that rows on their way to the target may take.
	Memory int64
	// HoldLog is the bytes of log that stopped tables may retain before they let go.
	HoldLog int64
	// Workers is the number of chunks that load at once.
	Workers int
	Log     *slog.Logger
}

// Destination is one of a pipeline's targets.
type Destination struct {
	// Address is safe to print.
	Address string
	Target  connector.Target
	// Interval is the least time between commits.
	Interval time.Duration
}

// State is what a table is doing.
type State string

// The states of a table.
const (
	Pending    State = "pending"     // not loaded yet
	Loading    State = "loading"     // being copied
	CatchingUp State = "catching-up" // loaded, and reading the log on its own
	Streaming  State = "streaming"   // following the log
	Loaded     State = "loaded"      // copied whole, and not following the log
	Paused     State = "paused"      // following the log once the pipeline runs again
	Recovering State = "recovering"  // waiting for its source or target to answer again
	Stopped    State = "stopped"     // waiting for the user
	Dropped    State = "dropped"     // gone from the source; its copy stays
)

// Report is the state of a pipeline.
type Report struct {
	Pipeline string            `json:"pipeline"`
	Log      connector.Backlog `json:"retained_log"`
	Tables   []TableReport     `json:"tables"`
	// Abandoned is set if the last run has gone silent without saying that it stopped.
	Abandoned bool `json:"abandoned,omitempty"`
}

// TableReport is the state of one table in one target.
type TableReport struct {
	Target  string            `json:"target"`
	Table   string            `json:"table"`
	State   State             `json:"state"`
	Capture connector.Capture `json:"capture,omitempty"`
	// Rows is the number in the target. A running pipeline updates it now and then, and when it ends.
	Rows int64 `json:"rows"`
	// Loaded is the rows that the current or last load has copied, out of about Expected.
	Loaded   int64 `json:"loaded"`
	Expected int64 `json:"expected"`
	// Changes is the number that this run has committed.
	Changes int64 `json:"changes"`
	// Mapped counts the values stored by a documented mapping.
	Mapped int64 `json:"mapped"`
	// LagSeconds is how long ago the copy was last known to equal the source.
	LagSeconds float64 `json:"lag_seconds"`
	// Note says why a table is reloaded, Error why it stopped, and Fix what to do about either.
	Note  string `json:"note,omitempty"`
	Error string `json:"error,omitempty"`
	Fix   string `json:"fix,omitempty"`
}
