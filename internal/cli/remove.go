package cli

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/engine"
)

func (a *app) removeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "remove PIPELINE", Short: "Drop the pipeline's slot, publication or triggers; the copies stay"}
	return a.pipelineCommand(cmd, a.opened(func(ctx context.Context, p *pipeline) error {
		removed, err := engine.Remove(ctx, p.config)
		if err == nil {
			err = os.RemoveAll(p.cache)
		}
		if err != nil {
			return fmt.Errorf("removing %s: %w", p.Name, err)
		}
		var text strings.Builder
		for _, name := range removed {
			text.WriteString("removed " + harmless(name) + "\n")
		}
		if len(removed) == 0 {
			fmt.Fprintf(&text, "The source holds nothing of a pipeline named %s.\n", p.Name)
		} else {
			fmt.Fprintf(&text, "%s is removed. Its copies stay in %s.\n", p.Name, harmless(strings.Join(p.addresses[1:], " and ")))
		}
		return a.result(struct {
			Pipeline string   `json:"pipeline"`
			Removed  []string `json:"removed"`
		}{p.Name, append([]string{}, removed...)}, text.String())
	}))
}
