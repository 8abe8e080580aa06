package event

import (
	"errors"
	"strconv"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// The numbers that Debezium gives for infinite timestamps.
const (
	debeziumInfinity    = 9223372036825200000
	debeziumNegInfinity = -9223372036832400000
)

const secondsPerDay = 86400

var errReadAsInfinity = errors.New("consumers of Debezium would read it as infinity")

func timeCodec(t change.Type, flat bool) codec {
	switch {
	case flat:
		return isoCodec(node{Type: "string", Name: "ISO 8601"}, t)
	case t.Kind == change.TimestampTZ:
		return isoCodec(semantic("string", "io.debezium.time.ZonedTimestamp"), t)
	case t.Kind == change.Date:
		return integerCodec(semantic("int32", "io.debezium.time.Date"), t.Width())
	}
	write := func(w *writer, cell []byte) error {
		switch n := change.Int(cell); n {
		case debeziumInfinity, debeziumNegInfinity:
			return errReadAsInfinity
		case change.TimestampInfinity:
			w.long(debeziumInfinity)
		case change.TimestampNegInfinity:
			w.long(debeziumNegInfinity)
		default:
			w.long(n)
		}
		return nil
	}
	read := func(r *reader, dst []byte) []byte {
		n := r.long()
		switch n {
		case debeziumInfinity:
			n = change.TimestampInfinity
		case debeziumNegInfinity:
			n = change.TimestampNegInfinity
		}
		return appendInt(dst, n, 8)
	}
	return codec{semantic("int64", "io.debezium.time.MicroTimestamp"), write, read}
}

func isoCodec(n node, t change.Type) codec {
	infinity, negInfinity := int64(change.TimestampInfinity), int64(change.TimestampNegInfinity)
	if t.Kind == change.Date {
		infinity, negInfinity = change.DateInfinity, change.DateNegInfinity
	}
	write := func(w *writer, cell []byte) error {
		switch n := change.Int(cell); n {
		case infinity:
			w.string("infinity")
		case negInfinity:
			w.string("-infinity")
		default:
			w.scratch = appendISO(w.scratch[:0], t.Kind, n)
			w.text(w.scratch)
		}
		return nil
	}
	read := func(r *reader, dst []byte) []byte {
		switch text := r.text(); string(text) {
		case "infinity":
			return appendInt(dst, infinity, t.Width())
		case "-infinity":
			return appendInt(dst, negInfinity, t.Width())
		default:
			at := parseISO(text)
			if t.Kind == change.Date {
				return appendInt(dst, at.Unix()/secondsPerDay, 4)
			}
			return appendInt(dst, at.UnixMicro(), 8)
		}
	}
	return codec{n, write, read}
}

// appendISO gives a year outside 0000 to 9999 a sign, as Java does.
func appendISO(dst []byte, kind change.Kind, n int64) []byte {
	at := time.UnixMicro(n).UTC()
	if kind == change.Date {
		at = time.Unix(n*secondsPerDay, 0).UTC()
	}
	year, month, day := at.Date()
	if year < 0 {
		dst, year = append(dst, '-'), -year
	} else if year > 9999 {
		dst = append(dst, '+')
	}
	if year > 9999 {
		dst = strconv.AppendInt(dst, int64(year/10000), 10)
	}
	dst = appendPadded(dst, uint64(year), 4)
	dst = appendPair(appendPair(dst, '-', int(month)), '-', day)
	if kind == change.Date {
		return dst
	}
	hour, minute, second := at.Clock()
	dst = appendPair(appendPair(appendPair(dst, 'T', hour), ':', minute), ':', second)
	dst = appendPadded(append(dst, '.'), uint64(at.Nanosecond()/1000), 6)
	if kind == change.TimestampTZ {
		dst = append(dst, 'Z')
	}
	return dst
}

func appendPair(dst []byte, separator byte, n int) []byte {
	return append(dst, separator, byte('0'+n/10), byte('0'+n%10))
}

// parseISO reads the numbers that appendISO wrote. Package time takes only years of four digits.
func parseISO(text []byte) time.Time {
	var parts [8]int
	at, yearSign := 0, 1
	for i, c := range text {
		switch {
		case c >= '0' && c <= '9':
			parts[at] = parts[at]*10 + int(c-'0')
		case i > 0:
			at = min(at+1, len(parts)-1)
		case c == '-':
			yearSign = -1
		}
	}
	return time.Date(yearSign*parts[0], time.Month(parts[1]), parts[2], parts[3], parts[4], parts[5], parts[6]*1000, time.UTC)
}
