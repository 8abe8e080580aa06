package delta

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/lake"
)

// fileID names a logical file: the same path with another vector is another file.
type fileID struct{ path, vector string }

// fileSum sums up a set of logical files, whatever their order.
type fileSum [2]uint64

func (s *fileSum) add(id fileID, times int) {
	h := xxh3.HashString128(id.path + "\x00" + id.vector)
	s[0], s[1] = s[0]+uint64(times)*h.Hi, s[1]+uint64(times)*h.Lo
}

type liveFile struct {
	lake.File
	action *add
}

// snapshot is a table at one version.
type snapshot struct {
	table   table
	version int64
	anchor  anchor
	// checkpoint is the version of the last checkpoint read or written, or 0.
	checkpoint int64

	protocol protocol
	metadata *metadata
	schema   schema
	shape    uint64
	txns     map[string]*txn
	// files holds the live files by path. A path has several only after an engine's mistake.
	files      map[string][]liveFile
	sum        fileSum
	tombstones map[fileID]*remove

	// sorted is what list last returned, and touched the paths that have changed since.
	sorted  []lake.File
	touched map[string]bool
}

func newSnapshot(t table) *snapshot {
	return &snapshot{
		table: t, version: -1, txns: map[string]*txn{}, files: map[string][]liveFile{},
		tombstones: map[fileID]*remove{}, touched: map[string]bool{},
	}
}

func (s *snapshot) id(uri string, v *vector) fileID { return fileID{s.table.resolve(uri), v.id()} }

func (s *snapshot) find(id fileID) *add {
	for _, f := range s.files[id.path] {
		if f.Vector == id.vector {
			return f.action
		}
	}
	return nil
}

// apply moves on to the version that the actions make. After an error nothing has changed.
func (s *snapshot) apply(version int64, at anchor, actions []action) error {
	protocol, metadata, schema := s.protocol, s.metadata, s.schema
	added := map[string]bool{}
	for _, a := range actions {
		if a.Protocol != nil {
			protocol = *a.Protocol
		}
		if a.Metadata != nil {
			var err error
			if schema, err = parseSchema(a.Metadata.Schema); err != nil {
				return err
			}
			metadata = a.Metadata
		}
		if a.Add != nil && a.Add.URI == "" || a.Remove != nil && a.Remove.URI == "" {
			return errors.New("a file has no path")
		}
		if a.Add != nil {
			added[a.Add.URI] = true
		}
	}
	if metadata == nil || protocol.Reader == 0 {
		return errors.New("it has no metadata or no protocol")
	}
	if metadata != s.metadata {
		s.metadata, s.schema, s.shape = metadata, schema, schema.shape()
	}
	s.version, s.anchor, s.protocol = version, at, protocol
	for _, a := range actions {
		if a.Txn != nil {
			s.txns[a.Txn.AppID] = a.Txn
		}
		if r := a.Remove; r != nil {
			id := s.id(r.URI, r.Vector)
			if old := s.drop(id); old == nil || s.needsTombstone(old, r.Deleted, added[old.URI]) {
				s.tombstones[id] = r
			}
		}
	}
	for _, a := range actions {
		if a.Add != nil {
			s.put(a.Add)
		}
	}
	return nil
}

// needsTombstone reports whether a removal lets go of a data or vector file
// that is too old for its age alone to keep it from vacuum for long enough.
// Keeping no others bounds the tombstones, however often we commit.
func (s *snapshot) needsTombstone(old *add, removed int64, pathStays bool) bool {
	born := removed - shortLife(s.table.retention).Milliseconds()
	return !pathStays && old.Modified < born || old.Vector != nil && old.Vector.written() < born
}

func (s *snapshot) drop(id fileID) *add {
	old := s.find(id)
	if old == nil {
		return nil
	}
	s.files[id.path] = slices.DeleteFunc(s.files[id.path], func(f liveFile) bool { return f.action == old })
	if len(s.files[id.path]) == 0 {
		delete(s.files, id.path)
	}
	s.sum.add(id, -1)
	s.touch(id.path)
	return old
}

func (s *snapshot) put(a *add) {
	id := s.id(a.URI, a.Vector)
	s.drop(id)
	delete(s.tombstones, id)
	f := lake.File{Path: id.path, Size: a.Size, Rows: countRows(a.Stats), Vector: id.vector}
	if a.Vector != nil {
		f.Dead = a.Vector.Cardinality
	}
	s.files[id.path] = append(s.files[id.path], liveFile{f, a})
	slices.SortFunc(s.files[id.path], func(a, b liveFile) int { return cmp.Compare(a.Vector, b.Vector) })
	s.sum.add(id, 1)
	s.touch(id.path)
}

func (s *snapshot) touch(path string) {
	s.touched[path] = true
	if len(s.touched) > 2*len(s.files)+100 {
		s.list() // forgets the paths that came and went
	}
}

// list returns the live files in order, in a slice that is never changed.
func (s *snapshot) list() []lake.File {
	if len(s.touched) == 0 {
		return s.sorted
	}
	rest, merged := s.sorted, make([]lake.File, 0, len(s.files))
	for _, path := range slices.Sorted(maps.Keys(s.touched)) {
		i, _ := slices.BinarySearchFunc(rest, path, func(f lake.File, path string) int { return strings.Compare(f.Path, path) })
		merged, rest = append(merged, rest[:i]...), rest[i:]
		for len(rest) > 0 && rest[0].Path == path {
			rest = rest[1:]
		}
		for _, f := range s.files[path] {
			merged = append(merged, f.File)
		}
	}
	s.sorted, s.touched = slices.Clip(append(merged, rest...)), map[string]bool{}
	return s.sorted
}

// without returns the live files that other lacks.
func (s *snapshot) without(other *snapshot) (files []lake.File) {
	for _, f := range s.list() {
		if other.find(fileID{f.Path, f.Vector}) == nil {
			files = append(files, f)
		}
	}
	return files
}
