// Package cli is the command line: arguments in; results, progress and exit statuses out.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// The exit statuses other than success.
const (
	exitFailure = 1
	exitUsage   = 2
)

// errReported ends a command whose result already says what is wrong.
var errReported = errors.New("see the result")

// app is what all commands share.
type app struct {
	kinds   []connector.Kind
	stdout  io.Writer
	console *console
	log     *slog.Logger
	json    bool
	// printed is set once a JSON result is out, since a second would spoil it.
	printed bool
	memory  int64
}

// Main runs the process's command line with these connectors, and returns its exit status.
func Main(kinds ...connector.Kind) int {
	a := &app{kinds: kinds, stdout: os.Stdout, console: newConsole(os.Stderr)}
	a.log = slog.New(logHandler{console: a.console})
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		a.log.Info("stopping; a second signal exits at once")
		cancel()
		<-signals
		os.Exit(exitFailure)
	}()
	if err := a.root().ExecuteContext(ctx); err != nil {
		return a.fail(err)
	}
	return 0
}

func (a *app) root() *cobra.Command {
	var memory string
	root := &cobra.Command{
		Use:   "tailrace",
		Short: "Tailrace keeps exact copies of databases in lakes",
		Long: "Tailrace keeps exact copies of databases in lakes.\n\n" +
			"PIPELINE is a YAML file, or two URLs: SOURCE TARGET.",
		Example:           "  tailrace demo\n  tailrace run postgres://app@db/shop delta:./lake\n  tailrace run shop.yaml --once",
		Args:              knownCommand,
		RunE:              func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
		PersistentPreRunE: func(*cobra.Command, []string) error { return a.setMemory(memory) },
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		root.Version = info.Main.Version
	}
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print the result as JSON")
	root.PersistentFlags().StringVar(&memory, "memory", "256MiB", "the `SIZE` of the memory budget")
	root.SetFlagErrorFunc(flagError)
	root.AddCommand(a.demoCommand(), a.runCommand(), a.initCommand(), a.checkCommand(),
		a.statusCommand(), a.resyncCommand(), a.removeCommand(), a.connectorsCommand())
	return root
}

func usage(format string, args ...any) *change.Fault {
	return change.Faultf(change.Usage, format, args...)
}

// knownCommand, noArguments and flagError stand in for the libraries' errors,
// which quote the argument, and with it any password.
func knownCommand(root *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	if spec.Scheme(args[0]) != "" {
		return usage("the command is missing").WithFix("write `tailrace run SOURCE TARGET`")
	}
	var names []string
	for _, cmd := range root.Commands() {
		names = append(names, cmd.Name())
	}
	return usage("unknown command").WithFix("%s", spec.Suggest(args[0], names))
}

func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usage("%s takes no arguments", cmd.Name()).WithFix("see `%s --help`", cmd.CommandPath())
	}
	return nil
}

func flagError(cmd *cobra.Command, err error) error {
	help := fmt.Sprintf("see `%s --help`", cmd.CommandPath())
	if e, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		return usage("--%s needs a value", e.GetFlag().Name).WithFix("%s", help)
	}
	if e, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		return usage("--%s takes no value", e.GetFlag().Name).WithFix("%s", help)
	}
	e, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok || e.GetSpecifiedShortnames() != "" || !printable(e.GetSpecifiedName()) {
		return usage("unknown flag").WithFix("flags start with two dashes; %s", help)
	}
	var names []string
	cmd.Flags().VisitAll(func(f *pflag.Flag) { names = append(names, "--"+f.Name) })
	name := "--" + e.GetSpecifiedName()
	return usage("`%s` has no flag %s", cmd.CommandPath(), name).WithFix("%s", spec.Suggest(name, names))
}

// printable reports whether an argument is unlike any connection string.
func printable(arg string) bool { return !strings.ContainsAny(arg, ":@=") }

// problem is an error as it is shown.
type problem struct {
	Error string `json:"error"`
	Fix   string `json:"fix,omitempty"`
}

func problems(err error) []problem {
	if err == nil {
		return nil
	}
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return []problem{{err.Error(), change.FixOf(err)}}
	}
	var all []problem
	for _, err := range joined.Unwrap() {
		all = append(all, problems(err)...)
	}
	return all
}

// fail prints an error and returns its exit status.
func (a *app) fail(err error) int {
	if !errors.Is(err, errReported) {
		for _, p := range problems(err) {
			a.console.print("tailrace: " + withFix(p.Error, p.Fix))
		}
	}
	if a.json && !a.printed {
		// The error is on standard error already, should this fail too.
		_ = a.result(map[string][]problem{"errors": problems(err)}, "")
	}
	if change.ClassOf(err) == change.Usage {
		return exitUsage
	}
	return exitFailure
}

// result prints a command's one result, in the form that was asked for.
func (a *app) result(value any, text string) error {
	a.printed = true
	var err error
	if a.json {
		out := json.NewEncoder(a.stdout)
		out.SetIndent("", "  ")
		out.SetEscapeHTML(false)
		err = out.Encode(value)
	} else {
		_, err = io.WriteString(a.stdout, text)
	}
	if err != nil {
		return fmt.Errorf("printing the result: %w", err)
	}
	return nil
}
