// Package shape applies a pipeline's rules to tables: which are copied, with
// what column types, and in what mode.
package shape

import (
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// Rules are a pipeline's table and type rules. They are safe for concurrent use.
type Rules struct {
	tables []spec.TableRule
	types  []spec.TypeRule
	apply  spec.ApplyRule
	// exact and wild index the table rules, so that a file with a rule for each
	// of many tables costs one look-up a table.
	exact map[change.Name][]int
	wild  []int
	// all is set if no rule selects, and so every table starts out selected.
	all bool
}

// New returns the rules of a pipeline.
func New(p *spec.Pipeline) *Rules {
	r := &Rules{tables: p.Tables, types: p.Types, apply: p.Apply, exact: map[change.Name][]int{}, all: true}
	for i, rule := range p.Tables {
		if name, ok := rule.Match.Exact(); ok {
			r.exact[name] = append(r.exact[name], i)
		} else {
			r.wild = append(r.wild, i)
		}
		r.all = r.all && excludes(rule)
	}
	return r
}

func excludes(rule spec.TableRule) bool { return rule.Exclude != nil && *rule.Exclude }

// matching returns the positions of the rules that match a table, in order.
func (r *Rules) matching(name change.Name) []int {
	found := slices.Concat(r.exact[name], r.exact[change.Name{Table: name.Table}])
	for _, i := range r.wild {
		if r.tables[i].Match.Matches(name) {
			found = append(found, i)
		}
	}
	slices.Sort(found)
	return found
}

// Selects reports whether the pipeline copies a table. A rule that only shapes
// tables does not bring back one that an earlier rule excluded.
func (r *Rules) Selects(name change.Name) bool {
	matching := r.matching(name)
	for _, i := range slices.Backward(matching) {
		if exclude := r.tables[i].Exclude; exclude != nil {
			return !*exclude
		}
	}
	return r.all || len(matching) > 0
}

// Apply returns how a table is written in a target. A table rule outranks the
// target's own settings, and those the pipeline's.
func (r *Rules) Apply(target spec.Target, name change.Name) spec.Apply {
	a := target.Apply.Over(r.apply.Over(spec.DefaultApply()))
	for _, i := range r.matching(name) {
		a = r.tables[i].Apply.Over(a)
	}
	return a
}

// Shape returns s with the column types that the rules ask for, or s itself if
// they ask for no change. A column's own rule outranks the type rules.
func (r *Rules) Shape(s *change.Schema) (*change.Schema, error) {
	own := map[string]spec.ColumnRule{}
	for _, i := range r.matching(s.Name) {
		for _, rule := range r.tables[i].Columns {
			own[rule.Name] = rule
		}
	}
	shaped := *s
	shaped.Columns = slices.Clone(s.Columns)
	for i, c := range s.Columns {
		for _, rule := range r.types {
			if rule.From == c.Type.Kind {
				shaped.Columns[i].Type = rule.To
			}
		}
		if rule, ok := own[c.Name]; ok {
			if !spec.CanBecome(c.Type.Kind, rule.Type) {
				return nil, change.Faultf(change.StopTable, "%s: column %q of %s is %s, which cannot become %s", rule.At, c.Name, s.Name, c.Type, rule.Type).
					WithFix("remove the rule, or use the type string; only numeric and decimal columns can become a decimal")
			}
			shaped.Columns[i].Type = rule.Type
		}
	}
	if shaped.SameShape(s) {
		return s, nil
	}
	return &shaped, nil
}
