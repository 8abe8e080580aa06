package codec

import (
	"encoding/binary"
	"encoding/hex"
	"math"
	"strconv"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	moneyOID    = 790
	tsvectorOID = 3614
)

// scalars holds the built-in types whose binary form we know. Floats have no
// printer because the server's digits are not always strconv's (1e23).
var scalars = map[uint32]pgType{
	pgtype.BoolOID:        {kind: change.Bool, decode: decodeBool, print: printBool},
	pgtype.Int2OID:        {kind: change.Int16, decode: decodeInt2, print: integerPrinter(decodeInt2)},
	pgtype.Int4OID:        {kind: change.Int32, decode: decodeInt4, print: integerPrinter(decodeInt4)},
	pgtype.Int8OID:        {kind: change.Int64, decode: decodeInt8, print: integerPrinter(decodeInt8)},
	pgtype.OIDOID:         {kind: change.Int64, decode: decodeOID, print: integerPrinter(decodeOID)},
	pgtype.XIDOID:         {kind: change.Int64, decode: decodeOID, print: integerPrinter(decodeOID)},
	pgtype.CIDOID:         {kind: change.Int64, decode: decodeOID, print: integerPrinter(decodeOID)},
	pgtype.Float4OID:      {kind: change.Float32, decode: decodeFloat4},
	pgtype.Float8OID:      {kind: change.Float64, decode: decodeFloat8},
	pgtype.DateOID:        {kind: change.Date, decode: decodeDate, print: printDate},
	pgtype.TimestampOID:   {kind: change.Timestamp, decode: decodeTimestamp, print: timestampPrinter("")},
	pgtype.TimestamptzOID: {kind: change.TimestampTZ, decode: decodeTimestamp, print: timestampPrinter(utc)},
	pgtype.ByteaOID:       {kind: change.Bytes, decode: verbatim, print: printBytea},
	pgtype.NumericOID:     {kind: change.Numeric, print: printNumeric},
	pgtype.UUIDOID:        {kind: change.UUID, print: printUUID},
	pgtype.JSONOID:        {kind: change.JSON, print: verbatim},
	pgtype.JSONBOID:       {kind: change.JSON, print: printVersioned},
	pgtype.JSONPathOID:    {print: printVersioned},
	pgtype.TextOID:        {print: verbatim},
	pgtype.VarcharOID:     {print: verbatim},
	pgtype.BPCharOID:      {print: verbatim},
	pgtype.NameOID:        {print: verbatim},
	pgtype.XMLOID:         {print: verbatim},
	pgtype.QCharOID:       {print: printChar},
	pgtype.TimeOID:        {print: printTime},
	pgtype.TimetzOID:      {print: printTimeTZ},
	pgtype.IntervalOID:    {print: printInterval},
	pgtype.InetOID:        {print: printInet},
	pgtype.CIDROID:        {print: printInet},
	pgtype.MacaddrOID:     {print: printMAC},
	pgtype.Macaddr8OID:    {print: printMAC},
	pgtype.BitOID:         {print: printBits},
	pgtype.VarbitOID:      {print: printBits},
	moneyOID:              {print: printMoney},
	tsvectorOID:           {print: printTSVector},
}

// parsers holds the text decoders of the kinds that have no parameters and are not text.
var parsers = map[change.Kind]Decoder{
	change.Bool:        parseBool,
	change.Int16:       parseInt32,
	change.Int32:       parseInt32,
	change.Int64:       parseInt64,
	change.Float32:     parseFloat4,
	change.Float64:     parseFloat8,
	change.Date:        parseDate,
	change.Timestamp:   timestampParser(""),
	change.TimestampTZ: timestampParser(utc),
	change.Bytes:       parseBytea,
}

// The server sends numbers big-endian, and cells hold them little-endian.
var (
	be = binary.BigEndian
	le = binary.LittleEndian
)

func verbatim(dst, src []byte) ([]byte, error) { return append(dst, src...), nil }

// printVersioned reads text behind a version byte.
func printVersioned(dst, src []byte) ([]byte, error) {
	if len(src) == 0 || src[0] != 1 {
		return dst, errMalformed
	}
	return append(dst, src[1:]...), nil
}

func decodeBool(dst, src []byte) ([]byte, error) {
	if len(src) != 1 || src[0] > 1 {
		return dst, errMalformed
	}
	return append(dst, src[0]), nil
}

func printBool(dst, src []byte) ([]byte, error) {
	if len(src) != 1 || src[0] > 1 {
		return dst, errMalformed
	}
	return append(dst, "ft"[src[0]]), nil
}

func parseBool(dst, src []byte) ([]byte, error) {
	switch string(src) {
	case "f":
		return append(dst, 0), nil
	case "t":
		return append(dst, 1), nil
	default:
		return dst, errMalformed
	}
}

func decodeInt2(dst, src []byte) ([]byte, error) {
	if len(src) != 2 {
		return dst, errMalformed
	}
	return le.AppendUint32(dst, uint32(int16(be.Uint16(src)))), nil
}

func decodeInt4(dst, src []byte) ([]byte, error) {
	if len(src) != 4 {
		return dst, errMalformed
	}
	return le.AppendUint32(dst, be.Uint32(src)), nil
}

