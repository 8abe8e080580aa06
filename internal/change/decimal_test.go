package change

import (
	"math/big"
	"regexp"
	"testing"
)

// A decimal is accepted exactly when its type holds it, and then keeps its value.
func FuzzDecimal(f *testing.F) {
	for _, text := range []string{"0", "-0.50", "12.345", "1000", ".5", "5.", "", "-", "NaN", "1e5", "--1", "00012.3000", "-99999999999999999999999999999.999999999"} {
		f.Add(text, uint8(4), uint8(2))
		f.Add(text, uint8(37), uint8(9))
	}
	plain := regexp.MustCompile(`^-?([0-9]+\.?[0-9]*|\.[0-9]+)$`)
	f.Fuzz(func(t *testing.T, text string, precision, scale uint8) {
		typ := Type{Kind: Decimal, Precision: int(precision)%MaxPrecision + 1}
		typ.Scale = int(scale) % (typ.Precision + 1)
		power := func(n int) *big.Rat {
			return new(big.Rat).SetInt(new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(n)), nil))
		}
		want, fits := new(big.Rat), plain.MatchString(text)
		if fits {
			want.SetString(text)
			unscaled := new(big.Rat).Mul(want, power(typ.Scale))
			fits = unscaled.IsInt() && unscaled.Abs(unscaled).Cmp(power(typ.Precision)) < 0
		}
		cell, err := AppendDecimal(nil, []byte(text), typ)
		if (err == nil) != fits || fits && typ.Format(cell) != want.FloatString(typ.Scale) {
			t.Fatalf("%q as %s gives %x, %v", text, typ, cell, err)
		}
	})
}
