package event

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"math"
	"math/big"
	"strconv"

	"github.com/tailrace/tailrace/internal/change"
)

// writer appends values in JSON or in Avro's binary form.
type writer struct {
	avro bool
	buf  []byte
	// These are room in which to work out a value.
	scratch            []byte
	number, product, n big.Int
}

// syntax writes what only JSON has: names and punctuation.
func (w *writer) syntax(text string) {
	if !w.avro {
		w.buf = append(w.buf, text...)
	}
}

// present starts an optional value, and writes all of it if it is null.
func (w *writer) present(is bool) bool {
	switch {
	case w.avro && is:
		w.buf = append(w.buf, 2)
	case w.avro:
		w.buf = append(w.buf, 0)
	case !is:
		w.buf = append(w.buf, "null"...)
	}
	return is
}

func (w *writer) bool(b byte) {
	if w.avro {
		w.buf = append(w.buf, b)
	} else {
		w.buf = strconv.AppendBool(w.buf, b != 0)
	}
}

func (w *writer) long(n int64) {
	if w.avro {
		w.buf = binary.AppendVarint(w.buf, n)
	} else {
		w.buf = strconv.AppendInt(w.buf, n, 10)
	}
}

func (w *writer) optionalLong(n int64, is bool) {
	if w.present(is) {
		w.long(n)
	}
}

// float gives JSON the fewest digits that read back exactly, and Java's strings for what is no number.
func (w *writer) float(cell []byte) {
	switch f := change.Float(cell); {
	case w.avro:
		w.buf = append(w.buf, cell...)
	case math.IsNaN(f):
		w.syntax(`"NaN"`)
	case math.IsInf(f, 1):
		w.syntax(`"Infinity"`)
	case math.IsInf(f, -1):
		w.syntax(`"-Infinity"`)
	default:
		start := len(w.buf)
		w.buf = strconv.AppendFloat(w.buf, f, 'g', -1, 8*len(cell))
		if f == math.Trunc(f) && !bytes.ContainsAny(w.buf[start:], ".e") {
			w.syntax(".0") // or a reader takes it for an integer, and -0 for 0
		}
	}
}

func (w *writer) text(text []byte) {
	if w.avro {
		w.bytes(text)
	} else {
		w.buf = appendQuoted(w.buf, text)
	}
}

func (w *writer) string(text string) {
	w.scratch = append(w.scratch[:0], text...)
	w.text(w.scratch)
}

func (w *writer) bytes(data []byte) {
	if w.avro {
		w.buf = append(binary.AppendVarint(w.buf, int64(len(data))), data...)
	} else {
		w.buf = append(base64.StdEncoding.AppendEncode(append(w.buf, '"'), data), '"')
	}
}

// escapes holds, for each byte that a JSON string cannot hold, the letter after its backslash.
var escapes = func() (letters [256]byte) {
	for c := range ' ' {
		letters[c] = 'u'
	}
	letters['"'], letters['\\'], letters['\n'], letters['\r'], letters['\t'] = '"', '\\', 'n', 'r', 't'
	return letters
}()

func appendQuoted[T string | []byte](dst []byte, text T) []byte {
	const hex = "0123456789abcdef"
	dst = append(dst, '"')
	start := 0
	for i := 0; i < len(text); i++ {
		letter := escapes[text[i]]
		if letter == 0 {
			continue
		}
		dst = append(append(dst, text[start:i]...), '\\', letter)
		if start = i + 1; letter == 'u' {
			dst = append(dst, '0', '0', hex[text[i]>>4], hex[text[i]&15])
		}
	}
	return append(append(dst, text[start:]...), '"')
}
