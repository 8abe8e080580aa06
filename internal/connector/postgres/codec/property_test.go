package codec

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
)

func generate(next func(*rand.Rand) string) []string {
	random := rand.New(rand.NewPCG(1, 2))
	inputs := make([]string, 3000)
	for i := range inputs {
		inputs[i] = next(random)
	}
	return inputs
}

// anySize returns a number of at most the given bits, of either sign, and often small or zero.
func anySize(r *rand.Rand, bits int) int64 {
	if r.IntN(5) == 0 {
		return 0
	}
	return int64(r.Uint64()) >> (63 - r.IntN(bits+1))
}

func digits(r *rand.Rand) string {
	alphabet := []string{"0123456789", "0001", "9", "0"}[r.IntN(4)]
	text := make([]byte, r.IntN(1+[]int{4, 12, 42}[r.IntN(3)]))
	for i := range text {
		text[i] = alphabet[r.IntN(len(alphabet))]
	}
	return string(text)
}

func TestRandomNumerics(t *testing.T) {
	inputs := generate(func(r *rand.Rand) string { return []string{"0", "-0"}[r.IntN(2)] + digits(r) + "." + digits(r) })
	onEachServer(t, func(s server) {
		c := s.declare("numeric")
		r := rand.New(rand.NewPCG(3, 4))
		for _, v := range c.parse("0", inputs...) {
			c.requireServerText(v)
			for precision := 1; precision <= change.MaxPrecision; precision++ {
				c.checkDecimal(v, change.Type{Kind: change.Decimal, Precision: precision, Scale: r.IntN(precision + 1)})
			}
		}
	})
}

// checkDecimal checks that a value is decoded exactly if it fits, and refused otherwise.
func (c column) checkDecimal(v value, to change.Type) {
	ten := func(power int) *big.Rat { r, _ := new(big.Rat).SetString("1e" + strconv.Itoa(power)); return r }
	exact, _ := new(big.Rat).SetString(string(v.text))
	unscaled := new(big.Rat).Mul(exact, ten(to.Scale))
	fits := unscaled.IsInt() && new(big.Rat).Abs(unscaled).Cmp(ten(to.Precision)) < 0
	cell, err := c.decode(v, to)
	if fits != (err == nil) || fits && to.Format(cell) != exact.FloatString(to.Scale) {
		c.Fatalf("%s as %s: got %x, %v", v.text, to, cell, err)
	}
}

func TestRandomDatesAndTimestamps(t *testing.T) {
	day := func(r *rand.Rand, bits int) string {
		year, era := 1970+anySize(r, bits), ""
		if year < 1 {
			year, era = 1-year%4700, " BC"
		}
		return fmt.Sprintf("%04d-%02d-%02d%s", year, 1+r.IntN(12), 1+r.IntN(28), era)
	}
	dates := generate(func(r *rand.Rand) string { return day(r, 22) })
	timestamps := generate(func(r *rand.Rand) string {
		return fmt.Sprintf("%s %d:%d:%d.%.6s0-%02d", day(r, 18), r.IntN(24), r.IntN(60), r.IntN(60), digits(r), r.IntN(12))
	})
	const micros = "(v::date - '1970-01-01') * 86400000000 + (extract(epoch FROM v::time) * 1000000)::int8"
	onEachServer(t, func(s server) {
		for _, tc := range []struct {
			declared, reference string
			inputs              []string
		}{{"date", "v - '1970-01-01'", dates}, {"timestamp", micros, timestamps}, {"timestamptz", micros, timestamps}} {
			c := s.declare(tc.declared)
			for _, v := range c.parse(tc.reference, tc.inputs...) {
				c.requireServerText(v)
				if cell, err := c.decode(v, c.natural); err != nil || fmt.Sprint(change.Int(cell)) != v.reference {
					s.Fatalf("%s %s: got %x, %v; want %s", tc.declared, v.text, cell, err, v.reference)
				}
			}
		}
	})
}

func TestRandomValuesPrintAsTheServerDoes(t *testing.T) {
	generators := map[string]func(*rand.Rand) string{
		"interval": func(r *rand.Rand) string {
			return fmt.Sprintf("%+d mons %+d days %+d us", anySize(r, 30), anySize(r, 30), anySize(r, 52)*int64(pow10[r.IntN(4)]))
		},
		"money": func(r *rand.Rand) string { return fmt.Sprintf("%d.%02d", anySize(r, 56), r.IntN(100)) },
		"uuid":  func(r *rand.Rand) string { return fmt.Sprintf("%016x%016x", r.Uint64(), r.Uint64()) },
		"inet": func(r *rand.Rand) string {
			words := make([]string, 8)
			for i := range words {
				words[i] = []string{"0", "0", "0", "0", "1", "ffff"}[r.IntN(6)]
			}
			return strings.Join(words, ":") + []string{"", "/32"}[r.IntN(2)]
		},
	}
	onEachServer(t, func(s server) {
		for declared, next := range generators {
			c := s.declare(declared)
			for _, v := range c.parse("0", generate(next)...) {
				c.requireServerText(v)
			}
		}
	})
}

func TestRandomFloats(t *testing.T) {
	onEachServer(t, func(s server) {
		for declared, powers := range map[string]int{"float4": 19, "float8": 289} {
			c := s.declare(declared)
			inputs := generate(func(r *rand.Rand) string { return fmt.Sprintf("%de%d", anySize(r, 63), r.IntN(2*powers)-powers) })
			for _, v := range c.parse("0", inputs...) {
				if _, err := c.decode(v, c.natural); err != nil {
					s.Fatalf("%s %s: %v", declared, v.text, err)
				}
			}
		}
	})
}
