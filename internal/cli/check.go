package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

func (a *app) checkCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "check PIPELINE", Short: "List every set-up problem with its fix, and change nothing"}
	return a.pipelineCommand(cmd, func(ctx context.Context, d *definition) error {
		p, err := a.open(ctx, d)
		defer p.close()
		findings := append(blocking(err), p.check(ctx)...)
		if ctx.Err() != nil {
			return fmt.Errorf("checking: %w", ctx.Err())
		}
		var text strings.Builder
		var blockers int64
		for _, f := range findings {
			kind := "note: "
			if f.Blocking {
				kind = "problem: "
				blockers++
			}
			text.WriteString(kind + withFix(f.Text, f.Fix) + "\n")
		}
		if blockers == 0 {
			fmt.Fprintf(&text, "%s is ready to run.\n", d.Name)
		} else {
			fmt.Fprintf(&text, "%s has %s.\n", d.Name, plural(blockers, "problem"))
		}
		result := struct {
			Pipeline string              `json:"pipeline"`
			OK       bool                `json:"ok"`
			Findings []connector.Finding `json:"findings"`
		}{d.Name, blockers == 0, findings}
		switch printErr := a.result(result, text.String()); {
		case printErr != nil || blockers == 0:
			return printErr
		case change.ClassOf(err) == change.Usage:
			return &change.Fault{Class: change.Usage, Err: errReported}
		default:
			return errReported
		}
	})
}

func blocking(err error) []connector.Finding {
	findings := []connector.Finding{}
	for _, p := range problems(err) {
		findings = append(findings, connector.Finding{Blocking: true, Text: p.Error, Fix: p.Fix})
	}
	return findings
}

// check examines whichever connectors are open.
func (p *pipeline) check(ctx context.Context) []connector.Finding {
	var findings []connector.Finding
	if p.config.Source == nil {
		for _, t := range p.config.Targets {
			found, err := t.Target.Check(ctx, nil)
			findings = slices.Concat(findings, found, blocking(err))
		}
		return findings
	}
	findings, vetErr := p.vet(ctx)
	found, err := engine.Check(ctx, p.config)
	findings = slices.Concat(findings, found, blocking(err))
	// As a rule the engine has met the same failure, and has said so.
	if !slices.ContainsFunc(findings, func(f connector.Finding) bool { return f.Blocking }) {
		findings = append(findings, blocking(vetErr)...)
	}
	return findings
}
