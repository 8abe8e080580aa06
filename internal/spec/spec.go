// Package spec reads a pipeline's definition. Its errors name a place and what
// belongs there. They never quote a value, since any value may be a secret.
package spec

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Pipeline is what a file or a command line asks for.
type Pipeline struct {
	// Name is "" if none was given.
	Name    string
	Source  Endpoint
	Targets []Target
	// Load is "both", "initial" or "incremental".
	Load string
	// Retry is a count or Forever, or nil if none was given.
	Retry *int
	// HoldLog is the bytes of log that stopped tables may retain.
	HoldLog int64
	Tables  []TableRule
	Types   []TypeRule
	// Apply is outranked by a target's, and that by the table rules'.
	Apply ApplyRule
}

// Forever is the Retry that never gives up.
const Forever = -1

// New returns a pipeline with every default set.
func New() *Pipeline { return &Pipeline{Load: "both", HoldLog: 1 << 30} }

// Role is the end of a pipeline at which a system stands.
type Role string

// The roles.
const (
	AsSource Role = "source"
	AsTarget Role = "target"
)

// Systems returns the names of the settings that a URL's connector takes, or
// says why the URL cannot have that role.
type Systems func(url string, role Role) ([]string, error)

// Endpoint is a source or a target.
type Endpoint struct {
	At Place
	// URL has an absolute path, if it names a file, and none of the connector's settings.
	URL      string
	Settings map[string]string
	// settingAt holds the places of the settings that stand beside the URL.
	settingAt map[string]Place
}

// Blame places an error from the endpoint's connector. If it quotes a setting's
// value, it gets that setting's place and loses the value.
func (e Endpoint) Blame(err error) error {
	for _, key := range slices.Sorted(maps.Keys(e.Settings)) {
		before, after, quoted := strings.Cut(err.Error(), strconv.Quote(e.Settings[key]))
		if quoted && strings.Contains(before+after, key) {
			hidden := change.Faultf(change.ClassOf(err), "%sthat value%s", before, after).WithFix("%s", change.FixOf(err))
			return cmp.Or(e.settingAt[key], e.At).Wrap(hidden)
		}
	}
	return e.At.Wrap(err)
}

// Target is an endpoint that receives copies.
type Target struct {
	Endpoint
	// Interval is the least time between commits, or nil for the connector's default.
	Interval *time.Duration
	Apply    ApplyRule
}

// TableRule holds settings for the tables that it matches. A nil setting is
// left as earlier rules made it.
type TableRule struct {
	At    Place
	Match Pattern
	// Exclude is false, and not nil, in a rule that has nothing but its match.
	Exclude *bool
	Columns []ColumnRule
	Apply   ApplyRule
}

// ColumnRule holds settings for one column.
type ColumnRule struct {
	At   Place
	Name string
	Type change.Type
}

// TypeRule changes the type of every column of one kind.
type TypeRule struct {
	From change.Kind
	To   change.Type
}

// Place is where something was written: a file and line, or a flag.
type Place string

// Wrap names the place in an error, and keeps its class and fix.
func (p Place) Wrap(err error) error {
	return change.Faultf(change.ClassOf(err), "%s: %w", p, err).WithFix("%s", change.FixOf(err))
}

func wrong(format string, args ...any) *change.Fault {
	return change.Faultf(change.Usage, format, args...)
}
