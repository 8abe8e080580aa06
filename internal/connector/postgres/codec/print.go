package codec

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"strconv"
	"unicode/utf8"
)

// printChar prints a "char": nothing for zero, and an octal escape above 127.
func printChar(dst, src []byte) ([]byte, error) {
	switch {
	case len(src) != 1:
		return dst, errMalformed
	case src[0] == 0:
		return dst, nil
	case src[0] < utf8.RuneSelf:
		return append(dst, src[0]), nil
	default:
		return strconv.AppendUint(append(dst, '\\'), uint64(src[0]), 8), nil
	}
}

var errRawChar = errors.New(`it holds a "char" above 127, which PostgreSQL 14 does not print as UTF-8`)

// parseRawChar reads PostgreSQL 14's text for a "char", or for a value that holds one.
func parseRawChar(dst, src []byte) ([]byte, error) {
	switch {
	case utf8.Valid(src):
		return append(dst, src...), nil
	case len(src) == 1:
		return printChar(dst, src)
	default:
		return dst, errRawChar
	}
}

// printInet reads an inet or a cidr: the family, the prefix's length, whether
// it is a cidr, the address's length, and the address.
func printInet(dst, src []byte) ([]byte, error) {
	addr, ok := netip.AddrFromSlice(src[min(4, len(src)):])
	if !ok {
		return dst, errMalformed
	}
	prefix, isCIDR, raw := src[1], src[2] != 0, src[4:]
	// Unlike netip, the server prints an IPv4-compatible address as ::1.2.3.4.
	if addr.Is6() && be.Uint64(raw) == 0 && be.Uint32(raw[8:]) == 0 && be.Uint16(raw[12:]) != 0 {
		dst, addr = append(dst, "::"...), netip.AddrFrom4([4]byte(raw[12:]))
	}
	if dst = addr.AppendTo(dst); isCIDR || int(prefix) != 8*len(raw) {
		dst = strconv.AppendUint(append(dst, '/'), uint64(prefix), 10)
	}
	return dst, nil
}

func printMAC(dst, src []byte) ([]byte, error) {
	if len(src) != 6 && len(src) != 8 {
		return dst, errMalformed
	}
	for i := range src {
		dst = append(hex.AppendEncode(dst, src[i:i+1]), ':')
	}
	return dst[:len(dst)-1], nil
}

func printBits(dst, src []byte) ([]byte, error) {
	r := newReader(dst, src)
	count := r.int32()
	packed := r.take((count + 7) / 8)
	for i := range min(count, 8*len(packed)) {
		dst = append(dst, '0'+packed[i/8]>>(7-i%8)&1)
	}
	return r.finish(dst)
}

// printTSVector reads lexemes, each ended by a zero byte and followed by its
// positions, whose top two bits are the weight.
func printTSVector(dst, src []byte) ([]byte, error) {
	r := newReader(dst, src)
	for i, count := 0, r.int32(); i < count && r.err == nil; i++ {
		if i > 0 {
			dst = append(dst, ' ')
		}
		dst = append(dst, '\'')
		for _, c := range r.take(bytes.IndexByte(r.rest, 0)) {
			if dst = append(dst, c); c == '\'' || c == '\\' {
				dst = append(dst, c)
			}
		}
		r.take(1)
		dst = append(dst, '\'')
		separator := byte(':')
		for positions := r.take(2 * int(r.uint(2))); len(positions) > 0; positions = positions[2:] {
			position := be.Uint16(positions)
			dst = strconv.AppendUint(append(dst, separator), uint64(position&0x3fff), 10)
			if weight := position >> 14; weight > 0 {
				dst = append(dst, "DCBA"[weight])
			}
			separator = ','
		}
	}
	return r.finish(dst)
}
