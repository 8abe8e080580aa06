package delta

import (
	"encoding/hex"
	"fmt"
	"strings"
	"testing"

	"github.com/RoaringBitmap/roaring/v2"
	"pgregory.net/rapid"

	"github.com/tailrace/tailrace/internal/change"
)

const sixRows = "d1d33964" + "0100000000000000" + "00000000" + "3a300000010000000000050010000000" + "0300040007000b0012001d00"

func TestVectorsMatchReferenceBytes(t *testing.T) {
	var f vectorFile
	first, second := must(f.add(roaring.BitmapOf(0))), must(f.add(roaring.BitmapOf(3, 4, 7, 11, 18, 29)))
	equal(t, "start", hex.EncodeToString(f.data[:5]), "0100000022")
	equal(t, "rest", hex.EncodeToString(f.data[39:]), "f7a6b4b5"+"0000002c"+sixRows+"acd74a79")
	equal(t, "places", []int32{*first.Offset, first.Size, *second.Offset, second.Size}, []int32{1, 34, 43, 44})

	v := &vector{Storage: "u", Place: "ab^-aqEH.-t@S}K{vb[*k^", Offset: new(int32(4))}
	equal(t, "path", v.path(table{}), "ab/deletion_vector_d2c639aa-8816-431a-aaf6-d3fe2512ff61.bin")
	equal(t, "id", parseID(v.id()), v)
}

func TestBitmapsSurvive(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rows := roaring.New()
		for range rapid.IntRange(1, 20).Draw(t, "ranges") {
			start, step := rapid.Uint32Range(0, 200_000).Draw(t, "start"), rapid.Uint32Range(1, 5).Draw(t, "step")
			count := rapid.Uint32Range(1, 9000).Draw(t, "count")
			switch step {
			case 5:
				rows.AddRange(uint64(start), uint64(start+count))
			default:
				for i := range count {
					rows.Add(start + i*step)
				}
			}
		}
		if got, err := decodeBitmap(must(encodeBitmap(rows))); err != nil || !got.Equals(rows) {
			t.Fatal("the bitmap changed:", err)
		}
	})
}

func TestReadsOtherVectors(t *testing.T) {
	bitmap := must(hex.DecodeString(sixRows))
	file := "\x01\x00\x00\x00\x2c" + string(bitmap) + "\xac\xd7\x4a\x79"
	for _, c := range []struct {
		name, storage, place, path, content string
		sound                               bool
	}{
		{"inline", "i", encodeZ85(bitmap), "unused", "", true},
		{"prefix", "u", "ab^-aqEH.-t@S}K{vb[*k^", "ab/deletion_vector_d2c639aa-8816-431a-aaf6-d3fe2512ff61.bin", file, true},
		{"absolute", "p", "s3://b/lake/" + testDir + "a%20b.bin", "a b.bin", file, true},
		{"elsewhere", "p", "s3://b/other/v.bin", "v.bin", file, false},
		{"above", "p", "../v.bin", "../v.bin", file, false},
		{"missing", "p", "/" + testDir + "v.bin", "unused", "", false},
		{"short", "p", "/" + testDir + "v.bin", "v.bin", file[:30], false},
		{"changed", "p", "/" + testDir + "v.bin", "v.bin", strings.Replace(file, "\x1d", "\x1c", 1), false},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := inMemory(t)
			w.add()
			w.put(c.path, c.content)
			v := vector{c.storage, c.place, new(int32(1)), 44, 6}
			if c.storage == "i" {
				v.Offset = nil
			}
			w.foreign(fmt.Sprintf(`{"add":{"path":"x%%3Dy/a%%20b.parquet","size":9,"deletionVector":%s}}`, toJSON(v)))
			must(w.Refresh(w.ctx))
			f := w.live("x=y/a b.parquet")
			equal(t, "rows", f.Rows, -1)
			for range 2 { // live, then removed
				if rows, err := w.Deleted(w.ctx, f); c.sound {
					equal(t, "positions", must(rows, err).ToArray(), []uint32{3, 4, 7, 11, 18, 29})
				} else {
					wantFault(t, err, change.Reload)
				}
				w.now.drop(fileID{f.Path, f.Vector})
			}
		})
	}
}
