package cli

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// vet finds the rules that name what the source lacks. A pattern with wildcards
// may wait for its tables, and a table that was copied may since have been
// dropped: neither blocks the pipeline.
func (p *pipeline) vet(ctx context.Context) ([]connector.Finding, error) {
	if len(p.Tables) == 0 {
		return nil, nil
	}
	var all []change.Name
	tables, err := p.config.Source.Discover(ctx, func(name change.Name) bool {
		all = append(all, name)
		return p.rules.Selects(name)
	})
	if err != nil {
		return nil, err
	}
	misses := p.rules.Misses(all, schemas(tables))
	if len(misses) == 0 {
		return nil, nil
	}
	var copied []change.Name
	for _, t := range p.config.Targets {
		// The engine reports a target that cannot be read.
		if record, err := t.Target.Record(ctx); err == nil && record != nil {
			for _, entry := range record.Tables {
				copied = append(copied, entry.Name)
			}
		}
	}
	var findings []connector.Finding
	for _, miss := range misses {
		blocking := true
		if miss.Match != nil {
			_, exact := miss.Match.Exact()
			blocking = (exact || len(tables) == 0) && !slices.ContainsFunc(copied, miss.Match.Matches)
		}
		findings = append(findings, connector.Finding{Blocking: blocking, Text: miss.Error(), Fix: miss.Fix})
	}
	return findings, nil
}

func schemas(tables []connector.Table) []*change.Schema {
	all := make([]*change.Schema, len(tables))
	for i, t := range tables {
		all[i] = t.Schema
	}
	return all
}

// admit refuses wrong rules before the engine changes anything. It waits for a
// source that is down as the engine would, so that no run skips it.
func (p *pipeline) admit(ctx context.Context) error {
	findings, err := p.vet(ctx)
	for tries := 0; err != nil; tries++ {
		if change.ClassOf(err) != change.Passing || p.config.Retries != engine.Forever && tries >= p.config.Retries || ctx.Err() != nil {
			return err
		}
		p.config.Log.Warn("cannot read the source; trying again", "error", err, "fix", change.FixOf(err))
		select {
		case <-ctx.Done():
		case <-time.After(min(time.Second/4<<min(tries, 7), 30*time.Second)):
		}
		findings, err = p.vet(ctx)
	}
	var errs []error
	for _, f := range findings {
		if f.Blocking {
			errs = append(errs, usage("%s", f.Text).WithFix("%s", f.Fix))
		} else {
			p.config.Log.Warn(f.Text)
		}
	}
	return errors.Join(errs...)
}
