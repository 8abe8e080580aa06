package relational

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Our own tables hold each pipeline's record, each table's checkpoint, and the chunks of loads.
// Pipelines and places are keyed by digests, which no collation can confuse.
const (
	recordsTable = "_tailrace_records"
	tablesTable  = "_tailrace_tables"
	chunksTable  = "_tailrace_chunks"
)

func (t *target) own(table string) string { return t.Name(Place{t.Home, table}) }

func (t *target) createOwn() []string {
	var statements []string
	for _, table := range [][2]string{
		{tablesTable, "place %[1]s PRIMARY KEY, schema_name %[2]s, table_name %[2]s, pipeline %[2]s, source %[2]s, table_identity %[2]s," +
			" generation BIGINT, commits BIGINT, epoch BIGINT, row_count BIGINT, checkpoint %[2]s"},
		{chunksTable, "token %[1]s PRIMARY KEY, pipeline %[2]s, place %[1]s, schema_name %[2]s, stage %[1]s, chunk BIGINT, row_count BIGINT, UNIQUE (place, stage, chunk)"},
		{recordsTable, "id %[1]s PRIMARY KEY, pipeline %[2]s, serial BIGINT, epoch BIGINT, record %[2]s"},
	} {
		statements = append(statements, "CREATE TABLE IF NOT EXISTS "+t.own(table[0])+" ("+fmt.Sprintf(table[1], t.ShortText, t.LongText)+")"+t.Options)
	}
	return statements
}

// placeKey is equal for source tables that land on one name.
func (t *target) placeKey(name change.Name) string {
	p := t.place(name)
	return t.Literal(digest(t.Fold(p.Schema), t.Fold(p.Table)))
}

// state is a table's row in tablesTable.
type state struct {
	entered bool
	// identity is that of the table which we have written, or "" if we have written none. actual is that of the table now.
	identity, actual string
	exists           bool
	rows             int64
	checkpoint       *connector.Checkpoint
}

// schema returns the one that the table was last known to fit, or nil.
func (st *state) schema() *change.Schema {
	if st.checkpoint == nil || st.identity == "" || st.identity == beingMade {
		return nil
	}
	return st.checkpoint.Schema
}

func (st *state) damage() string {
	switch {
	case st.identity == "", st.identity == beingMade && st.rows == 0:
		return ""
	case st.identity == beingAltered, st.identity == beingMade:
		return "a change of the target's table was cut short"
	case !st.exists:
		return "the target's table was dropped"
	case st.actual != st.identity:
		return "the target's table was dropped and made again"
	}
	return ""
}

// readState fails if the table's place is another's.
func (t *target) readState(ctx context.Context, q Querier, name change.Name) (st state, err error) {
	query := "SELECT pipeline, source, table_identity, " + t.Identity(t.place(name)) + ", row_count, checkpoint FROM " + t.own(tablesTable) + " t WHERE place = " + t.placeKey(name)
	err = t.queryOwn(ctx, q, query, func(row []Value) (err error) {
		st = state{entered: true, identity: string(row[2].Bytes), actual: string(row[3].Bytes), exists: row[3].Class != Null, rows: row[4].number()}
		if owner := string(row[0].Bytes); owner != t.pipeline {
			return change.Faultf(change.StopTable, "the target's table %s belongs to the pipeline %s", t.Name(t.place(name)), owner).
				WithFix("use `--name %s` to go on with that pipeline, or another target; or drop the table and run: DELETE FROM %s WHERE place = %s;", owner, t.own(tablesTable), t.placeKey(name))
		}
		if other := (change.Name{}); json.Unmarshal(row[1].Bytes, &other) != nil || other != name {
			return t.collision(name, other)
		}
		if row[5].Class != Null {
			st.checkpoint, err = connector.Decode[connector.Checkpoint](row[5].Bytes)
		}
		return err
	})
	return st, err
}

func (t *target) collision(name, other change.Name) *change.Fault {
	return change.Faultf(change.StopTable, "%s and %s would both land in the target's table %s", other, name, t.Name(t.place(name))).
		WithFix("exclude one of them, or copy it to another database with a pipeline of its own")
}

// queryOwn takes our tables for empty until they are made.
func (t *target) queryOwn(ctx context.Context, q Querier, query string, each func([]Value) error) error {
	if err := q.Query(ctx, query, nil, each); err != nil && t.db.Trouble(err) != Missing {
		return err
	}
	return nil
}

