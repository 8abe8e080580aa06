// Package codec turns PostgreSQL values into cells. A value's binary form and
// its text give the same cell, so a copy does not depend on how a row arrived.
package codec

import (
	"errors"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
)

// Settings are the session settings that every connection pins, so that text
// is the same everywhere.
var Settings = map[string]string{
	"client_encoding":             "UTF8",
	"DateStyle":                   "ISO",
	"TimeZone":                    "UTC",
	"IntervalStyle":               "postgres",
	"extra_float_digits":          "3",
	"bytea_output":                "hex",
	"lc_monetary":                 "C",
	"standard_conforming_strings": "on",
	// These two shape the names that regclass and its kin print.
	"search_path":           "pg_catalog",
	"quote_all_identifiers": "off",
}

// Decoder appends the cell for the value src to dst. It is safe for concurrent
// use. With an error, which never quotes the value, it returns dst at its old
// length. An error of class change.Reload means that the value's type is no
// longer the one that was loaded.
type Decoder func(dst, src []byte) ([]byte, error)

var errMalformed = errors.New("the server sent it in an unexpected form")

// Natural returns the type that holds a column's values, given the column's
// atttypid, atttypmod and attndims.
func (t *Types) Natural(oid uint32, typmod int32, dims int) change.Type {
	p := t.types[oid]
	switch {
	case p.form == domain:
		return t.Natural(p.parts[0], p.typmod, max(dims, p.dims))
	case p.form == array && dims <= 1 && t.base(p.parts[0]).form != array:
		elem := t.Natural(p.parts[0], typmod, 0)
		return change.Type{Kind: change.List, Elem: &elem}
	case p.kind == change.Numeric:
		return numericType(typmod)
	case p.kind != "":
		return change.Type{Kind: p.kind}
	default:
		return change.Type{Kind: change.String}
	}
}

// Binary returns the decoder for a type's binary form, or false if we know
// none for this pair. to is the Natural type, or String, or for a numeric any Decimal.
func (t *Types) Binary(oid uint32, to change.Type) (Decoder, bool) {
	var decode Decoder
	switch p := t.base(oid); {
	case to.Kind == change.String, to.Kind == p.kind && to.IsText():
		decode = p.print
	case to.Kind == p.kind:
		decode = p.decode
	case to.Kind == change.Decimal && p.kind == change.Numeric:
		decode = decimalDecoder(to)
	case to.Kind == change.List && p.form == array:
		if elem, ok := t.Binary(p.parts[0], *to.Elem); ok {
			decode = listDecoder(elem)
		}
	}
	return decode, decode != nil
}

// Text returns the decoder for a type's text output under Settings. to is as for Binary.
func (t *Types) Text(oid uint32, to change.Type) Decoder {
	p := t.base(oid)
	switch {
	case to.Kind == change.List && p.form == array:
		return listParser(t.Text(p.parts[0], *to.Elem), p.delimiter)
	case to.Kind == change.List:
		return listParser(t.Text(0, *to.Elem), ',')
	case to.Kind == change.Decimal:
		return func(dst, src []byte) ([]byte, error) { return change.AppendDecimal(dst, src, to) }
	case !to.IsText():
		return parsers[to.Kind]
	case t.printsRawChar() && t.closure(oid)[pgtype.QCharOID]:
		return parseRawChar
	default:
		return verbatim
	}
}

// Facts returns, sorted, the catalog facts that decide how stored values of a
// type print. When one disappears, stored values may read differently (a
// renamed label, an altered composite). A new one is harmless.
func (t *Types) Facts(oid uint32) []string {
	var facts []string
	for part := range t.closure(oid) {
		facts = append(facts, t.types[part].facts...)
	}
	slices.Sort(facts)
	return facts
}
