package codec

import (
	"bytes"
	"errors"
	"slices"
	"strconv"

	"github.com/tailrace/tailrace/internal/change"
)

var errNotList = errors.New("the array has several dimensions or does not start at index 1")

const maxDimensions = 6

type dimension struct{ size, lower int }

func (d dimension) shifted() bool { return d.lower != 1 }

// dimensions reads an array's header. An empty array has no dimensions.
func (r *reader) dimensions(room *[maxDimensions]dimension) []dimension {
	count := r.int32()
	r.take(8) // whether it has NULLs, and the element's type
	if count < 0 || count > maxDimensions {
		r.fail(errMalformed)
		return nil
	}
	dims := room[:count]
	for i := range dims {
		dims[i] = dimension{size: r.int32(), lower: r.int32()}
	}
	if slices.ContainsFunc(dims, func(d dimension) bool { return d.size <= 0 }) {
		return nil
	}
	return dims
}

// beginElement leaves room for the length of a List's element, so that the
// element is decoded in place, and returns where the element starts.
func beginElement(dst []byte) (out []byte, at int) {
	dst = change.AppendElement(dst, nil)
	return dst, len(dst)
}

func endElement(dst []byte, at int) { le.PutUint32(dst[at-4:], uint32(len(dst)-at)) }

func listDecoder(elem Decoder) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		r := newReader(dst, src)
		dims := r.dimensions(new([maxDimensions]dimension))
		if len(dims) == 0 {
			return r.finish(dst)
		}
		if len(dims) > 1 || dims[0].shifted() {
			return dst, errNotList
		}
		for i := 0; i < dims[0].size && r.err == nil; i++ {
			if r.null() {
				dst = change.AppendNullElement(dst)
				continue
			}
			out, at := beginElement(dst)
			dst = r.value(out, elem)
			endElement(dst, at)
		}
		return r.finish(dst)
	}
}

func listParser(elem Decoder, delimiter byte) Decoder {
	return func(dst, src []byte) ([]byte, error) {
		if bytes.HasPrefix(src, []byte("[")) || bytes.HasPrefix(src, []byte("{{")) {
			return dst, errNotList
		}
		if len(src) < 2 || src[0] != '{' || src[len(src)-1] != '}' {
			return dst, errMalformed
		}
		start := len(dst)
		for rest := src[1 : len(src)-1]; len(rest) > 0; {
			var text []byte
			if text, rest = cutElement(rest, delimiter); string(text) == "NULL" {
				dst = change.AppendNullElement(dst)
				continue
			}
			out, at := beginElement(dst)
			var err error
			if dst, err = parseElement(out, text, elem); err != nil {
				return dst[:start], err
			}
			endElement(dst, at)
		}
		return dst, nil
	}
}

// cutElement splits src at its first delimiter outside quotes.
func cutElement(src []byte, delimiter byte) (text, rest []byte) {
	quoted := false
	for i := 0; i < len(src); i++ {
		switch c := src[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case c == delimiter && !quoted:
			return src[:i], src[i+1:]
		}
	}
	return src, nil
}

func parseElement(dst, text []byte, elem Decoder) ([]byte, error) {
	if len(text) == 0 || text[0] != '"' {
		return elem(dst, text)
	}
	if len(text) < 2 || text[len(text)-1] != '"' {
		return dst, errMalformed
	}
	// The bare text goes at the end of dst, until the cell replaces it.
	at := len(dst)
	for i := 1; i < len(text)-1; i++ {
		if text[i] == '\\' {
			i++
		}
		dst = append(dst, text[i])
	}
	out, err := elem(dst, dst[at:])
	return append(out[:at], out[len(dst):]...), err
}

// arrayPrinter prints an array's literal: [0:1][1:2]={{a,"b c"},{NULL,d}}.
func arrayPrinter(elem Decoder, delimiter byte) Decoder {
	l := &arrayLiteral{elem, delimiter, newQuoting("{}"+string(delimiter), true)}
	return func(dst, src []byte) ([]byte, error) {
		r := newReader(dst, src)
		dims := r.dimensions(new([maxDimensions]dimension))
		if len(dims) == 0 {
			return r.finish(append(dst, "{}"...))
		}
		if slices.ContainsFunc(dims, dimension.shifted) {
			for _, d := range dims {
				dst = strconv.AppendInt(append(dst, '['), int64(d.lower), 10)
				dst = strconv.AppendInt(append(dst, ':'), int64(d.lower+d.size-1), 10)
				dst = append(dst, ']')
			}
			dst = append(dst, '=')
		}
		return r.finish(l.append(dst, &r, dims))
	}
}

type arrayLiteral struct {
	elem      Decoder
	delimiter byte
	quoting   *quoting
}

func (l *arrayLiteral) append(dst []byte, r *reader, dims []dimension) []byte {
	dst = append(dst, '{')
	for i := 0; i < dims[0].size && r.err == nil; i++ {
		if i > 0 {
			dst = append(dst, l.delimiter)
		}
		switch {
		case len(dims) > 1:
			dst = l.append(dst, r, dims[1:])
		case r.null():
			dst = append(dst, "NULL"...)
		default:
			dst = l.quoting.apply(r.value(dst, l.elem), len(dst))
		}
	}
	return append(dst, '}')
}
