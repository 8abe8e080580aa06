package codec

import (
	"math/bits"
	"strconv"

	"github.com/tailrace/tailrace/internal/change"
)

// A binary numeric is four 16-bit words (the count of groups, the power of
// 10000 that the first has, the sign, the digits to print after the point) and
// then groups of four decimal digits, a word each.
const (
	numericHeader = 8
	maxScale      = 0x3fff

	signPlus        = 0x0000
	signMinus       = 0x4000
	signNaN         = 0xc000
	signInfinity    = 0xd000
	signNegInfinity = 0xf000
)

// numericType returns the type for numeric(p,s). The scale may be negative or
// above the precision, neither of which a Decimal allows.
func numericType(typmod int32) change.Type {
	if typmod -= 4; typmod >= 0 {
		precision, scale := int(typmod>>16), int(typmod<<21>>21) // the scale is 11 bits, signed
		if digits := max(precision-min(scale, 0), scale); digits <= change.MaxPrecision {
			return change.Type{Kind: change.Decimal, Precision: digits, Scale: max(scale, 0)}
		}
	}
	return change.Type{Kind: change.Numeric}
}

func printNumeric(dst, src []byte) ([]byte, error) {
	if len(src) < numericHeader || len(src) != numericHeader+2*int(be.Uint16(src)) || be.Uint16(src[6:]) > maxScale {
		return dst, errMalformed
	}
	weight, scale, groups := int(int16(be.Uint16(src[2:]))), int(be.Uint16(src[6:])), src[numericHeader:]
	start := len(dst)
	switch be.Uint16(src[4:]) {
	case signPlus:
	case signMinus:
		dst = append(dst, '-')
	case signNaN:
		return append(dst, "NaN"...), nil
	case signInfinity:
		return append(dst, "Infinity"...), nil
	case signNegInfinity:
		return append(dst, "-Infinity"...), nil
	default:
		return dst, errMalformed
	}
	// Group i is followed by the point if i is the weight. Groups that were not sent are zero.
	first, last := min(0, weight), weight+(scale+3)/4
	for i := first; i <= last; i++ {
		var group uint32
		if uint(i) < uint(len(groups)/2) {
			if group = uint32(be.Uint16(groups[2*i:])); group > 9999 {
				return dst[:start], errMalformed
			}
		}
		digits, skip := fourDigits(group), 0
		if i == first {
			skip = bits.TrailingZeros32(digits|1<<24) / 8
		}
		dst = le.AppendUint32(dst, (digits|0x30303030)>>(8*skip))
		dst = dst[:len(dst)-skip]
		if i == weight && scale > 0 {
			dst = append(dst, '.')
		}
	}
	return dst[:len(dst)-(-scale&3)], nil
}

// fourDigits returns the decimal digits of n, one in each byte, the first in the lowest.
func fourDigits(n uint32) uint32 {
	pairs := n/100 | n%100<<16
	tens := pairs * 103 >> 10 & 0x000f000f
	return tens | (pairs-10*tens)<<8
}

var pow10 = [...]uint64{1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19}

// decimalDecoder works out a value of up to four groups that fits, which is
// nearly every value, and leaves the rest to decimalByText. Were it inlined, the
// compiler would inline no call inside the closure, which doubles its time.
//
//go:noinline
func decimalDecoder(to change.Type) Decoder {
	precision, scale, wide := to.Precision, to.Scale, to.Width() == 16
	return func(dst, src []byte) ([]byte, error) {
		count := (len(src) - numericHeader) / 2
		if len(src) < numericHeader || count > 4 || count != int(be.Uint16(src)) || be.Uint16(src[4:])&^signMinus != 0 {
			return decimalByText(dst, src, to)
		}
		var n, lost uint64
		for groups := src[numericHeader:]; len(groups) >= 2; groups = groups[2:] {
			n = n*10000 + uint64(be.Uint16(groups))
		}
		// The cell is n times ten to this power. Dividing by a constant is a multiplication.
		power := 4*(int(int16(be.Uint16(src[2:])))+1-count) + scale
		switch power {
		case -1:
			n, lost, power = n/10, n%10, 0
		case -2:
			n, lost, power = n/100, n%100, 0
		case -3:
			n, lost, power = n/1000, n%1000, 0
		}
		if lost != 0 || power < 0 || power >= len(pow10) || n >= pow10[min(max(precision-power, 0), len(pow10)-1)] {
			return decimalByText(dst, src, to)
		}
		hi, lo := bits.Mul64(n, pow10[power])
		if be.Uint16(src[4:]) == signMinus {
			var borrow uint64
			lo, borrow = bits.Sub64(0, lo, 0)
			hi = -hi - borrow
		}
		if dst = le.AppendUint64(dst, lo); wide {
			dst = le.AppendUint64(dst, hi)
		}
		return dst, nil
	}
}

func decimalByText(dst, src []byte, to change.Type) ([]byte, error) {
	text, err := printNumeric(make([]byte, 0, 64), src)
	if err != nil {
		return dst, err
	}
	return change.AppendDecimal(dst, text, to)
}

// printMoney prints as the C locale does: -$1,234.50.
func printMoney(dst, src []byte) ([]byte, error) {
	if len(src) != 8 {
		return dst, errMalformed
	}
	cents := be.Uint64(src)
	if int64(cents) < 0 {
		dst, cents = append(dst, '-'), -cents
	}
	dst = append(dst, '$')
	whole := strconv.AppendUint(make([]byte, 0, 20), cents/100, 10)
	for i, digit := range whole {
		if i > 0 && (len(whole)-i)%3 == 0 {
			dst = append(dst, ',')
		}
		dst = append(dst, digit)
	}
	return appendPadded(append(dst, '.'), cents%100, 2), nil
}

// appendPadded appends n with zeros in front to make it width digits at least.
func appendPadded(dst []byte, n uint64, width int) []byte {
	for ; width > 1 && n < pow10[width-1]; width-- {
		dst = append(dst, '0')
	}
	return strconv.AppendUint(dst, n, 10)
}
