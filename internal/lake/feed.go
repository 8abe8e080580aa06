package lake

import (
	"context"
	"slices"
	"strings"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// FeedFolder holds a table's change files.
const FeedFolder = "_change_data/"

// feedColumns are the names that a change feed adds. Its files hold the first.
var feedColumns = []string{"_change_type", "_commit_version", "_commit_timestamp"}

func (l *Target) wantsFeed(name change.Name) bool { return l.ChangeFeed != nil && l.ChangeFeed(name) }

// checkFeed fails if a table's columns leave no room for those of a change feed.
func checkFeed(s *change.Schema) error {
	for _, c := range s.Columns {
		if slices.Contains(feedColumns, strings.ToLower(c.Name)) {
			return change.Faultf(change.StopTable, "a change feed needs the column name %q for itself", c.Name).WithFix("turn change_feed off for this table")
		}
	}
	return nil
}

// feed writes the change files of one commit.
type feed struct {
	*work
	out *stager
	// kinds is the added column.
	kinds change.Vector
	// updated holds the new rows that replace an old one with their key.
	updated places
}

// describeChanges gives a commit its change feed, if the table has one. The
// feed holds the net change to each key, with old rows read from the table.
func (w *work) describeChanges(ctx context.Context, c *Commit) error {
	c.ChangeFeed = w.log.HasChangeFeed() || w.lake.wantsFeed(w.name)
	if !c.ChangeFeed {
		return nil
	} else if err := checkFeed(w.schema); err != nil {
		return err
	}
	// Readers take whole added files for inserts. Old rows that are damaged, or of other types, cannot be described.
	was := w.state.Checkpoint
	if len(c.Remove)+len(w.dead) == 0 || w.state.Damage != "" || was != nil && !w.schema.Extends(was.Schema) {
		return nil
	}
	wide := *w.schema
	wide.Columns = append(slices.Clone(wide.Columns), change.Column{Name: feedColumns[0], Type: change.Type{Kind: change.String}})
	f := &feed{work: w, out: &stager{store: w.store, schema: &wide, folder: FeedFolder}, updated: places{}}
	defer func() { c.Changes, w.written = f.out.Files, append(w.written, paths(f.out.Files)...) }()
	if err := f.oldRows(ctx); w.replaced && change.ClassOf(err) == change.Reload {
		f.out.Abort() // this is the reload that mends the lost file
		return nil
	} else if err != nil {
		return err
	} else if err := f.newRows(ctx); err != nil {
		return err
	}
	// With no change file at all, readers would take the commit's files for changes.
	if len(f.out.Files) == 0 && f.out.file == nil {
		f.out.file = w.store.newWriter(&wide)
	}
	return f.out.finishFile(ctx)
}

// pairs reports whether a deleted and an added row with one key are an update.
func (f *feed) pairs() bool { return f.files != nil && len(f.schema.Key) > 0 && !f.schema.Versioned }

func (f *feed) oldRows(ctx context.Context) error {
	emit := func(b *change.Batch) error {
		if f.pairs() {
			f.keys = hashKeys(f.keys[:0], f.index, b)
		}
		return f.write(ctx, b, func(row int) string {
			if f.pairs() {
				if p, _ := f.index.Peek(f.keys[row]); p.File != 0 {
					f.updated.add(p)
					return "update_preimage"
				}
			}
			return "delete"
		})
	}
	if f.replaced {
		parts, err := f.parts(ctx, f.log.Files())
		if err != nil {
			return err
		}
		return f.store.scanLive(ctx, f.schema, parts, emit)
	}
	for number, dead := range f.dead {
		if file := f.files[number]; !f.isAdded(file) {
			if err := f.store.pick(ctx, f.schema, file, dead, f.schema.All(), emit); err != nil {
				return err
			}
		}
	}
	return nil
}

func (f *feed) isAdded(file File) bool { return slices.Contains(paths(f.added), file.Path) }

func (f *feed) newRows(ctx context.Context) error {
	numbers := make(map[string]uint32, len(f.files))
	for number, file := range f.files {
		numbers[file.Path] = number
	}
	for _, info := range f.added {
		number, live := numbers[info.Path], roaring.New()
		if live.AddRange(0, uint64(info.Rows)); f.dead[number] != nil {
			live.AndNot(f.dead[number])
		}
		rows := live.Iterator()
		err := f.store.pick(ctx, f.schema, asFile(info), live, f.schema.All(), func(b *change.Batch) error {
			return f.write(ctx, b, func(int) string {
				if f.updated.has(keyindex.Place{File: number, Row: rows.Next()}) {
					return "update_postimage"
				}
				return "insert"
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// write asks kind about each row, in order.
func (f *feed) write(ctx context.Context, b *change.Batch, kind func(row int) string) error {
	f.kinds.Truncate(0)
	for row := range b.Len() {
		f.kinds.Data = append(f.kinds.Data, kind(row)...)
		f.kinds.Seal()
	}
	return f.out.write(ctx, &change.Batch{Schema: f.out.schema, Ops: b.Ops, Columns: append(slices.Clip(b.Columns), f.kinds)})
}
