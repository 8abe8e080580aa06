// Command tailrace keeps exact copies of databases in lakes.
package main

import (
	"os"

	"github.com/tailrace/tailrace/internal/cli"
	"github.com/tailrace/tailrace/internal/connector/deltalake"
	"github.com/tailrace/tailrace/internal/connector/kafka"
	"github.com/tailrace/tailrace/internal/connector/mysql"
	"github.com/tailrace/tailrace/internal/connector/postgres"
	"github.com/tailrace/tailrace/internal/connector/sqlite"
)

func main() {
	os.Exit(cli.Main(postgres.Kind, sqlite.Kind, mysql.Kind, deltalake.Kind, kafka.Kind))
}
