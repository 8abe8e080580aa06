package spec

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/dustin/go-humanize"

	"github.com/tailrace/tailrace/internal/change"
)

// Nearest returns the index of the choice that word most likely misspells, or
// -1 if none is close.
func Nearest(word string, choices []string) int {
	word = strings.ToLower(word)
	best, least := -1, min(2+len(word)/3, 6)
	for i, choice := range choices {
		if max(len(word)-len(choice), len(choice)-len(word)) >= least {
			continue
		}
		if d := levenshtein.ComputeDistance(word, strings.ToLower(choice)); d < least {
			best, least = i, d
		}
	}
	return best
}

// Suggest returns the fix for a word that is none of the choices.
func Suggest(word string, choices []string) string {
	if i := Nearest(word, choices); i >= 0 {
		return "did you mean " + strconv.Quote(choices[i]) + "?"
	}
	return "use one of: " + strings.Join(choices[:min(len(choices), 30)], ", ")
}

func oneOf(what, text string, choices ...string) (string, error) {
	if word := strings.ToLower(text); slices.Contains(choices, word) {
		return word, nil
	}
	return "", wrong("unknown %s", what).WithFix("%s", Suggest(text, choices))
}

var validName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_-]{0,47}$`)

// ParseName reads a pipeline's name.
func ParseName(text string) (string, error) {
	if !validName.MatchString(text) {
		return "", wrong("not a valid pipeline name").WithFix("use up to 48 letters, digits, '_' and '-', and do not start with '-'")
	}
	return text, nil
}

// ParseLoad reads a load type.
func ParseLoad(text string) (string, error) {
	return oneOf("load type", text, "both", "initial", "incremental")
}

// ParseSize reads a number of bytes.
func ParseSize(text string) (int64, error) {
	// The library drops commas, and would read 1,5GiB as 15GiB.
	n, err := humanize.ParseBytes(text)
	if err != nil || n == 0 || n > math.MaxInt64 || strings.Contains(text, ",") {
		return 0, wrong("not a size").WithFix("write a size above zero, such as 512MiB or 1.5GiB")
	}
	return int64(n), nil
}

// ParseDuration reads a length of time.
func ParseDuration(text string) (time.Duration, error) {
	short := strings.NewReplacer(" ", "", "min", "m").Replace(strings.ToLower(text))
	d, err := time.ParseDuration(short)
	if err != nil || d < 0 {
		return 0, wrong("not a length of time").WithFix("write a number and its unit, such as 500ms, 30s, 5m or 1h")
	}
	return d, nil
}

func parseRetry(text string) (int, error) {
	if strings.EqualFold(text, "forever") {
		return Forever, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 0 {
		return 0, wrong("not a number of retries").WithFix(`write a count, such as 5, or "forever"`)
	}
	return n, nil
}

func parseBool(text string) (bool, error) {
	word, err := oneOf("truth value", text, "true", "false", "yes", "no")
	return word == "true" || word == "yes", err
}

var decimalType = regexp.MustCompile(`^decimal *\( *(\d{1,4}) *, *(\d{1,4}) *\)$`)

func parseType(text string) (change.Type, error) {
	text = strings.ToLower(text)
	if text == string(change.String) {
		return change.Type{Kind: change.String}, nil
	}
	m := decimalType.FindStringSubmatch(text)
	if m == nil && strings.HasPrefix(text, "decimal") {
		return change.Type{}, wrong("a decimal needs a precision and a scale").
			WithFix(`write it as "decimal(38,9)", in quotes: between braces, YAML ends a bare value at a comma`)
	}
	if m == nil {
		return change.Type{}, wrong("unknown type").WithFix("%s", Suggest(text, []string{"string", "decimal(p,s)"}))
	}
	t := change.Type{Kind: change.Decimal}
	t.Precision, _ = strconv.Atoi(m[1])
	t.Scale, _ = strconv.Atoi(m[2])
	if t.Precision < 1 || t.Precision > change.MaxPrecision || t.Scale > t.Precision {
		return change.Type{}, wrong("no such decimal").
			WithFix("use a precision of 1 to %d and a scale no greater than it, or the type string", change.MaxPrecision)
	}
	return t, nil
}

func parseKind(text string) (change.Kind, error) {
	var names []string
	for _, kind := range []change.Kind{
		change.Numeric, change.Decimal, change.Bool, change.Int16, change.Int32, change.Int64, change.Float32, change.Float64,
		change.Date, change.Timestamp, change.TimestampTZ, change.UUID, change.JSON, change.Bytes, change.List,
	} {
		names = append(names, string(kind))
	}
	name, err := oneOf("type", text, names...)
	return change.Kind(name), err
}

// CanBecome reports whether a source can deliver a column of one kind as a type.
func CanBecome(from change.Kind, to change.Type) bool {
	return to.Kind == change.String || from == change.Numeric || from == change.Decimal
}
