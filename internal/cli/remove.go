package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/engine"
)

func (a *app) removeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "remove PIPELINE", Short: "Drop the pipeline's slot, publication or triggers; the copies stay"}
	return a.pipelineCommand(cmd, func(ctx context.Context, d *definition) error {
		p, openErr := a.open(ctx, d)
		defer p.close()
		// A target that cannot be opened must not keep the source's log growing.
		if p.config.Source == nil {
			return openErr
		}
		removed, err := engine.Remove(ctx, p.config)
		if err == nil {
			err = os.RemoveAll(p.cache)
		}
		if err != nil {
			err = fmt.Errorf("removing %s: %w", p.Name, err)
		}
		err = errors.Join(openErr, err)
		var text strings.Builder
		for _, name := range removed {
			text.WriteString("removed " + harmless(name) + "\n")
		}
		if err == nil && len(removed) == 0 {
			fmt.Fprintf(&text, "The source holds nothing of a pipeline named %s.\n", p.Name)
		} else if err == nil {
			fmt.Fprintf(&text, "%s is removed. Its copies stay in %s.\n", p.Name, harmless(strings.Join(p.addresses[1:], " and ")))
		}
		return errors.Join(err, a.result(struct {
			Pipeline string    `json:"pipeline"`
			Removed  []string  `json:"removed"`
			Errors   []problem `json:"errors,omitempty"`
		}{p.Name, append([]string{}, removed...), problems(err)}, text.String()))
	})
}
