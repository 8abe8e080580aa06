package postgres

import (
	"errors"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

// badCell remembers the first cell of a row that could not be decoded. The row
// is finished all the same, so that the fault can name its key.
type badCell struct {
	column int
	err    error
}

func (bad *badCell) decode(v *change.Vector, column int, decode codec.Decoder, data []byte) {
	var err error
	if v.Data, err = decode(v.Data, data); err == nil {
		v.Seal()
		return
	}
	v.AppendEmpty(change.Null)
	if bad.err == nil {
		bad.column, bad.err = column, err
	}
}

// fault returns that of b's last row, or nil.
func (bad *badCell) fault(b *change.Batch) error {
	if bad.err == nil || change.ClassOf(bad.err) == change.Reload {
		return bad.err
	}
	return b.BadValue(b.Len()-1, bad.column, bad.err)
}

// unencoded reports whether the database's text may be any bytes. The server would
// fail a whole stream on the first that is not UTF-8. So we take such text
// unchecked, by rawEncoding, and validating stops one table and names the row.
func unencoded(conn *pgx.Conn) bool {
	return conn.PgConn().ParameterStatus("server_encoding") == "SQL_ASCII"
}

const rawEncoding = "client_encoding = 'SQL_ASCII';"

var errNotUTF8 = errors.New("it is not valid UTF-8, and the database has no encoding")

// validating returns a decoder to the type t that also refuses text which is not UTF-8.
func validating(decode codec.Decoder, t change.Type) codec.Decoder {
	if decode == nil {
		return nil
	}
	return func(dst, src []byte) ([]byte, error) {
		start := len(dst)
		dst, err := decode(dst, src)
		if err == nil && !validText(t, dst[start:]) {
			return dst[:start], errNotUTF8
		}
		return dst, err
	}
}

func validText(t change.Type, cell []byte) bool {
	if t.Kind != change.List {
		return !t.IsText() || utf8.Valid(cell)
	}
	for element := range change.Elements(cell) {
		if !validText(*t.Elem, element) {
			return false
		}
	}
	return true
}
