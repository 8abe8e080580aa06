package relational

import (
	"context"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
)

// alter works out how a table that was made for one schema comes to fit another,
// and leaves columns as they will be. It looks at what is there, so it may follow
// an attempt that was cut short. A load then sets every value, which makes a
// column that is kept by mistake harmless.
func (t *target) alter(was, now *change.Schema, columns map[string]Column) (a Alteration, retyped []int) {
	oldNames, newNames := t.columnNames(was), t.columnNames(now)
	index := func(names []string, name string) int {
		return slices.IndexFunc(names, func(n string) bool { return t.Fold(n) == t.Fold(name) })
	}
	// heir returns the new position of an old column, or -1.
	heir := func(old int) int {
		byName := index(newNames, oldNames[old])
		byID := slices.IndexFunc(now.Columns, func(c change.Column) bool { return c.ID == was.Columns[old].ID })
		if byID < 0 || was.ID != now.ID || now.Positional && (byName >= 0 || index(oldNames, newNames[byID]) >= 0) {
			return byName
		}
		return byID
	}
	has := func(name string) bool { _, ok := columns[t.Fold(name)]; return ok }
	heirs := make([]int, len(oldNames))
	for old := range heirs {
		heirs[old] = heir(old)
	}
	for old, name := range oldNames {
		// A column whose name passes to a renamed one makes way for it.
		displaced := false
		for other, h := range heirs {
			displaced = displaced || other != old && h == heirs[old] && h >= 0 && t.Fold(name) == t.Fold(newNames[h]) && has(oldNames[other])
		}
		if has(name) && (heirs[old] < 0 || displaced) {
			a.Drop, heirs[old] = append(a.Drop, columns[t.Fold(name)].Name), -1
			delete(columns, t.Fold(name))
		}
	}
	// Columns that swap names keep them, and swap their values instead.
	done := make([]bool, len(heirs))
	for again := true; again; {
		again = false
		for old, h := range heirs {
			if h < 0 || done[old] || !has(oldNames[old]) || has(newNames[h]) {
				continue
			}
			c := columns[t.Fold(oldNames[old])]
			delete(columns, t.Fold(c.Name))
			a.Rename = append(a.Rename, [2]string{c.Name, newNames[h]})
			c.Name = newNames[h]
			columns[t.Fold(c.Name)], done[old], again = c, true, true
		}
	}
	for i, name := range newNames {
		old := slices.Index(heirs, i)
		if old < 0 || !done[old] {
			old = index(oldNames, name)
		}
		ours := t.db.Column(now, i)
		if c, ok := columns[t.Fold(name)]; ok && old >= 0 && c.Type != ours.Type && t.db.Column(was, old).Type != ours.Type {
			ours.Name = c.Name
			columns[t.Fold(name)], retyped = ours, append(retyped, i)
		}
	}
	a.Rekey = was.Versioned != now.Versioned || len(now.Key) == 0 && len(a.Drop)+len(retyped) > 0 ||
		!slices.EqualFunc(was.Key, now.Key, func(old, i int) bool { return heirs[old] == i && !slices.Contains(retyped, i) })
	for _, old := range was.Key {
		name := oldNames[old]
		if done[old] {
			name = newNames[heirs[old]]
		}
		if c, ok := columns[t.Fold(name)]; ok && a.Rekey {
			c.NotNull = false
			columns[t.Fold(name)] = c
		}
	}
	return a, retyped
}

func (a *Alteration) empty() bool {
	return !a.Rekey && len(a.Drop)+len(a.Rename)+len(a.Retype)+len(a.Add) == 0
}

// OnlyAdds reports whether the table keeps its key and all of its columns as they are.
func (a *Alteration) OnlyAdds() bool {
	return !a.Rekey && len(a.Drop)+len(a.Rename)+len(a.Retype) == 0
}

// ready reports whether the table takes rows as it is.
func (l *Layout) ready() bool {
	return l.Stage || l.Found != nil && l.alteration.empty() && l.state.identity == l.Found.Identity && l.state.identity != "" && l.indexed()
}

// The identities that stand in a table's state while its definition is changing.
// Only where that cannot be rolled back does another session see them.
const (
	beingMade    = "being made"
	beingAltered = "being altered"
)

// build makes or alters a table, or has stage become it, and returns it as it then is.
// It leaves out the index of a table whose rows have yet to get their new key.
func (t *target) build(ctx context.Context, session Session, l, stage *Layout) (*Layout, error) {
	a, name := l.alteration, l.Schema.Name
	statements := []string{t.enter(name, l.state)}
	switch {
	case l.Found == nil:
		statements = append(statements, t.setIdentity(name, beingMade))
		if stage != nil {
			statements = append(statements, t.db.Promote(stage, l)...)
		} else {
			statements = append(statements, t.db.Create(l)...)
		}
	case !a.OnlyAdds():
		statements = append(statements, t.setIdentity(name, beingAltered))
	}
	if err := t.fence(ctx, session); err != nil {
		return nil, err
	}
	if err := exec(ctx, session, statements...); err != nil {
		return nil, err
	}
	if l.Found != nil && !a.empty() {
		if err := t.db.Alter(ctx, session, l, a); err != nil {
			return nil, err
		}
	}
	built, err := t.describe(ctx, session, l.Schema, l.Place)
	if err == nil && built.Found.Identity == "" {
		if err = exec(ctx, session, t.db.Mark(built)...); err == nil {
			built, err = t.describe(ctx, session, l.Schema, l.Place)
		}
	}
	if err == nil && !a.Rekey && !built.indexed() {
		if err = exec(ctx, session, t.db.Index(built)...); err == nil {
			built, err = t.describe(ctx, session, l.Schema, l.Place)
		}
	}
	if err != nil {
		return nil, err
	}
	built.state = l.state
	built.state.entered, built.state.identity = true, built.Found.Identity
	return built, nil
}

// describe ties a schema to a table that has its columns.
func (t *target) describe(ctx context.Context, session Session, s *change.Schema, p Place) (*Layout, error) {
	found, err := t.db.Describe(ctx, session, p)
	if err != nil {
		return nil, err
	} else if found == nil {
		return nil, fmt.Errorf("the target's table %s has vanished", t.Name(p))
	}
	return t.bind(s, p, found, t.columnsOf(found)), nil
}
