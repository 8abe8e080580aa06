package spec

import (
	"errors"
	"io"
	"path/filepath"

	"github.com/goccy/go-yaml/ast"
)

// Parse reads the pipeline file of that name from in. Relative paths in it are
// taken from the file's folder. The error may join several mistakes.
func Parse(file string, in io.Reader, systems Systems) (*Pipeline, error) {
	body, err := parseYAML(file, in)
	if err != nil {
		return nil, err
	}
	r := &reader{file: file, aliases: aliases{map[string]ast.Node{}, map[*ast.AliasNode]ast.Node{}}}
	ast.Walk(&r.aliases, body)
	p := r.pipeline(r.object(body, "source: {url: ...}"), systems)
	if len(r.errs) > 0 {
		return nil, errors.Join(r.errs...)
	} else if err := p.idleColumns(); err != nil {
		return nil, err
	}
	return p, nil
}

func (r *reader) pipeline(o *object, systems Systems) *Pipeline {
	p := New()
	p.Name = value(r, o.get("name"), ParseName)
	p.Source = r.endpoint(r.object(o.need("source"), "url: ..."), AsSource, systems)
	targets, errs := o.need("targets"), len(r.errs)
	for _, n := range r.list(targets, "url: delta:./lake") {
		target := r.object(n, "url: ...")
		apply := r.applyRule(target)
		interval := optional(r, target.get("interval"), ParseDuration)
		p.Targets = append(p.Targets, Target{r.endpoint(target, AsTarget, systems), interval, apply})
	}
	if targets != nil && len(p.Targets) == 0 && len(r.errs) == errs {
		r.fail(targets, wrong("there is no target").WithFix("add one, as in `- url: delta:./lake`"))
	}
	if n := o.get("load"); n != nil {
		p.Load = value(r, n, ParseLoad)
	}
	p.Retry = optional(r, o.get("retry"), parseRetry)
	if n := o.get("hold_log"); n != nil {
		p.HoldLog = value(r, n, ParseSize)
	}
	for _, n := range r.list(o.get("tables"), "match: public.*") {
		p.Tables = append(p.Tables, r.tableRule(n))
	}
	for _, n := range r.list(o.get("types"), "{from: numeric, to: string}") {
		p.Types = append(p.Types, r.typeRule(n))
	}
	p.Apply = r.applyRule(o)
	o.done("start", "drift", "errors", "mask_key")
	return p
}

func (r *reader) endpoint(o *object, role Role, systems Systems) (e Endpoint) {
	n := o.need("url")
	if n == nil {
		o.done()
	}
	text, ok := r.written(n)
	if !ok {
		return e
	}
	var settings []string
	text, err := expand(text, true)
	if err == nil {
		e, err = ParseEndpoint(text, filepath.Dir(r.file), role, systems)
	}
	if err == nil {
		settings, err = systems(e.URL, role)
	}
	if err != nil {
		// With no connector, there is no telling which other keys are right.
		r.fail(n, err)
		return e
	}
	e.At, e.settingAt = r.at(n), map[string]Place{}
	for _, key := range settings {
		n := o.get(key)
		value(r, n, func(text string) (string, error) {
			if _, twice := e.Settings[key]; twice {
				return "", wrong("%s is set both here and in the URL", key).WithFix("keep one of them")
			}
			text, err := anchorSetting(key, text, filepath.Dir(r.file))
			e.Settings[key], e.settingAt[key] = text, r.at(n)
			return text, err
		})
	}
	o.done()
	return e
}

func (r *reader) tableRule(n ast.Node) TableRule {
	o := r.object(n, "match: public.*")
	match := o.need("match")
	rule := TableRule{At: r.at(n), Match: value(r, match, ParsePattern)}
	if rule.Match.text != "" {
		// Messages show the name of a variable, and not its value.
		rule.Match.text, _ = r.written(match)
	}
	rule.Exclude = optional(r, o.get("exclude"), parseBool)
	if len(o.keys) == 1 {
		rule.Exclude = new(false)
	}
	rule.Apply = r.applyRule(o)
	columns := r.object(o.get("columns"), "price: {type: string}")
	for _, name := range columns.keys {
		pair := columns.fields[name]
		column := r.object(pair.Value, "type: string")
		errs := len(r.errs)
		rule.Columns = append(rule.Columns, ColumnRule{At: r.at(pair.Key), Name: name, Type: value(r, column.need("type"), parseType)})
		// The rest of a bare decimal(38,9) would show up as an unknown key.
		if len(r.errs) == errs {
			column.done("exclude", "mask", "expr", "rename")
		}
	}
	o.done("rename", "where", "capture", "cursor", "key")
	return rule
}

func (r *reader) typeRule(n ast.Node) TypeRule {
	o := r.object(n, "{from: numeric, to: string}")
	rule := TypeRule{From: value(r, o.need("from"), parseKind), To: value(r, o.need("to"), parseType)}
	if len(r.errs) == o.errs {
		o.done()
	}
	if len(r.errs) == o.errs && !CanBecome(rule.From, rule.To) {
		r.fail(n, wrong("%s cannot become a decimal", rule.From).WithFix("only numeric and decimal can; any type can become string"))
	}
	return rule
}
