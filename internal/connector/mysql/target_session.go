package mysql

import (
	"bytes"
	"context"
	"database/sql"
	sqldriver "database/sql/driver"
	"encoding/hex"
	"errors"
	"strconv"
	"strings"
	"time"

	driver "github.com/go-sql-driver/mysql"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// packetBytes is the size at which the statements for a set of rows are sent.
const packetBytes = 1 << 20

var errTooLarge = errors.New("it is larger than the server's max_allowed_packet")

// session implements relational.Session. Rows travel as literals, many in a packet.
type session struct {
	conn      *sql.Conn
	maxPacket int
	begun     bool
	text      []byte
}

func (s *session) Release() {
	if s.begun {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		if _, err := s.conn.ExecContext(ctx, "ROLLBACK; DO RELEASE_ALL_LOCKS()"); err != nil {
			_ = s.conn.Raw(func(any) error { return sqldriver.ErrBadConn }) // This keeps it out of the pool.
		}
	}
	_ = s.conn.Close()
}

func (s *session) Query(ctx context.Context, query string, _ []relational.Value, each func([]relational.Value) error) error {
	_, err := s.send(ctx, query, each)
	return err
}

// send runs one or more statements, and returns the rows that they have matched or given to each.
func (s *session) send(ctx context.Context, query string, each func([]relational.Value) error) (count int64, err error) {
	if len(query) >= s.maxPacket-8 {
		return 0, errTooLarge
	}
	if s.begun = s.begun || strings.HasPrefix(query, begin); each != nil {
		return s.read(ctx, query, each)
	}
	err = s.conn.Raw(func(conn any) error {
		result, err := conn.(sqldriver.ExecerContext).ExecContext(ctx, query, nil)
		if err == nil {
			for _, n := range result.(driver.Result).AllRowsAffected() {
				count += n
			}
		}
		return err
	})
	return count, err
}

// textValue takes any value as text.
type textValue struct{ *relational.Value }

func (v textValue) Scan(src any) error {
	v.Class, v.Bytes = relational.Text, v.Bytes[:0]
	switch src := src.(type) {
	case []byte:
		v.Bytes = append(v.Bytes, src...)
	case int64:
		v.Bytes = strconv.AppendInt(v.Bytes, src, 10)
	case uint64:
		v.Bytes = strconv.AppendUint(v.Bytes, src, 10)
	case float64:
		v.Bytes = strconv.AppendFloat(v.Bytes, src, 'g', -1, 64)
	case float32:
		v.Bytes = strconv.AppendFloat(v.Bytes, float64(src), 'g', -1, 32)
	default:
		v.Class = relational.Null
	}
	return nil
}

func (s *session) read(ctx context.Context, query string, each func([]relational.Value) error) (count int64, err error) {
	rows, err := s.conn.QueryContext(ctx, query)
	if err != nil {
		return 0, err
	}
	defer rows.Close()
	names, err := rows.Columns()
	row, into := make([]relational.Value, len(names)), make([]any, len(names))
	for i := range row {
		into[i] = textValue{&row[i]}
	}
	for ; err == nil && rows.Next(); count++ {
		if err = rows.Scan(into...); err == nil {
			err = each(row)
		}
	}
	if err != nil {
		return count, err
	}
	return count, rows.Err()
}

func (s *session) Run(ctx context.Context, statements []*relational.Statement) (int, error) {
	for i, statement := range statements {
		var err error
		if statement.Verb == relational.Plain {
			statement.Count, err = s.send(ctx, statement.SQL, statement.Each)
		} else {
			err = s.runRows(ctx, statement)
		}
		if err != nil {
			return i, err
		}
	}
	return len(statements), nil
}

func (s *session) runRows(ctx context.Context, statement *relational.Statement) error {
	head, between, tail := frame(statement)
	var packet, row []byte
	flush := func() error {
		n, err := s.send(ctx, head+string(packet)+tail, statement.Each)
		statement.Count, packet = statement.Count+n, packet[:0]
		return err
	}
	// The optimizer gives up on an index if it has too many ranges to weigh.
	const maxKeys = 1000
	statement.Count = 0
	for i := range statement.Rows {
		row = s.appendRow(row[:0], statement, i)
		if len(packet) > 0 && (len(packet)+len(row) > min(packetBytes, s.maxPacket/2) || statement.Match != nil && i%maxKeys == 0) {
			if err := flush(); err != nil {
				return err
			}
		}
		if len(packet) > 0 {
			packet = append(packet, between...)
		}
		packet = append(packet, row...)
	}
	return flush()
}

// frame returns the text before, between and after those of a statement's rows.
func frame(s *relational.Statement) (head, between, tail string) {
	switch s.Verb {
	case relational.Insert:
		return "INSERT INTO " + s.Table + " (" + relational.Names("", s.Set) + ") VALUES (", "),(", ")"
	case relational.Update:
		head = "UPDATE " + s.Table + " t SET "
		return head, ";" + head, ""
	case relational.Remove:
		head = "DELETE FROM " + s.Table + " WHERE "
		return head, ";" + head, ""
	case relational.Delete:
		return "DELETE t FROM " + s.Table + " t WHERE (", " OR ", ")" + s.Where
	}
	return s.SQL + " FROM " + s.Table + " t WHERE (", " OR ", ")" + s.Where
}

func (s *session) appendRow(dst []byte, statement *relational.Statement, i int) []byte {
	for n, f := range statement.Set {
		if n > 0 {
			dst = append(dst, ',')
		}
		if statement.Verb == relational.Update {
			dst = append(append(dst, f.Quoted...), '=')
		}
		dst = s.appendCell(dst, f, statement.Batch, statement.Rows[i])
	}
	if statement.Verb == relational.Update {
		dst = append(dst, " WHERE "...)
	}
	for n, f := range statement.Match {
		if n > 0 {
			dst = append(dst, " AND "...)
		}
		if statement.Verb == relational.Remove {
			dst = s.appendExactly(dst, f, statement.Batch, statement.Keys[i])
		} else {
			dst = s.appendCell(append(append(append(dst, "t."...), f.Quoted...), '='), f, statement.Batch, statement.Keys[i])
		}
	}
	if statement.Verb == relational.Remove {
		dst = strconv.AppendInt(append(dst, " LIMIT "...), int64(statement.Copies[i]), 10)
	}
	return dst
}

// appendExactly appends the condition that a column has a cell's value, whatever its collation.
func (s *session) appendExactly(dst []byte, f *relational.Field, b *change.Batch, row int32) []byte {
	dst = append(append(dst, f.Quoted...), "<=>"...)
	if f.Facts == "json" {
		return append(s.appendCell(append(dst, "CAST("...), f, b, row), " AS JSON)"...)
	}
	if dst = s.appendCell(dst, f, b, row); !f.Exact && f.Holds.Kind == change.String {
		dst = append(append(append(dst, " AND CAST(CONVERT("...), f.Quoted...), " USING utf8mb4) AS BINARY)<=>CAST("...)
		dst = append(s.appendCell(dst, f, b, row), " AS BINARY)"...)
	}
	return dst
}

func (s *session) appendCell(dst []byte, f *relational.Field, b *change.Batch, row int32) []byte {
	v := &b.Columns[f.Index]
	if v.States[row] != change.Present {
		return append(dst, "NULL"...)
	}
	cell, text := v.Cell(int(row)), v.Cell(int(row))
	if !f.From.IsText() && f.Holds.Kind != change.Bytes {
		s.text = relational.AppendText(s.text[:0], f.From, cell)
		text = s.text
	}
	switch f.Holds.Kind {
	case change.Bytes:
		return append(hex.AppendEncode(append(dst, "X'"...), cell), '\'')
	case change.Float32, change.Float64:
		return strconv.AppendFloat(dst, change.Float(cell), 'e', -1, 64)
	case change.TimestampTZ:
		text = bytes.TrimSuffix(text, []byte("Z"))
	case change.Bool, change.Int16, change.Int32, change.Int64, change.Decimal:
		// In quotes, a number would be compared as a double.
		if f.From.Kind == change.Bool {
			return append(dst, '0'+cell[0])
		} else if f.Facts != "longtext" && f.Facts != "varchar" && len(text) > 0 && len(bytes.Trim(bytes.TrimPrefix(text, []byte("-")), ".0123456789")) == 0 {
			return append(dst, text...)
		}
	}
	return appendLiteral(dst, text)
}
