package codec

import (
	"bytes"
	"errors"
	"math"
	"strconv"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// The server counts from 2000 and cells from 1970. Both spend the least and
// the greatest integer on the infinities.
const (
	secondsPerDay = 86400
	microsPerDay  = secondsPerDay * 1_000_000
	epochDays     = 10957
	epochMicros   = epochDays * microsPerDay

	utc = "+00" // ends a timestamptz under Settings
)

var errTooLate = errors.New("it is after 294247-01-10 04:00:54.775806, the last time that a timestamp holds")

func decodeDate(dst, src []byte) ([]byte, error) {
	if len(src) != 4 {
		return dst, errMalformed
	}
	days := int32(be.Uint32(src))
	if days != change.DateInfinity && days != change.DateNegInfinity {
		days += epochDays
	}
	return le.AppendUint32(dst, uint32(days)), nil
}

func decodeTimestamp(dst, src []byte) ([]byte, error) {
	if len(src) != 8 {
		return dst, errMalformed
	}
	return appendTimestamp(dst, int64(be.Uint64(src)))
}

// appendTimestamp appends the cell for a timestamp as the server counts it.
func appendTimestamp(dst []byte, micros int64) ([]byte, error) {
	if micros != change.TimestampInfinity && micros != change.TimestampNegInfinity {
		if micros >= change.TimestampInfinity-epochMicros {
			return dst, errTooLate
		}
		micros += epochMicros
	}
	return le.AppendUint64(dst, uint64(micros)), nil
}

func parseDate(dst, src []byte) ([]byte, error) {
	days, rest, ok := cutDate(src)
	switch {
	case ok && len(rest) == 0:
	case string(src) == "infinity":
		days = change.DateInfinity
	case string(src) == "-infinity":
		days = change.DateNegInfinity
	default:
		return dst, errMalformed
	}
	return le.AppendUint32(dst, uint32(days)), nil
}

func timestampParser(zone string) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		days, rest, dateOK := cutDate(src)
		micros, rest, clockOK := cutClock(rest)
		switch {
		case dateOK && clockOK && string(rest) == zone:
			return appendTimestamp(dst, (days-epochDays)*microsPerDay+micros)
		case string(src) == "infinity":
			return appendTimestamp(dst, change.TimestampInfinity)
		case string(src) == "-infinity":
			return appendTimestamp(dst, change.TimestampNegInfinity)
		default:
			return dst, errMalformed
		}
	}
}

// cutDate takes the date from the start of src and the era from its end, and
// returns the days since 1970 and what lies between.
func cutDate(src []byte) (days int64, rest []byte, ok bool) {
	src, bc := bytes.CutSuffix(src, []byte(" BC"))
	number, rest := cutNumber(src, 7)
	if len(src)-len(rest) < 4 || len(rest) < 6 {
		return 0, nil, false
	}
	month, monthOK := pairAfter('-', rest)
	day, dayOK := pairAfter('-', rest[3:])
	year := int(number)
	if bc {
		year = 1 - year
	}
	midnight := time.Date(year, time.Month(month), int(day), 0, 0, 0, 0, time.UTC)
	return midnight.Unix() / secondsPerDay, rest[6:], monthOK && dayOK
}

// cutClock takes " 15:04:05" and a fraction, if any, from the start of src.
func cutClock(src []byte) (micros int64, rest []byte, ok bool) {
	if len(src) < 9 {
		return 0, nil, false
	}
	hour, hourOK := pairAfter(' ', src)
	minute, minuteOK := pairAfter(':', src[3:])
	second, secondOK := pairAfter(':', src[6:])
	micros, rest = ((hour*60+minute)*60+second)*1e6, src[9:]
	if len(rest) > 0 && rest[0] == '.' {
		fraction, after := cutNumber(rest[1:], 6)
		digits := len(rest) - 1 - len(after)
		micros, rest = micros+int64(fraction*pow10[6-digits]), after
	}
	return micros, rest, hourOK && minuteOK && secondOK
}

// pairAfter reads a separator and two digits.
func pairAfter(separator byte, src []byte) (n int64, ok bool) {
	tens, units := src[1]-'0', src[2]-'0'
	return int64(tens)*10 + int64(units), src[0] == separator && tens <= 9 && units <= 9
}

func printDate(dst, src []byte) ([]byte, error) {
	if len(src) != 4 {
		return dst, errMalformed
	}
	days := int32(be.Uint32(src))
	if days == math.MaxInt32 || days == math.MinInt32 {
		return appendInfinity(dst, days < 0), nil
	}
	dst, era := appendDate(dst, int64(days))
	return append(dst, era...), nil
}

