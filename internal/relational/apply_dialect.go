package relational

import (
	"context"

	"github.com/tailrace/tailrace/internal/change"
)

// Database is what writing rows needs to know of a database. NewTarget makes a
// connector.Target of it. Its methods may be called at the same time.
type Database interface {
	Syntax() *Syntax
	// Open returns a session. One that is not for writing changes nothing.
	Open(ctx context.Context, write bool) (Session, error)
	Close() error
	// Trouble sorts an error of a session.
	Trouble(err error) Trouble
	// Evict ends the transactions of the pipeline's other runs, where it can.
	Evict(ctx context.Context, s Session) error
	// Rights returns what keeps this user from writing the tables.
	Rights(ctx context.Context, s Session, tables []Place) ([]*change.Fault, error)

	// Column returns the column that holds a source's, less its name.
	Column(s *change.Schema, column int) Column
	// Describe reads a table from the catalog, and returns nil if there is none.
	Describe(ctx context.Context, s Session, p Place) (*Table, error)
	// IsSource reports whether the table is the one that s describes.
	IsSource(s *change.Schema, t *Table) bool
	// Bind sets a field's Read and Decode, and may set its Check.
	Bind(s *change.Schema, f *Field)
	// Prepare makes, outside any transaction, the schema and the types that a table needs.
	Prepare(ctx context.Context, s *change.Schema, p Place) error

	// Create makes a table with its key. The key of a Stage is not indexed.
	Create(l *Layout) []string
	// Index gives a table what finds its rows: a primary key if it is Unique.
	Index(l *Layout) []string
	// Mark gives a table an identity, if it has none by nature.
	Mark(l *Layout) []string
	// Alter changes a table's columns, and drops its index if a.Rekey is set. It may then lose the rows.
	Alter(ctx context.Context, s Session, l *Layout, a Alteration) error
	// Promote turns a stage into a table that has yet to be indexed, or returns nil if copying is no slower.
	Promote(stage, table *Layout) []string
	// Scratch makes the session's table Syntax.Scratch from a query, to be searched by the columns of key.
	Scratch(query string, key []string) []string
	// Refresh sets the fields of a table's rows from the rows of stage that have the same key, where they differ.
	Refresh(table, stage string, key, fields []*Field) string
}

// Syntax holds the words and the habits of a database.
type Syntax struct {
	Quote, Literal func(string) string
	// Legal returns the nearest name that a table or a column may have, and
	// Fold a text that is equal for names which the database takes for one.
	Legal, Fold func(string) string
	// Home is the schema of our own tables, or "" where there are no schemas.
	Home string
	// ShortText and LongText are column types in our own tables, and Options ends their definitions.
	ShortText, LongText, Options string
	// Begin starts a transaction, and Bulk readies it for reading whole tables.
	Begin, Bulk []string
	// ForShare ends a query whose rows may not change before the commit.
	ForShare string
	// Overriding lets an INSERT set identity columns.
	Overriding string
	// Scratch names a temporary table, and DropScratch drops it.
	Scratch, DropScratch string
	// Identity returns an expression for a table's Table.Identity, which is NULL if there is no such table.
	Identity func(Place) string
	// DDLCommits is set if a change of a table's definition cannot be part of a transaction.
	DDLCommits bool
	// OneWriter is set if a session that is open for writing keeps all others waiting.
	OneWriter bool
}

// Session is one connection, for one goroutine at a time.
type Session interface {
	Querier
	// Run runs statements in order, in as few round trips as it can, and sets their
	// counts. It returns how many have succeeded, and the error of the next.
	Run(ctx context.Context, statements []*Statement) (int, error)
	// Release ends the session, and rolls back its transaction.
	Release()
}

// Trouble is a kind of error that trying again does not cure.
type Trouble uint8

// The kinds of trouble.
const (
	Passing   Trouble = iota // none of these
	Duplicate                // a unique index refuses a row
	Dangling                 // a foreign key refuses a change
	BadData                  // a column refuses a value
	Missing                  // a table or a column is not there
	Refused                  // a right is lacking, or another rule forbids it
)

// Verb is what a statement does.
type Verb uint8

// The verbs. All but Plain act once for each of Statement.Rows.
const (
	Plain  Verb = iota // runs SQL
	Insert             // adds a row with the cells of Set
	Update             // sets the cells of Set in the rows that match
	Delete             // removes the rows that match
	Select             // runs SQL, which lacks its FROM clause, over the rows that match
	Remove             // removes Copies of the rows that match exactly, NULLs included
)

// Statement is one step of applying changes. In SQL and Where, the table is t.
type Statement struct {
	Verb       Verb
	SQL, Table string
	Set, Match []*Field
	// Where is a further condition of a Delete or a Select. It starts with AND.
	Where string

	Batch *change.Batch
	// Rows are the rows of Batch that Set reads, and Keys, one for each, those that Match reads.
	Rows, Keys []int32
	Copies     []int32
	// Each receives the rows of a Select.
	Each func([]Value) error

	// Count is how many rows the statement has matched or added.
	Count int64
}

// Place is where a table is, unquoted.
type Place struct{ Schema, Table string }

// Table is a table as the catalog has it.
type Table struct {
	// Identity differs once the table has been dropped and made again. It is "" until the table is marked.
	Identity string
	Columns  []Column
	// Unique holds the columns of each index that is unique over all rows.
	Unique [][]string
	// Indexed is set if it has the index that we give a table with no unique key.
	Indexed bool
	// Links are the foreign keys from and to it that bind our sessions.
	Links []Link
	// Facts are for the Database alone.
	Facts any
}

// Link is a foreign key.
type Link struct {
	Parent Place
	// Guard is set where deleting a row of the described table would change the
	// rows that refer to it. It is a Statement.Where that spares such a row.
	Guard string
	// Drop and Restore lift the key for a transaction. Validate, if set, then proves it again.
	Drop, Restore, Validate string
	// Fix says how the user makes lifting it needless.
	Fix string
}

// Column is a column of a target's table.
type Column struct {
	Name string
	// Type is as a definition spells it.
	Type string
	// Holds is the type of its values. With no Kind, the database parses them from text.
	Holds change.Type
	// Min and Max bound integers, dates and times, unless both are 0. Tick is the step of times.
	Min, Max, Tick int64
	// Chars and Bytes bound the length of a value, unless they are 0.
	Chars, Bytes int
	// Padded is set if trailing spaces are lost, and Finite if there is no NaN and no infinity.
	Padded, Finite bool
	// Optional is set if an INSERT may leave it out although it is NotNull.
	NotNull, Optional bool
	// Generated is set if the database computes it, and Fixed if an UPDATE may not set it.
	Generated, Fixed bool
	// Facts are for the Database alone.
	Facts any
}

// Field ties a column of a batch to one of a table.
type Field struct {
	Column
	// Quoted is the name as SQL.
	Quoted string
	Index  int
	From   change.Type
	// Exact is set if the column has the type that we would give it.
	Exact bool
	// Read is an expression over the table t whose value Decode turns back into a cell.
	Read   string
	Decode Decoder
	// Check refuses the cells that the limits of Column do not tell of.
	Check func(cell []byte) error
	// Equals is the operator that compares keys, with a space on each side.
	Equals string

	fits func(cell []byte) error
	// absent is set if the table has yet to get the column.
	absent bool
}

// Alteration is a change of a table's columns, to be made in this order. Names are unquoted.
type Alteration struct {
	Rekey  bool
	Drop   []string
	Rename [][2]string
	// Retype may lose the columns' values.
	Retype, Add []*Field
}
