package lab

import (
	"database/sql"
	"strings"
	"testing"

	_ "modernc.org/sqlite" // It registers the driver.
)

// QuerySQL runs one or more statements in the database that a postgres:, mysql: or
// sqlite: URL names, and returns the rows of the last as Query does.
func QuerySQL(t testing.TB, url, statements string) []string {
	t.Helper()
	switch scheme, path, _ := strings.Cut(url, ":"); scheme {
	case "mysql":
		return QueryMySQL(t, url, statements)
	case "sqlite":
		db, err := sql.Open("sqlite", path+"?_pragma=busy_timeout(60000)")
		must(t, err)
		return queryDatabase(t, db, statements)
	}
	return Query(t, url, statements)
}
