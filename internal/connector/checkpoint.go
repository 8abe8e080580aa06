package connector

import (
	"encoding/json"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Format is the version of the stored Checkpoint and Record.
const Format = 1

// Version tells a table's checkpoints apart.
type Version struct {
	// Generation rises with each load.
	Generation int64 `json:"generation"`
	// Commits rises with each commit.
	Commits int64 `json:"commits"`
	// Epoch is that of the run which wrote the checkpoint.
	Epoch int64 `json:"epoch"`
}

// Checkpoint is what a table's copy holds. It is stored in the same commit as the rows.
type Checkpoint struct {
	Format   int    `json:"format"`
	Pipeline string `json:"pipeline"`
	Version
	Schema *change.Schema `json:"schema"`
	// Position is how far the log has been applied. It is zero while the rows
	// are not tied to the log: before a load finishes, or after one with no cut.
	Position change.Position `json:"position,omitzero"`
	// AsOf is when the source last had these rows. It is zero until the first load finishes.
	AsOf time.Time `json:"as_of,omitzero"`
	// Partial is set if the table was never loaded, and holds only rows that changed.
	Partial bool `json:"partial,omitempty"`
	// Text names the columns that are kept as text because the first load met
	// values that their own type cannot hold.
	Text []string `json:"text,omitempty"`
	// Digest sums up the rows of a table that is captured by reloading.
	Digest change.Digest `json:"digest,omitzero"`
	// Mode is the apply mode with its settings, or "" for merge.
	Mode string `json:"mode,omitempty"`
	// ModeState is what the apply mode carries from one commit to the next. Only it reads this.
	ModeState json.RawMessage `json:"mode_state,omitempty"`
	// Load is the load under way.
	Load *Load `json:"load,omitempty"`
}

// Load is the progress of an unfinished load.
type Load struct {
	Schema *change.Schema `json:"schema"`
	// Cut is that of the first snapshot from which a chunk was staged.
	Cut    change.Position `json:"cut"`
	Todo   []Chunk         `json:"todo"`
	Staged []Staged        `json:"staged"`
	Rows   int64           `json:"rows"`
}

// Record is the one pipeline-wide state in a target. It fences old runs, and
// carries idle tables forward so that they need no commits.
type Record struct {
	Format int `json:"format"`
	// Serial rises by one with each save.
	Serial int64 `json:"serial"`
	// Epoch rises by one with each run, and Run tells apart two runs that claim the same one.
	Epoch int64  `json:"epoch"`
	Run   string `json:"run"`
	// Saved is when a run last saved the record.
	Saved time.Time `json:"saved,omitzero"`
	// Position is the furthest that the source may be acknowledged.
	Position change.Position `json:"position,omitzero"`
	Tables   []Entry         `json:"tables"`
}

// Entry is a table's line in the Record.
type Entry struct {
	Name change.Name `json:"name"`
	// Version is the table's checkpoint when the record was saved.
	Version
	// Position and AsOf are how far the table is known to be right at that version.
	Position change.Position `json:"position,omitzero"`
	AsOf     time.Time       `json:"as_of,omitzero"`
	State    string          `json:"state"`
	// Reload says why the table needs a load of a later generation.
	Reload string `json:"reload,omitempty"`
	// Resync is set by the user: the table is to be loaded unless it has reached that generation.
	Resync int64  `json:"resync,omitempty"`
	Error  string `json:"error,omitempty"`
	Fix    string `json:"fix,omitempty"`
}

// Decode reads a stored value that carries a format version, and refuses one from a later release.
func Decode[T any](data []byte) (*T, error) {
	var head struct {
		Format int `json:"format"`
	}
	value := new(T)
	err := json.Unmarshal(data, &head)
	if err == nil && head.Format > Format {
		return nil, change.Faultf(change.StopJob, "the target holds state in format %d, and this release reads up to %d", head.Format, Format).
			WithFix("upgrade Tailrace")
	}
	if err == nil {
		err = json.Unmarshal(data, value)
	}
	if err != nil {
		return nil, change.Faultf(change.StopTable, "stored state is damaged: %w", err)
	}
	return value, nil
}
