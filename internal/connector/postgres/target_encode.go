package postgres

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

var be = binary.BigEndian

// encoder turns a field's cells into the binary form of the type oid.
type encoder struct {
	oid    uint32
	append func(dst, cell []byte) []byte
	// direct is set if that is also the column's binary form. Otherwise the server casts it.
	direct bool
}

// arrayOf gives the array type of each that an encoder writes.
var arrayOf = map[uint32]uint32{
	pgtype.BoolOID: pgtype.BoolArrayOID, pgtype.Int2OID: pgtype.Int2ArrayOID, pgtype.Int4OID: pgtype.Int4ArrayOID, pgtype.Int8OID: pgtype.Int8ArrayOID,
	pgtype.Float4OID: pgtype.Float4ArrayOID, pgtype.Float8OID: pgtype.Float8ArrayOID, pgtype.NumericOID: pgtype.NumericArrayOID,
	pgtype.DateOID: pgtype.DateArrayOID, pgtype.TimestampOID: pgtype.TimestampArrayOID, pgtype.TimestamptzOID: pgtype.TimestamptzArrayOID,
	pgtype.ByteaOID: pgtype.ByteaArrayOID, pgtype.UUIDOID: pgtype.UUIDArrayOID, pgtype.JSONBOID: pgtype.JSONBArrayOID, pgtype.TextOID: pgtype.TextArrayOID,
}

func verbatim(dst, cell []byte) []byte { return append(dst, cell...) }

// sameKind holds the encoders for columns of a cell's own kind.
var sameKind = map[change.Kind]func(dst, cell []byte) []byte{
	change.Bool: verbatim, change.Bytes: verbatim, change.Numeric: appendNumeric,
	change.Int16: appendInt2, change.Int32: appendInt4, change.Int64: appendInt8, change.Float32: appendInt4, change.Float64: appendInt8,
	change.Date: appendDate, change.Timestamp: appendTimestamp, change.TimestampTZ: appendTimestamp, change.UUID: appendUUID,
}

func newEncoder(f *relational.Field) encoder {
	c, from := factsOf(f), f.From
	switch to := kinds[c.Base]; {
	case to == from.Kind && sameKind[to] != nil, isInteger(from.Kind) && isInteger(to):
		return encoder{c.Base, sameKind[to], true}
	case from.Kind == change.Decimal && (to == change.Numeric || isInteger(to)):
		var text []byte
		return encoder{pgtype.NumericOID, func(dst, cell []byte) []byte {
			text = relational.AppendText(text[:0], from, cell)
			return appendNumeric(dst, text)
		}, to == change.Numeric}
	case from.IsText() && (isInteger(to) && !f.Exact || to == change.Numeric && (f.Exact || f.Holds.Kind == change.Decimal)):
		return encoder{pgtype.NumericOID, appendNumeric, to == change.Numeric}
	case from.Kind == change.Float32 && to == change.Float64:
		return encoder{c.Base, func(dst, cell []byte) []byte { return be.AppendUint64(dst, math.Float64bits(change.Float(cell))) }, true}
	case from.IsText() && c.Base == pgtype.JSONBOID:
		return encoder{c.Base, func(dst, cell []byte) []byte { return append(append(dst, 1), cell...) }, true}
	case from.IsText():
		return encoder{pgtype.TextOID, verbatim, to == change.String || to == change.JSON || c.Enum}
	case from.Kind == change.Bool && to != change.String:
		return encoder{pgtype.TextOID, func(dst, cell []byte) []byte { return append(dst, '0'+cell[0]) }, false}
	default:
		return encoder{pgtype.TextOID, func(dst, cell []byte) []byte { return appendInput(dst, from, cell) }, to == change.String}
	}
}

func isInteger(k change.Kind) bool {
	return k == change.Int16 || k == change.Int32 || k == change.Int64
}

