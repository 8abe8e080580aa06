package spec

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml/ast"
)

// reader walks a document and gathers its mistakes. Each of its methods takes
// a nil node for one that is missing or already reported.
type reader struct {
	file    string
	aliases aliases
	visited int
	errs    []error
}

const maxErrors = 10

func (r *reader) at(n ast.Node) Place { return place(r.file, n.GetToken()) }

func (r *reader) fail(n ast.Node, err error) {
	if err != nil && len(r.errs) < maxErrors {
		r.errs = append(r.errs, r.at(n).Wrap(err))
	}
}

// resolve looks through anchors and aliases.
func (r *reader) resolve(n ast.Node) ast.Node {
	for n != nil && len(r.errs) < maxErrors && r.visited <= maxValues {
		if r.visited += 1 + len(n.GetToken().Value)/32; r.visited > maxValues {
			r.fail(n, wrong("aliases make the file too large").WithFix("use fewer, and match tables by wildcards"))
			break
		}
		switch v := n.(type) {
		case *ast.AnchorNode:
			n = v.Value
		case *ast.AliasNode:
			if n = r.aliases.targets[v]; n == nil {
				r.fail(v, wrong("YAML takes this for an alias, and no anchor has its name").WithFix(quoteStar))
			}
		case *ast.TagNode:
			r.fail(n, wrong("YAML tags are not supported").WithFix("put a value that starts with ! in quotes"))
			return nil
		default:
			return n
		}
	}
	return nil
}

// written returns a single value as it was typed, so that 007 stays 007.
func (r *reader) written(n ast.Node) (string, bool) {
	switch v := r.resolve(n).(type) {
	case nil:
	case *ast.NullNode:
		r.fail(n, wrong("the value is missing").WithFix("give one, or remove the key"))
	case *ast.LiteralNode:
		return strings.TrimSpace(v.Value.Value), true
	case ast.ScalarNode:
		return v.GetToken().Value, true
	default:
		r.fail(n, wrong("expected a single value").WithFix("put a value that holds ': ', '[' or '{' in quotes"))
	}
	return "", false
}

// value reads a single value, with its variables filled in.
func value[T any](r *reader, n ast.Node, parse func(string) (T, error)) (result T) {
	text, ok := r.written(n)
	if !ok {
		return result
	}
	text, err := expand(text, false)
	if err == nil {
		result, err = parse(text)
	}
	r.fail(n, err)
	return result
}

// optional reads a value that may be left out.
func optional[T any](r *reader, n ast.Node, parse func(string) (T, error)) *T {
	if n == nil {
		return nil
	}
	return new(value(r, n, parse))
}

func (r *reader) list(n ast.Node, example string) []ast.Node {
	switch v := r.resolve(n).(type) {
	case nil, *ast.NullNode:
	case *ast.SequenceNode:
		return v.Values
	default:
		r.fail(n, wrong("expected a list").WithFix("start each item with a dash, as in `- %s`", example))
	}
	return nil
}

// object is a mapping. Its keys are ticked off as they are asked for, so a new
// setting needs only the line that reads it.
type object struct {
	r *reader
	// node is nil if there was no mapping.
	node   ast.Node
	keys   []string
	fields map[string]*ast.MappingValueNode
	asked  []string
	absent []string
	// errs is the number of mistakes found before this mapping.
	errs int
}

func (r *reader) object(n ast.Node, example string) *object {
	o := &object{r: r, fields: map[string]*ast.MappingValueNode{}, errs: len(r.errs)}
	var pairs []*ast.MappingValueNode
	switch v := r.resolve(n).(type) {
	case nil:
	case *ast.MappingNode:
		o.node, pairs = n, v.Values
	default:
		r.fail(n, wrong("expected keys with values").WithFix("write `%s`, with a space after the colon", example))
	}
	for _, pair := range pairs {
		key, ok := r.written(pair.Key)
		switch first := o.fields[key]; {
		case !ok:
		case pair.Key.IsMergeKey():
			r.fail(pair.Key, wrong("YAML merge keys are not supported").WithFix("write the keys out, or use an alias for the whole value"))
		case first != nil:
			r.fail(pair.Key, wrong("the key%s is given twice, first at %s", quoteKey(key, pair), r.at(first.Key)).WithFix("keep one of them"))
		default:
			o.keys, o.fields[key] = append(o.keys, key), pair
		}
	}
	return o
}

var plainKey = regexp.MustCompile(`^[\w .-]{1,40}$`)

// quoteKey returns "" for a key that may be a piece of a value which YAML has split.
func quoteKey(key string, pair *ast.MappingValueNode) string {
	if pair.Value.Type() == ast.NullType || !plainKey.MatchString(key) {
		return ""
	}
	return " " + strconv.Quote(key)
}

func (o *object) get(key string) ast.Node {
	o.asked = append(o.asked, key)
	if pair := o.fields[key]; pair != nil {
		return pair.Value
	}
	return nil
}

func (o *object) need(key string) ast.Node {
	n := o.get(key)
	if n == nil {
		o.absent = append(o.absent, key)
	}
	return n
}

// done reports the keys that nobody asked for, or else those that are absent.
// unsupported names keys that are well spelt but have no effect in this release.
func (o *object) done(unsupported ...string) {
	for _, key := range o.keys {
		switch pair := o.fields[key]; {
		case slices.Contains(o.asked, key):
		case slices.Contains(unsupported, key):
			o.r.fail(pair.Key, wrong("this release does not support %q here", key).WithFix("remove it; the keys here are: %s", strings.Join(o.asked, ", ")))
		default:
			o.r.fail(pair.Key, wrong("unknown key%s", quoteKey(key, pair)).WithFix("%s", Suggest(key, o.asked)))
		}
	}
	if o.node == nil || len(o.r.errs) > o.errs {
		return
	}
	for _, key := range o.absent {
		o.r.fail(o.node, wrong("the key %q is missing", key).WithFix("add it; `tailrace init SOURCE TARGET` prints a whole file"))
	}
}
