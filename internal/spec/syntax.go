package spec

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/goccy/go-yaml"
	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/lexer"
	"github.com/goccy/go-yaml/parser"
	"github.com/goccy/go-yaml/token"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

func place(file string, t *token.Token) Place {
	if t == nil || t.Position == nil {
		return Place(file)
	}
	return Place(fmt.Sprintf("%s:%d", file, t.Position.Line))
}

// parseYAML returns the one document of a file.
func parseYAML(file string, in io.Reader) (ast.Node, error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(in, unicode.BOMOverride(transform.Nop)), maxFile+1))
	switch {
	case err != nil:
		return nil, wrong("reading the pipeline file: %w", err)
	case len(data) > maxFile:
		return nil, wrong("%s: a pipeline file may have up to 1 MiB", file).WithFix("check the file's name, or match tables by wildcards")
	case !utf8.Valid(data) || strings.ContainsRune(string(data), 0):
		return nil, wrong("%s: the file is not text in UTF-8", file).WithFix("check the file's name, or save it as UTF-8")
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data))
	tokens := slices.DeleteFunc(lexer.Tokenize(text), func(t *token.Token) bool { return t.Type == token.CommentType })
	if t, excess := overLimit(tokens); t != nil {
		return nil, place(file, t).Wrap(wrong("%s", excess).WithFix("check the file's name, or match tables by wildcards"))
	}
	// The reader finds repeated keys, and knows which are safe to quote.
	parsed, err := parser.Parse(tokens, 0, parser.AllowDuplicateMapKey())
	if err != nil {
		return nil, syntaxError(file, text, err)
	}
	var body ast.Node
	for _, doc := range parsed.Docs {
		if doc.Body == nil || doc.Body.Type() == ast.DirectiveType {
			continue
		}
		if body != nil {
			return nil, place(file, doc.Body.GetToken()).Wrap(wrong("a second YAML document starts here").WithFix("keep each pipeline in a file of its own"))
		}
		body = doc.Body
	}
	if body == nil {
		return nil, wrong("%s: the file is empty", file).WithFix("`tailrace init SOURCE TARGET` prints one to start from")
	}
	return body, nil
}

// syntaxError leaves out the library's excerpt, which may show a password.
func syntaxError(file, text string, err error) error {
	cause, ok := errors.AsType[yaml.Error](err)
	if !ok {
		return wrong("%s: not valid YAML", file)
	}
	var line string
	if t, lines := cause.GetToken(), strings.Split(text, "\n"); t != nil && t.Position.Line >= 1 && t.Position.Line <= len(lines) {
		line = lines[t.Position.Line-1]
	}
	message, _, _ := strings.Cut(cause.GetMessage(), `"`)
	fix := "check the indentation and the colons here and just above, and put a value with special characters in quotes"
	switch {
	case strings.Contains(line, "\t"):
		fix = "use spaces, not tabs"
	case strings.Contains(line, "${"):
		fix = "put the value that holds ${...} in quotes"
	case strings.Contains(line, " *"):
		fix = quoteStar
	}
	return place(file, cause.GetToken()).Wrap(wrong("not valid YAML: %s", strings.TrimSpace(message)).WithFix("%s", fix))
}

const quoteStar = `put a value that starts with * in quotes, as in "*.orders"`

// aliases finds the node that each alias stands for.
type aliases struct {
	anchors map[string]ast.Node
	targets map[*ast.AliasNode]ast.Node
}

// Visit is called in the order of the file, so an alias gets the latest anchor of its name.
func (a *aliases) Visit(n ast.Node) ast.Visitor {
	switch n := n.(type) {
	case *ast.AnchorNode:
		a.anchors[n.Name.GetToken().Value] = n.Value
	case *ast.AliasNode:
		a.targets[n] = a.anchors[n.Value.GetToken().Value]
	}
	return a
}
