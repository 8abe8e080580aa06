package datafile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"

	"github.com/klauspost/compress/s2"
	"github.com/parquet-go/parquet-go/encoding/rle"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"
)

// page is a data page being filled.
type page struct {
	reps, defs  []byte // one level for each value or NULL
	values      []byte // in plain encoding
	rows, nulls int
}

// pageEncoder holds the scratch space that a file's columns share.
type pageEncoder struct {
	levels, body, compressed []byte
	header                   bytes.Buffer
	thrift                   *thrift.Encoder
	err                      error
}

// encode returns p as a version 1 data page, which every reader knows, and its size before compression.
func (e *pageEncoder) encode(p *page, list bool) ([]byte, int) {
	e.body = e.body[:0]
	if list {
		e.addLevels(p.reps, 1)
		e.addLevels(p.defs, 2)
	} else {
		e.addLevels(p.defs, 1)
	}
	e.body = append(e.body, p.values...)
	// This is the fast encoder. The usual one takes twice the time to save 6%.
	e.compressed = s2.EncodeSnappy(e.compressed[:cap(e.compressed)], e.body)

	if e.thrift == nil {
		e.thrift = thrift.NewEncoder(new(thrift.CompactProtocol).NewWriter(&e.header))
	}
	e.header.Reset()
	e.err = errors.Join(e.err, e.thrift.Encode(&format.PageHeader{
		Type:                 format.DataPage,
		UncompressedPageSize: int32(len(e.body)),
		CompressedPageSize:   int32(len(e.compressed)),
		CRC:                  int32(crc32.ChecksumIEEE(e.compressed)),
		DataPageHeader: thrift.New(format.DataPageHeader{
			NumValues: int32(len(p.defs)), Encoding: format.Plain,
			DefinitionLevelEncoding: format.RLE, RepetitionLevelEncoding: format.RLE,
			Statistics: format.Statistics{NullCount: int64(p.nulls)},
		}),
	}))
	return bytes.Join([][]byte{e.header.Bytes(), e.compressed}, nil), e.header.Len() + len(e.body)
}

func (e *pageEncoder) addLevels(levels []byte, bitWidth int) {
	var err error
	e.levels, err = (&rle.Encoding{BitWidth: bitWidth}).EncodeLevels(e.levels[:0], levels)
	e.err = errors.Join(e.err, err)
	e.body = append(binary.LittleEndian.AppendUint32(e.body, uint32(len(e.levels))), e.levels...)
}
