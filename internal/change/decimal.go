package change

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/big"
	"math/bits"
	"slices"
	"strings"
)

var errNotNumber = errors.New("it is not a finite number")

// AppendDecimal appends the cell for a number in plain notation, such as
// -12.50. It fails rather than round.
func AppendDecimal(dst, text []byte, t Type) ([]byte, error) {
	text, negative := bytes.CutPrefix(text, []byte("-"))
	whole, fraction, _ := bytes.Cut(text, []byte("."))
	if len(whole)+len(fraction) == 0 || !allDigits(whole) || !allDigits(fraction) {
		return dst, errNotNumber
	}
	whole, fraction = bytes.TrimLeft(whole, "0"), bytes.TrimRight(fraction, "0")
	if len(whole) > t.Precision-t.Scale || len(fraction) > t.Scale {
		return dst, fmt.Errorf("it has %d digits before the point and %d after", len(whole), len(fraction))
	}
	var hi, lo uint64
	for i := range len(whole) + t.Scale {
		var digit, carry uint64
		if i < len(whole) {
			digit = uint64(whole[i] - '0')
		} else if i-len(whole) < len(fraction) {
			digit = uint64(fraction[i-len(whole)] - '0')
		}
		over, low := bits.Mul64(lo, 10)
		lo, carry = bits.Add64(low, digit, 0)
		hi = hi*10 + over + carry
	}
	if negative {
		var borrow uint64
		lo, borrow = bits.Sub64(0, lo, 0)
		hi = -hi - borrow
	}
	dst = binary.LittleEndian.AppendUint64(dst, lo)
	if t.Width() == 16 {
		dst = binary.LittleEndian.AppendUint64(dst, hi)
	}
	return dst, nil
}

func allDigits(text []byte) bool {
	return !slices.ContainsFunc(text, func(c byte) bool { return c < '0' || c > '9' })
}

func formatDecimal(cell []byte, scale int) string {
	bigEndian := slices.Clone(cell)
	slices.Reverse(bigEndian)
	n, sign := new(big.Int).SetBytes(bigEndian), ""
	if bigEndian[0] >= 0x80 {
		n.Sub(new(big.Int).Lsh(big.NewInt(1), uint(8*len(cell))), n)
		sign = "-"
	}
	digits := n.String()
	if scale == 0 {
		return sign + digits
	}
	digits = strings.Repeat("0", max(0, scale+1-len(digits))) + digits
	return sign + digits[:len(digits)-scale] + "." + digits[len(digits)-scale:]
}