func appendInt2(dst, cell []byte) []byte { return be.AppendUint16(dst, uint16(change.Int(cell))) }
func appendInt4(dst, cell []byte) []byte { return be.AppendUint32(dst, uint32(change.Int(cell))) }
func appendInt8(dst, cell []byte) []byte { return be.AppendUint64(dst, uint64(change.Int(cell))) }

func appendDate(dst, cell []byte) []byte {
	days := change.Int(cell)
	if days != change.DateInfinity && days != change.DateNegInfinity {
		days = max(days-epoch/86400e6, math.MinInt32+1)
	}
	return be.AppendUint32(dst, uint32(days))
}

func appendTimestamp(dst, cell []byte) []byte {
	micros := change.Int(cell)
	if micros != change.TimestampInfinity && micros != change.TimestampNegInfinity {
		micros = max(micros, math.MinInt64+1+epoch) - epoch
	}
	return be.AppendUint64(dst, uint64(micros))
}

// appendUUID leaves a malformed one short, which the server refuses.
func appendUUID(dst, cell []byte) []byte {
	for group := range bytes.SplitSeq(cell, []byte("-")) {
		dst, _ = hex.AppendDecode(dst, group)
	}
	return dst
}

var specialNumerics = map[string]uint16{"NaN": 0xc000, "Infinity": 0xd000, "-Infinity": 0xf000}

// appendNumeric takes a number in plain notation. For any other text it appends nothing, which the server refuses.
func appendNumeric(dst, text []byte) []byte {
	unsigned, negative := bytes.CutPrefix(text, []byte("-"))
	whole, fraction, _ := bytes.Cut(unsigned, []byte("."))
	start, groups := len(dst), (len(whole)+3)/4
	dst = append(dst, 0, 0, 0, 0, 0, 0, 0, 0)
	// The digits go in fours, counted from the point.
	for at := len(whole) - 4*groups; at < len(whole)+len(fraction); at += 4 {
		var group uint16
		for i := at; i < at+4; i++ {
			digit := byte('0')
			if i >= 0 && i < len(whole) {
				digit = whole[i]
			} else if i >= len(whole) && i < len(whole)+len(fraction) {
				digit = fraction[i-len(whole)]
			}
			if digit -= '0'; digit > 9 {
				if sign, ok := specialNumerics[string(text)]; ok {
					return be.AppendUint64(dst[:start], uint64(sign)<<16)
				}
				return dst[:start]
			}
			group = group*10 + uint16(digit)
		}
		dst = be.AppendUint16(dst, group)
	}
	if groups > math.MaxInt16+1 || len(fraction) > 0x3fff {
		return dst[:start]
	}
	be.PutUint16(dst[start:], uint16((len(dst)-start-8)/2))
	be.PutUint16(dst[start+2:], uint16(groups-1))
	if be.PutUint16(dst[start+6:], uint16(len(fraction))); negative {
		dst[start+4] = 0x40
	}
	return dst
}

// appendInput appends a cell as the server reads it.
func appendInput(dst []byte, t change.Type, cell []byte) []byte {
	switch t.Kind {
	case change.List, change.Date, change.Timestamp, change.TimestampTZ:
		return append(dst, inputText(t, cell)...)
	}
	return relational.AppendText(dst, t, cell)
}

// appendField appends a cell with its length, as both a COPY and an array hold it.
func (e *encoder) appendField(dst []byte, v *change.Vector, row int32) []byte {
	if v.States[row] != change.Present {
		return be.AppendUint32(dst, math.MaxUint32)
	}
	start := len(dst)
	dst = e.append(append(dst, 0, 0, 0, 0), v.Cell(int(row)))
	be.PutUint32(dst[start:], uint32(len(dst)-start-4))
	return dst
}

func appendArrayHeader(dst []byte, oid uint32, length int) []byte {
	for _, word := range [...]uint32{1, 0, oid, uint32(length), 1} {
		dst = be.AppendUint32(dst, word)
	}
	return dst
}
