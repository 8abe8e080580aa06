package postgres

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// copyFrom is the number of rows from which a COPY is worth its round trips.
const copyFrom = 128

// session implements relational.Session. A statement's rows travel as one array for each column.
type session struct {
	db     *database
	pooled *pgxpool.Conn
	conn   *pgconn.PgConn
	row    []relational.Value
}

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func (s *session) Release() {
	if !s.conn.IsClosed() && s.conn.TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = s.conn.Exec(ctx, "ROLLBACK").Close() // If it fails, the pool closes the connection.
	}
	s.pooled.Release()
}

func (s *session) Query(ctx context.Context, sql string, _ []relational.Value, each func([]relational.Value) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	_, err := s.read(s.conn.ExecParams(ctx, sql, nil, nil, nil, nil), each, cancel)
	return err
}

// read calls abort, which spares it the remaining rows, if each fails.
func (s *session) read(result *pgconn.ResultReader, each func([]relational.Value) error, abort func()) (int64, error) {
	for each != nil && result.NextRow() {
		s.row = s.row[:0]
		for _, text := range result.Values() {
			if text == nil {
				s.row = append(s.row, relational.Value{})
			} else {
				s.row = append(s.row, relational.Value{Class: relational.Text, Bytes: text})
			}
		}
		if err := each(s.row); err != nil {
			if s.conn.TxStatus() == 'I' && result.NextRow() {
				abort()
			}
			_, _ = result.Close()
			return 0, err
		}
	}
	tag, err := result.Close()
	return tag.RowsAffected(), err
}

func (s *session) Run(ctx context.Context, statements []*relational.Statement) (done int, err error) {
	buffer := buffers.Get().(*[]byte)
	defer buffers.Put(buffer)
	for done < len(statements) && err == nil {
		rest := statements[done:]
		n := slices.IndexFunc(rest, suitsCopy)
		switch {
		case n == 0:
			if err = s.copyIn(ctx, rest[0], buffer); err == nil {
				done++
			}
		case n < 0:
			n = len(rest)
			fallthrough
		default:
			n, err = s.pipeline(ctx, rest[:n], buffer)
			done += n
		}
	}
	if done < len(statements) {
		err = s.db.newLabel(statements[done], err)
	}
	return done, err
}

// newLabel explains an enum label that the log has brought before the source's catalog was read again.
func (d *database) newLabel(statement *relational.Statement, err error) error {
	pg, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || pg.Routine != "enum_in" && pg.Routine != "enum_recv" ||
		!slices.ContainsFunc(statement.Set, func(f *relational.Field) bool { return f.Exact && factsOf(f).Base >= 16384 }) {
		return err
	}
	if _, again := d.unknownLabels.LoadOrStore(statement.Table+pg.Message, true); again {
		return change.Faultf(change.Reload, "the source no longer has an enum label that its log has: %s", pg.Message)
	}
	return fmt.Errorf("the target has yet to get a new enum label: %s", pg.Message)
}

func suitsCopy(s *relational.Statement) bool {
	return s.Verb == relational.Insert && len(s.Rows) >= copyFrom && !slices.ContainsFunc(s.Set, func(f *relational.Field) bool { return !newEncoder(f).direct })
}

func (s *session) copyIn(ctx context.Context, statement *relational.Statement, buffer *[]byte) error {
	encoders := make([]encoder, len(statement.Set))
	for i, f := range statement.Set {
		encoders[i] = newEncoder(f)
	}
	data := append((*buffer)[:0], "PGCOPY\n\xff\r\n\x00\x00\x00\x00\x00\x00\x00\x00\x00"...)
	for _, row := range statement.Rows {
		data = be.AppendUint16(data, uint16(len(encoders)))
		for i, f := range statement.Set {
			data = encoders[i].appendField(data, &statement.Batch.Columns[f.Index], row)
		}
	}
	*buffer = append(data, 0xff, 0xff)
	tag, err := s.conn.CopyFrom(ctx, bytes.NewReader(*buffer), "COPY "+statement.Table+" ("+relational.Names("", statement.Set)+") FROM STDIN (FORMAT binary)")
	statement.Count = tag.RowsAffected()
	return err
}

// pipeline runs statements in one round trip.
func (s *session) pipeline(ctx context.Context, statements []*relational.Statement, buffer *[]byte) (done int, err error) {
	var batch pgconn.Batch
	for _, statement := range statements {
		a := arrays{statement: statement, data: (*buffer)[:0]}
		sql := a.render()
		batch.ExecParams(sql, a.values(), a.oids, []int16{pgtype.BinaryFormatCode}, nil)
		*buffer = a.data
	}
	results := s.conn.ExecBatch(ctx, &batch)
	for err == nil && done < len(statements) && results.NextResult() {
		if statements[done].Count, err = s.read(results.ResultReader(), statements[done].Each, func() {}); err == nil {
			done++
		}
	}
	if closed := results.Close(); err == nil {
		err = closed
	}
	return done, err
}

