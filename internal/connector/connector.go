// Package connector holds the contracts between the engine and the systems
// that it reads and writes. The packages sourcetest and targettest check them.
package connector

import (
	"context"
	"log/slog"

	"github.com/tailrace/tailrace/internal/change"
)

// Config is what a connector is opened with.
type Config struct {
	// URL is as the user gave it, less the query parameters named in Kind.Settings.
	URL string
	// Settings holds those parameters, and the settings beside url in a pipeline file.
	Settings map[string]string
	// Pipeline is the pipeline's name: letters, digits, '_' and '-', at most 48.
	Pipeline string
	// Database is the name of the source's database or file, for a target that labels its records.
	Database string
	// ChangeFeed reports whether the user wants a table's change feed. It may be nil.
	ChangeFeed func(change.Name) bool
	// Cache is a folder for files that may vanish at any time.
	Cache string
	// Memory is the bytes that the connector may hold in buffers.
	Memory int64
	Log    *slog.Logger
}

// Kind describes one system. Opening a connector changes nothing in that system.
type Kind struct {
	Name    string
	Schemes []string
	// Settings names the connector's own settings.
	Settings []string
	// HasChangeFeed is set if its targets honour Config.ChangeFeed.
	HasChangeFeed bool
	// Abilities and TestedOn are shown by `tailrace connectors`.
	Abilities string
	TestedOn  string
	// Address returns the URL in a canonical form with no credentials or
	// options. It names the pipeline and is safe to print.
	Address func(url string) (string, error)
	// OpenSource or OpenTarget is nil where the system cannot be one.
	OpenSource func(context.Context, Config) (Source, error)
	OpenTarget func(context.Context, Config) (Target, error)
}

// Finding is one result of checking a set-up.
type Finding struct {
	// Blocking is set if the pipeline or one of its tables cannot run until this is fixed.
	Blocking bool   `json:"blocking"`
	Text     string `json:"text"`
	Fix      string `json:"fix,omitempty"`
}
