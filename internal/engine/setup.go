package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Check returns every set-up problem of the source, the rules and the targets. It changes nothing.
func Check(ctx context.Context, cfg Config) ([]connector.Finding, error) {
	var findings []connector.Finding
	add := func(more []connector.Finding, err error) {
		if findings = append(findings, more...); err != nil {
			findings = append(findings, connector.Finding{Blocking: true, Text: err.Error(), Fix: change.FixOf(err)})
		}
	}
	c, sourceErr := discover(ctx, cfg.Source, cfg.Rules.Selects)
	if add(nil, sourceErr); sourceErr == nil {
		add(cfg.Source.Check(ctx, c.list, cfg.Load != Initial))
	}
	for _, t := range c.list {
		_, err := cfg.Rules.Shape(t.Schema)
		add(nil, err)
	}
	for _, b := range New(cfg).branches {
		var schemas []*change.Schema
		for _, t := range c.list {
			if s, err := b.shape(t.Schema, nil); err == nil {
				schemas = append(schemas, s)
			}
		}
		add(b.Target.Check(ctx, schemas))
		// A record that cannot be read has just been reported.
		if stored, err := b.Target.Record(ctx); err == nil && stored != nil && sourceErr == nil {
			add(nil, b.admit(ctx, stored))
		}
	}
	return findings, ctx.Err()
}

// Remove takes out what the pipeline set up in its source, and returns the
// names of that. The targets keep their rows. A run that is under way stops,
// and a later one reloads.
func Remove(ctx context.Context, cfg Config) ([]string, error) {
	// The source comes even if a target fails: its log is what must not be left to grow.
	var errs []error
	for _, d := range cfg.Targets {
		if err := retire(ctx, d.Target); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", d.Address, err))
		}
	}
	removed, err := cfg.Source.Remove(ctx)
	return removed, errors.Join(append(errs, err)...)
}

// retire unties a target's tables from the log, under a new epoch.
func retire(ctx context.Context, target connector.Target) error {
	// The first save fences a run. Only after that do its tables hold still.
	for saves := 0; saves < 2; {
		r, err := target.Record(ctx)
		if err != nil || r == nil {
			return err
		}
		r.Serial, r.Epoch, r.Run, r.Position = r.Serial+1, r.Epoch+1, "", change.Position{}
		for i, e := range r.Tables {
			r.Tables[i] = connector.Entry{Name: e.Name, Version: e.Version, AsOf: e.AsOf, Resync: e.Resync, State: string(Pending), Reload: "the pipeline was removed"}
			if State(e.State) == Dropped {
				r.Tables[i].State = e.State
			}
			if c, err := target.Inspect(ctx, e.Name); err == nil && c.Checkpoint != nil {
				r.Tables[i].Version = c.Checkpoint.Version
			}
		}
		if err := target.SaveRecord(ctx, r); err == nil {
			saves++
		} else if !errors.Is(err, connector.ErrConflict) {
			return err
		}
	}
	return nil
}