// arrays are the parameters of a statement, which it reads as the table s.
type arrays struct {
	statement *relational.Statement
	data      []byte
	ends      []int
	oids      []uint32
}

// add returns the column of s for the array that has just been appended.
func (a *arrays) add(oid uint32) string {
	a.ends, a.oids = append(a.ends, len(a.data)), append(a.oids, arrayOf[oid])
	return fmt.Sprint("s.c", len(a.ends))
}

func (a *arrays) values() (values [][]byte) {
	start := 0
	for _, end := range a.ends {
		values, start = append(values, a.data[start:end]), end
	}
	return values
}

// cells returns an expression for a field's cells. The cast has no modifier, so an assignment refuses what it would cut.
func (a *arrays) cells(f *relational.Field, rows []int32) string {
	e := newEncoder(f)
	a.data = appendArrayHeader(a.data, e.oid, len(rows))
	for _, row := range rows {
		a.data = e.appendField(a.data, &a.statement.Batch.Columns[f.Index], row)
	}
	return a.add(e.oid) + "::" + factsOf(f).Bare
}

// table must follow every other method that adds an array.
func (a *arrays) table() string {
	columns := make([]string, len(a.oids))
	for i := range columns {
		columns[i] = fmt.Sprintf("unnest($%d) AS c%[1]d", i+1)
	}
	return "(SELECT " + strings.Join(columns, ", ") + ") s"
}

func (a *arrays) render() string {
	s := a.statement
	switch s.Verb {
	case relational.Plain:
		return s.SQL
	case relational.Remove:
		return a.remove()
	case relational.Insert:
		values := relational.Join(s.Set, ", ", func(_ int, f *relational.Field) string { return a.cells(f, s.Rows) })
		return "INSERT INTO " + s.Table + " (" + relational.Names("", s.Set) + ") OVERRIDING SYSTEM VALUE SELECT " + values + " FROM " + a.table()
	}
	set := relational.Join(s.Set, ", ", func(_ int, f *relational.Field) string { return f.Quoted + " = " + a.cells(f, s.Rows) })
	where := " WHERE " + relational.Join(s.Match, " AND ", func(_ int, f *relational.Field) string { return "t." + f.Quoted + f.Equals + a.cells(f, s.Keys) }) + s.Where
	switch s.Verb {
	case relational.Update:
		return "UPDATE " + s.Table + " t SET " + set + " FROM " + a.table() + where
	case relational.Delete:
		return "DELETE FROM " + s.Table + " t USING " + a.table() + where
	}
	return s.SQL + " FROM " + s.Table + " t, " + a.table() + where
}

// remove finds rows by their text, and by our index if the table has it. If not, it scans the table once.
func (a *arrays) remove() string {
	s, cells := a.statement, map[*relational.Field]string{}
	for _, f := range s.Match {
		cells[f] = a.cells(f, s.Keys) + "::" + factsOf(f).Type
	}
	given := func(fields []*relational.Field) string {
		return relational.Join(fields, ", ", func(_ int, f *relational.Field) string { return cells[f] })
	}
	a.data = appendArrayHeader(a.data, pgtype.Int4OID, len(s.Copies))
	for _, n := range s.Copies {
		a.data = be.AppendUint32(be.AppendUint32(a.data, 4), uint32(n))
	}
	copies, same := a.add(pgtype.Int4OID), rowText(relational.Names("t.", s.Match))+" = "+rowText(given(s.Match))
	found := fmt.Sprintf("SELECT * FROM (SELECT t.tableoid AS part, t.ctid AS place, %s - row_number() OVER (PARTITION BY %s) AS spare FROM %s JOIN %s t ON %s) x WHERE spare >= 0",
		copies, rowText(given(s.Match)), a.table(), s.Table, same)
	if fields := hashed(s.Match, func(c *columnFacts) bool { return c.Hashed }); len(fields) > 0 {
		found = fmt.Sprintf("SELECT x.* FROM %s, LATERAL (SELECT t.tableoid AS part, t.ctid AS place FROM %s t WHERE %s = %s AND %s LIMIT %s) x",
			a.table(), s.Table, hashOf(relational.Names("t.", fields)), hashOf(given(fields)), same, copies)
	}
	return "WITH doomed AS MATERIALIZED (" + found + ") DELETE FROM " + s.Table +
		" t WHERE t.ctid = ANY (ARRAY(SELECT place FROM doomed)) AND (t.tableoid, t.ctid) IN (SELECT part, place FROM doomed)"
}
