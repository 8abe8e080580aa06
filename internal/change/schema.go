package change

import "slices"

// Name is a table's name in its source, unquoted.
type Name struct {
	Schema string `json:"schema"`
	Table  string `json:"table"`
}

func (n Name) String() string { return n.Schema + "." + n.Table }

// Column is one column of a table.
type Column struct {
	Name string `json:"name"`
	// ID is the source's number for the column. Where the source has such
	// numbers, it survives a rename and differs after a drop and an add.
	// It is negative in a column that an apply mode adds, whose Native may be empty.
	ID   int  `json:"id"`
	Type Type `json:"type"`
	// Native is the type as the source spells it.
	Native string `json:"native"`
	// Definition is what a target of the same System needs in order to make that type. Only its connector reads it.
	Definition string `json:"definition,omitempty"`
}

// Schema describes a table at one time. It is never changed once shared, so
// its address can key a decoding plan.
type Schema struct {
	Name Name `json:"name"`
	// ID is the source's identity for the table, under which its log reports changes.
	ID      string   `json:"id"`
	Columns []Column `json:"columns"`
	// Key holds the positions of the columns that are unique after every
	// change. Without one, the table is a multiset of whole rows.
	Key []int `json:"key,omitempty"`
	// Versioned is set if the key's last column is a version that rises: an
	// int64, a timestamp, or ASCII text. An Insert then has a greater version than
	// all rows that share the rest of its key, and an Update keeps its key and
	// replaces the greatest. There are no other operations and no Unchanged cells.
	//
	// Such a key is for finding rows, and a target must not make it a constraint.
	// A row that marks an event, such as a TRUNCATE, is NULL in all of the key but
	// the version, and the rows of a Replace may repeat a key with its version.
	Versioned bool `json:"versioned,omitempty"`
	// WholeOld is set if every Update has a Before row, and those and Deletes hold all of the old row.
	WholeOld bool `json:"whole_old,omitempty"`
	// Positional is set if the source has no numbers for columns, and Column.ID only counts them.
	Positional bool `json:"positional,omitempty"`
	// System is the name of the source's connector, in whose words Column.Native is.
	System string `json:"system,omitempty"`
	// Origin tells the source's database from all others while it is open, so that a target can refuse to be it.
	Origin string `json:"-"`
	// Stamp holds the catalog facts by which the source notices changes that
	// leave no event. Only the source reads it.
	Stamp string `json:"stamp,omitempty"`
}

// Identity returns the columns that tell rows apart: the key, or else all of them.
func (s *Schema) Identity() []int {
	if len(s.Key) > 0 {
		return s.Key
	}
	return s.All()
}

// All returns the position of every column.
func (s *Schema) All() []int {
	all := make([]int, len(s.Columns))
	for i := range all {
		all[i] = i
	}
	return all
}

// Extends reports whether s has old's key, and old's columns followed by none or more.
func (s *Schema) Extends(old *Schema) bool {
	return len(s.Columns) >= len(old.Columns) && slices.Equal(s.Key, old.Key) &&
		slices.EqualFunc(s.Columns[:len(old.Columns)], old.Columns, func(a, b Column) bool {
			return a.Name == b.Name && a.ID == b.ID && a.Type.Equal(b.Type)
		})
}

// SameShape reports whether the two have the same columns and key.
func (s *Schema) SameShape(other *Schema) bool {
	return len(s.Columns) == len(other.Columns) && s.Extends(other)
}

// Equal reports whether nothing differs between the two.
func (s *Schema) Equal(other *Schema) bool {
	return s.Name == other.Name && s.ID == other.ID && s.Stamp == other.Stamp && s.SameShape(other)
}
