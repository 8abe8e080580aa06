package relational

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// A load's chunks share one table, the stage, in which ChunkColumn tells their
// rows apart. A chunk is entered in chunksTable before its first row, and has a
// count there only while it is whole and wanted. Replace deletes the rows of all
// chunks that it is not given.

// ChunkColumn is the last column of a stage.
const ChunkColumn = "_tailrace_chunk"

// stageOf returns the stage for a table's load. It has the columns that the table will have.
func (t *target) stageOf(l *Layout) *Layout {
	s := *l.Schema
	s.Columns = append(slices.Clone(s.Columns), change.Column{Name: ChunkColumn, Type: change.Type{Kind: change.Int32}})
	columns := map[string]Column{}
	for _, f := range l.Fields {
		columns[t.Fold(f.Name)] = f.Column
	}
	// One that may become the table is made beside it, and so gets the same default privileges.
	p := Place{Schema: t.Home}
	if l.Found == nil {
		p.Schema = l.Place.Schema
	}
	p.Table = "_tailrace_stage_" + digest(t.pipeline, s.Name.Schema, s.Name.Table, p.Schema, l.Definitions())
	stage := t.bind(&s, p, nil, columns)
	stage.Stage = true
	return stage
}

// makeStage returns a stage as the catalog has it.
func (t *target) makeStage(ctx context.Context, session Session, stage *Layout) (*Layout, error) {
	found, err := t.db.Describe(ctx, session, stage.Place)
	if err != nil {
		return nil, err
	} else if found != nil {
		stage = t.bind(stage.Schema, stage.Place, found, t.columnsOf(found))
	} else if err = exec(ctx, session, t.db.Create(stage)...); err != nil {
		return nil, err
	} else if stage, err = t.describe(ctx, session, stage.Schema, stage.Place); err != nil {
		return nil, err
	}
	stage.Stage = true
	return stage, nil
}

// enterChunk returns a new chunk's token and number.
func (t *target) enterChunk(ctx context.Context, session Session, stage *Layout) (string, int64, error) {
	token, key := rand.Text(), t.placeKey(stage.Schema.Name)
	last, err := number(ctx, session, fmt.Sprintf("SELECT max(chunk) FROM %s WHERE place = %s AND stage = %s", t.own(chunksTable), key, t.Literal(stage.Table)))
	if err != nil {
		return "", 0, err
	}
	return token, last + 1, exec(ctx, session, fmt.Sprintf("INSERT INTO %s VALUES (%s, %s, %s, %s, %s, %d, NULL)",
		t.own(chunksTable), t.Literal(token), t.Literal(t.pipeline), key, t.Literal(stage.Place.Schema), t.Literal(stage.Table), last+1))
}

// stager implements connector.Stager.
type stager struct {
	*target
	// ctx serves Abort.
	ctx          context.Context
	table, stage *Layout
	token        string
	chunk, rows  int64
	session      Session
	// numbers is the chunk's number, for each row of the largest batch so far, and all their positions.
	numbers change.Vector
	all     []int32
	ended   bool
}

