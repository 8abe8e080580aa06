package postgres

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

const stampFormat = 1

// stamp is the stored form of change.Schema.Stamp. See relation for most fields.
type stamp struct {
	Format int `json:"v"`
	// Published changes whenever the table may have been out of the publication.
	Published string `json:"published,omitempty"`
	// Listed is set if the publication names the table, which then cannot be made unlogged.
	Listed      bool                      `json:"listed,omitempty"`
	Key         uint32                    `json:"key,omitempty"`
	File        uint32                    `json:"file,omitempty"`
	Attributes  int                       `json:"attributes"`
	Columns     []columnStamp             `json:"columns"`
	Partitioned bool                      `json:"partitioned,omitempty"`
	Partitions  map[uint32]partitionStamp `json:"partitions,omitempty"`
	// Facts holds sorted hashes of the facts about the columns' types.
	Facts []string `json:"facts,omitempty"`
}

type columnStamp struct {
	Type   uint32 `json:"t"`
	Typmod int32  `json:"m"`
	// Xmin changes with any ALTER of the column, even to the type that it had.
	Xmin   uint32 `json:"x"`
	Filled bool   `json:"f,omitempty"`
}

type partitionStamp struct {
	Attached string `json:"a"`
	File     uint32 `json:"f,omitempty"`
	Born     bool   `json:"b,omitempty"`
}

func (e *environment) stamp(t connector.Table, r *relation, columns []attribute, types *codec.Types) *stamp {
	st := &stamp{Format: stampFormat, File: r.File, Attributes: r.Attributes, Partitioned: r.Kind == "p", Partitions: map[uint32]partitionStamp{}}
	if t.Capture == connector.ByLog && e.includes(r) {
		st.Published = fmt.Sprintf("%d.%s/%d/%s", e.Publication, e.PublicationXmin, r.Listing, r.BySchema)
		st.Listed = r.Listing != 0
	}
	if len(t.Key) > 0 {
		st.Key = r.KeyID
	}
	for _, p := range r.Partitions {
		st.Partitions[p.OID] = partitionStamp{p.Attached, p.File, p.Born}
	}
	leaves := r.leaves()
	for _, a := range columns {
		filled := slices.ContainsFunc(leaves, func(leaf *relation) bool { return slices.Contains(leaf.Filled, a.Name) })
		st.Columns = append(st.Columns, columnStamp{a.Type, a.Typmod, a.Xmin, filled})
	}
	st.Facts = typeFacts(types, st.Columns)
	return st
}

func typeFacts(types *codec.Types, columns []columnStamp) []string {
	var hashes []string
	for _, c := range columns {
		for _, fact := range types.Facts(c.Type) {
			hashes = append(hashes, strconv.FormatUint(xxh3.HashString(fact), 36))
		}
	}
	slices.Sort(hashes)
	return slices.Compact(hashes)
}

func (st *stamp) String() string {
	text, _ := json.Marshal(st) // It has nothing that JSON cannot hold.
	return string(text)
}

// stampOf returns nil for a stamp that this release cannot read.
func stampOf(s *change.Schema) *stamp {
	var st stamp
	if json.Unmarshal([]byte(s.Stamp), &st) != nil || st.Format != stampFormat || len(st.Columns) != len(s.Columns) {
		return nil
	}
	return &st
}

const (
	whyUnknownStamp = "its stored description is in a form that this release cannot read"
	whyRetyped      = "an enum label or a composite type that it uses has changed"
)

// holds reports whether values of the given type read as the column's do. A
// limit on the length of text changes no value without a rewrite.
func (c columnStamp) holds(oid uint32, typmod int32) bool {
	textual := func(oid uint32) bool { return oid == pgtype.TextOID || oid == pgtype.VarcharOID }
	return c.Type == oid && c.Typmod == typmod || textual(c.Type) && textual(oid)
}

// keepsFacts reports whether the sorted facts include all of the stamp's.
func (st *stamp) keepsFacts(facts []string) bool {
	return !slices.ContainsFunc(st.Facts, func(fact string) bool {
		_, found := slices.BinarySearch(facts, fact)
		return !found
	})
}

func (s *source) Unlogged(_ context.Context, was, now *change.Schema) (string, error) {
	a, b, why := compare(was, now)
	if why != "" {
		return why, nil
	}
	old, added := len(was.Columns), now.Columns[len(was.Columns):]
	switch {
	case a.Published != b.Published:
		return "it left the publication, or the publication was altered", nil
	case a.Key != b.Key:
		return "its key was dropped or replaced", nil
	// The log knows columns by name only, so the values of one that came and went could reach another.
	case b.Attributes-a.Attributes != len(added), len(added) > 0 && added[0].ID <= a.Attributes:
		return "a column was added that the copy cannot follow", nil
	case slices.ContainsFunc(b.Columns[old:], func(c columnStamp) bool { return c.Filled }):
		return "a new column's default applies to the old rows", nil
	case a.File == b.File:
		return "", nil
	case len(added) > 0, !slices.EqualFunc(a.Columns, b.Columns, func(x, y columnStamp) bool { return x.Xmin == y.Xmin }):
		return "it was rewritten by a change of its columns", nil
	case !b.Listed:
		return "it was rewritten, and may have been unlogged meanwhile", nil
	}
	return "", nil // VACUUM FULL, CLUSTER or a TRUNCATE, which is logged
}

// compare reads two stamps of a table, and says what has changed, other than a
// rewrite, that alters what a query of the earlier columns returns.
func compare(was, now *change.Schema) (a, b *stamp, why string) {
	if a, b = stampOf(was), stampOf(now); a == nil || b == nil {
		return a, b, whyUnknownStamp
	}
	if was.ID != now.ID {
		return a, b, "it was dropped and created again"
	}
	for i, c := range was.Columns {
		if i >= len(now.Columns) || c.Name != now.Columns[i].Name || c.ID != now.Columns[i].ID ||
			!a.Columns[i].holds(b.Columns[i].Type, b.Columns[i].Typmod) {
			return a, b, fmt.Sprintf("its column %q has changed", c.Name)
		}
	}
	if !a.keepsFacts(b.Facts) {
		return a, b, whyRetyped
	}
	for oid, p := range a.Partitions {
		if q := b.Partitions[oid]; p.Attached != q.Attached || p.File != q.File {
			return a, b, "a partition was detached, dropped, truncated or rewritten"
		}
	}
	for oid, p := range b.Partitions {
		if _, known := a.Partitions[oid]; !known && !p.Born {
			return a, b, "a partition was attached"
		}
	}
	return a, b, ""
}
