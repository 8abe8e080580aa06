package mysql

import (
	"os"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

func TestTargetContract(t *testing.T) {
	for _, flavor := range lab.Flavors {
		t.Run(flavor, func(t *testing.T) {
			t.Parallel()
			server := lab.SharedMySQL(t, flavor)
			targettest.Run(t, func(t *testing.T) targettest.Open {
				url := server.NewDatabase(t)
				return func(t *testing.T, pipeline string) connector.Target {
					target, err := openTarget(t.Context(), connector.Config{URL: url, Pipeline: pipeline})
					if err != nil {
						t.Fatal(err)
					}
					return target
				}
			})
		})
	}
}

func TestAddress(t *testing.T) {
	got, err := Kind.Address("mariadb://app:s3%40cret@db/shop?tls=true")
	if want := "mysql://db:3306/shop"; got != want || err != nil {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
}

func TestBadURLsShowNoPassword(t *testing.T) {
	for _, url := range []string{
		"mysql://app:marker/x@db/shop", "mysql://app:12/marker@db/shop", "mysql://app:12?marker@db/shop", "mysql://app:12#marker@db/shop",
		"mysql://app:marker%zz@db/shop", "mysql://app:marker@db", "mysql://app:marker@db/shop?timeout=x", "mysql://app:marker@db/shop?strict=1",
	} {
		if _, err := Kind.Address(url); change.ClassOf(err) != change.Usage || strings.Contains(err.Error()+change.FixOf(err), "marker") {
			t.Errorf("%s gives %v", url, err)
		}
	}
}