func (t *target) Stage(ctx context.Context, s *change.Schema) (connector.Stager, error) {
	g := &stager{target: t, ctx: ctx, numbers: change.Vector{Width: 4}}
	err := t.with(ctx, false, func(session Session) (err error) {
		g.table, err = t.lay(ctx, session, s, true)
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := t.db.Prepare(ctx, s, g.table.Place); err != nil {
		return nil, t.fault(g.table, err)
	}
	t.staging.Lock()
	defer t.staging.Unlock()
	err = t.with(ctx, true, func(session Session) error {
		stage, err := t.stageOf(g.table), t.fence(ctx, session)
		if err == nil {
			g.token, g.chunk, err = t.enterChunk(ctx, session, stage)
		}
		if err == nil {
			g.stage, err = t.makeStage(ctx, session, stage)
		}
		return err
	})
	if err != nil {
		return nil, t.fault(g.table, err)
	}
	t.stagers[s.Name]++
	return g, nil
}

// run runs a statement in the chunk's transaction. Where that would keep other writers waiting, each is its own.
func (g *stager) run(ctx context.Context, s *Statement, last bool) (err error) {
	statements := []*Statement{s}
	if g.session == nil {
		if g.session, err = g.db.Open(ctx, true); err != nil {
			return err
		}
		statements = append(plain(g.Syntax.Begin...), s)
	}
	if last = last || g.OneWriter; last {
		statements = append(statements, plain("COMMIT")...)
	}
	if _, err = g.session.Run(ctx, statements); last || err != nil {
		g.session.Release()
		g.session = nil
	}
	return err
}

func (g *stager) Write(ctx context.Context, b *change.Batch) error {
	if err := g.table.vet(b); err != nil || b.Len() == 0 {
		return err
	}
	for len(g.all) < b.Len() {
		g.numbers.Append(le.AppendUint32(nil, uint32(g.chunk)))
		g.all = append(g.all, int32(len(g.all)))
	}
	numbered := &change.Batch{Schema: g.stage.Schema, Ops: b.Ops, Columns: append(slices.Clip(b.Columns), g.numbers)}
	s := Statement{Verb: Insert, Table: g.stage.Quoted, Set: g.stage.Fields, Batch: numbered, Rows: g.all[:b.Len()], Keys: g.all[:b.Len()]}
	err := g.run(ctx, &s, false)
	if g.rows += int64(b.Len()); err != nil && g.db.Trouble(err) == BadData {
		cause := err
		err = g.with(ctx, true, func(session Session) error {
			if err := exec(ctx, session, g.Syntax.Begin...); err != nil {
				return err
			}
			return g.blame(ctx, session, g.table, s, cause)
		})
	}
	return g.fault(g.table, err)
}

func (g *stager) Finish(ctx context.Context) (connector.Staged, error) {
	s := &Statement{SQL: fmt.Sprintf("UPDATE %s SET row_count = %d WHERE token = %s", g.own(chunksTable), g.rows, g.Literal(g.token))}
	if err := g.run(ctx, s, true); err != nil {
		return "", g.fault(g.table, err)
	}
	g.leave()
	return connector.Staged(g.token), nil
}

func (g *stager) leave() {
	g.staging.Lock()
	defer g.staging.Unlock()
	name := g.table.Schema.Name
	if g.stagers[name]--; g.stagers[name] == 0 {
		delete(g.stagers, name)
	}
	g.ended = true
}

func (g *stager) Abort() {
	if g.ended {
		return
	}
	if g.session != nil {
		g.session.Release()
	}
	if g.leave(); g.ctx.Err() == nil {
		g.sweep(g.ctx, g.table.Schema.Name)
	}
}

// void returns the statement that gives up a table's chunks, or those that a condition selects.
func (t *target) void(name change.Name, condition string) string {
	return "UPDATE " + t.own(chunksTable) + " SET row_count = NULL WHERE place = " + t.placeKey(name) + condition
}

func (t *target) Discard(ctx context.Context, table change.Name, staged []connector.Staged) error {
	tokens := []string{"''"}
	for _, token := range staged {
		tokens = append(tokens, t.Literal(string(token)))
	}
	err := t.with(ctx, true, func(s Session) error {
		return exec(ctx, s, t.void(table, " AND token IN ("+strings.Join(tokens, ", ")+")"))
	})
	t.sweep(ctx, table)
	return err
}

// sweep drops those of a table's stages that have no chunk left.
func (t *target) sweep(ctx context.Context, table change.Name) {
	t.staging.Lock()
	defer t.staging.Unlock()
	if t.stagers[table] == 0 {
		t.dropStages(ctx, "c.place = "+t.placeKey(table), func(_, _ string, counted bool) bool { return counted })
	}
}

// sweepAll drops the stages that earlier runs have left, unless a checkpoint names a chunk in them.
func (t *target) sweepAll(ctx context.Context) {
	t.staging.Lock()
	defer t.staging.Unlock()
	if len(t.stagers) == 0 {
		t.dropStages(ctx, "1 = 1", func(token, checkpoint string, counted bool) bool {
			return counted && strings.Contains(checkpoint, token)
		})
	}
}

func (t *target) dropStages(ctx context.Context, condition string, wanted func(token, checkpoint string, counted bool) bool) {
	t.note(t.with(ctx, true, func(s Session) error {
		keep := map[[3]string]bool{}
		query := "SELECT c.place, c.schema_name, c.stage, c.token, t.checkpoint, c.row_count, c.pipeline FROM " + t.own(chunksTable) + " c LEFT JOIN " +
			t.own(tablesTable) + " t ON t.place = c.place AND c.row_count IS NOT NULL WHERE " + condition
		err := s.Query(ctx, query, nil, func(row []Value) error {
			stage := [3]string{string(row[0].Bytes), string(row[1].Bytes), string(row[2].Bytes)}
			keep[stage] = keep[stage] || string(row[6].Bytes) != t.pipeline || wanted(string(row[3].Bytes), string(row[4].Bytes), row[5].Class != Null)
			return nil
		})
		if err == nil && len(keep) > 0 {
			err = t.fence(ctx, s)
		}
		for stage, kept := range keep {
			if !kept && err == nil {
				chunks := " WHERE place = " + t.Literal(stage[0]) + " AND stage = " + t.Literal(stage[2])
				err = exec(ctx, s, "UPDATE "+t.own(chunksTable)+" SET row_count = NULL"+chunks,
					"DROP TABLE IF EXISTS "+t.Name(Place{stage[1], stage[2]}), "DELETE FROM "+t.own(chunksTable)+chunks)
			}
		}
		return err
	}))
}

// note logs the failure of something that is only tidiness.
func (t *target) note(err error) {
	if err != nil {
		t.log.Debug("tidying the target failed", slog.String("error", err.Error()))
	}
}
