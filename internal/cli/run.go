package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/engine"
	"github.com/tailrace/tailrace/internal/spec"
)

func (a *app) runCommand() *cobra.Command {
	var once, mayChange bool
	cmd := &cobra.Command{
		Use:     "run PIPELINE",
		Short:   "Load the tables, then follow their changes until stopped",
		Example: "  tailrace run postgres://app@db/shop delta:./lake\n  tailrace run shop.yaml --once",
	}
	cmd.Flags().BoolVar(&once, "once", false, "catch up with the source as of now, then exit")
	cmd.Flags().BoolVar(&mayChange, "change", false, "let tables change their mode, and flags select fewer tables than the last run did")
	return a.pipelineCommand(cmd, a.opened(func(ctx context.Context, p *pipeline) error {
		s, err := a.run(ctx, p, once, mayChange)
		if printErr := a.result(s, s.text()); err == nil {
			err = printErr
		}
		if err == nil && ctx.Err() == nil && stopped(s.Report) > 0 {
			return errReported
		}
		return err
	}))
}

// summary is how a run ended.
type summary struct {
	engine.Report
	Seconds float64 `json:"seconds"`
	// Remove is the command that frees the retained log.
	Remove string    `json:"remove_command,omitempty"`
	Errors []problem `json:"errors,omitempty"`
	// unsure is set if the source could not be asked what it retains.
	unsure bool
	// caughtUp is set if a run with --once went to its end, and superseded if another took over.
	caughtUp, superseded bool
}

// run runs a pipeline and shows its progress.
func (a *app) run(ctx context.Context, p *pipeline, once, mayChange bool) (summary, error) {
	p.config.Once, p.config.MayNarrow, p.config.Retries = once, mayChange || p.file != "", retries(p.Retry, once || p.config.Load == engine.Initial)
	start, s := time.Now(), summary{Report: engine.Report{Pipeline: p.Name, Tables: []engine.TableReport{}}}
	err := p.admit(ctx)
	if err == nil {
		a.log.Info(fmt.Sprintf("pipeline %s: %s -> %s", p.Name, p.addresses[0], strings.Join(p.addresses[1:], ", ")))
		running := engine.New(p.config)
		stop := a.console.watch(running.Report)
		err = running.Run(ctx)
		stop()
		s.Report = running.Report()
	} else if ctx.Err() != nil {
		err = nil
	}
	s.Seconds, s.Errors = time.Since(start).Seconds(), problems(err)
	s.caughtUp, s.superseded = once && err == nil && ctx.Err() == nil, engine.Superseded(err)
	if s.superseded {
		return s, err // the log is no longer this run's concern
	}
	if s.Log.Holder == "" {
		// A run that ended early has not looked, and an earlier one may have left a slot.
		ask, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		backlog, err := p.config.Source.Backlog(ask, change.Position{})
		s.Log, s.unsure = backlog, err != nil
	}
	if s.Log.Holder != "" || s.unsure {
		s.Remove = p.command("remove")
	}
	return s, err
}

func retries(asked *int, once bool) int {
	switch {
	case asked != nil && *asked != spec.Forever:
		return *asked
	case asked == nil && once:
		return 3
	default:
		return engine.Forever
	}
}

// maxSummaryRows is the most tables that a summary lists. Those with problems are always named.
const maxSummaryRows = 40

func (s summary) text() string {
	if s.superseded {
		return fmt.Sprintf("%s: this run applied %s in %s.\n", s.Pipeline, plural(total(s.Report).Changes, "change"), span(s.Seconds))
	}
	s.Tables = slices.Clone(s.Tables)
	for i, t := range s.Tables {
		if s.caughtUp && t.State == engine.Paused {
			s.Tables[i].State = "up-to-date"
		}
	}
	var out strings.Builder
	if len(s.Tables) > 0 {
		if len(s.Tables) <= maxSummaryRows {
			out.WriteString(tableGrid(s.Report, "CHANGES", func(t engine.TableReport) string { return count(t.Changes) }) + "\n")
		}
		out.WriteString(tableNotes(s.Report))
		sum := total(s.Report)
		fmt.Fprintf(&out, "%s: %s, %s; %s applied in %s.\n", s.Pipeline, states(s.Report),
			plural(sum.Rows, "row"), plural(sum.Changes, "change"), span(s.Seconds))
	}
	switch {
	case s.unsure:
		out.WriteString("The source did not answer. If this pipeline has run before, the source still retains log for it.\n")
	case s.Log.Holder != "":
		out.WriteString(retained(s.Log) + " It grows until the next run.\n")
	}
	if s.Remove != "" {
		fmt.Fprintf(&out, "To free it for good: %s\n", harmless(s.Remove))
	}
	return out.String()
}
