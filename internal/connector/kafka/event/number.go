package event

import (
	"bytes"
	"errors"
	"math/big"
	"math/bits"
	"slices"
	"strconv"

	"github.com/tailrace/tailrace/internal/change"
)

// maxScale is far above what any source has, and bounds the text that a damaged record can ask for.
const maxScale = 1 << 16

// decimalCodec writes the unscaled value as Java's BigInteger does: big-endian, in the fewest bytes.
func decimalCodec(t change.Type) codec {
	write := func(w *writer, cell []byte) error {
		w.scratch = append(w.scratch[:0], cell...)
		slices.Reverse(w.scratch)
		w.bytes(shortest(w.scratch))
		return nil
	}
	read := func(r *reader, dst []byte) []byte {
		value := r.bytes()
		if !r.require(len(value) > 0 && len(value) <= t.Width()) {
			return dst
		}
		start := len(dst)
		for range t.Width() - len(value) {
			dst = append(dst, sign(value[0]))
		}
		dst = append(dst, value...)
		slices.Reverse(dst[start:])
		return dst
	}
	return codec{decimalNode(t.Precision, t.Scale), write, read}
}

// sign returns the byte that extends a two's complement number which starts with first.
func sign(first byte) byte { return byte(int8(first) >> 7) }

func shortest(value []byte) []byte {
	for len(value) > 1 && value[0] == sign(value[1]) {
		value = value[1:]
	}
	return value
}

func decimalTextCodec(t change.Type) codec {
	write := func(w *writer, cell []byte) error {
		lo := uint64(change.Int(cell[:8]))
		hi := uint64(int64(lo) >> 63)
		if len(cell) == 16 {
			hi = uint64(change.Int(cell[8:]))
		}
		negative := int64(hi) < 0
		if negative {
			var borrow uint64
			lo, borrow = bits.Sub64(0, lo, 0)
			hi = -hi - borrow
		}
		const base = 1e19
		if w.scratch = w.scratch[:0]; hi == 0 {
			w.scratch = strconv.AppendUint(w.scratch, lo, 10)
		} else {
			upper, lower := bits.Div64(hi, lo, base)
			w.scratch = appendPadded(strconv.AppendUint(w.scratch, upper, 10), lower, 19)
		}
		w.scratch = placePoint(w.scratch, 0, t.Scale, negative)
		w.text(w.scratch)
		return nil
	}
	read := func(r *reader, dst []byte) []byte {
		dst, err := change.AppendDecimal(dst, r.text(), t)
		r.require(err == nil)
		return dst
	}
	return codec{node{Type: "string"}, write, read}
}

// appendPadded writes the last digits of n.
func appendPadded(dst []byte, n uint64, digits int) []byte {
	dst = append(dst, "0000000000000000000"[:digits]...)
	for i := 1; i <= digits; i, n = i+1, n/10 {
		dst[len(dst)-i] += byte(n % 10)
	}
	return dst
}

// placePoint makes a number in plain notation of the digits from start to the end of text.
func placePoint(text []byte, start, scale int, negative bool) []byte {
	if missing := scale + 1 - (len(text) - start); missing > 0 {
		text = append(text, make([]byte, missing)...)
		copy(text[start+missing:], text[start:])
		for i := range missing {
			text[start+i] = '0'
		}
	}
	if scale > 0 {
		text = slices.Insert(text, len(text)-scale, '.')
	}
	if negative {
		text = slices.Insert(text, start, '-')
	}
	return text
}

var errNotFinite = errors.New("a VariableScaleDecimal holds only finite numbers")

func variableScaleCodec() codec {
	n := semantic("struct", "io.debezium.data.VariableScaleDecimal")
	n.Fields = []node{node{Type: "int32"}.required("scale"), node{Type: "bytes"}.required("value")}
	write := func(w *writer, cell []byte) error {
		digits, negative := bytes.CutPrefix(cell, []byte("-"))
		whole, fraction, _ := bytes.Cut(digits, []byte("."))
		if w.number.SetUint64(0); !w.shiftIn(whole) || !w.shiftIn(fraction) {
			return errNotFinite
		}
		w.syntax(`{"scale":`)
		w.long(int64(len(fraction)))
		w.syntax(`,"value":`)
		w.bytes(w.twosComplement(negative))
		w.syntax("}")
		return nil
	}
	read := func(r *reader, dst []byte) []byte {
		r.syntax(`{"scale":`)
		scale := r.long()
		r.syntax(`,"value":`)
		value := r.bytes()
		if r.syntax("}"); !r.require(len(value) > 0 && scale >= 0 && scale <= maxScale) {
			return dst
		}
		number, negative := new(big.Int).SetBytes(value), sign(value[0]) != 0
		if negative {
			number.Sub(new(big.Int).Lsh(big.NewInt(1), uint(8*len(value))), number)
		}
		return placePoint(number.Append(dst, 10), len(dst), int(scale), negative)
	}
	return codec{n, write, read}
}

// shiftIn appends decimal digits to w.number, and reports whether that is what they are.
func (w *writer) shiftIn(digits []byte) bool {
	for group := range slices.Chunk(digits, 19) {
		value, factor := uint64(0), uint64(1)
		for _, c := range group {
			if c < '0' || c > '9' {
				return false
			}
			value, factor = value*10+uint64(c-'0'), factor*10
		}
		w.product.Mul(&w.number, w.n.SetUint64(factor))
		w.number.Add(&w.product, w.n.SetUint64(value))
	}
	return true
}

// twosComplement returns w.number, or its negative, in the fewest big-endian bytes.
func (w *writer) twosComplement(negative bool) []byte {
	size := w.number.BitLen()/8 + 1
	w.scratch = w.number.FillBytes(slices.Grow(w.scratch[:0], size)[:size])
	for i, carry := size-1, 1; negative && i >= 0; i-- {
		sum := int(^w.scratch[i]) + carry
		w.scratch[i], carry = byte(sum), sum>>8
	}
	return shortest(w.scratch)
}
