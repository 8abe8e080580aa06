package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/engine"
)

func (a *app) statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status PIPELINE", Short: "Show each table's state, rows and lag, and the retained log"}
	return a.pipelineCommand(cmd, a.opened(func(ctx context.Context, p *pipeline) error {
		r, err := engine.Status(ctx, p.config)
		if err != nil {
			return fmt.Errorf("reading the state of %s: %w", p.Name, err)
		}
		text := tableGrid(r, "LAG", lag) + "\n" + tableNotes(r) + fmt.Sprintf("%s: %s.\n", p.Name, states(r))
		if r.Abandoned {
			text += "No run seems to be under way: the last one has been silent for minutes.\n"
		}
		if r.Log.Holder != "" {
			text += retained(r.Log) + "\n"
		}
		if err = a.result(r, text); err == nil && stopped(r) > 0 {
			return errReported
		}
		return err
	}))
}

func lag(t engine.TableReport) string {
	if t.LagSeconds == 0 && (t.State == engine.Pending || t.State == engine.Loading || t.State == engine.Stopped) {
		return "-"
	}
	return span(t.LagSeconds)
}
