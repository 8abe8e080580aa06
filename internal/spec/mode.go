package spec

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/goccy/go-yaml/ast"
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

// ApplyRule holds the settings of Apply that one place gives: the pipeline, a target or a table rule.
type ApplyRule struct {
	Mode       *Mode
	Prefix     *string
	Columns    *Added
	ChangeFeed *bool
	// ModeAt and FeedAt are set where the rule asks for a mode other than merge,
	// and for a change feed, which not every target has. ColumnsAt is set with Columns.
	ModeAt, FeedAt, ColumnsAt Place
}

// Over returns a with the rule's settings.
func (r ApplyRule) Over(a Apply) Apply {
	return Apply{*cmp.Or(r.Mode, &a.Mode), *cmp.Or(r.Prefix, &a.Prefix), *cmp.Or(r.Columns, &a.Columns), *cmp.Or(r.ChangeFeed, &a.ChangeFeed)}
}

// SetMode reads a mode that was written at a place.
func (r *ApplyRule) SetMode(at Place, text string) error {
	word, err := oneOf("mode", text, string(Merge), string(SoftDelete), string(Audit), string(History), string(Append))
	if r.Mode = new(Mode(word)); *r.Mode != Merge {
		r.ModeAt = at
	}
	return err
}

// SharedApplyRules returns the rules that are not one target's own.
func (p *Pipeline) SharedApplyRules() []ApplyRule {
	rules := []ApplyRule{p.Apply}
	for _, t := range p.Tables {
		rules = append(rules, t.Apply)
	}
	return rules
}

func (r *reader) applyRule(o *object) (rule ApplyRule) {
	n := o.get("mode")
	value(r, n, func(text string) (string, error) { return text, rule.SetMode(r.at(n), text) })
	if n := o.get("audit_columns"); n != nil {
		rule.Columns, rule.ColumnsAt = new(r.added(n)), r.at(n)
	}
	rule.Prefix = optional(r, o.get("column_prefix"), parsePrefix)
	n = o.get("change_feed")
	if rule.ChangeFeed = optional(r, n, parseBool); n != nil && *rule.ChangeFeed {
		rule.FeedAt = r.at(n)
	}
	return rule
}

func (r *reader) added(n ast.Node) (all Added) {
	if _, null := r.resolve(n).(*ast.NullNode); null {
		r.written(n) // which reports it
	}
	for _, item := range r.list(n, "old") {
		all |= value(r, item, func(text string) (Added, error) {
			name, err := oneOf("added column", strings.TrimPrefix(text, DefaultApply().Prefix), addedNames...)
			return 1 << max(0, slices.Index(addedNames, name)), err
		})
	}
	return all
}

var validPrefix = regexp.MustCompile(`^[A-Za-z_]\w{0,29}$`)

func parsePrefix(text string) (string, error) {
	if !validPrefix.MatchString(text) {
		return "", wrong("not a valid prefix").WithFix("use up to 30 letters, digits and '_', and do not start with a digit")
	}
	return text, nil
}

// idleColumns refuses audit_columns in a pipeline where they can have no effect.
func (p *Pipeline) idleColumns() error {
	rules := p.SharedApplyRules()
	for _, t := range p.Targets {
		rules = append(rules, t.Apply)
	}
	var at Place
	for _, rule := range rules {
		if at = cmp.Or(at, rule.ColumnsAt); rule.Mode != nil && (*rule.Mode == Audit || *rule.Mode == SoftDelete) {
			return nil
		}
	}
	if at == "" {
		return nil
	}
	return at.Wrap(wrong("audit_columns is for the modes audit and soft-delete, which no table has").WithFix("set one of them, or remove the key"))
}
