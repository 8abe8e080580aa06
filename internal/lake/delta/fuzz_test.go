package delta

import (
	"encoding/hex"
	"testing"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
)

// FuzzEntry checks that whatever another engine commits, we refuse it or can replace the table.
func FuzzEntry(f *testing.F) {
	f.Add(`{"add":{"path":"a%20b","size":1,"stats":"{\"numRecords\":3}","deletionVector":{"storageType":"u","pathOrInlineDv":"^-aqEH.-t@S}K{vb[*k^","offset":1,"sizeInBytes":4,"cardinality":1}}}`)
	f.Add(`{"remove":{"path":"a"}}` + "\n" + `{"txn":{"appId":"tailrace","version":5}}`)
	f.Add(`{"protocol":{"minReaderVersion":3,"minWriterVersion":7,"readerFeatures":[],"writerFeatures":["appendOnly"]}}`)
	f.Add(`{"metaData":{"schemaString":"{\"fields\":[{\"name\":\"id\",\"type\":{},\"metadata\":{\"a\":1}}]}","configuration":{"delta.logRetentionDuration":"1 day"}}}`)
	f.Fuzz(func(t *testing.T, entry string) {
		w := inMemory(t)
		w.add(w.fileOf("a"))
		w.foreign(entry)
		if _, err := w.Refresh(w.ctx); change.ClassOf(err) == change.StopTable {
			return
		} else if err != nil {
			wantFault(t, err, change.Reload)
		}
		for _, file := range w.Files() {
			if _, err := w.Deleted(w.ctx, file); err != nil {
				wantFault(t, err, change.Reload)
			}
		}
		if err := w.try(lake.Commit{Remove: w.Files()}); err != nil {
			wantFault(t, err, change.StopTable)
			return
		}
		equal(t, "files", w.Files(), nil)
		w.checkpoint()
		w.wantNoForeign()
	})
}

func FuzzCheckpoint(f *testing.F) {
	w := inMemory(f)
	a := w.blank(2)
	w.add(a)
	w.commit(deleting(a, 1))
	w.checkpoint()
	path := checkpoint{Version: 1}.path(1)
	f.Add(must(w.read(w.ctx, path)))
	f.Fuzz(func(t *testing.T, data []byte) {
		w.put(path, string(data))
		if _, err := w.readCheckpoint(w.ctx, checkpoint{Version: 1}); err != nil {
			wantFault(t, err, change.StopTable)
		}
	})
}

func FuzzState(f *testing.F) {
	f.Add(`{"format":1,"number":7,"version":0,"shape":1,"files":[1,2],"state":{}}`)
	f.Fuzz(func(t *testing.T, text string) {
		w := inMemory(t)
		w.add()
		w.foreign(`{"txn":{"appId":"tailrace","version":7}}`)
		w.put(statePath(7), text)
		_, err := w.Refresh(w.ctx)
		if (err == nil) != (w.State() != nil) || err != nil && change.ClassOf(err) == change.Passing {
			t.Fatalf("state %q after %v", w.State(), err)
		}
		if _, _, err := w.Foreign(w.ctx); err != nil {
			wantFault(t, err, change.Reload)
		}
	})
}

func FuzzBitmap(f *testing.F) {
	f.Add(must(hex.DecodeString(sixRows)))
	f.Add(must(encodeBitmap(roaring.BitmapOf(1, 2, 3, 4, 5, 6, 1<<20))))
	f.Fuzz(func(t *testing.T, data []byte) {
		if bitmap, err := unframe(data); err == nil && len(bitmap) > len(data)-8 {
			t.Fatal("the frame is too long")
		}
		if rows, err := decodeBitmap(data); err == nil && !must(decodeBitmap(must(encodeBitmap(rows)))).Equals(rows) {
			t.Fatal("the bitmap changed")
		}
	})
}

func FuzzZ85(f *testing.F) {
	f.Add("^-aqEH.-t@S}K{vb[*k^")
	f.Add("#####")
	f.Fuzz(func(t *testing.T, text string) {
		if data, err := decodeZ85(text); err == nil {
			equal(t, "text", encodeZ85(data), text)
		}
	})
}

func FuzzInterval(f *testing.F) {
	f.Add("interval 1 week 36 HOURS")
	f.Add("interval 9223372036854775807 weeks")
	f.Fuzz(func(t *testing.T, text string) {
		d := parseInterval(text).Truncate(time.Millisecond)
		if d < 0 || parseInterval(formatInterval(d)) != d {
			t.Fatalf("%v is written as %q", d, formatInterval(d))
		}
	})
}
