// Package datafile writes batches as Parquet files, and reads them back whole or by row.
package datafile

// Field is how a file names a column.
type Field struct {
	Name string
	// ID is Parquet's field id, or 0 for none.
	ID int32
}

// Info describes a finished file.
type Info struct {
	// Path is the file's key below the table's folder.
	Path string `json:"path"`
	Size int64  `json:"size"`
	Rows int64  `json:"rows"`
	// Columns is in the order of the schema that the file was written with.
	Columns []Stats `json:"columns"`
}

// Stats sums up one column of a file.
type Stats struct {
	Nulls int64 `json:"nulls,omitempty"`
	// Min and Max are cells that bound every value; text bounds may be shorter
	// than any value. Either is nil where no bound is known: with no values, with
	// a NaN, and for bytes and lists.
	Min []byte `json:"min"`
	Max []byte `json:"max"`
}