// enter returns the statement that takes a place for a table, or "" if that is done.
func (t *target) enter(name change.Name, st state) string {
	if st.entered {
		return ""
	}
	p := t.place(name)
	return fmt.Sprintf("INSERT INTO %s VALUES (%s, %s, %s, %s, %s, '', 0, 0, 0, 0, NULL)",
		t.own(tablesTable), t.placeKey(name), t.Literal(p.Schema), t.Literal(p.Table), t.Literal(t.pipeline), t.json(name))
}

func (t *target) setIdentity(name change.Name, identity string) string {
	return "UPDATE " + t.own(tablesTable) + " SET table_identity = " + t.Literal(identity) + " WHERE place = " + t.placeKey(name)
}

// json returns a value of ours, which cannot fail to be encoded, as a literal.
func (t *target) json(value any) string {
	text, _ := json.Marshal(value)
	return t.Literal(string(text))
}

func (t *target) epochQuery() string {
	return "SELECT epoch FROM " + t.own(recordsTable) + " WHERE id = " + t.id
}

// fence fails if a later run has taken over from the one that claimed an epoch through this target.
func (t *target) fence(ctx context.Context, q Querier) error {
	epoch, err := number(ctx, q, t.epochQuery())
	if ours := t.epoch.Load(); err == nil && ours != 0 && epoch > ours {
		return connector.ErrConflict
	}
	return err
}

func (t *target) Record(ctx context.Context) (r *connector.Record, err error) {
	err = t.with(ctx, false, func(s Session) error {
		return t.queryOwn(ctx, s, "SELECT record FROM "+t.own(recordsTable)+" WHERE id = "+t.id, func(row []Value) (err error) {
			r, err = connector.Decode[connector.Record](row[0].Bytes)
			return err
		})
	})
	return r, t.jobFault(err)
}

func (t *target) SaveRecord(ctx context.Context, r *connector.Record) error {
	save := fmt.Sprintf("UPDATE %s SET serial = %d, epoch = %d, record = %s WHERE id = %s AND serial = %d", t.own(recordsTable), r.Serial, r.Epoch, t.json(r), t.id, r.Serial-1)
	if r.Serial == 1 {
		save = fmt.Sprintf("INSERT INTO %s VALUES (%s, %s, 1, %d, %s)", t.own(recordsTable), t.id, t.Literal(t.pipeline), r.Epoch, t.json(r))
		if err := t.db.Prepare(ctx, &change.Schema{}, Place{Schema: t.Home}); err != nil {
			return t.jobFault(err)
		}
	}
	takeover := false
	err := t.with(ctx, true, func(s Session) error {
		if r.Serial == 1 {
			if err := exec(ctx, s, t.createOwn()...); err != nil {
				return err
			}
		} else if r.Epoch != t.epoch.Load() {
			n, err := number(ctx, s, fmt.Sprintf("SELECT 1 FROM %s WHERE id = %s AND serial = %d AND epoch < %d", t.own(recordsTable), t.id, r.Serial-1, r.Epoch))
			// The old run may be frozen with the record's lock, or any other, in its hands.
			if takeover = n == 1; takeover {
				err = t.db.Evict(ctx, s)
			}
			if err != nil {
				return err
			}
		}
		statement := &Statement{SQL: save}
		if _, err := s.Run(ctx, []*Statement{statement}); err != nil {
			return err
		} else if statement.Count != 1 {
			return connector.ErrConflict
		}
		return nil
	})
	if err != nil || t.epoch.Swap(r.Epoch) != r.Epoch {
		t.inspections.voidAll()
	}
	if trouble := t.db.Trouble(err); trouble == Duplicate || trouble == Missing && r.Serial > 1 {
		return connector.ErrConflict
	}
	if err == nil && takeover {
		t.sweepAll(ctx)
	}
	return t.jobFault(err)
}

// exec runs the statements that are not empty.
func exec(ctx context.Context, s Session, statements ...string) error {
	_, err := s.Run(ctx, plain(statements...))
	return err
}

func plain(texts ...string) (statements []*Statement) {
	for _, sql := range slices.DeleteFunc(slices.Clone(texts), func(sql string) bool { return sql == "" }) {
		statements = append(statements, &Statement{SQL: sql})
	}
	return statements
}

// number returns the first value of a query's last row, or 0 if there is none.
func number(ctx context.Context, q Querier, query string) (n int64, err error) {
	err = q.Query(ctx, query, nil, func(row []Value) error {
		n = row[0].number()
		return nil
	})
	return n, err
}
