package postgres

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// admits fails if a server whose log ends at here cannot have been through p.
func admits(here, p point) error {
	switch {
	case p.lineage == lineage{}:
	case p.system != here.system:
		return anotherServer("it has the system identifier %d, and the copy came from %d", here.system, p.system)
	case p.database != here.database:
		return anotherServer("the database is not the one that was copied, or was dropped and created again")
	case p.timeline > here.timeline:
		return anotherServer("it is on timeline %d, and the copy came from timeline %d", here.timeline, p.timeline)
	}
	if p.at > here.at {
		return anotherServer("its log ends at %s, before the copy's position %s, so it was restored or had not caught up", here.at, p.at)
	}
	return nil
}

func (s *source) Recognise(ctx context.Context, latest change.Position) error {
	p, err := parsePoint(latest)
	if err != nil {
		return err
	}
	here, err := s.identify(ctx)
	if err != nil {
		return err
	}
	if err := admits(here, p); err != nil {
		return err
	}
	if p.timeline != here.timeline {
		w, err := s.connectSender(ctx)
		if err != nil {
			return err
		}
		err = w.checkFork(ctx, p, here.timeline)
		if w.close(ctx); err != nil {
			return err
		}
	}
	sl, err := s.readSlot(ctx, s.slot)
	if err != nil || !sl.usable() || sl.Confirmed >= p.at {
		return err
	}
	// A slot that is behind may come from a backup that has since written another
	// history. Where another run holds it, a copy saves waiting for that to end.
	err = connector.ErrNoSideStream
	if sl.Holder != "" {
		err = s.replay(ctx, p, true)
	}
	if errors.Is(err, connector.ErrNoSideStream) {
		err = s.replay(ctx, p, false)
	}
	if errors.Is(err, errRecognised) || lacksPublication(err) {
		return nil // A log that cannot be decoded is lost, and Retain or Stream says so.
	}
	return err
}

// checkFork fails unless the server's timeline is that of p, or left it at or after p.
func (w *sender) checkFork(ctx context.Context, p point, timeline uint32) error {
	if p.timeline == 0 || p.timeline == timeline {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	row, err := w.command(ctx, fmt.Sprint("TIMELINE_HISTORY ", timeline), 2)
	if err != nil {
		return fmt.Errorf("read the history of timeline %d: %w", timeline, err)
	}
	for line := range strings.Lines(string(row[1])) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == fmt.Sprint(p.timeline) {
			if fork, err := parseLSN(words[1]); err != nil || fork >= p.at {
				return err
			}
		}
	}
	return anotherServer("its timeline %d forked from timeline %d before the copy's position %s", timeline, p.timeline, p.at)
}

var errRecognised = errors.New("the log has the history of the position")

// markBytes is more than our message takes in the log.
const markBytes = 256

// replay reads the log that the slot has before p, and ends with errRecognised
// if that holds p's witness and no commit where p knows of none.
func (s *source) replay(ctx context.Context, p point, side bool) error {
	w, err := s.openSlot(ctx, side)
	if err != nil {
		return err
	}
	defer w.close(ctx)
	start, seen := max(w.confirmed, p.quiet), p.witness.at <= w.confirmed
	if !seen {
		start = max(w.confirmed, p.witness.at-markBytes)
	}
	differs := anotherServer("its log up to the copy's position %s is not the one that was copied, so it was restored from a backup", p.at)
	reached := func(at lsn) error {
		switch {
		case at < p.at:
			return nil
		case seen:
			return errRecognised
		}
		return differs
	}
	var m message
	return w.follow(ctx, start, false, reached, func(data []byte) error {
		if err := m.parse(data); err != nil {
			return err
		}
		switch {
		case m.kind == 'M' && m.prefix == messagePrefix:
			seen = seen || m.at == p.witness.at && string(m.content) == strconv.FormatInt(p.witness.time, 10)
		case m.kind == 'B' && m.at >= p.quiet && m.at < p.at:
			return differs
		case m.kind == 'B':
			seen = seen || m.witness() == p.witness
			return reached(m.at)
		}
		return nil
	})
}
