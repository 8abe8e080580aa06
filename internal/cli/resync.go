package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/engine"
	"github.com/tailrace/tailrace/internal/spec"
)

func (a *app) resyncCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "resync PIPELINE", Short: "Have tables loaded again, by the run under way or the next one"}
	tables := cmd.Flags().StringArray("table", nil, "a `PATTERN` of tables, such as public.orders; may be repeated")
	all := cmd.Flags().Bool("all", false, "every table of the pipeline")
	return a.pipelineCommand(cmd, func(ctx context.Context, d *definition) error {
		if *all == (len(*tables) > 0) {
			return usage("resync needs either --table or --all").WithFix("name a table, as in --table public.orders")
		}
		var patterns []spec.Pattern
		for _, text := range *tables {
			pattern, err := spec.ParsePattern(text)
			if err != nil {
				return usage("--table: %w", err)
			}
			patterns = append(patterns, pattern)
		}
		return a.opened(func(ctx context.Context, p *pipeline) error { return a.resync(ctx, p, patterns) })(ctx, d)
	})
}

// resync takes no patterns to mean every table.
func (a *app) resync(ctx context.Context, p *pipeline, patterns []spec.Pattern) error {
	names, err := engine.Resync(ctx, p.config, func(n change.Name) bool {
		return patterns == nil || slices.ContainsFunc(patterns, func(p spec.Pattern) bool { return p.Matches(n) })
	})
	if err != nil {
		return fmt.Errorf("asking for the resync: %w", err)
	}
	tables := []string{}
	var text strings.Builder
	for _, name := range names {
		tables = append(tables, name.String())
		fmt.Fprintf(&text, "%s will be loaded again.\n", harmless(name.String()))
	}
	if len(names) > 0 {
		text.WriteString("A run under way starts on that within seconds. Otherwise the next run does.\n")
	} else if patterns == nil {
		return usage("%s has not run yet, so it has no table to resync", p.Name).WithFix("check the URLs and --name, or start it with `tailrace run`")
	}
	for _, pattern := range patterns {
		if !slices.ContainsFunc(names, pattern.Matches) {
			err = usage("%s has no table that matches %q", p.Name, pattern).WithFix("`tailrace status` lists its tables")
		}
	}
	return cmp.Or(a.result(struct {
		Pipeline string    `json:"pipeline"`
		Tables   []string  `json:"tables"`
		Errors   []problem `json:"errors,omitempty"`
	}{p.Name, tables, problems(err)}, text.String()), err)
}
