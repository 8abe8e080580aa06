package sqlite

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/relational"
)

// session implements relational.Session. SQLite is in this process, so a prepared statement for each row is its bulk path.
type session struct {
	*conn
	db    *database
	write bool
	// file is nil if the connection is not to be used again.
	file fs.FileInfo
}

func (s *session) Release() {
	d := s.db
	if s.write {
		defer func() { <-d.writer }()
	}
	if s.conn == nil {
		return
	}
	sound := lib.Xsqlite3_get_autocommit(s.tls, s.conn.db) != 0 || s.exec(context.Background(), "ROLLBACK") == nil
	d.mu.Lock()
	defer d.mu.Unlock()
	const maxPrepared = 1000
	if sound && os.SameFile(d.file, s.file) && len(s.prepared) < maxPrepared {
		d.idle[s.write] = append(d.idle[s.write], s.conn)
	} else {
		s.close()
	}
}

// busy tells those who wait that the session is at work, until the function that it returns is called.
func (s *session) busy() func() {
	if !s.write {
		return func() {}
	}
	s.db.lastUse.Store(0)
	return func() { s.db.lastUse.Store(time.Now().UnixNano()) }
}

func (s *session) Query(ctx context.Context, sql string, args []relational.Value, each func([]relational.Value) error) error {
	defer s.busy()()
	return s.conn.Query(ctx, sql, args, each)
}

func (s *session) Run(ctx context.Context, statements []*relational.Statement) (int, error) {
	defer s.busy()()
	for i, statement := range statements {
		if err := s.run(ctx, statement); err != nil {
			return i, err
		}
	}
	return len(statements), nil
}

func (s *session) run(ctx context.Context, statement *relational.Statement) error {
	statement.Count = 0
	each := statement.Each
	if each != nil {
		each = func(row []relational.Value) error {
			statement.Count++
			return statement.Each(row)
		}
	}
	sql := render(statement)
	// This overrides a table's own ON CONFLICT, which could drop or replace a row in silence.
	if verb, rest, _ := strings.Cut(sql, " "); verb == "INSERT" || verb == "UPDATE" {
		sql = verb + " OR ABORT " + rest
	}
	once := func(args []relational.Value) error {
		err := s.conn.Query(ctx, sql, args, each)
		if each == nil {
			statement.Count += int64(lib.Xsqlite3_changes(s.tls, s.conn.db))
		}
		return err
	}
	if statement.Verb == relational.Plain {
		return once(nil)
	}
	set, match := encoders(statement.Set), encoders(statement.Match)
	var args []relational.Value
	for i, row := range statement.Rows {
		args = appendArguments(appendArguments(args[:0], set, statement.Batch, row), match, statement.Batch, statement.Keys[i])
		if statement.Copies != nil {
			args = append(args, relational.Int(int64(statement.Copies[i])))
		}
		if err := once(args); err != nil {
			return err
		}
	}
	return nil
}

func render(s *relational.Statement) string {
	list := func(fields []*relational.Field, separator, format string) string {
		return relational.Join(fields, separator, func(_ int, f *relational.Field) string { return fmt.Sprintf(format, f.Quoted) })
	}
	where := " AS t WHERE " + list(s.Match, " AND ", "t.%s = ?") + s.Where
	switch s.Verb {
	case relational.Insert:
		return "INSERT INTO " + s.Table + " (" + relational.Names("", s.Set) + ") VALUES (?" + strings.Repeat(", ?", len(s.Set)-1) + ")"
	case relational.Update:
		return "UPDATE " + s.Table + " SET " + list(s.Set, ", ", "%s = ?") + " WHERE " + list(s.Match, " AND ", "%s = ?")
	case relational.Delete:
		return "DELETE FROM " + s.Table + where
	case relational.Select:
		return s.SQL + " FROM " + s.Table + where
	case relational.Remove:
		// Row values keep the expression shallow, however many columns there are.
		return fmt.Sprintf("DELETE FROM %[1]s WHERE _rowid_ IN (SELECT _rowid_ FROM %[1]s WHERE (%s) IS (?%s) LIMIT ?)",
			s.Table, relational.Names("", s.Match), " COLLATE BINARY"+strings.Repeat(", ? COLLATE BINARY", len(s.Match)-1))
	}
	return s.SQL
}
