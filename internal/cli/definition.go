package cli

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/mode"
	"github.com/tailrace/tailrace/internal/spec"
)

// definition is a named pipeline, and how the user referred to it.
type definition struct {
	*spec.Pipeline
	// file is "" for a pipeline given as two URLs.
	file string
	// named is set if the user chose the name.
	named bool
	// otherMode is what the command does about a table that was written in another mode.
	otherMode mode.Policy
	// kinds and addresses hold the source's and then each target's.
	kinds     []connector.Kind
	addresses []string
}

// pipelineCommand completes a command whose arguments are a PIPELINE.
func (a *app) pipelineCommand(cmd *cobra.Command, run func(context.Context, *definition) error) *cobra.Command {
	cmd.Flags().StringArray("tables", nil, "with URLs: copy only these `PATTERNS`, as in 'public.*,hr.staff'")
	cmd.Flags().StringArray("mode", nil, "with URLs: the apply `MODE`: merge (the default), soft-delete, audit, history or append")
	cmd.Flags().StringArray("load", nil, "with URLs: the load `TYPE`: initial, incremental or both (the default)")
	cmd.Flags().StringArray("name", nil, "with URLs: the pipeline's `NAME` (by default made from the URLs)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		d, err := a.define(cmd, args)
		if err != nil {
			return err
		}
		return run(cmd.Context(), d)
	}
	return cmd
}

func (a *app) define(cmd *cobra.Command, args []string) (*definition, error) {
	d := new(definition)
	var err error
	switch len(args) {
	case 1:
		d.file = args[0]
		d.Pipeline, err = a.fromFile(d.file)
	case 2:
		d.Pipeline, err = a.fromURLs(args[0], args[1])
	default:
		err = usage("%s needs a pipeline, and got %d arguments", cmd.Name(), len(args)).
			WithFix("write `tailrace %s`, and quote a pattern or URL that the shell would expand", strings.Replace(cmd.Use, "PIPELINE", "FILE` or `"+cmd.CommandPath()+" SOURCE TARGET", 1))
	}
	if err == nil {
		err = d.applyFlags(cmd)
	}
	if err == nil {
		err = a.name(d)
	}
	if allowed, _ := cmd.Flags().GetBool("change"); allowed { // false where there is no such flag
		d.otherMode = mode.Reload
	} else if cmd.Name() == "status" || cmd.Name() == "remove" {
		d.otherMode = mode.Overlook
	}
	return d, err
}

func (a *app) fromFile(file string) (*spec.Pipeline, error) {
	in, err := os.Open(file)
	if err == nil {
		defer in.Close()
		return spec.Parse(file, in, a.settings)
	}
	if !printable(file) {
		return nil, usage("the one argument is not a pipeline file").WithFix("give a YAML file, or two URLs: SOURCE TARGET")
	}
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		err = e.Err
	}
	return nil, usage("reading %s: %w", file, err).WithFix("check the name; `tailrace init SOURCE TARGET` prints a pipeline file")
}

func (a *app) fromURLs(source, target string) (*spec.Pipeline, error) {
	p := spec.New()
	p.Targets = make([]spec.Target, 1)
	read := func(e *spec.Endpoint, url string, role spec.Role) (err error) {
		at := spec.Place("the " + role + " URL")
		if *e, err = spec.ParseEndpoint(url, ".", role, a.settings); err != nil {
			return at.Wrap(err)
		}
		e.At = at
		return nil
	}
	return p, errors.Join(read(&p.Source, source, spec.AsSource), read(&p.Targets[0].Endpoint, target, spec.AsTarget))
}

func (d *definition) applyFlags(cmd *cobra.Command) error {
	for _, flag := range []string{"tables", "mode", "load", "name"} {
		if !cmd.Flags().Changed(flag) {
			continue
		}
		at := spec.Place("--" + flag)
		values, err := cmd.Flags().GetStringArray(flag)
		switch text := strings.Join(values, ","); {
		case err != nil:
		case d.file != "":
			err = usage("this flag goes with two URLs, not with a file").WithFix("set %s in the file", flag)
		case flag == "tables":
			d.Tables, err = spec.ParseTables(at, text)
		case len(values) > 1:
			err = usage("the flag is given twice").WithFix("keep one of them")
		case flag == "mode":
			err = d.Targets[0].Apply.SetMode(at, text)
		case flag == "load":
			d.Load, err = spec.ParseLoad(text)
		default:
			d.Name, err = spec.ParseName(text)
		}
		if err != nil {
			return at.Wrap(err)
		}
	}
	return nil
}

