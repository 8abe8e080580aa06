package delta

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/google/uuid"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
)

const (
	vectorPrefix = "deletion_vector_"
	bitmapMagic  = 1681511377
)

// vector tells where a deletion vector is stored.
type vector struct {
	// Storage is "u" for a file named by a UUID, "p" for one named by a URI, and "i" for inline.
	Storage     string `json:"storageType" parquet:"storageType"`
	Place       string `json:"pathOrInlineDv" parquet:"pathOrInlineDv"`
	Offset      *int32 `json:"offset,omitempty" parquet:"offset,optional"`
	Size        int32  `json:"sizeInBytes" parquet:"sizeInBytes"`
	Cardinality int64  `json:"cardinality" parquet:"cardinality"`
}

func (v *vector) id() string {
	switch {
	case v == nil:
		return ""
	case v.Offset == nil:
		return v.Storage + v.Place
	default:
		return v.Storage + v.Place + "@" + strconv.Itoa(int(*v.Offset))
	}
}

// parseID is the reverse of id, so that a vector can be read after its file was removed.
func parseID(id string) *vector {
	v := &vector{Storage: id[:1], Place: id[1:]}
	if at := strings.LastIndexByte(v.Place, '@'); at >= 0 && v.Storage != "i" {
		if offset, err := strconv.ParseUint(v.Place[at+1:], 10, 31); err == nil {
			v.Place, v.Offset = v.Place[:at], new(int32(offset))
		}
	}
	return v
}

func (v *vector) uuid() (folder string, id uuid.UUID, ok bool) {
	split := max(0, len(v.Place)-20)
	raw, err := decodeZ85(v.Place[split:])
	if v.Storage != "u" || err != nil || len(raw) != len(id) {
		return "", id, false
	}
	return v.Place[:split], uuid.UUID(raw), true
}

// path returns the vector's file, or "" if it names none.
func (v *vector) path(t table) string {
	if v.Storage == "p" {
		return t.resolve(v.Place)
	}
	if folder, id, ok := v.uuid(); ok {
		return path.Join(folder, vectorPrefix+id.String()+".bin")
	}
	return ""
}

// written returns the Unix millisecond that the UUID of one of our vector files holds, or else 0.
func (v *vector) written() int64 {
	if _, id, ok := v.uuid(); ok && id.Version() == 7 {
		return time.Unix(id.Time().UnixTime()).UnixMilli()
	}
	return 0
}

// vectorFile gathers the vectors of one commit.
type vectorFile struct {
	place string
	data  []byte
}

func (f *vectorFile) add(rows *roaring.Bitmap) (*vector, error) {
	if f.data == nil {
		// uuid.NewV7 would keep its time from going back with the clock that ages the file.
		id := uuid.New()
		binary.BigEndian.PutUint64(id[:], uint64(time.Now().UnixMilli())<<16|0x7000)
		f.place, f.data = encodeZ85(id[:]), []byte{1}
	}
	bitmap, err := encodeBitmap(rows)
	if err != nil {
		return nil, err
	}
	if len(f.data)+len(bitmap) > math.MaxInt32-8 {
		return nil, errors.New("the deletion vectors of one commit exceed 2 GB")
	}
	v := &vector{"u", f.place, new(int32(len(f.data))), int32(len(bitmap)), int64(rows.GetCardinality())}
	f.data = append(binary.BigEndian.AppendUint32(f.data, uint32(len(bitmap))), bitmap...)
	f.data = binary.BigEndian.AppendUint32(f.data, crc32.ChecksumIEEE(bitmap))
	return v, nil
}

// bitmapHeader starts a 64-bit bitmap with one bucket, that of the positions below 2^32.
var bitmapHeader = append(binary.LittleEndian.AppendUint32(nil, bitmapMagic), 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)

func encodeBitmap(rows *roaring.Bitmap) ([]byte, error) {
	rows = rows.Clone()
	rows.RunOptimize()
	out := bytes.NewBuffer(bytes.Clone(bitmapHeader))
	_, err := rows.WriteTo(out)
	return out.Bytes(), err
}

func decodeBitmap(data []byte) (*roaring.Bitmap, error) {
	rows := roaring.New()
	if len(data) == 12 && binary.LittleEndian.Uint32(data) == bitmapMagic && binary.LittleEndian.Uint64(data[4:]) == 0 {
		return rows, nil
	}
	data, ok := bytes.CutPrefix(data, bitmapHeader)
	if !ok {
		return nil, errors.New("it is not a bitmap of 32-bit positions")
	}
	if _, err := rows.ReadFrom(bytes.NewReader(data)); err != nil {
		return nil, err
	}
	return rows, rows.Validate()
}

// unframe returns the bitmap between the length and the checksum that data starts with.
func unframe(data []byte) ([]byte, error) {
	if len(data) < 8 || int64(binary.BigEndian.Uint32(data)) > int64(len(data)-8) {
		return nil, errors.New("it is cut short")
	}
	end := 4 + binary.BigEndian.Uint32(data)
	if crc32.ChecksumIEEE(data[4:end]) != binary.BigEndian.Uint32(data[end:]) {
		return nil, errors.New("its checksum is wrong")
	}
	return data[4:end], nil
}

func (l *tableLog) Deleted(ctx context.Context, f lake.File) (*roaring.Bitmap, error) {
	if f.Vector == "" {
		return roaring.New(), nil
	}
	lost := func(cause error) error {
		return change.Faultf(change.Reload, "the deletion vector of %s%s cannot be read: %w", l.dir, f.Path, cause)
	}
	v, length := parseID(f.Vector), int64(-1)
	if live := l.now.find(fileID{f.Path, f.Vector}); live != nil {
		v, length = live.Vector, 8+max(0, int64(live.Vector.Size))
	}
	var data []byte
	var err error
	if v.Storage == "i" {
		data, err = decodeZ85(v.Place)
	} else {
		path, offset := v.path(l.table), int64(1) // the first vector follows a version byte
		if v.Offset != nil {
			offset = int64(*v.Offset)
		}
		if !isBelow(path) || offset < 0 {
			return nil, lost(fmt.Errorf("%.200q is no place in the table's folder", f.Vector))
		}
		if data, err = l.readRange(ctx, path, offset, length); err == nil {
			data, err = unframe(data)
		} else if !isMissing(err) {
			return nil, err
		}
	}
	if err != nil {
		return nil, lost(err)
	}
	rows, err := decodeBitmap(data)
	if err != nil {
		return nil, lost(err)
	}
	if int64(rows.GetCardinality()) != f.Dead || f.Rows >= 0 && f.Dead > 0 && int64(rows.Maximum()) >= f.Rows {
		return nil, lost(fmt.Errorf("it does not hold %d of the file's %d rows", f.Dead, f.Rows))
	}
	return rows, nil
}
