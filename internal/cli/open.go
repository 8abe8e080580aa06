package cli

import (
	"context"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
	"github.com/tailrace/tailrace/internal/mode"
	"github.com/tailrace/tailrace/internal/shape"
	"github.com/tailrace/tailrace/internal/spec"
)

// pipeline is a definition with its connectors open.
type pipeline struct {
	*definition
	rules  *shape.Rules
	config engine.Config
	cache  string
}

func home() (string, error) {
	if dir := os.Getenv("TAILRACE_HOME"); dir != "" {
		return filepath.Abs(dir)
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "tailrace"), nil
	}
	dir, err := os.UserHomeDir()
	if err != nil {
		return "", usage("finding the state folder: %w", err).WithFix("set TAILRACE_HOME to a folder")
	}
	return filepath.Join(dir, ".local", "state", "tailrace"), nil
}

// open opens every connector that it can, and joins the errors of the others.
// The caller closes the pipeline in either case.
func (a *app) open(ctx context.Context, d *definition) (*pipeline, error) {
	p := &pipeline{definition: d, rules: shape.New(d.Pipeline)}
	p.config = engine.Config{
		Name: d.Name, Rules: p.rules, Load: engine.LoadType(d.Load), HoldLog: d.HoldLog,
		Memory: a.memory / 8, Workers: max(2, min(runtime.NumCPU(), 8)), Log: a.log,
	}
	dir, err := home()
	if err != nil {
		return p, err
	}
	p.cache = filepath.Join(dir, "cache", d.Name)
	configure := func(e spec.Endpoint, address string, memory int64) connector.Config {
		return connector.Config{
			URL: e.URL, Settings: e.Settings, Pipeline: d.Name, Memory: memory, Log: a.log,
			Cache: filepath.Join(p.cache, shortHash(address)),
		}
	}
	var errs []error
	if source, err := d.kinds[0].OpenSource(ctx, configure(d.Source, d.addresses[0], a.memory/16)); err != nil {
		errs = append(errs, d.Source.Blame(err))
	} else {
		p.config.Source = source
	}
	rowless := make([]bool, len(d.Targets))
	for i, t := range d.Targets {
		address := d.addresses[1+i]
		settings := func(name change.Name) spec.Apply { return p.rules.Apply(t, name) }
		config := configure(t.Endpoint, address, a.memory/4/int64(len(d.Targets)))
		config.Database = databaseOf(d.addresses[0])
		config.ChangeFeed = func(name change.Name) bool { return settings(name).ChangeFeed }
		target, err := d.kinds[1+i].OpenTarget(ctx, config)
		if err != nil {
			errs = append(errs, t.Blame(err))
			continue
		}
		_, rowless[i] = target.(connector.Forgetful)
		target = mode.Wrap(target, mode.Options{Settings: settings, Scratch: config.Cache, Memory: config.Memory, OtherMode: d.otherMode})
		interval := target.Interval()
		if t.Interval != nil {
			interval = *t.Interval
		}
		p.config.Targets = append(p.config.Targets, engine.Destination{Address: address, Target: target, Interval: interval})
	}
	return p, errors.Join(append(errs,
		d.unmet("apply modes", func(r spec.ApplyRule) spec.Place { return r.ModeAt }, func(i int) bool { return !rowless[i] }),
		d.unmet("change feed", func(r spec.ApplyRule) spec.Place { return r.FeedAt }, func(i int) bool { return d.kinds[1+i].HasChangeFeed }),
	)...)
}

// databaseOf returns the last part of a source's address.
func databaseOf(address string) string {
	if u, err := url.Parse(address); err == nil && u.Host != "" {
		return strings.TrimPrefix(u.Path, "/")
	}
	return filepath.Base(address)
}

// unmet refuses a setting that would have no effect: one of a target that lacks
// a feature, or one that all targets share if they all lack it.
func (d *definition) unmet(feature string, asked func(spec.ApplyRule) spec.Place, has func(target int) bool) error {
	some := false
	for i, t := range d.Targets {
		if at := asked(t.Apply); at != "" && !has(i) {
			return at.Wrap(usage("a %s target has no %s", d.kinds[1+i].Name, feature).WithFix("remove the setting"))
		}
		some = some || has(i)
	}
	for _, rule := range d.SharedApplyRules() {
		if at := asked(rule); at != "" && !some {
			return at.Wrap(usage("the pipeline's targets have no %s", feature).WithFix("remove the setting"))
		}
	}
	return nil
}

// close logs its failures, which change no result: all that counts is committed.
func (p *pipeline) close() {
	var errs []error
	if p.config.Source != nil {
		errs = append(errs, p.config.Source.Close())
	}
	for _, t := range p.config.Targets {
		errs = append(errs, t.Target.Close())
	}
	if err := errors.Join(errs...); err != nil {
		p.config.Log.Warn("closing failed", "error", err)
	}
}

// opened adapts a command that needs every connector.
func (a *app) opened(run func(context.Context, *pipeline) error) func(context.Context, *definition) error {
	return func(ctx context.Context, d *definition) error {
		p, err := a.open(ctx, d)
		defer p.close()
		if err != nil {
			return err
		}
		return run(ctx, p)
	}
}
