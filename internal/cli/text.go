package cli

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
)

// harmless escapes what a terminal would act on, and what would break a line.
func harmless(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// blobWrapper is what package blob puts before a store's own error.
var blobWrapper = regexp.MustCompile(`blob (\(key "(\\.|[^"\\])*"\) )?\(code=\w+\): `)

// plain takes the libraries' noise out of an error. A driver lists each attempt
// to connect on a line of its own, and those with and without TLS often fail alike.
func plain(text string) string {
	lines := strings.Split(blobWrapper.ReplaceAllString(text, ""), "\n\t")
	return strings.Join(slices.Compact(lines), " ")
}

// withFix adds a fix on lines of its own. It keeps the fix's line breaks, which part its statements.
func withFix(text, fix string) string {
	text = harmless(plain(text))
	indent := "\n  fix: "
	for line := range strings.Lines(fix) {
		text += indent + harmless(strings.TrimSuffix(line, "\n"))
		indent = "\n       "
	}
	return text
}

// grid lines up cells in columns.
func grid(rows [][]string) string {
	var out strings.Builder
	w := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush() // A strings.Builder does not fail.
	return out.String()
}

func count(n int64) string { return humanize.Comma(n) }

func plural(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return count(n) + " " + noun
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

func span(seconds float64) string {
	if seconds < 10 {
		return strconv.FormatFloat(seconds, 'f', 1, 64) + "s"
	}
	return (time.Duration(seconds) * time.Second).String()
}
