package spec

import (
	"fmt"
	"strings"
)

// Mode is what a target's table keeps of the changes.
type Mode string

// The apply modes.
const (
	Merge      Mode = "merge"
	SoftDelete Mode = "soft-delete"
	Audit      Mode = "audit"
	History    Mode = "history"
	Append     Mode = "append"
)

// KeepsPast reports whether the mode holds changes that a reload cannot bring back.
func (m Mode) KeepsPast() bool { return m == Audit || m == History || m == Append }

// Added is a set of the columns that a mode adds.
type Added uint8

// The added columns. Old stands for one beside each of the source's.
const (
	Op Added = 1 << iota
	Time
	Seq
	Tx
	User
	ValidFrom
	ValidTo
	Old
)

var addedNames = []string{"op", "time", "seq", "tx", "user", "valid_from", "valid_to", "old"}

// String gives the columns' names without their prefix.
func (a Added) String() string {
	var names []string
	for i, name := range addedNames {
		if a&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, ",")
}

// Apply is how one table is written in one target.
type Apply struct {
	Mode   Mode   `json:"mode"`
	Prefix string `json:"prefix"`
	// Columns are those that the user asks for. Added tells which the table gets.
	Columns    Added `json:"columns"`
	ChangeFeed bool  `json:"-"`
}

// DefaultApply returns the settings of a table that has none.
func DefaultApply() Apply { return Apply{Mode: Merge, Prefix: "_tr_", Columns: ^Old} }

// Added returns the columns that the mode is built on, and those of its others that are asked for.
func (a Apply) Added() Added {
	switch a.Mode {
	case SoftDelete:
		return Op | a.Columns&Time
	case Audit:
		return Op | Seq | a.Columns&(Time|Tx|User|Old)
	case History:
		return ValidFrom | ValidTo
	default:
		return 0
	}
}

// String is the same for two settings exactly when they give the same table.
func (a Apply) String() string {
	if a.Added() == 0 {
		return string(a.Mode)
	}
	return fmt.Sprintf("%s with %s{%s}", a.Mode, a.Prefix, a.Added())
}
