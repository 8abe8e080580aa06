package cli

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

// console is standard error: lines that scroll, and on a terminal a panel that stays below them.
type console struct {
	out io.Writer
	// size is nil unless out is a terminal.
	size func() (width, height int)

	mu    sync.Mutex
	panel []string
}

func newConsole(f *os.File) *console {
	c := &console{out: f}
	if fd := int(f.Fd()); term.IsTerminal(fd) && os.Getenv("TERM") != "dumb" {
		c.size = func() (int, int) {
			if width, height, err := term.GetSize(fd); err == nil && width > 0 && height > 0 {
				return width, height
			}
			return 80, 24
		}
	}
	return c
}

func (c *console) print(line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draw(line+"\n", c.panel)
}

func (c *console) show(panel []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(panel, c.panel) {
		c.draw("", panel)
	}
}

// draw replaces the panel by some text and a new panel, in one write.
func (c *console) draw(text string, panel []string) {
	const up, eraseBelow, noWrap, wrap = "\r\x1b[%dA", "\x1b[J", "\x1b[?7l", "\x1b[?7h"
	if len(c.panel) > 0 {
		text = fmt.Sprintf(up, len(c.panel)) + eraseBelow + text
	}
	if c.panel = panel; len(panel) > 0 {
		// A wrapped line would spoil the count of lines to go up.
		text += noWrap + strings.Join(panel, "\n") + wrap + "\n"
	}
	_, _ = io.WriteString(c.out, text) // There is nowhere left to report a failure.
}

// logHandler prints events for people.
type logHandler struct {
	console *console
	attrs   []slog.Attr
}

func (logHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }

func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return logHandler{h.console, slices.Concat(h.attrs, attrs)}
}

func (h logHandler) WithGroup(string) slog.Handler { return h }

func (h logHandler) Handle(_ context.Context, r slog.Record) error {
	var level, table, cause, fix string
	var rest []string
	r = r.Clone()
	r.AddAttrs(h.attrs...)
	for attr := range r.Attrs {
		switch value := attr.Value.Resolve().String(); {
		case value == "":
		case attr.Key == "table":
			table = value + ": "
		case attr.Key == "reason" || attr.Key == "error":
			cause += ": " + value
		case attr.Key == "fix":
			fix = value
		default:
			rest = append(rest, attr.Key+" "+value)
		}
	}
	if len(rest) > 0 {
		r.Message += " (" + strings.Join(rest, ", ") + ")"
	}
	if r.Level >= slog.LevelError {
		level = "error: "
	} else if r.Level >= slog.LevelWarn {
		level = "warning: "
	}
	h.console.print(h.console.stamp(r.Time) + withFix(level+table+r.Message+cause, fix))
	return nil
}

// stamp starts a line. A file is read later, and needs the date.
func (c *console) stamp(t time.Time) string {
	if c.size != nil {
		return t.Format(time.TimeOnly) + " "
	}
	return t.Format(time.RFC3339) + " "
}
