package sqlite

import (
	"path/filepath"
	"testing"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/targettest"
)

func targetAt(path string) targettest.Open {
	return func(t *testing.T, pipeline string) connector.Target {
		target, err := openTarget(t.Context(), connector.Config{URL: "sqlite:" + path, Pipeline: pipeline})
		if err != nil {
			t.Fatal(err)
		}
		return target
	}
}

func TestTargetContract(t *testing.T) {
	targettest.Run(t, func(t *testing.T) targettest.Open { return targetAt(filepath.Join(t.TempDir(), "copy.db")) })
}