func decodeInt8(dst, src []byte) ([]byte, error) {
	if len(src) != 8 {
		return dst, errMalformed
	}
	return le.AppendUint64(dst, be.Uint64(src)), nil
}

func decodeOID(dst, src []byte) ([]byte, error) {
	if len(src) != 4 {
		return dst, errMalformed
	}
	return le.AppendUint64(dst, uint64(be.Uint32(src))), nil
}

func integerPrinter(decode Decoder) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		out, err := decode(dst, src)
		if err != nil {
			return dst, err
		}
		return strconv.AppendInt(out[:len(dst)], change.Int(out[len(dst):]), 10), nil
	}
}

func parseInt32(dst, src []byte) ([]byte, error) {
	n, ok := parseInteger(src, math.MaxInt32)
	if !ok {
		return dst, errMalformed
	}
	return le.AppendUint32(dst, uint32(n)), nil
}

func parseInt64(dst, src []byte) ([]byte, error) {
	n, ok := parseInteger(src, math.MaxInt64)
	if !ok {
		return dst, errMalformed
	}
	return le.AppendUint64(dst, n), nil
}

// parseInteger returns an integer's two's complement, in a third of strconv's time.
func parseInteger(src []byte, greatest uint64) (n uint64, ok bool) {
	negative := len(src) > 0 && src[0] == '-'
	if negative {
		src = src[1:]
	}
	n, rest := cutNumber(src, 19)
	if len(src) == 0 || len(rest) > 0 {
		return 0, false
	}
	if negative {
		return -n, n <= greatest+1
	}
	return n, n <= greatest
}

// cutNumber takes at most limit digits from the start of src.
func cutNumber(src []byte, limit int) (n uint64, rest []byte) {
	i := 0
	for ; i < min(len(src), limit) && src[i]-'0' <= 9; i++ {
		n = n*10 + uint64(src[i]-'0')
	}
	return n, src[i:]
}

// Text tells nothing of a NaN's sign or payload, so cells have one NaN.
const (
	nan32 = 0x7fc00000
	nan64 = 0x7ff8000000000000
)

func appendFloat32(dst []byte, f float32) []byte {
	if math.IsNaN(float64(f)) {
		return le.AppendUint32(dst, nan32)
	}
	return le.AppendUint32(dst, math.Float32bits(f))
}

func appendFloat64(dst []byte, f float64) []byte {
	if math.IsNaN(f) {
		return le.AppendUint64(dst, nan64)
	}
	return le.AppendUint64(dst, math.Float64bits(f))
}

func decodeFloat4(dst, src []byte) ([]byte, error) {
	if len(src) != 4 {
		return dst, errMalformed
	}
	return appendFloat32(dst, math.Float32frombits(be.Uint32(src))), nil
}

func decodeFloat8(dst, src []byte) ([]byte, error) {
	if len(src) != 8 {
		return dst, errMalformed
	}
	return appendFloat64(dst, math.Float64frombits(be.Uint64(src))), nil
}

func parseFloat4(dst, src []byte) ([]byte, error) {
	f, err := strconv.ParseFloat(string(src), 32)
	if err != nil {
		return dst, errMalformed
	}
	return appendFloat32(dst, float32(f)), nil
}

func parseFloat8(dst, src []byte) ([]byte, error) {
	f, err := strconv.ParseFloat(string(src), 64)
	if err != nil {
		return dst, errMalformed
	}
	return appendFloat64(dst, f), nil
}

func printBytea(dst, src []byte) ([]byte, error) {
	return hex.AppendEncode(append(dst, `\x`...), src), nil
}

func parseBytea(dst, src []byte) ([]byte, error) {
	if len(src) < 2 || string(src[:2]) != `\x` {
		return dst, errMalformed
	}
	out, err := hex.AppendDecode(dst, src[2:])
	if err != nil {
		return dst, errMalformed
	}
	return out, nil
}

func printUUID(dst, src []byte) ([]byte, error) {
	if len(src) != 16 {
		return dst, errMalformed
	}
	dst = append(dst, "00000000-0000-0000-0000-000000000000"...)
	out := (*[36]byte)(dst[len(dst)-36:])
	second, third := hexDigits(be.Uint32(src[4:])), hexDigits(be.Uint32(src[8:]))
	be.PutUint64(out[0:], hexDigits(be.Uint32(src)))
	be.PutUint32(out[9:], uint32(second>>32))
	be.PutUint32(out[14:], uint32(second))
	be.PutUint32(out[19:], uint32(third>>32))
	be.PutUint32(out[24:], uint32(third))
	be.PutUint64(out[28:], hexDigits(be.Uint32(src[12:])))
	return dst, nil
}

// hexDigits returns the eight hexadecimal digits of n, one in each byte.
func hexDigits(n uint32) uint64 {
	const ones = 0x0101010101010101
	x := uint64(n)
	x = (x | x<<16) & 0x0000ffff0000ffff
	x = (x | x<<8) & 0x00ff00ff00ff00ff
	x = (x | x<<4) & 0x0f0f0f0f0f0f0f0f
	letters := (x + 6*ones) >> 4 & ones
	return x + '0'*ones + letters*('a'-'0'-10)
}