// kind returns the connector for a URL in a role.
func (a *app) kind(url string, role spec.Role) (connector.Kind, error) {
	scheme := spec.Scheme(url)
	var able []string
	var unable *connector.Kind
	for _, k := range a.kinds {
		can := slices.Contains(roles(k), role)
		switch mine := slices.Contains(k.Schemes, scheme); {
		case mine && can:
			return k, nil
		case mine:
			unable = &k
		case can:
			able = append(able, k.Schemes[0]+":")
		}
	}
	schemes := strings.Join(able, " or ")
	if unable != nil {
		return *unable, usage("%s cannot be a %s", unable.Name, role).WithFix("the source comes first and then the target; a %s starts with %s", role, schemes)
	}
	fault := usage("no connector takes this URL").WithFix("a %s starts with %s (see `tailrace connectors`)", role, schemes)
	if near := spec.Nearest(scheme+":", able); near >= 0 {
		fault = fault.WithFix("did you mean %q?", able[near])
	}
	return connector.Kind{}, fault
}

func roles(k connector.Kind) []spec.Role {
	var all []spec.Role
	if k.OpenSource != nil {
		all = append(all, spec.AsSource)
	}
	if k.OpenTarget != nil {
		all = append(all, spec.AsTarget)
	}
	return all
}

func (a *app) settings(url string, role spec.Role) ([]string, error) {
	k, err := a.kind(url, role)
	return k.Settings, err
}

// endpoints yields the source and then each target.
func (d *definition) endpoints(yield func(spec.Endpoint, spec.Role) bool) {
	if !yield(d.Source, spec.AsSource) {
		return
	}
	for _, t := range d.Targets {
		if !yield(t.Endpoint, spec.AsTarget) {
			return
		}
	}
}

// name finds the connectors and addresses, and from them the name if there is none.
func (a *app) name(d *definition) error {
	for e, role := range d.endpoints {
		k, err := a.kind(e.URL, role)
		if err != nil {
			return err
		}
		address, err := k.Address(e.URL)
		if err == nil && slices.Contains(d.addresses, address) {
			err = usage("%s is in the pipeline twice", address).WithFix("remove one of them")
		}
		if err != nil {
			return e.At.Wrap(err)
		}
		d.kinds, d.addresses = append(d.kinds, k), append(d.addresses, address)
	}
	if d.named = d.Name != ""; !d.named {
		d.Name = defaultName(d.addresses[0], d.addresses[1:])
	}
	return nil
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// defaultName must never change: sources and targets know a pipeline by it.
func defaultName(source string, targets []string) string {
	all := append([]string{source}, slices.Sorted(slices.Values(targets))...)
	var words []string
	for _, address := range all[:2] {
		base := path.Base(address)
		word := notInName.ReplaceAllString(strings.ToLower(strings.TrimSuffix(base, path.Ext(base))), "_")
		if word = strings.Trim(fmt.Sprintf("%.16s", word), "_"); word != "" {
			words = append(words, word)
		}
	}
	return strings.Join(append(words, shortHash(strings.Join(all, "\x00"))), "-")
}

func shortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:4])
}

// command returns the shell command that applies a verb to this pipeline, with no secret in it.
func (d *definition) command(verb string) string {
	if d.file != "" {
		return "tailrace " + verb + " " + shellQuote(d.file)
	}
	line := "tailrace " + verb
	for e := range d.endpoints {
		line += " " + shellQuote(e.WithoutSecrets(func(string) string { return "" }))
	}
	if apply := d.Targets[0].Apply; apply.ModeAt != "" {
		line += " --mode " + string(*apply.Mode)
	}
	if d.named {
		line += " --name " + d.Name
	}
	return line
}

var shellSafe = regexp.MustCompile(`^[\w@%+:,./-]+$`)

func shellQuote(word string) string {
	if shellSafe.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
