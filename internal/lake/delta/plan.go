package delta

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/google/uuid"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
)

// plan is a commit turned into what must be written.
type plan struct {
	actions []action
	state   *state
	vectors vectorFile
	// fresh holds the actions that add new data files. They lack their time.
	fresh []*add

	base       *snapshot
	at         int64
	dataChange bool
	// settled holds the paths that have their actions.
	settled map[string]bool
	removes bool
}

func newPlan(base *snapshot, c lake.Commit, now time.Time) (*plan, error) {
	next, version := base.table.schemaOf(c.Schema, base.schema), base.version+1
	p := &plan{base: base, at: now.UnixMilli(), dataChange: !c.Rearranged, settled: map[string]bool{}}
	p.state = &state{stateFormat, newStateNumber(version), version, next.shape(), base.sum, bytes.Clone(c.State)}
	reshaped := p.state.Shape != base.shape
	if err := p.changeFiles(c, base.indexed(next), reshaped); err != nil {
		return nil, fmt.Errorf("commit to %s: %w", base.table.dir, err)
	}
	vectors := p.vectors.data != nil
	if p.removes && p.dataChange && base.propertyIs(appendOnlyProperty, "true") {
		return nil, change.Faultf(change.StopTable, "rows of the Delta table in %s must change, but it is append-only", base.table.dir).
			WithFix("set the table property %s to false", appendOnlyProperty)
	}
	if vectors && base.propertyIs(vectorProperty, "false") {
		return nil, change.Faultf(change.StopTable, "the Delta table in %s has deletion vectors turned off", base.table.dir).
			WithFix("set `deletes: rewrite` on the target, or set the table property %s to true", vectorProperty)
	}
	var features []string
	if vectors {
		features = append(features, vectorFeature)
	}
	if hasZonelessTime(c.Schema) {
		features = append(features, zonelessFeature)
	}
	info := commitInfo{uuid.NewString(), p.at, "STREAMING UPDATE", map[string]string{}, "Tailrace"}
	if c.Rearranged {
		info.Operation = "OPTIMIZE"
	}
	head := []action{{CommitInfo: info}, {Txn: &txn{AppID: appID, Version: p.state.Number}}}
	if protocol := base.nextProtocol(features, c.ChangeFeed); protocol != nil {
		head = append(head, action{Protocol: protocol})
	}
	if metadata := base.nextMetadata(next, reshaped, vectors, c.ChangeFeed); metadata != nil {
		head = append(head, action{Metadata: metadata})
	}
	for _, f := range c.Changes {
		head = append(head, action{Changes: &changes{URI: escapePath(f.Path), Partition: map[string]string{}, Size: f.Size}})
	}
	p.actions = append(head, p.actions...)
	return p, nil
}

func (p *plan) changeFiles(c lake.Commit, indexed []field, reshaped bool) error {
	for _, f := range c.Remove {
		old := p.base.find(fileID{f.Path, f.Vector})
		if old == nil || p.settled[f.Path] && len(p.base.files[f.Path]) == 1 {
			return fmt.Errorf("%s is removed but is not live", f.Path)
		}
		p.remove(old)
	}
	for _, info := range c.Add {
		if p.settled[info.Path] || p.base.files[info.Path] != nil {
			return fmt.Errorf("%s is added but is not new", info.Path)
		}
		a := &add{URI: escapePath(info.Path), Size: info.Size, DataChange: p.dataChange, Stats: newStats(info, c.Schema, indexed)}
		if err := p.add(a, info.Rows, c.Delete[info.Path], nil); err != nil {
			return err
		}
		p.fresh = append(p.fresh, a)
	}
	var absent []field
	if reshaped {
		absent = slices.DeleteFunc(slices.Clone(indexed), func(f field) bool {
			return slices.ContainsFunc(p.base.schema.Fields, func(old field) bool { return old.Name == f.Name })
		})
	}
	for _, path := range slices.Sorted(maps.Keys(c.Delete)) {
		if err := p.deleteRows(path, c.Delete[path], absent); err != nil {
			return err
		}
	}
	if len(absent) > 0 {
		p.restate(absent)
	}
	return nil
}

func (p *plan) deleteRows(path string, deleted *roaring.Bitmap, absent []field) error {
	live := p.base.files[path]
	switch {
	case p.settled[path]:
		return nil
	case len(live) == 0:
		return fmt.Errorf("%s has deleted rows but is not live", path)
	case len(live) > 1 || live[0].Rows < 0:
		return change.Faultf(change.Reload, "another engine listed %s twice, or without its row count", path)
	case deleted.IsEmpty() && live[0].Vector == "":
		return nil
	}
	p.remove(live[0].action)
	a := *live[0].action
	a.DataChange, a.Vector = p.dataChange, nil
	return p.add(&a, live[0].Rows, deleted, absent)
}

// restate adds the untouched files again, with statistics for the new columns. See stats.
func (p *plan) restate(absent []field) {
	for _, f := range p.base.list() {
		if !p.settled[f.Path] && f.Rows >= 0 {
			a := *p.base.find(fileID{f.Path, f.Vector})
			a.DataChange, a.Stats, a.Partition = false, reviseStats(a.Stats, false, absent), map[string]string{}
			p.actions = append(p.actions, action{Add: &a})
		}
	}
}

func (p *plan) remove(old *add) {
	r := &remove{old.URI, p.at, p.dataChange, true, map[string]string{}, old.Size, old.Vector}
	p.record(action{Remove: r}, p.base.id(r.URI, r.Vector), -1)
	p.removes = true
}

func (p *plan) add(a *add, rows int64, deleted *roaring.Bitmap, absent []field) (err error) {
	if deleted != nil && !deleted.IsEmpty() {
		if int64(deleted.Maximum()) >= rows {
			return fmt.Errorf("row %d of %s is deleted, but it has %d rows", deleted.Maximum(), a.URI, rows)
		}
		if a.Vector, err = p.vectors.add(deleted); err != nil {
			return err
		}
	}
	if a.Vector != nil || len(absent) > 0 {
		a.Stats = reviseStats(a.Stats, a.Vector != nil, absent)
	}
	a.Partition = map[string]string{}
	p.record(action{Add: a}, p.base.id(a.URI, a.Vector), 1)
	return nil
}

func (p *plan) record(a action, id fileID, times int) {
	p.actions = append(p.actions, a)
	p.settled[id.path] = true
	p.state.Files.add(id, times)
}
