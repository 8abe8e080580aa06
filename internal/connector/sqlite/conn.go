package sqlite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"modernc.org/libc"
	_ "modernc.org/sqlite" // Its init prepares the library.
	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// lockPatience is how long a statement waits for the application's lock.
const lockPatience = 5 * time.Second

// conn is a connection for one goroutine at a time. It calls SQLite directly,
// because database/sql allocates for each cell and turns text into times.
type conn struct {
	tls *libc.TLS
	db  uintptr
	// prepared keeps the statements that have arguments, since those are run again.
	prepared map[string]*statement
}

type statement struct {
	handle uintptr
	row    []relational.Value
}

// sqlError is an error that SQLite reported.
type sqlError struct {
	code int32
	text string
}

func (e *sqlError) Error() string { return e.text }

func hasCode(err error, code int32) bool {
	e, ok := errors.AsType[*sqlError](err)
	return ok && e.code == code
}

// connect opens a file that exists: for reading only, if it is write-protected.
func connect(path string) (*conn, error) { return connectWith(path, 0) }

func connectWith(path string, flags int32) (*conn, error) {
	c := &conn{tls: libc.NewTLS(), prepared: map[string]*statement{}}
	var code int32
	c.db = c.create(path, func(name, out uintptr) {
		code = lib.Xsqlite3_open_v2(c.tls, name, out, lib.SQLITE_OPEN_READWRITE|lib.SQLITE_OPEN_NOMUTEX|flags, 0)
	})
	if err := c.check(code); err != nil {
		c.close()
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	return c, nil
}

// create calls a function that takes a C string and stores a handle.
func (c *conn) create(text string, call func(text, out uintptr)) uintptr {
	const word = 8
	out := c.tls.Alloc(word)
	defer c.tls.Free(word)
	libc.AtomicStorePUintptr(out, 0)
	withBytes(c, text, func(p uintptr) { call(p, out) })
	return libc.AtomicLoadPUintptr(out)
}

// withBytes lends use a copy of data in C memory, with a NUL after it.
func withBytes[T string | []byte](c *conn, data T, use func(uintptr)) {
	size := len(data) + 1
	p := c.tls.Alloc(size)
	defer c.tls.Free(size)
	buffer := libc.GoBytes(p, size)
	buffer[copy(buffer, data)] = 0
	use(p)
}

// close also rolls back a transaction that is open.
func (c *conn) close() {
	for _, s := range c.prepared {
		lib.Xsqlite3_finalize(c.tls, s.handle)
	}
	lib.Xsqlite3_close_v2(c.tls, c.db)
	c.tls.Close()
}

func (c *conn) check(code int32) error {
	if code == lib.SQLITE_OK || code == lib.SQLITE_DONE {
		return nil
	}
	err := &sqlError{code, libc.GoString(lib.Xsqlite3_errmsg(c.tls, c.db))}
	switch code {
	case lib.SQLITE_NOTADB, lib.SQLITE_CORRUPT:
		return change.Faultf(change.StopJob, "%w", err).WithFix("name a sound, unencrypted SQLite file; `PRAGMA integrity_check` tests one")
	case lib.SQLITE_READONLY:
		return change.Faultf(change.StopJob, "%w", err).WithFix(fixReadOnly)
	}
	return err
}

const fixReadOnly = "let this user write to the file and its folder, or copy it once with `--load initial`"

// patiently repeats a call while the database is locked. SQLite's own waiting
// ignores ctx, and pauses so long that a busy writer shuts it out.
func patiently(ctx context.Context, call func() int32) int32 {
	code := call()
	if code != lib.SQLITE_BUSY {
		return code
	}
	for start := time.Now(); code == lib.SQLITE_BUSY && ctx.Err() == nil && time.Since(start) < lockPatience; code = call() {
		time.Sleep(200*time.Microsecond + time.Since(start)/200)
	}
	return code
}

func (c *conn) prepare(ctx context.Context, sql string) (*statement, error) {
	var code int32
	handle := c.create(sql, func(text, out uintptr) {
		code = patiently(ctx, func() int32 { return lib.Xsqlite3_prepare_v2(c.tls, c.db, text, -1, out, 0) })
	})
	return &statement{handle: handle}, c.check(code)
}

// Query runs one statement, and implements relational.Querier.
func (c *conn) Query(ctx context.Context, sql string, args []relational.Value, each func([]relational.Value) error) error {
	s := c.prepared[sql]
	if s == nil {
		var err error
		if s, err = c.prepare(ctx, sql); err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		if len(args) > 0 {
			c.prepared[sql] = s
		} else {
			defer lib.Xsqlite3_finalize(c.tls, s.handle)
		}
	}
	defer lib.Xsqlite3_reset(c.tls, s.handle)
	for i := range args {
		if err := c.check(c.bind(s.handle, int32(i+1), &args[i])); err != nil {
			return err
		}
	}
	code := patiently(ctx, func() int32 { return lib.Xsqlite3_step(c.tls, s.handle) })
	// A step prepares the statement again after a schema change, which may widen it.
	width := int(lib.Xsqlite3_column_count(c.tls, s.handle))
	s.row = slices.Grow(s.row[:0], width)[:width]
	for n := 0; code == lib.SQLITE_ROW; n++ {
		if n%256 == 0 && ctx.Err() != nil {
			return ctx.Err()
		}
		if each != nil {
			c.read(s)
			if err := each(s.row); err != nil {
				return err
			}
		}
		code = lib.Xsqlite3_step(c.tls, s.handle)
	}
	if err := c.check(code); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	return nil
}

func (c *conn) bind(handle uintptr, i int32, v *relational.Value) (code int32) {
	const transient = ^uintptr(0)
	switch v.Class {
	case relational.Integer:
		code = lib.Xsqlite3_bind_int64(c.tls, handle, i, v.Int)
	case relational.Real:
		code = lib.Xsqlite3_bind_double(c.tls, handle, i, v.Float)
	case relational.Text:
		withBytes(c, v.Bytes, func(p uintptr) { code = lib.Xsqlite3_bind_text(c.tls, handle, i, p, int32(len(v.Bytes)), transient) })
	case relational.Blob:
		withBytes(c, v.Bytes, func(p uintptr) { code = lib.Xsqlite3_bind_blob(c.tls, handle, i, p, int32(len(v.Bytes)), transient) })
	default:
		code = lib.Xsqlite3_bind_null(c.tls, handle, i)
	}
	return code
}

// read points the statement's row at SQLite's own buffers.
func (c *conn) read(s *statement) {
	for i := range s.row {
		v, cell := &s.row[i], lib.Xsqlite3_column_value(c.tls, s.handle, int32(i))
		*v = relational.Value{}
		var data uintptr
		switch lib.Xsqlite3_value_type(c.tls, cell) {
		case lib.SQLITE_INTEGER:
			v.Class, v.Int = relational.Integer, lib.Xsqlite3_value_int64(c.tls, cell)
		case lib.SQLITE_FLOAT:
			v.Class, v.Float = relational.Real, lib.Xsqlite3_value_double(c.tls, cell)
		case lib.SQLITE_TEXT:
			v.Class, data = relational.Text, lib.Xsqlite3_value_text(c.tls, cell)
		case lib.SQLITE_BLOB:
			v.Class, data = relational.Blob, lib.Xsqlite3_value_blob(c.tls, cell)
		}
		if data != 0 {
			v.Bytes = libc.GoBytes(data, int(lib.Xsqlite3_value_bytes(c.tls, cell)))
		}
	}
}

// exec runs statements in order.
func (c *conn) exec(ctx context.Context, statements ...string) error {
	for _, sql := range statements {
		if err := c.Query(ctx, sql, nil, nil); err != nil {
			return err
		}
	}
	return nil
}

// number returns the first value of a query's last row, or 0 if that is no integer.
func (c *conn) number(ctx context.Context, sql string) (n int64, err error) {
	err = c.Query(ctx, sql, nil, func(row []relational.Value) error {
		n = row[0].Int
		return nil
	})
	return n, err
}

func (c *conn) readOnly() (is bool) {
	withBytes(c, mainSchema, func(name uintptr) { is = lib.Xsqlite3_db_readonly(c.tls, c.db, name) == 1 })
	return is
}

// copyTo copies the database page by page, as the open transaction sees it.
func (c *conn) copyTo(to *conn) error {
	var backup uintptr
	withBytes(c, mainSchema, func(name uintptr) { backup = lib.Xsqlite3_backup_init(c.tls, to.db, name, c.db, name) })
	if backup == 0 {
		return to.check(lib.SQLITE_ERROR)
	}
	code := lib.Xsqlite3_backup_step(c.tls, backup, -1)
	lib.Xsqlite3_backup_finish(c.tls, backup)
	return to.check(code)
}

// quote uses backticks, because SQLite takes an unknown name in double quotes for a string.
func quote(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func literal(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }
