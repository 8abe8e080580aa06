package keyindex

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"unsafe"

	"github.com/edsrzf/mmap-go"
	"github.com/zeebo/xxh3"
)

// A saved index is one file: the slots, the trailer as JSON, the size of the
// slots, and a checksum of all that. The checksum stands in for fsync. A process
// takes the file by renaming it, so no two ever share one, and what a killed
// process leaves is never read.
const (
	savedName  = "index.1"
	slotBytes  = int(unsafe.Sizeof(slot{}))
	footerSize = 16
)

type trailer struct {
	Seed     uint64 `json:"seed"`
	Used     int    `json:"used"`
	LastFile uint32 `json:"last_file"`
	// Files is by number. Deleting an entry forgets the file's places.
	Files map[uint32]File `json:"files"`
}

// New returns an empty index in dir with room for that many keys, and clears dir of earlier ones.
func New(dir string, keys int) (*Index, error) {
	_ = os.RemoveAll(dir) // what stays only wastes space
	var seed [8]byte
	rand.Read(seed[:])
	x := &Index{dir: dir, trailer: trailer{Seed: binary.LittleEndian.Uint64(seed[:]), Files: map[uint32]File{}}}
	return x, x.resize(keys + keys/2 + 128)
}

// Open takes the index that was saved in dir. It returns nil if there is no sound one.
func Open(dir string) *Index {
	path := filepath.Join(dir, rand.Text())
	if os.Rename(filepath.Join(dir, savedName), path) != nil {
		return nil
	}
	m, err := openMapping(path)
	if err != nil {
		return nil
	}
	x, end := &Index{dir: dir, mapping: m}, len(m.data)-footerSize
	if end > 0 && xxh3.Hash(m.data[:end+8]) == binary.LittleEndian.Uint64(m.data[end+8:]) {
		m.size = int(binary.LittleEndian.Uint64(m.data[end:]))
		if json.Unmarshal(m.data[m.size:end], &x.trailer) == nil {
			x.slots = m.slots()
			return x
		}
	}
	m.drop()
	return nil
}

// Save closes the index and leaves it for Open.
func (x *Index) Save() error {
	m := x.mapping
	tail, err := json.Marshal(x.trailer)
	tail = binary.LittleEndian.AppendUint64(tail, uint64(m.size))
	sum := xxh3.New()
	_, _ = sum.Write(m.data[:m.size])
	_, _ = sum.Write(tail)
	if err = errors.Join(err, m.data.Unmap(), os.Truncate(m.path, int64(m.size))); err != nil {
		return err
	}
	f, err := os.OpenFile(m.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = f.Write(binary.LittleEndian.AppendUint64(tail, sum.Sum64()))
	if err = errors.Join(err, f.Close()); err != nil {
		return err
	}
	return os.Rename(m.path, filepath.Join(x.dir, savedName))
}

// Drop closes the index and deletes it.
func (x *Index) Drop() { x.mapping.drop() }

type mapping struct {
	path string
	data mmap.MMap
	size int // of the slots
}

func createMapping(dir string, slots int) (*mapping, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	f, err := os.CreateTemp(dir, "")
	if err != nil {
		return nil, err
	}
	// Writing the zeros claims the space now. In a sparse file a full disk would be a crash later.
	m := &mapping{path: f.Name(), size: slots * slotBytes}
	zeros := make([]byte, min(m.size, 2<<20))
	for left := m.size; left > 0 && err == nil; left -= len(zeros) {
		_, err = f.Write(zeros[:min(left, len(zeros))])
	}
	if err == nil {
		m.data, err = mmap.Map(f, mmap.RDWR, 0)
	}
	if err = errors.Join(err, f.Close()); err != nil {
		m.drop()
		return nil, err
	}
	return m, nil
}

func openMapping(path string) (*mapping, error) {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := mmap.Map(f, mmap.RDWR, 0)
	return &mapping{path: path, data: data}, err
}

func (m *mapping) slots() []slot {
	return unsafe.Slice((*slot)(unsafe.Pointer(&m.data[0])), m.size/slotBytes)
}

// drop ignores errors: the next New clears the folder.
func (m *mapping) drop() {
	if m.data != nil {
		_ = m.data.Unmap()
	}
	_ = os.Remove(m.path)
}
