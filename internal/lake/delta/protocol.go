package delta

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	vectorFeature   = "deletionVectors"
	zonelessFeature = "timestampNtz"
	feedFeature     = "changeDataFeed"

	feedProperty          = "delta.enableChangeDataFeed"
	vectorProperty        = "delta.enableDeletionVectors"
	appendOnlyProperty    = "delta.appendOnly"
	fileRetentionProperty = "delta.deletedFileRetentionDuration"
	logRetentionProperty  = "delta.logRetentionDuration"
	// ownRetentionProperty is what we last wrote to those two, which tells our values from a user's.
	ownRetentionProperty = "tailrace.retention"
)

// knownFeatures are those that we honour, or that ask nothing of a writer until
// a property or a column uses them.
var knownFeatures = []string{
	vectorFeature, zonelessFeature, "appendOnly", "invariants", "checkConstraints", feedFeature,
	"generatedColumns", "identityColumns", "columnMapping", "vacuumProtocolCheck", "variantType",
}

// supported fails if another engine has given the table rules that we cannot keep.
func (s *snapshot) supported() error {
	if s.metadata == nil {
		return nil
	}
	const again = "delete the table's folder so that it is loaded again"
	refuse := func(what, fix string) error {
		return change.Faultf(change.StopTable, "the Delta table in %s has %s, which Tailrace cannot write", s.table.dir, what).WithFix("%s", fix)
	}
	p := s.protocol
	if p.Reader > 3 || p.Writer > 7 {
		return refuse(fmt.Sprintf("reader version %d and writer version %d", p.Reader, p.Writer), again)
	}
	for _, feature := range slices.Concat(p.ReaderFeatures, p.WriterFeatures) {
		if !slices.Contains(knownFeatures, feature) {
			return refuse(fmt.Sprintf("the feature %q", feature), "drop the feature with ALTER TABLE ... DROP FEATURE, or "+again)
		}
	}
	if len(s.metadata.Partitions) > 0 {
		return refuse("partitions", again)
	}
	for name, value := range s.metadata.Properties {
		switch {
		case strings.HasPrefix(name, "delta.constraints."):
			return refuse(fmt.Sprintf("the constraint %q", name), "drop it with ALTER TABLE ... DROP CONSTRAINT")
		case name == "delta.columnMapping.mode" && !strings.EqualFold(value, "none"):
			return refuse("column mapping", again)
		}
	}
	for _, f := range s.schema.Fields {
		for key := range f.Metadata {
			if key == "delta.invariants" || key == "delta.generationExpression" || strings.HasPrefix(key, "delta.identity.") {
				return refuse(fmt.Sprintf("%s on column %q", key, f.Name), again)
			}
		}
	}
	return nil
}

func (s *snapshot) property(name string) string {
	if s.metadata == nil {
		return ""
	}
	return s.metadata.Properties[name]
}

func (s *snapshot) propertyIs(name, value string) bool {
	return strings.EqualFold(s.property(name), value)
}

func (l *tableLog) HasChangeFeed() bool { return l.now.propertyIs(feedProperty, "true") }

// impliedFeatures holds what each writer version adds, up to the one with a change feed.
var impliedFeatures = [][]string{2: {"appendOnly", "invariants"}, 3: {"checkConstraints"}, 4: {feedFeature, "generatedColumns"}}

// nextProtocol returns the protocol that has the reader features, and a change
// feed if that is wanted, or nil if the table's does.
func (s *snapshot) nextProtocol(features []string, feed bool) *protocol {
	p := s.protocol
	p.Reader, p.Writer = max(p.Reader, 1), max(p.Writer, 2)
	features = slices.DeleteFunc(features, func(f string) bool { return slices.Contains(p.ReaderFeatures, f) })
	if len(features) > 0 {
		if p.Writer < 7 {
			p.WriterFeatures = slices.Concat(impliedFeatures[:min(p.Writer, 4)+1]...)
		}
		p = protocol{3, 7, slices.Concat(p.ReaderFeatures, features), slices.Concat(p.WriterFeatures, features)}
	}
	switch {
	case feed && p.Writer < 4:
		p.Writer = 4
	case feed && p.Writer == 7 && !slices.Contains(p.WriterFeatures, feedFeature):
		p.WriterFeatures = slices.Concat(p.WriterFeatures, []string{feedFeature})
	case len(features) == 0 && s.version >= 0:
		return nil
	}
	return &p
}

// nextMetadata returns the metadata that a commit needs, or nil if it is the table's.
func (s *snapshot) nextMetadata(next schema, reshaped, vectors, feed bool) *metadata {
	var m metadata
	if s.metadata != nil {
		m = *s.metadata
	} else {
		m = metadata{ID: uuid.NewString(), Created: time.Now().UnixMilli()}
	}
	properties := map[string]string{}
	maps.Copy(properties, m.Properties)
	for _, name := range []string{fileRetentionProperty, logRetentionProperty, ownRetentionProperty} {
		if value := s.property(name); value == "" || value == s.property(ownRetentionProperty) {
			properties[name] = formatInterval(s.table.retention)
		}
	}
	if vectors {
		properties[vectorProperty] = "true"
	}
	if feed {
		properties[feedProperty] = "true"
	}
	if reshaped {
		m.Schema = toJSON(next)
	} else if maps.Equal(properties, m.Properties) {
		return nil
	}
	m.Format, m.Partitions, m.Properties = fileFormat{"parquet", map[string]string{}}, []string{}, properties
	return &m
}

// forever is a retention that never ends, and can still be added to.
const forever = math.MaxInt64 / 4

// retention returns the longer of our retention and the table's property.
func (s *snapshot) retention(property string) time.Duration {
	return min(forever, max(s.table.retention, parseInterval(s.property(property))))
}

var intervalUnits = map[string]time.Duration{
	"week": 7 * 24 * time.Hour, "day": 24 * time.Hour, "hour": time.Hour, "minute": time.Minute,
	"second": time.Second, "millisecond": time.Millisecond, "microsecond": time.Microsecond,
}

func formatInterval(d time.Duration) string {
	for _, unit := range []string{"hour", "minute", "second"} {
		if d%intervalUnits[unit] == 0 {
			return fmt.Sprintf("interval %d %ss", d/intervalUnits[unit], unit)
		}
	}
	return fmt.Sprintf("interval %d milliseconds", d.Milliseconds())
}

// parseInterval reads text such as "interval 1 week 2 days". What it cannot
// read is forever, so that nothing is deleted on a guess.
func parseInterval(text string) (total time.Duration) {
	words := strings.Fields(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "interval"))
	for pair := range slices.Chunk(words, 2) {
		n, err := strconv.ParseUint(pair[0], 10, 63)
		unit := intervalUnits[strings.TrimSuffix(pair[len(pair)-1], "s")]
		if err != nil || unit == 0 || time.Duration(n) > (forever-total)/unit {
			return forever
		}
		total += time.Duration(n) * unit
	}
	return total
}
