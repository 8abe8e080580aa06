package relational

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"math"
	"math/bits"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

var le = binary.LittleEndian

// AppendText appends a cell as text that ParseText reads back. Times are in
// UTC, with a Z where they have a zone, and a list is a JSON array.
func AppendText(dst []byte, t change.Type, cell []byte) []byte {
	switch t.Kind {
	case change.Bool:
		return strconv.AppendBool(dst, cell[0] != 0)
	case change.Int16, change.Int32, change.Int64:
		return strconv.AppendInt(dst, change.Int(cell), 10)
	case change.Float32, change.Float64:
		return strconv.AppendFloat(dst, change.Float(cell), 'g', -1, 8*len(cell))
	case change.Decimal:
		return appendDecimal(dst, cell, t.Scale)
	case change.Date, change.Timestamp, change.TimestampTZ:
		return appendTime(dst, t.Kind, change.Int(cell))
	case change.Bytes:
		return hex.AppendEncode(append(dst, `\x`...), cell)
	case change.List:
		return appendList(dst, *t.Elem, cell)
	}
	return append(dst, cell...)
}

func appendDecimal(dst, cell []byte, scale int) []byte {
	lo := le.Uint64(cell)
	hi := uint64(int64(lo) >> 63)
	if len(cell) == 16 {
		hi = le.Uint64(cell[8:])
	}
	if int64(hi) < 0 {
		var borrow uint64
		lo, borrow = bits.Sub64(0, lo, 0)
		hi, dst = -hi-borrow, append(dst, '-')
	}
	var room [change.MaxPrecision + 3]byte
	at := len(room)
	for digits := 0; hi|lo != 0 || digits <= scale; digits++ {
		if digits == scale && scale > 0 {
			at--
			room[at] = '.'
		}
		var digit uint64
		lo, digit = bits.Div64(hi%10, lo, 10)
		hi, at = hi/10, at-1
		room[at] = '0' + byte(digit)
	}
	return append(dst, room[at:]...)
}

func appendTime(dst []byte, kind change.Kind, n int64) []byte {
	switch {
	case n == change.TimestampInfinity, kind == change.Date && n == change.DateInfinity:
		return append(dst, "infinity"...)
	case n == change.TimestampNegInfinity, kind == change.Date && n == change.DateNegInfinity:
		return append(dst, "-infinity"...)
	case kind == change.Date:
		return time.Unix(n*86400, 0).UTC().AppendFormat(dst, time.DateOnly)
	}
	dst = time.UnixMicro(n).UTC().AppendFormat(dst, "2006-01-02 15:04:05.000000")
	if kind == change.TimestampTZ {
		dst = append(dst, 'Z')
	}
	return dst
}

func appendList(dst []byte, t change.Type, cell []byte) []byte {
	dst = append(dst, '[')
	start := len(dst)
	for element, present := range change.Elements(cell) {
		if len(dst) > start {
			dst = append(dst, ',')
		}
		switch {
		case !present:
			dst = append(dst, "null"...)
		case t.IsText():
			dst = appendJSONString(dst, element)
		case t.Kind == change.Bytes:
			dst = append(hex.AppendEncode(append(dst, `"\\x`...), element), '"')
		case t.Kind == change.Bool, isInteger(t), t.Kind == change.Decimal, isFloat(t) && isFinite(element):
			dst = AppendText(dst, t, element)
		default:
			dst = append(AppendText(append(dst, '"'), t, element), '"')
		}
	}
	return append(dst, ']')
}

func appendJSONString(dst, text []byte) []byte {
	dst = append(dst, '"')
	for i, c := range text {
		switch {
		case c == '"', c == '\\':
			dst = append(dst, '\\', c)
		case c < ' ':
			dst = hex.AppendEncode(append(dst, `\u00`...), text[i:i+1])
		default:
			dst = append(dst, c)
		}
	}
	return append(dst, '"')
}

