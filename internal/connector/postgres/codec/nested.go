package codec

import (
	"bytes"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
)

// quoting is how the server sets off a value inside an array, a range or a composite.
type quoting struct {
	special [256]bool
	// An array quotes the word NULL too, and escapes with a backslash where the others double.
	inArray bool
}

func newQuoting(punctuation string, inArray bool) *quoting {
	q := &quoting{inArray: inArray}
	for _, c := range []byte(punctuation + "\"\\ \t\n\v\f\r") {
		q.special[c] = true
	}
	return q
}

var (
	boundQuoting     = newQuoting("()[],", false)
	attributeQuoting = newQuoting("(),", false)
)

// apply quotes dst[at:] in place, if it needs quotes.
func (q *quoting) apply(dst []byte, at int) []byte {
	text := dst[at:]
	if len(text) > 0 && !slices.ContainsFunc(text, func(c byte) bool { return q.special[c] }) &&
		(!q.inArray || !bytes.EqualFold(text, []byte("NULL"))) {
		return dst
	}
	end := len(dst)
	dst = append(dst, '"')
	for _, c := range text {
		if c == '\\' || c == '"' && q.inArray {
			dst = append(dst, '\\')
		} else if c == '"' {
			dst = append(dst, '"')
		}
		dst = append(dst, c)
	}
	return append(append(dst[:at], dst[end:]...), '"')
}

// The flags that begin a binary range.
const (
	rangeEmpty = 1 << iota
	lowerInclusive
	upperInclusive
	lowerUnbounded
	upperUnbounded
)

func rangePrinter(bound Decoder) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		r := newReader(dst, src)
		flags := r.uint(1)
		if flags&rangeEmpty != 0 {
			return r.finish(append(dst, "empty"...))
		}
		dst = append(dst, "(["[flags/lowerInclusive&1])
		if flags&lowerUnbounded == 0 {
			dst = boundQuoting.apply(r.value(dst, bound), len(dst))
		}
		dst = append(dst, ',')
		if flags&upperUnbounded == 0 {
			dst = boundQuoting.apply(r.value(dst, bound), len(dst))
		}
		return r.finish(append(dst, ")]"[flags/upperInclusive&1]))
	}
}

func multirangePrinter(member Decoder) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		r := newReader(dst, src)
		dst = append(dst, '{')
		for i, count := 0, r.int32(); i < count && r.err == nil; i++ {
			if i > 0 {
				dst = append(dst, ',')
			}
			dst = r.value(dst, member)
		}
		return r.finish(append(dst, '}'))
	}
}

// compositePrinter goes by the type that the server names with each attribute,
// since the log also holds values from before and after an ALTER TYPE.
func (t *Types) compositePrinter(attributes []uint32) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		r := newReader(dst, src)
		dst = append(dst, '(')
		for i, count := 0, r.int32(); i < count && r.err == nil; i++ {
			if i > 0 {
				dst = append(dst, ',')
			}
			oid := r.uint(4)
			if r.null() || r.err != nil {
				continue
			}
			// Any but a built-in scalar must be among the attributes, which bounds the depth.
			p := t.types[oid]
			if p.print == nil || p.form != "" && !slices.Contains(attributes, oid) {
				return dst[:r.start], change.Faultf(change.Reload, "its composite type was altered")
			}
			dst = attributeQuoting.apply(r.value(dst, p.print), len(dst))
		}
		return r.finish(append(dst, ')'))
	}
}
