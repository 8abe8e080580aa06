package kafka

import (
	"context"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

func (t *target) Check(ctx context.Context, tables []*change.Schema) ([]connector.Finding, error) {
	var findings []connector.Finding
	block := func(err error) {
		if err != nil {
			findings = append(findings, connector.Finding{Blocking: true, Text: err.Error(), Fix: change.FixOf(err)})
		}
	}
	if t.acks != "all" {
		findings = append(findings, connector.Finding{
			Text: "with acks=" + t.acks + ", consumers may see a change twice, or never", Fix: "drop the setting, for exactly once",
		})
	}
	if t.registry != nil {
		block(t.registry.check(ctx))
	}
	if _, err := t.Record(ctx); err != nil {
		block(err)
		return findings, ctx.Err()
	}
	config, exists, err := t.checkTopic(ctx, t.stateDesign())
	if block(err); exists && !config.compacted {
		block(errNotCompacted(t.records.topic))
	}
	for _, s := range tables {
		c, err := t.Inspect(ctx, s.Name)
		if block(err); err != nil {
			continue
		}
		if c.Damage != "" {
			block(change.Faultf(change.StopTable, "%s: %s", s.Name, c.Damage).WithFix("resync the table"))
		}
		config, _, err := t.checkTopic(ctx, t.designOf(s))
		if block(err); config.compacted && len(s.Key) == 0 {
			block(errNeedsKey(s, t.topicOf(s.Name)))
		}
	}
	return findings, ctx.Err()
}

// checkTopic returns a topic's configuration, or asks whether it could be created.
func (t *target) checkTopic(ctx context.Context, d design) (config topicConfig, exists bool, err error) {
	found, err := t.cluster.topic(ctx, d.name)
	if err != nil {
		return config, false, err
	} else if !found.exists() {
		return config, false, t.cluster.create(ctx, d, true)
	}
	config, err = t.cluster.config(ctx, d.name)
	return config, err == nil, err
}

func errNeedsKey(s *change.Schema, topic string) error {
	return change.Faultf(change.StopTable, "%s has no key, and topic %s is compacted", s.Name, topic).
		WithFix("set the topic's cleanup.policy to delete, or give the table a key")
}
