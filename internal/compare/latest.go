package compare

import (
	"context"
	"math/rand/v2"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Latest emits, of the rows that are equal in the key columns, those that have
// the greatest integer in the version column. It calls read twice.
func Latest(ctx context.Context, s *change.Schema, key []int, version int, read func(connector.Emit) error, scratch Scratch, emit connector.Emit) error {
	identity, greatest := hasher{columns: key, seed: rand.Uint64()}, map[xxh3.Uint128]int64{}
	// As in a join, the keys that do not fit are parted by hash and taken in turn.
	var parts [fanOut]*Spool
	for i := range parts {
		parts[i] = newPart(s, scratch)
		defer parts[i].Close()
	}
	parted := false
	err := read(eachRow(ctx, func(b *change.Batch, row int) error {
		h, v := identity.hash(b, row), change.Int(b.Columns[version].Cell(row))
		if most, known := greatest[h]; known {
			v = max(v, most)
		} else if int64(len(greatest))*entryBytes > scratch.Memory/2 {
			parted = true
			return parts[h.Lo%fanOut].addRange(b, row, row+1)
		}
		greatest[h] = v
		return nil
	}))
	if err != nil {
		return err
	}
	picked := change.NewBatch(s)
	err = read(func(b *change.Batch) error {
		picked.Truncate(0)
		for row := range b.Len() {
			if most, known := greatest[identity.hash(b, row)]; known && most == change.Int(b.Columns[version].Cell(row)) {
				appendInsert(picked, b, row)
			}
		}
		return emit(picked)
	})
	greatest = nil
	for i := 0; parted && i < fanOut && err == nil; i++ {
		err = Latest(ctx, s, key, version, parts[i].Read, scratch, emit)
		parts[i].Close()
	}
	return err
}