func timestampPrinter(zone string) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		if len(src) != 8 {
			return dst, errMalformed
		}
		micros := int64(be.Uint64(src))
		if micros == math.MaxInt64 || micros == math.MinInt64 {
			return appendInfinity(dst, micros < 0), nil
		}
		days, clock := micros/microsPerDay, micros%microsPerDay
		if clock < 0 {
			days, clock = days-1, clock+microsPerDay
		}
		dst, era := appendDate(dst, days)
		dst = appendClock(append(dst, ' '), uint64(clock))
		return append(append(dst, zone...), era...), nil
	}
}

func appendInfinity(dst []byte, negative bool) []byte {
	if negative {
		dst = append(dst, '-')
	}
	return append(dst, "infinity"...)
}

// appendDate prints a date as the server counts it, all but the era that ends the value.
func appendDate(dst []byte, days int64) (out []byte, era string) {
	year, month, day := time.Unix((days+epochDays)*secondsPerDay, 0).UTC().Date()
	if year <= 0 {
		year, era = 1-year, " BC"
	}
	dst = append(appendPadded(dst, uint64(year), 4), '-')
	dst = append(appendPadded(dst, uint64(month), 2), '-')
	return appendPadded(dst, uint64(day), 2), era
}

func appendClock(dst []byte, micros uint64) []byte {
	seconds := micros / 1e6
	dst = append(appendPadded(dst, seconds/3600, 2), ':')
	dst = append(appendPadded(dst, seconds/60%60, 2), ':')
	dst = appendPadded(dst, seconds%60, 2)
	if fraction := micros % 1e6; fraction != 0 {
		dst = bytes.TrimRight(appendPadded(append(dst, '.'), fraction, 6), "0")
	}
	return dst
}

func printTime(dst, src []byte) ([]byte, error) {
	if len(src) != 8 {
		return dst, errMalformed
	}
	return appendClock(dst, be.Uint64(src)), nil
}

func printTimeTZ(dst, src []byte) ([]byte, error) {
	if len(src) != 12 {
		return dst, errMalformed
	}
	secondsWest, sign := int64(int32(be.Uint32(src[8:]))), byte('+')
	if secondsWest > 0 {
		sign = '-'
	}
	dst = append(appendClock(dst, be.Uint64(src)), sign)
	dst = appendClock(dst, magnitude(secondsWest)*1e6)
	zero := []byte(":00") // of the seconds, and then of the minutes
	return bytes.TrimSuffix(bytes.TrimSuffix(dst, zero), zero), nil
}

func magnitude(n int64) uint64 {
	if n < 0 {
		return -uint64(n)
	}
	return uint64(n)
}

// printInterval prints in the style "postgres": -1 years +2 days 03:00:00.
func printInterval(dst, src []byte) ([]byte, error) {
	if len(src) != 16 {
		return dst, errMalformed
	}
	micros, days, months := int64(be.Uint64(src)), int32(be.Uint32(src[8:])), int32(be.Uint32(src[12:]))
	start, afterNegative := len(dst), false
	begin := func(negative bool) {
		if len(dst) > start {
			dst = append(dst, ' ')
		}
		if negative {
			dst = append(dst, '-')
		} else if afterNegative {
			dst = append(dst, '+')
		}
		afterNegative = negative
	}
	units := [...]string{" year", " mon", " day"}
	for i, n := range [...]int32{months / 12, months % 12, days} {
		if n == 0 {
			continue
		}
		begin(n < 0)
		if dst = append(strconv.AppendUint(dst, magnitude(int64(n)), 10), units[i]...); n != 1 {
			dst = append(dst, 's')
		}
	}
	if micros != 0 || len(dst) == start {
		begin(micros < 0)
		dst = appendClock(dst, magnitude(micros))
	}
	return dst, nil
}

// printIntervalOrInfinity is for PostgreSQL 17 and later, where an interval
// with every field at its greatest, or at its least, is infinite.
func printIntervalOrInfinity(dst, src []byte) ([]byte, error) {
	switch string(src) {
	case "\x7f\xff\xff\xff\xff\xff\xff\xff" + "\x7f\xff\xff\xff" + "\x7f\xff\xff\xff":
		return appendInfinity(dst, false), nil
	case "\x80\x00\x00\x00\x00\x00\x00\x00" + "\x80\x00\x00\x00" + "\x80\x00\x00\x00":
		return appendInfinity(dst, true), nil
	default:
		return printInterval(dst, src)
	}
}
