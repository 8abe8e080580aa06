// Package keyindex maps the keys of a lake table to the files and rows that
// hold them. It is a hash table in a mapped file, so that it takes no heap.
package keyindex

import (
	"math"
	"math/bits"
	"runtime"

	"github.com/zeebo/xxh3"
)

// Hash stands for a key. At 128 bits and with a secret seed, two keys of a
// table with ten billion rows share one with a chance below 1 in 10^18.
type Hash = xxh3.Uint128

// Place is where a row is.
type Place struct{ File, Row uint32 }

// A slot is empty if its File is 0. If its File is several, the key has Row
// places, which lie in the slots of nth(key, 0) and so on; so a million equal
// rows cost no more than a million different ones.
type slot struct {
	key Hash
	Place
}

const several = math.MaxUint32

// Index is a multimap. Forgetting a file forgets its places at once; their
// slots are reused or dropped when they are next met.
type Index struct {
	dir     string
	mapping *mapping
	slots   []slot
	trailer
}

// Hash returns the hash of a key's bytes.
func (x *Index) Hash(key []byte) Hash { return xxh3.Hash128Seed(key, x.Seed) }

// Len returns the slots in use, including those of forgotten files.
func (x *Index) Len() int { return x.Used }

// File is a file whose live rows are in the index.
type File struct {
	Path string `json:"path"`
	// Vector names the set of its rows that are deleted, and so not in the index.
	Vector string `json:"vector,omitempty"`
}

// AddFile returns the number for a new file's places.
func (x *Index) AddFile(f File) uint32 {
	x.LastFile++
	x.Files[x.LastFile] = f
	return x.LastFile
}

func (x *Index) knows(file uint32) bool {
	_, ok := x.Files[file]
	return ok
}

// Prepare makes room for keys to be put. It also starts to fetch their slots
// from memory together, which is far quicker than one after another.
func (x *Index) Prepare(keys []Hash) error {
	if need := x.Used + 2*len(keys); need > len(x.slots)/5*4 {
		if err := x.resize(2 * need); err != nil {
			return err
		}
	}
	var sum uint32
	for _, key := range keys {
		sum += x.slots[x.home(key)].File
	}
	runtime.KeepAlive(sum)
	return nil
}

// Put adds a place for a key that was prepared.
func (x *Index) Put(key Hash, p Place) {
	s := &x.slots[x.find(key)]
	switch {
	case s.File == 0:
		*s = slot{key, p}
		x.Used++
	case s.File == several:
		s.Row++
		x.Put(nth(key, s.Row-1), p)
	case x.knows(s.File):
		first := s.Place
		s.Place = Place{several, 2}
		x.Put(nth(key, 0), first)
		x.Put(nth(key, 1), p)
	default:
		s.Place = p
	}
}

// Peek returns a key's place if that is plain, and otherwise reports whether it may have several.
func (x *Index) Peek(key Hash) (p Place, maybeSeveral bool) {
	p = x.slots[x.find(key)].Place
	if !x.knows(p.File) {
		return Place{}, p.File == several
	}
	return p, false
}

// Take removes and returns one of a key's places.
func (x *Index) Take(key Hash) (Place, bool) {
	for {
		i := x.find(key)
		p := x.slots[i].Place
		switch p.File {
		case 0:
			return Place{}, false
		case several:
			if x.slots[i].Row--; p.Row == 1 {
				x.remove(i)
			}
			i = x.find(nth(key, p.Row-1))
			p = x.slots[i].Place
		}
		x.remove(i)
		if x.knows(p.File) {
			return p, true
		}
	}
}

func nth(key Hash, n uint32) Hash {
	const odd = 0x9e3779b97f4a7c15 // spreads neighbours over the whole table
	return Hash{Hi: key.Hi + (uint64(n)+1)*odd, Lo: ^key.Lo}
}

// home keeps the order of hashes, so a resize reads and writes in sequence.
func (x *Index) home(key Hash) int {
	i, _ := bits.Mul64(key.Hi, uint64(len(x.slots)))
	return int(i)
}

// find returns the slot that holds key, or the empty one where it belongs.
func (x *Index) find(key Hash) int {
	i := x.home(key)
	for x.slots[i].File != 0 && x.slots[i].key != key {
		if i++; i == len(x.slots) {
			i = 0
		}
	}
	return i
}

// remove empties a slot, and moves back those that were pushed past it.
func (x *Index) remove(hole int) {
	distance := func(from, to int) int {
		if to < from {
			to += len(x.slots)
		}
		return to - from
	}
	for i := hole + 1; ; i++ {
		if i == len(x.slots) {
			i = 0
		}
		if x.slots[i].File == 0 {
			break
		}
		if distance(x.home(x.slots[i].key), i) >= distance(hole, i) {
			x.slots[hole], hole = x.slots[i], i
		}
	}
	x.slots[hole] = slot{}
	x.Used--
}

func (x *Index) resize(slots int) error {
	next, err := createMapping(x.dir, slots)
	if err != nil {
		return err
	}
	old, oldSlots := x.mapping, x.slots
	x.mapping, x.slots = next, next.slots()
	for _, s := range oldSlots {
		if s.File != 0 {
			x.slots[x.find(s.key)] = s
		}
	}
	if old != nil {
		old.drop()
	}
	return nil
}
