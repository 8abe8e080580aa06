package delta

import (
	"encoding/json"
	"math"
	"strconv"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// indexedColumns is how many columns readers expect statistics for, unless a property says otherwise.
const indexedColumns = 32

// stats keeps its values as text, so that no decimal passes through a float.
//
// deltalake's pyarrow reader skips a file in which one column lacks the bounds
// that others have, unless that column is known to be all NULL. So a file has
// every bound or none, and a new column is counted as NULL in the older files.
type stats struct {
	Rows  *int64                     `json:"numRecords"`
	Min   map[string]json.RawMessage `json:"minValues,omitempty"`
	Max   map[string]json.RawMessage `json:"maxValues,omitempty"`
	Nulls map[string]json.RawMessage `json:"nullCount,omitempty"`
	Tight *bool                      `json:"tightBounds,omitempty"`
}

// indexed returns the leading fields of next that get statistics.
func (s *snapshot) indexed(next schema) []field {
	if s.property("delta.dataSkippingNumIndexedCols") != "" || s.property("delta.dataSkippingStatsColumns") != "" {
		return next.Fields
	}
	return next.Fields[:min(len(next.Fields), indexedColumns)]
}

func newStats(info datafile.Info, s *change.Schema, indexed []field) string {
	type values = map[string]json.RawMessage
	out, bounded := stats{Rows: &info.Rows, Min: values{}, Max: values{}, Nulls: values{}}, true
	for i, f := range indexed {
		t, column := s.Columns[i].Type, datafile.Stats{Nulls: info.Rows}
		if i < len(info.Columns) {
			column = info.Columns[i]
		}
		out.Nulls[f.Name] = strconv.AppendInt(nil, column.Nulls, 10)
		if column.Nulls == info.Rows || t.Kind == change.Bytes || t.Kind == change.List {
			continue
		}
		out.Min[f.Name], out.Max[f.Name] = bound(t, column.Min, false), bound(t, column.Max, true)
		bounded = bounded && out.Min[f.Name] != nil && out.Max[f.Name] != nil
	}
	if !bounded {
		out.Min, out.Max = nil, nil
	}
	return toJSON(out)
}

// bound returns a lower or an upper bound as JSON, or nil if JSON or a reader cannot hold it.
func bound(t change.Type, cell []byte, upper bool) json.RawMessage {
	switch {
	case cell == nil:
		return nil
	case t.IsText():
		return json.RawMessage(toJSON(string(cell)))
	case t.Kind == change.Float32, t.Kind == change.Float64:
		f := change.Float(cell)
		if math.IsInf(f, 0) || math.IsNaN(f) {
			return nil
		}
		// A float's digits as a double are exact at either width.
		return strconv.AppendFloat(nil, f, 'g', -1, 64)
	case t.Kind == change.Date:
		return timeBound(time.Unix(change.Int(cell)*86400, 0), time.DateOnly)
	case t.Kind == change.Timestamp:
		return timestampBound(time.UnixMicro(change.Int(cell)), upper, "")
	case t.Kind == change.TimestampTZ:
		return timestampBound(time.UnixMicro(change.Int(cell)), upper, "Z")
	default:
		return json.RawMessage(t.Format(cell))
	}
}

// timestampBound rounds outwards to the millisecond, except in the last one of the year 9999.
func timestampBound(at time.Time, upper bool, zone string) json.RawMessage {
	const layout = "2006-01-02T15:04:05.000"
	if !upper {
		return timeBound(at, layout+zone)
	}
	if rounded := timeBound(at.Add(time.Millisecond-time.Microsecond), layout+zone); rounded != nil {
		return rounded
	}
	return timeBound(at, layout+"000"+zone)
}

func timeBound(at time.Time, layout string) json.RawMessage {
	if at = at.UTC(); at.Year() < 1 || at.Year() > 9999 {
		return nil
	}
	return at.AppendFormat(nil, `"`+layout+`"`)
}

// countRows returns -1 if the statistics do not tell.
func countRows(text string) int64 {
	s := struct{ NumRecords int64 }{-1}
	if json.Unmarshal([]byte(text), &s) != nil {
		return -1
	}
	return max(-1, s.NumRecords)
}

// reviseStats returns a file's statistics for when it has deleted rows, or
// lacks some new columns. The statistics must count its rows.
func reviseStats(text string, deleted bool, absent []field) string {
	var s stats
	if json.Unmarshal([]byte(text), &s) != nil || s.Rows == nil {
		s = stats{Rows: new(countRows(text))}
	}
	if deleted {
		s.Tight = new(false)
	}
	if s.Nulls == nil {
		s.Nulls = map[string]json.RawMessage{}
	}
	for _, f := range absent {
		s.Nulls[f.Name] = strconv.AppendInt(nil, *s.Rows, 10)
	}
	return toJSON(s)
}
