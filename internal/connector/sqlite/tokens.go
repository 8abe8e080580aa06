package sqlite

import (
	"regexp"
	"slices"
	"strings"
)

// tokenPattern matches a comment or a token of SQLite's SQL.
var tokenPattern = regexp.MustCompile(`(?s)--[^\n]*|/\*.*?(?:\*/|$)` +
	`|[xX]?'(?:[^']|'')*'|"(?:[^"]|"")*"|` + "`(?:[^`]|``)*`" + `|\[[^\]]*\]` +
	`|(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d)?\w*|[\w$\x{80}-\x{10FFFF}]+` +
	`|->>|->|\|\||<<|>>|<>|[<>=!]=|\S`)

// tokenize splits SQL into tokens, without its comments.
func tokenize(sql string) []string {
	return slices.DeleteFunc(tokenPattern.FindAllString(sql, -1), func(token string) bool {
		return strings.HasPrefix(token, "--") || strings.HasPrefix(token, "/*")
	})
}

// fold lowers the case of ASCII letters only, as SQLite does to compare names.
func fold(name string) string {
	folded := []byte(name)
	for i, c := range folded {
		if 'A' <= c && c <= 'Z' {
			folded[i] = c + 'a' - 'A'
		}
	}
	return string(folded)
}

// unquote returns the name that a token stands for. A string literal stays as it is.
func unquote(token string) string {
	if len(token) < 2 {
		return token
	}
	switch mark, inner := token[:1], token[1:len(token)-1]; mark {
	case `"`, "`":
		return strings.ReplaceAll(inner, mark+mark, mark)
	case "[":
		return inner
	}
	return token
}

// parseIndex returns the terms of a CREATE INDEX statement, without their
// sort order, and its WHERE condition.
func parseIndex(sql string) (terms [][]string, where []string) {
	tokens := tokenize(sql)
	start := slices.Index(tokens, "(") + 1
	for i, depth := start, 1; i < len(tokens); i++ {
		switch tokens[i] {
		case "(":
			depth++
		case ")":
			depth--
		}
		if depth > 1 || depth == 1 && tokens[i] != "," {
			continue
		}
		term := tokens[start:i]
		if n := len(term) - 1; n > 0 && (fold(term[n]) == "asc" || fold(term[n]) == "desc") {
			term = term[:n]
		}
		terms, start = append(terms, term), i+1
		if depth == 0 {
			return terms, tokens[min(i+2, len(tokens)):]
		}
	}
	return terms, nil
}

// defaultValue returns a column's DEFAULT clause as an expression. There, a lone name is a string.
func defaultValue(clause string) string {
	tokens := tokenize(clause)
	keywords := []string{"null", "true", "false", "current_time", "current_date", "current_timestamp"}
	switch {
	case len(tokens) == 0:
		return "NULL"
	case len(tokens) > 1:
		for i, token := range tokens {
			if token[0] == '"' {
				tokens[i] = literal(unquote(token))
			}
		}
		return "(" + strings.Join(tokens, " ") + ")"
	case slices.Contains(keywords, fold(tokens[0])), strings.HasSuffix(tokens[0], "'"), strings.ContainsAny(tokens[0][:1], "0123456789."):
		return tokens[0]
	}
	return literal(unquote(tokens[0]))
}

// writesEarly reports whether a CREATE TRIGGER statement may change rows before the row that fires it changes.
func writesEarly(sql string) bool {
	tokens := tokenize(fold(sql))
	body := max(0, slices.Index(tokens, "begin"))
	return !slices.Contains(tokens[:body], "after") && slices.ContainsFunc(tokens[body:], func(token string) bool {
		return token == "update" || token == "delete" || token == "into"
	})
}

// skipsOthers reports whether a trigger can keep later triggers from firing for a change that stays.
func skipsOthers(sql string) bool {
	text := strings.Join(tokenize(fold(sql)), " ")
	return strings.Contains(text, "raise ( ignore") || strings.Contains(text, "raise ( fail")
}
