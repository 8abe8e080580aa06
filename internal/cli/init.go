package cli

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

func (a *app) initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "init SOURCE TARGET",
		Short:   "Print a pipeline file for a source, and change nothing",
		Example: "  tailrace init postgres://app@db/shop delta:./lake > shop.yaml",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 {
				return usage("init needs two URLs").WithFix("write `tailrace init SOURCE TARGET > FILE`")
			}
			return nil
		},
	}
	return a.pipelineCommand(cmd, a.opened(func(ctx context.Context, p *pipeline) error {
		p.config.Retries = 0
		if err := p.admit(ctx); err != nil {
			return err
		}
		tables, err := p.config.Source.Discover(ctx, p.rules.Selects)
		if err != nil {
			return fmt.Errorf("listing the source's tables: %w", err)
		}
		proposals, err := propose(ctx, p.config.Source, tables)
		if err != nil {
			return fmt.Errorf("reading the source's numbers: %w", err)
		}
		file := pipelineFile(p.definition, tables, proposals)
		return a.result(map[string]string{"pipeline": p.Name, "file": file}, file)
	}))
}

const fileHead = `# A Tailrace pipeline. Try it with "tailrace check FILE", and start it with "tailrace run FILE".
%s
# The source and the target know the pipeline by its name, so keep it once it has run.
name: %s
source:
  url: %s
targets:
  - url: %s
    mode: %s  # merge, soft-delete, audit, history or append
    # interval: 10s  # the least time between commits
load: %s  # initial, incremental or both
# retry: forever  # or a count
# hold_log: 1GiB  # the log that stopped tables may retain

# Rules apply in order, and for each setting the last match wins.
# To leave a table out, put "exclude: true" under its match.
tables:
`

// maxListing leaves room to edit within the size limit of a pipeline file.
const maxListing = 256 << 10

func pipelineFile(d *definition, tables []connector.Table, proposals map[change.Name][]proposal) string {
	var variables string
	url := func(e spec.Endpoint, prefix string) string {
		e.URL = spec.Literal(e.URL)
		return yamlValue(e.WithoutSecrets(func(name string) string {
			name = prefix + strings.ToUpper(notInName.ReplaceAllString(strings.ToLower(name), "_"))
			variables += "# Set the environment variable " + name + " first, with no URL encoding.\n"
			return "${" + name + "}"
		}))
	}
	source, target := url(d.Source, "DB_"), url(d.Targets[0].Endpoint, "TARGET_")
	var out strings.Builder
	fmt.Fprintf(&out, fileHead, variables, yamlValue(d.Name), source, target, d.Targets[0].Apply.Over(spec.DefaultApply()).Mode, d.Load)
	if len(d.Tables) == 0 {
		out.WriteString("  - match: \"*\"  # every table, and any that is made later\n")
	}
	for _, rule := range d.Tables {
		if _, exact := rule.Match.Exact(); !exact {
			fmt.Fprintf(&out, "  - match: %s\n", yamlValue(spec.Literal(rule.Match.String())))
		}
	}
	var unlisted int64
	for _, t := range tables {
		details := tableDetails(t, proposals[t.Name])
		if details == "" && out.Len() > maxListing && len(d.Tables) == 0 {
			unlisted++
			continue
		}
		fmt.Fprintf(&out, "  - match: %s", yamlValue(spec.Literal(spec.PatternFor(t.Name))))
		if t.Rows > 0 {
			out.WriteString("  # about " + plural(t.Rows, "row"))
		}
		out.WriteString("\n" + details)
	}
	if unlisted > 0 {
		fmt.Fprintf(&out, "  # The first rule also covers %s not listed here.\n", plural(unlisted, "table"))
	}
	return out.String()
}

// tableDetails returns the notes and column rules that go under a table's match.
func tableDetails(t connector.Table, proposals []proposal) string {
	var out strings.Builder
	comment := func(text, fix string) {
		out.WriteString("    # " + strings.ReplaceAll(withFix(text, fix), "\n", "\n    # ") + "\n")
	}
	if t.Fault != nil {
		comment("Cannot be copied: "+t.Fault.Error(), change.FixOf(t.Fault))
	} else if t.Capture == connector.ByReload {
		comment("Cannot stream, and is copied by reloading: "+t.Why, t.Fix)
	}
	for _, notice := range t.Notices {
		comment(notice, "")
	}
	var columns string
	for _, p := range proposals {
		if p.Type.Kind == change.Decimal {
			columns += fmt.Sprintf("      %s: {type: %q}  # %s\n", yamlValue(p.Column), p.Type, p.Why)
		} else {
			comment(fmt.Sprintf("The numeric column %q stays text: %s", p.Column, p.Why), "")
		}
	}
	if columns != "" {
		out.WriteString("    columns:  # a value that does not fit its type stops the table, and is never rounded\n" + columns)
	}
	return out.String()
}

var bareValue = regexp.MustCompile(`^[A-Za-z_]([\w.:/@${}*-]*[\w}*])?$`)

// yamlValue quotes text unless it is plainly a string. Go's escapes are a subset of YAML's.
func yamlValue(text string) string {
	if bareValue.MatchString(text) && !strings.EqualFold(text, "null") {
		return text
	}
	return strconv.Quote(text)
}
