package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them than there are cores run at once.
	_ = flag.Set("test.parallel", "8")
	os.Exit(lab.Main(m))
}

// patience bounds each wait. It is generous, for busy machines.
const patience = 3 * time.Minute

// eventually polls until done reports true.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	pause := 10 * time.Millisecond
	for deadline := time.Now().Add(patience); !done(); pause = min(2*pause, 250*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func requireMentions(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

// pipeline runs commands on one pipeline, with a TAILRACE_HOME of its own.
type pipeline struct {
	t *testing.T
	// dir is the working folder, so delta:lake means dir/lake.
	dir string
	// args name the pipeline, and env is added to the environment.
	args, env []string
	// runs are those that start has started. A failed test prints their logs.
	runs []*process
}

// newPipeline takes a source's URL, a target's, and any flags that go with them.
func newPipeline(t *testing.T, args ...string) *pipeline {
	p := &pipeline{t: t, dir: t.TempDir(), args: args}
	t.Cleanup(func() {
		if t.Failed() {
			for _, run := range p.runs {
				t.Logf("%s\n%s%s", run.cmd.Args[1:], run.log(), run.output())
			}
		}
	})
	return p
}

// newFilePipeline takes the text of a pipeline file.
func newFilePipeline(t *testing.T, format string, args ...any) *pipeline {
	p := newPipeline(t, "pipeline.yaml")
	p.define(format, args...)
	return p
}

// define replaces the pipeline file.
func (p *pipeline) define(format string, args ...any) {
	must(p.t, os.WriteFile(p.path("pipeline.yaml"), fmt.Appendf(nil, format, args...), 0o600))
}

func (p *pipeline) path(name string) string { return filepath.Join(p.dir, name) }

func (p *pipeline) deleteCache() { must(p.t, os.RemoveAll(p.path("home/cache"))) }

// command prepares a command, for a test that must adjust it before launch.
func (p *pipeline) command(name string, flags ...string) *exec.Cmd {
	cmd := exec.Command(lab.Binary(p.t), slices.Concat([]string{name}, p.args, flags)...)
	cmd.Dir = p.dir
	cmd.Env = slices.Concat(os.Environ(), []string{"TAILRACE_HOME=" + p.path("home"), "AWS_EC2_METADATA_DISABLED=true"}, p.env)
	return cmd
}

// start starts a run, which is killed when the test ends.
func (p *pipeline) start(flags ...string) *process {
	run := launch(p.t, p.command("run", flags...))
	p.runs = append(p.runs, run)
	return run
}

// once catches up, and fails the test unless that succeeds.
func (p *pipeline) once(flags ...string) *process {
	p.t.Helper()
	return p.start(append(flags, "--once")...).exits(0)
}

// do runs any other command to its end, and requires that exit status.
func (p *pipeline) do(status int, name string, flags ...string) *process {
	p.t.Helper()
	return launch(p.t, p.command(name, flags...)).exits(status)
}

// logs returns what all runs have logged so far.
func (p *pipeline) logs() string {
	var all strings.Builder
	for _, run := range p.runs {
		all.WriteString(run.log())
	}
	return all.String()
}

// report is the JSON that status and run print.
type report struct {
	Log struct {
		Holder string
		Bytes  int64
	} `json:"retained_log"`
	Tables []tableReport
}

type tableReport struct {
	Target, Table, State, Capture, Note, Error, Fix string
	Rows, Loaded, Changes, Mapped                   int64
	Lag                                             float64 `json:"lag_seconds"`
}

// table returns the first line for a table such as public.orders, or an empty one.
func (r report) table(name string) tableReport {
	if i := slices.IndexFunc(r.Tables, func(t tableReport) bool { return t.Table == name }); i >= 0 {
		return r.Tables[i]
	}
	return tableReport{}
}

// status accepts any exit status, since a stopped table gives 1.
func (p *pipeline) status() report {
	p.t.Helper()
	return launch(p.t, p.command("status", "--json")).report()
}

// awaitTable polls status, while the last run lasts, until a table's line passes a test.
func (p *pipeline) awaitTable(name, what string, ok func(tableReport) bool) (line tableReport) {
	p.t.Helper()
	p.runs[len(p.runs)-1].await(name+" "+what, func() bool {
		line = p.status().table(name)
		return ok(line)
	})
	return line
}

func (p *pipeline) awaitState(name, state string) tableReport {
	p.t.Helper()
	return p.awaitTable(name, "to be "+state, func(t tableReport) bool { return t.State == state })
}

// process is a command under way, or one that has ended.
type process struct {
	*lab.Process
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr string // files
}

// launch starts any program, which is killed when the test ends.
func launch(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	dir := t.TempDir()
	p := &process{t: t, cmd: cmd, stdout: filepath.Join(dir, "stdout"), stderr: filepath.Join(dir, "stderr")}
	stdout, err := os.Create(p.stdout)
	must(t, err)
	defer stdout.Close()
	stderr, err := os.Create(p.stderr)
	must(t, err)
	defer stderr.Close()
	cmd.Stdout, cmd.Stderr = stdout, stderr
	p.Process = lab.StartProcess(t, cmd)
	t.Cleanup(func() { p.Stop(os.Kill) })
	return p
}

func (p *process) read(path string) string {
	text, err := os.ReadFile(path)
	must(p.t, err)
	return string(text)
}

func (p *process) output() string { return p.read(p.stdout) }
func (p *process) log() string    { return p.read(p.stderr) }

// await is eventually, but fails as soon as the process has ended.
func (p *process) await(what string, done func() bool) {
	p.t.Helper()
	eventually(p.t, what, func() bool {
		p.t.Helper()
		ended := p.Exited()
		ok := done()
		if ended && !ok {
			p.t.Fatalf("%s ended while the test waited for %s:\n%s", p.cmd.Args, what, p.log())
		}
		return ok
	})
}

func (p *process) awaitLog(text string) {
	p.t.Helper()
	p.await(fmt.Sprintf("%q in the log", text), func() bool { return strings.Contains(p.log(), text) })
}

// exits waits for the end, and requires that exit status.
func (p *process) exits(status int) *process {
	p.t.Helper()
	eventually(p.t, fmt.Sprint(p.cmd.Args, " to end"), p.Exited)
	if state := p.Wait(); state.ExitCode() != status {
		p.t.Fatalf("%s: %s, want exit status %d\n%s%s", p.cmd.Args, state, status, p.log(), p.output())
	}
	return p
}

func (p *process) signal(s os.Signal) *process {
	p.t.Helper()
	if err := p.cmd.Process.Signal(s); err != nil {
		p.t.Fatalf("%s: %v\n%s", p.cmd.Args, err, p.log())
	}
	return p
}

// kill is kill -9. It fails the test if the process had ended by itself.
func (p *process) kill() {
	p.t.Helper()
	p.signal(os.Kill).exits(-1)
}

// stop is Ctrl-C, which must end a run with success.
func (p *process) stop() *process {
	p.t.Helper()
	return p.signal(os.Interrupt).exits(0)
}

// report waits for the end of a command that was given --json.
func (p *process) report() (r report) {
	p.t.Helper()
	eventually(p.t, fmt.Sprint(p.cmd.Args, " to end"), p.Exited)
	if err := json.Unmarshal([]byte(p.output()), &r); err != nil {
		p.t.Fatalf("%s: %v\n%s%s", p.cmd.Args, err, p.log(), p.output())
	}
	return r
}
