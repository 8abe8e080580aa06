package delta

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"time"

	"github.com/parquet-go/parquet-go"
)

const (
	hintPath = logDir + "_last_checkpoint"
	// checkpointEvery is how many entries a reader must replay at most, if Tidy is called often.
	checkpointEvery = 100
)

type checkpoint struct {
	Version int64 `json:"version"`
	// Parts is 0 for a checkpoint in one file.
	Parts int `json:"parts,omitempty"`
}

func (c checkpoint) path(part int) string {
	if c.Parts == 0 {
		return fmt.Sprintf("%s%020d.checkpoint.parquet", logDir, c.Version)
	}
	return fmt.Sprintf("%s%020d.checkpoint.%010d.%010d.parquet", logDir, c.Version, part, c.Parts)
}

type hint struct {
	checkpoint
	Actions int `json:"size"`
}

func (t table) readCheckpoint(ctx context.Context, c checkpoint) (*snapshot, error) {
	var actions []action
	var at anchor
	for part := 1; part <= max(1, c.Parts); part++ {
		data, err := t.read(ctx, c.path(part))
		if err != nil {
			return nil, err
		}
		at = newAnchor(c.path(part), data)
		if actions, err = appendCheckpoint(actions, data); err != nil {
			return nil, t.damaged("%s: %w", at.path, err)
		}
	}
	if head, err := t.readRange(ctx, entryPath(c.Version), 0, anchorBytes); err == nil {
		at = newAnchor(entryPath(c.Version), head)
	} else if !isMissing(err) {
		return nil, err
	}
	s := newSnapshot(t)
	if err := s.apply(c.Version, at, actions); err != nil {
		return nil, t.damaged("%s: %w", c.path(1), err)
	}
	s.checkpoint = c.Version
	return s, nil
}

func appendCheckpoint(actions []action, data []byte) (_ []action, err error) {
	defer func() {
		// parquet-go panics on a schema that it cannot convert, and on some damage.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	file, err := parquet.OpenFile(bytes.NewReader(data), int64(len(data)), parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true))
	if err != nil {
		return nil, err
	}
	reader := parquet.NewGenericReader[action](file)
	defer reader.Close()
	for start := len(actions); ; {
		rows := make([]action, 256)
		n, err := reader.Read(rows)
		actions = append(actions, rows[:n]...)
		switch {
		case err != nil && !errors.Is(err, io.EOF):
			return nil, err
		case n > 0:
		case int64(len(actions)-start) != file.NumRows():
			return nil, io.ErrUnexpectedEOF
		default:
			return actions, nil
		}
	}
}

// writeCheckpoint also forgets the tombstones that have expired.
func (t table) writeCheckpoint(ctx context.Context, s *snapshot) error {
	expiry := time.Now().Add(-s.retention(fileRetentionProperty)).UnixMilli()
	maps.DeleteFunc(s.tombstones, func(_ fileID, r *remove) bool { return r.Deleted < expiry })
	actions := []action{{Protocol: &s.protocol}, {Metadata: s.metadata}}
	for _, txn := range s.txns {
		actions = append(actions, action{Txn: txn})
	}
	for _, f := range s.list() {
		a := *s.find(fileID{f.Path, f.Vector})
		a.DataChange = false
		actions = append(actions, action{Add: &a})
	}
	for _, r := range s.tombstones {
		r.DataChange = false
		actions = append(actions, action{Remove: r})
	}
	var out bytes.Buffer
	if err := parquet.Write(&out, actions, parquet.Compression(&parquet.Snappy), parquet.DataPageVersion(1), parquet.DefaultEncoding(&parquet.Plain)); err != nil {
		return err
	}
	h := hint{checkpoint{Version: s.version}, len(actions)}
	data, err := json.Marshal(h)
	if err != nil {
		return err
	}
	if err = t.write(ctx, h.path(1), out.Bytes(), true); err == nil {
		err = t.write(ctx, hintPath, data, false)
	}
	if err != nil && !isTaken(err) {
		return err
	}
	s.checkpoint = s.version
	return nil
}
