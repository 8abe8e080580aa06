package spec

import (
	"os"
	"regexp"
	"strings"
)

// reference matches ${NAME}, the escape $${, and a ${ that is neither.
var reference = regexp.MustCompile(`\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?`)

// expand replaces each ${NAME} by that variable's value. In a URL's
// credentials or query values, it is encoded so that it stays one value.
func expand(text string, isURL bool) (string, error) {
	var out strings.Builder
	done, lastAt, inQuery := 0, strings.LastIndex(text, "@"), false
	for _, m := range reference.FindAllStringSubmatchIndex(text, -1) {
		before := text[done:m[0]]
		out.WriteString(before)
		done, inQuery = m[1], inQuery || strings.Contains(before, "?")
		if text[m[0]:m[1]] == "$${" {
			out.WriteString("${")
			continue
		}
		if m[2] < 0 {
			return "", wrong("a ${ is not followed by a variable's name and }").WithFix("write ${NAME}, or $${ for the two characters")
		}
		name := text[m[2]:m[3]]
		value, set := os.LookupEnv(name)
		if !set {
			return "", wrong("the environment variable %s is not set", name).WithFix("export %s=...", name)
		}
		inCredentials := m[0] < lastAt && serverPrefix.MatchString(out.String())
		if isURL && (inCredentials || inQuery && strings.HasSuffix(before, "=")) {
			value = escape(value)
		}
		if out.WriteString(value); out.Len() > maxFile {
			return "", wrong("the value is too long once its variables are filled in")
		}
	}
	return out.String() + text[done:], nil
}

// Literal returns text in the form that a value needs for none of it to be taken as a variable.
func Literal(text string) string { return strings.ReplaceAll(text, "${", "$${") }
