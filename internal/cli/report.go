package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// total sums a report's tables, and has the greatest lag of those that follow the log.
func total(r engine.Report) (sum engine.TableReport) {
	for _, t := range r.Tables {
		sum.Rows += t.Rows
		sum.Loaded += t.Loaded
		sum.Changes += t.Changes
		if t.State == engine.Streaming || t.State == engine.CatchingUp {
			sum.LagSeconds = max(sum.LagSeconds, t.LagSeconds)
		}
	}
	return sum
}

func stopped(r engine.Report) (n int) {
	for _, t := range r.Tables {
		if t.State == engine.Stopped {
			n++
		}
	}
	return n
}

// states counts the tables in each state.
func states(r engine.Report) string {
	counts := map[engine.State]int64{}
	for _, t := range r.Tables {
		counts[t.State]++
	}
	var parts []string
	for _, state := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, plural(counts[state], "table")+" "+string(state))
	}
	return cmp.Or(strings.Join(parts, ", "), "no tables")
}

// labels returns a function that names a table, with its target if there are several.
func labels(r engine.Report) func(engine.TableReport) string {
	several := slices.ContainsFunc(r.Tables, func(t engine.TableReport) bool { return t.Target != r.Tables[0].Target })
	return func(t engine.TableReport) string {
		if several {
			return harmless(t.Table + " in " + t.Target)
		}
		return harmless(t.Table)
	}
}

// tableGrid lists the tables, with one last column of the caller's.
func tableGrid(r engine.Report, heading string, last func(engine.TableReport) string) string {
	rows, label := [][]string{{"TABLE", "STATE", "ROWS", heading}}, labels(r)
	for _, t := range r.Tables {
		rows = append(rows, []string{label(t), string(t.State), count(t.Rows), last(t)})
	}
	return grid(rows)
}

// tableNotes says what the user should know or do about each table.
func tableNotes(r engine.Report) string {
	var out strings.Builder
	label := labels(r)
	for _, t := range r.Tables {
		if text := cmp.Or(t.Error, t.Note); text != "" {
			fmt.Fprintf(&out, "%s (%s): %s\n", label(t), t.State, withFix(text, t.Fix))
		}
		if t.Mapped > 0 {
			fmt.Fprintf(&out, "%s: the target cannot hold %s, and has the nearest that it can\n", label(t), plural(t.Mapped, "value"))
		}
	}
	return out.String()
}

func retained(log connector.Backlog) string {
	return fmt.Sprintf("The source retains %s of log for this pipeline, held by %s.", size(log.Bytes), harmless(log.Holder))
}
