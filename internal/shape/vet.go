package shape

import (
	"maps"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// Miss is a rule that names something which the source does not have.
type Miss struct {
	*change.Fault
	// Match is set if the rule matches no table, and nil if it names no column.
	Match *spec.Pattern
}

// maxSuggestions bounds the searches for a near spelling, which each read every name.
const maxSuggestions = 50

// Misses compares the rules with the names of all the source's tables and the
// schemas of the selected ones.
func (r *Rules) Misses(all []change.Name, selected []*change.Schema) []Miss {
	matched := make([]bool, len(r.tables))
	for _, name := range all {
		for _, i := range r.matching(name) {
			matched[i] = true
		}
	}
	schemas := make([][]*change.Schema, len(r.tables))
	for _, s := range selected {
		for _, i := range r.matching(s.Name) {
			schemas[i] = append(schemas[i], s)
		}
	}
	var misses []Miss
	for i, rule := range r.tables {
		if matched[i] {
			misses = append(misses, missingColumns(rule, schemas[i])...)
			continue
		}
		fault := change.Faultf(change.Usage, "%s: no table matches %q", rule.At, rule.Match).
			WithFix("correct or remove the pattern; `tailrace init SOURCE TARGET` lists the tables")
		if len(misses) < maxSuggestions {
			if near := nearestTable(rule.Match, all); near >= 0 {
				fault = fault.WithFix("did you mean %q?", spec.PatternFor(all[near]))
			}
		}
		misses = append(misses, Miss{fault, &rule.Match})
	}
	return misses
}

// nearestTable goes by the table's own name, since a shared schema makes any two look alike.
func nearestTable(match spec.Pattern, all []change.Name) int {
	want, exact := match.Exact()
	if !exact {
		return -1
	}
	inSchema, anywhere := make([]string, len(all)), make([]string, len(all))
	for i, name := range all {
		if anywhere[i] = name.Table; name.Schema == want.Schema {
			inSchema[i] = name.Table
		}
	}
	if near := spec.Nearest(want.Table, inSchema); near >= 0 && inSchema[near] != "" {
		return near
	}
	return spec.Nearest(want.Table, anywhere)
}

func missingColumns(rule spec.TableRule, schemas []*change.Schema) []Miss {
	if len(rule.Columns) == 0 || len(schemas) == 0 {
		return nil
	}
	have := map[string]bool{}
	for _, s := range schemas {
		for _, c := range s.Columns {
			have[c.Name] = true
		}
	}
	var misses []Miss
	for _, c := range rule.Columns {
		if !have[c.Name] && len(misses) < maxSuggestions {
			misses = append(misses, Miss{Fault: change.Faultf(change.Usage, "%s: no table that matches %q has a column %q", c.At, rule.Match, c.Name).
				WithFix("%s", spec.Suggest(c.Name, slices.Sorted(maps.Keys(have))))})
		}
	}
	return misses
}
