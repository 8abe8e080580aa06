package delta

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"strings"
)

const z85Digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"

var errZ85 = errors.New("it is not Z85 text")

// encodeZ85 takes a multiple of four bytes.
func encodeZ85(data []byte) string {
	var text []byte
	for word := range slices.Chunk(data, 4) {
		n := binary.BigEndian.Uint32(word)
		for unit := uint32(85 * 85 * 85 * 85); unit > 0; unit /= 85 {
			text = append(text, z85Digits[n/unit%85])
		}
	}
	return string(text)
}

func decodeZ85(text string) (data []byte, err error) {
	if len(text)%5 != 0 {
		return nil, errZ85
	}
	for ; text != ""; text = text[5:] {
		var n int64
		for i := range 5 {
			digit := strings.IndexByte(z85Digits, text[i])
			if n = n*85 + int64(digit); digit < 0 || n > math.MaxUint32 {
				return nil, errZ85
			}
		}
		data = binary.BigEndian.AppendUint32(data, uint32(n))
	}
	return data, nil
}
