package lake

import (
	"math/bits"
	"runtime"

	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// This file decides the sizes of data files.
//
// Each file is one row group, and a small table is kept in slices.
// Both keep deltalake 1.5 right: it matches a vector to rows in the
// order in which they reach it, and it reads in parallel the row groups of a
// file or, in a table under 10 MiB, its batches of 8,192 rows.
const (
	sliceRows = 8192
	// A table is sliced below the first size, and its slices are merged above the second.
	sliceBelow = 12 << 20
	mergeAbove = 20 << 20

	// fileRows bounds a vector, which is written whole at each change to it.
	fileRows = 2_000_000
	// fanIn files of about one size are merged, so that few small files exist
	// and each row is rewritten only a few times.
	fanIn = 8
)

// fileBytes is the size at which a file ends. A file is built in memory, and
// as many as there are cores may be loading.
func (l *Target) fileBytes() int64 {
	if l.Rewrite {
		return 8 << 20 // one deleted row costs the whole file
	}
	return min(128<<20, max(4<<20, l.Memory/int64(min(8, max(2, runtime.GOMAXPROCS(0))))))
}

func (l *Target) full(f *datafile.Writer) bool {
	return f.Size() >= l.fileBytes() || f.Rows() >= fileRows
}

// sliceAt returns sliceRows if the files take less than limit, and otherwise 0.
func (l *Target) sliceAt(files []File, limit int64) int {
	for _, f := range files {
		limit -= f.Size
	}
	if l.Rewrite || limit <= 0 {
		return 0
	}
	return sliceRows
}

// takesVector reports whether f's deleted rows may be marked, rather than f
// rewritten. A vector needs the row count, which another engine may not have recorded.
func (l *Target) takesVector(f File, maxRows int) bool {
	return !l.Rewrite && f.Rows >= 0 && (maxRows == 0 || f.Rows <= int64(maxRows))
}

// pickFiles returns the files to rewrite next, if any, and the most rows in each new one.
func (l *Target) pickFiles(files []File) (picked []File, maxRows int) {
	smallRows := int64(fileRows / 4)
	if maxRows = l.sliceAt(files, mergeAbove); maxRows > 0 {
		smallRows = sliceRows / 4
	}
	var tiers [8][]File
	for _, f := range files {
		if f.Rows <= 0 {
			continue
		}
		if size := liveBytes(f); size < l.fileBytes()/4 && f.Rows-f.Dead < smallRows {
			tier := bits.Len64(uint64(size>>16)) / 3
			tiers[tier] = append(tiers[tier], f)
		}
	}
	for _, tier := range tiers {
		if len(tier) < fanIn {
			continue
		}
		var size int64
		for i, f := range tier {
			if size += liveBytes(f); size > 2*l.fileBytes() {
				return tier[:i], maxRows
			}
		}
		return tier, maxRows
	}
	// A file is purged when a third of it is dead weight for every reader.
	limit := l.sliceAt(files, sliceBelow)
	for _, f := range files {
		if f.Dead > 0 && (!l.takesVector(f, limit) || 3*f.Dead > f.Rows && f.Size-liveBytes(f) > 64<<10) {
			return []File{f}, maxRows
		}
	}
	return nil, 0
}

func liveBytes(f File) int64 {
	return int64(float64(f.Size) * float64(f.Rows-f.Dead) / float64(f.Rows))
}
