package cli

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/engine"
)

const (
	redrawEvery = 250 * time.Millisecond
	lineEvery   = 5 * time.Second
	rateWindow  = 5 * time.Second
	maxBars     = 8
)

// watch shows a pipeline's progress until stop is called.
func (c *console) watch(report func() engine.Report) (stop func()) {
	every := lineEvery
	if c.size != nil {
		every = redrawEvery
	}
	done := make(chan struct{})
	var watcher sync.WaitGroup
	watcher.Go(func() {
		p := progress{samples: []sample{{at: time.Now()}}}
		for wait := every; ; {
			select {
			case <-done:
				c.show(nil)
				return
			case <-time.After(wait):
			}
			now, r := time.Now(), report()
			moved := p.observe(now, r)
			if c.size != nil {
				c.show(p.panel(r, c.size))
			} else if moved {
				c.print(c.stamp(now) + p.line(r))
			}
			// A report of many tables is not free, and an idle pipeline should be.
			wait = max(every, min(200*time.Since(now), lineEvery))
		}
	})
	return func() {
		close(done)
		watcher.Wait()
	}
}

// progress derives rates from the reports of the last few seconds.
type progress struct{ samples []sample }

type sample struct {
	at time.Time
	// loaded and changes count from the start of the run.
	loaded, changes int64
	// loading holds the rows of each table that is being loaded.
	loading map[tableKey]int64
}

type tableKey struct{ target, table string }

// observe takes in a report, and says whether any rows have moved since the last.
func (p *progress) observe(now time.Time, r engine.Report) bool {
	last := p.samples[len(p.samples)-1]
	next := sample{at: now, loaded: last.loaded, changes: total(r).Changes, loading: map[tableKey]int64{}}
	for _, t := range r.Tables {
		key := tableKey{t.Target, t.Table}
		before, was := last.loading[key]
		if t.State == engine.Loading || t.State == engine.Pending {
			next.loading[key] = t.Loaded
		}
		// A table first seen may have resumed, with rows that an earlier run copied.
		if was {
			next.loaded += max(t.Loaded-before, 0)
		}
	}
	p.samples = append(p.samples, next)
	for len(p.samples) > 2 && now.Sub(p.samples[1].at) >= rateWindow {
		p.samples = p.samples[1:]
	}
	return next.changes != last.changes || next.loaded != last.loaded || len(next.loading) != len(last.loading)
}

// rate returns how fast a count has risen, over the samples that have it.
func (p *progress) rate(of func(sample) (int64, bool)) float64 {
	last := p.samples[len(p.samples)-1]
	to, _ := of(last)
	for _, s := range p.samples[:len(p.samples)-1] {
		if from, ok := of(s); ok {
			return max(float64(to-from), 0) / last.at.Sub(s.at).Seconds()
		}
	}
	return 0
}

// load is how far one load, or the sum of several, has come.
type load struct {
	rows, expected int64
	rate           float64
}

func (l load) share() float64 {
	// The expected rows are an estimate, so a load under way never claims to be done.
	return min(float64(l.rows)/float64(max(l.expected, 1)), 0.99)
}

func (l load) String() string {
	text := plural(l.rows, "row")
	if l.expected > 0 {
		text = fmt.Sprintf("%2.0f%%, %s", 100*l.share(), text)
	}
	if l.rate >= 1 {
		text += ", " + count(int64(l.rate)) + "/s"
		if l.expected > l.rows {
			text += ", " + span(float64(l.expected-l.rows)/l.rate) + " left"
		}
	}
	return text
}

func (l load) bar(label string, width int) string {
	const cells = 16
	filled := 0
	if l.expected > 0 {
		filled = int(l.share() * cells)
	}
	room := min(max(width-cells-50, 8), 40)
	if name := []rune(label); len(name) > room {
		label = "…" + string(name[len(name)-room+1:])
	}
	return fmt.Sprintf("%-*s %s%s %s", room, label, strings.Repeat("█", filled), strings.Repeat("░", cells-filled), l)
}

// overall sums the loads, and returns false if none is under way.
func (p *progress) overall(r engine.Report) (all load, loading bool) {
	for _, t := range r.Tables {
		all.rows += t.Loaded
		if t.State == engine.Loading || t.State == engine.Pending {
			all.expected += max(t.Expected, t.Loaded)
			loading = true
		} else {
			all.expected += t.Loaded
		}
	}
	all.rate = p.rate(func(s sample) (int64, bool) { return s.loaded, s.loading != nil })
	return all, loading
}

func (p *progress) following(r engine.Report) string {
	sum := total(r)
	if sum.Changes == 0 {
		return states(r)
	}
	rate := p.rate(func(s sample) (int64, bool) { return s.changes, true })
	return fmt.Sprintf("%s; %s, %s/s, lag %s", states(r), plural(sum.Changes, "change"), count(int64(rate)), span(sum.LagSeconds))
}

// line is the progress for a log file.
func (p *progress) line(r engine.Report) string {
	if all, loading := p.overall(r); loading {
		return p.following(r) + "; loaded " + strings.TrimSpace(all.String())
	}
	return p.following(r)
}

// panel is the progress for a terminal. It is a few lines, however many tables there are.
func (p *progress) panel(r engine.Report, size func() (int, int)) []string {
	if len(r.Tables) == 0 {
		return nil
	}
	width, height := size()
	var lines []string
	label := labels(r)
	for _, t := range r.Tables {
		// Tables that wait for a worker would crowd out those that move.
		if t.State == engine.Loading && t.Loaded > 0 && len(lines) < min(maxBars, height-4) {
			rate := p.rate(func(s sample) (int64, bool) {
				rows, ok := s.loading[tableKey{t.Target, t.Table}]
				return rows, ok
			})
			lines = append(lines, load{t.Loaded, t.Expected, rate}.bar(label(t), width))
		}
	}
	if all, loading := p.overall(r); loading && len(r.Tables) > 1 {
		lines = append(lines, all.bar("all tables", width))
	}
	return append(lines, p.following(r))
}
