//go:build bench

// Package bench times tailrace beside its peers and the limits of the machine,
// checks every result, and prints a Markdown table. Run it with make bench, on
// Linux. A missed target is reported; only a wrong result fails the run.
//
// Each target system has one file with one test, and a subtest per scenario.
package bench

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

var (
	scale       = flag.Float64("scale", 1, "multiply the size of each workload by this, 0.01 or more")
	large       = flag.Bool("large", false, "also run 30 million rows")
	repetitions = flag.Int("runs", 3, "how often each step runs; the report gives the median")
)

var sections []*section

func TestMain(m *testing.M) {
	code := lab.Main(m)
	fmt.Printf("\n%s/%s, %d cores, PostgreSQL %d, scale %g. Times are medians, with their range; memory is the highest seen.\n\n",
		runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), postgresVersion, *scale)
	fmt.Println("| Work | Measure | Result | Target | |\n|---|---|---|---|---|")
	for _, s := range sections {
		if s.passed {
			fmt.Println(strings.Join(s.lines, "\n"))
		}
	}
	os.Exit(code)
}

// section is the part of the table about one piece of work.
type section struct {
	work   string
	lines  []string
	passed bool
}

// newSection's lines reach the table only if the whole scenario passes.
func newSection(t *testing.T, format string, args ...any) *section {
	s := &section{work: fmt.Sprintf(format, args...)}
	sections = append(sections, s)
	t.Cleanup(func() { s.passed = !t.Failed() })
	return s
}

func (s *section) add(measure, result, target, verdict string) {
	s.lines = append(s.lines, "| "+strings.Join([]string{s.work, measure, result, target, verdict}, " | ")+" |")
	s.work = ""
}

// goal bounds a figure from one side. The zero goal asks nothing.
type goal struct{ atLeast, atMost float64 }

// figure adds a number, printed by format, and says whether it meets the goal.
func (s *section) figure(measure, format string, value float64, g goal) {
	var target, verdict string
	met := map[bool]string{true: "met", false: "**missed**"}
	switch {
	case g.atLeast > 0:
		target, verdict = "at least "+fmt.Sprintf(format, g.atLeast), met[value >= g.atLeast]
	case g.atMost > 0:
		target, verdict = "at most "+fmt.Sprintf(format, g.atMost), met[value <= g.atMost]
	}
	s.add(measure, fmt.Sprintf(format, value), target, verdict)
}

func (s *section) time(who string, runs samples) {
	seconds := runs.seconds()
	result := fmt.Sprintf("%.2f s (one run)", seconds[0])
	if len(seconds) > 1 {
		result = fmt.Sprintf("%.2f s (%.2f to %.2f)", median(seconds), seconds[0], seconds[len(seconds)-1])
	}
	s.add(who, result, "", "")
}

func (s *section) ratio(measure string, a, b samples, g goal) {
	s.figure(measure, "%.2fx", median(a.seconds())/median(b.seconds()), g)
}

func (s *section) memory(who string, runs samples) {
	s.figure(who+": peak memory", "%.0f MB", runs.peak().resident/1e6, goal{})
}

func (s *section) ownMemory(runs samples) {
	s.memory("tailrace", runs)
	s.figure("tailrace: peak without mapped files", "%.0f MB", runs.peak().anonymous/1e6, goal{atMost: 300})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
