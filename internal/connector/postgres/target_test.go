package postgres

import (
	"fmt"
	"testing"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

func targetAt(url string) targettest.Open {
	return func(t *testing.T, pipeline string) connector.Target {
		target, err := openTarget(t.Context(), connector.Config{URL: url, Pipeline: pipeline})
		if err != nil {
			t.Fatal(err)
		}
		return target
	}
}

func TestTargetContract(t *testing.T) {
	for _, version := range lab.Versions {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			url := lab.SharedPostgres(t, version).NewDatabase(t)
			targettest.Run(t, func(t *testing.T) targettest.Open {
				lab.Exec(t, url, "DROP SCHEMA IF EXISTS main, _tailrace CASCADE")
				return targetAt(url)
			})
		})
	}
}
