package spec

import (
	"regexp"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
)

// Pattern matches tables: SCHEMA.TABLE, or TABLE in any schema. * stands for
// any text and ? for one character. \ takes the next character as it is.
type Pattern struct {
	text          string
	schema, table glob
}

// glob matches one part of a name: by re if it has wildcards, else by equality.
type glob struct {
	literal string
	re      *regexp.Regexp
}

const maxPattern = 1024

var anySchema = glob{re: regexp.MustCompile("")}

// ParsePattern reads a pattern.
func ParsePattern(text string) (Pattern, error) {
	p, rest := Pattern{text: text, schema: anySchema}, text
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' {
			i++
		} else if text[i] == '.' {
			p.schema, rest = parseGlob(text[:i]), text[i+1:]
			break
		}
	}
	p.table = parseGlob(rest)
	if p.schema == (glob{}) || p.table == (glob{}) || strings.Contains(text, "://") {
		return Pattern{}, wrong("not a table pattern").WithFix(`write SCHEMA.TABLE, with * for any text, such as public.*`)
	}
	return p, nil
}

// parseGlob returns the zero glob for a text that is empty, too long or cut short.
func parseGlob(text string) glob {
	if len(text) > maxPattern {
		return glob{}
	}
	var literal, expr strings.Builder
	var escaped, wild bool
	for _, r := range text {
		switch {
		case escaped || !strings.ContainsRune(`\*?`, r):
			literal.WriteRune(r)
			expr.WriteString(regexp.QuoteMeta(string(r)))
		case r == '*':
			expr.WriteString(".*")
			wild = true
		case r == '?':
			expr.WriteString(".")
			wild = true
		}
		escaped = !escaped && r == '\\'
	}
	switch {
	case escaped:
		return glob{}
	case wild:
		return glob{re: regexp.MustCompile("(?s)^" + expr.String() + "$")}
	default:
		return glob{literal: literal.String()}
	}
}

func (g glob) matches(s string) bool {
	if g.re == nil {
		return g.literal == s
	}
	return g.re.MatchString(s)
}

// Matches reports whether the pattern covers a table.
func (p Pattern) Matches(n change.Name) bool {
	return p.table.matches(n.Table) && p.schema.matches(n.Schema)
}

// Exact returns the name in a pattern that has no wildcard. Its Schema is "" for any schema.
func (p Pattern) Exact() (change.Name, bool) {
	return change.Name{Schema: p.schema.literal, Table: p.table.literal},
		p.table.re == nil && (p.schema.re == nil || p.schema == anySchema)
}

// String returns the pattern as it was written.
func (p Pattern) String() string { return p.text }

var escapeWildcards = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `://`, `:\//`)

// PatternFor returns the text of the pattern that matches one table and no other.
func PatternFor(n change.Name) string {
	return strings.ReplaceAll(escapeWildcards.Replace(n.Schema), ".", `\.`) + "." + escapeWildcards.Replace(n.Table)
}

// ParseTables reads a list of patterns with commas between them, as rules that select.
func ParseTables(at Place, list string) ([]TableRule, error) {
	var rules []TableRule
	for text := range strings.SplitSeq(list, ",") {
		match, err := ParsePattern(strings.TrimSpace(text))
		if err != nil {
			return nil, err
		}
		rules = append(rules, TableRule{At: at, Match: match, Exclude: new(false)})
	}
	return rules, nil
}