// ParseText appends the cell for a text of AppendText, or for the like from a database.
func ParseText(dst []byte, t change.Type, text []byte) ([]byte, error) {
	switch t.Kind {
	case change.Bool:
		if is, err := strconv.ParseBool(string(text)); err != nil || !is {
			return append(dst, 0), err
		}
		return append(dst, 1), nil
	case change.Int16, change.Int32, change.Int64:
		if whole, fraction, _ := bytes.Cut(text, []byte(".")); len(bytes.Trim(fraction, "0")) == 0 {
			text = whole
		}
		n, err := strconv.ParseInt(string(text), 10, 8*t.Width())
		return appendInt(dst, t, n), err
	case change.Float32:
		f, err := strconv.ParseFloat(string(text), 32)
		return le.AppendUint32(dst, math.Float32bits(float32(f))), err
	case change.Float64:
		f, err := strconv.ParseFloat(string(text), 64)
		if math.IsNaN(f) {
			f = math.NaN()
		}
		return le.AppendUint64(dst, math.Float64bits(f)), err
	case change.Decimal:
		return change.AppendDecimal(dst, text, t)
	case change.Date, change.Timestamp, change.TimestampTZ:
		n, err := parseTime(t.Kind, string(text))
		return appendInt(dst, t, n), err
	case change.Bytes:
		return hex.AppendDecode(dst, bytes.TrimPrefix(text, []byte(`\x`)))
	case change.List:
		return parseList(dst, *t.Elem, text)
	}
	return append(dst, text...), nil
}

func appendInt(dst []byte, t change.Type, n int64) []byte {
	if t.Width() == 4 {
		return le.AppendUint32(dst, uint32(n))
	}
	return le.AppendUint64(dst, uint64(n))
}

var errNotTime = errors.New("it is not a date or a time")

func parseTime(kind change.Kind, text string) (int64, error) {
	unsigned, negative := strings.CutPrefix(text, "-")
	if unsigned == "infinity" {
		n := int64(change.TimestampInfinity)
		if kind == change.Date {
			n = change.DateInfinity
		}
		if negative {
			n = ^n
		}
		return n, nil
	}
	// time.Parse knows only years of four digits, so it is given a leap year.
	digits, rest, _ := strings.Cut(strings.TrimSuffix(unsigned, "Z"), "-")
	layout := time.DateTime
	if len(rest) == len("01-02") {
		layout = time.DateOnly
	}
	year, errYear := strconv.Atoi(digits)
	moment, err := time.Parse(layout, "2000-"+rest)
	if errYear != nil || err != nil {
		return 0, errNotTime
	}
	if negative {
		year = -year
	}
	if moment = moment.AddDate(year-2000, 0, 0); kind == change.Date {
		return moment.Unix() / 86400, nil
	}
	return moment.UnixMicro(), nil
}

func parseList(dst []byte, t change.Type, text []byte) ([]byte, error) {
	var elements []json.RawMessage
	if err := json.Unmarshal(text, &elements); err != nil {
		return dst, err
	}
	for _, element := range elements {
		if string(element) == "null" {
			dst = change.AppendNullElement(dst)
			continue
		}
		if unquoted := ""; json.Unmarshal(element, &unquoted) == nil {
			element = []byte(unquoted)
		}
		cell, err := ParseText(nil, t, element)
		if err != nil {
			return dst, err
		}
		dst = change.AppendElement(dst, cell)
	}
	return dst, nil
}

// CellDecoder returns the Decoder that turns a value other than NULL into a cell by parse.
func CellDecoder(parse func(dst []byte, v *Value) ([]byte, error)) Decoder {
	return func(v *change.Vector, value *Value) error {
		if value.Class == Null {
			v.AppendEmpty(change.Null)
			return nil
		}
		data, err := parse(v.Data, value)
		if err == nil {
			v.Data = data
			v.Seal()
		}
		return err
	}
}

// ParseValue appends the cell for a value that holds a number, bytes, or a text of AppendText.
func ParseValue(dst []byte, t change.Type, v *Value) ([]byte, error) {
	var room [32]byte
	switch {
	case v.Class == Integer:
		return ParseText(dst, t, strconv.AppendInt(room[:0], v.Int, 10))
	case v.Class == Real:
		return ParseText(dst, t, strconv.AppendFloat(room[:0], v.Float, 'f', -1, 64))
	case v.Class == Blob && t.Kind == change.Bytes:
		return append(dst, v.Bytes...), nil
	}
	return ParseText(dst, t, v.Bytes)
}

// number returns an integer of our own tables, whichever way the driver gives it.
func (v *Value) number() int64 {
	if v.Class == Integer {
		return v.Int
	}
	n, _ := strconv.ParseInt(string(v.Bytes), 10, 64)
	return n
}
