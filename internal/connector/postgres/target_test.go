package postgres

import (
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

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

// The driver reads back what we would send it.
func FuzzNumeric(f *testing.F) {
	for _, text := range []string{"0", "-12.50", "10000", "0.00001", "123456789.123456789", "NaN", "-Infinity", "1e5", ""} {
		f.Add(text)
	}
	plain := regexp.MustCompile(`^(0|-?[1-9]\d{0,99})(\.\d{1,99})?$`)
	f.Fuzz(func(t *testing.T, text string) {
		sent := appendNumeric(nil, []byte(text))
		if !plain.MatchString(text) && specialNumerics[text] == 0 {
			return
		}
		var n pgtype.Numeric
		if err := pgtype.NewMap().Scan(pgtype.NumericOID, pgtype.BinaryFormatCode, sent, &n); err != nil {
			t.Fatal(err)
		}
		got, _ := n.Value()
		a, finite := new(big.Rat).SetString(text)
		if b, _ := new(big.Rat).SetString(got.(string)); finite && a.Cmp(b) != 0 || !finite && got != text {
			t.Fatalf("%s is sent as %s", text, got)
		}
	})
}

func TestCompositeFollowsItsSource(t *testing.T) {
	url := lab.SharedPostgres(t, lab.Versions[0]).NewDatabase(t)
	conn, err := pgx.Connect(t.Context(), url)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close(t.Context())
	for _, parts := range [][]string{
		{"a integer", `"b c" text`}, {"a integer", `"b c" text`, "d date"}, {"x integer", `"b c" text`, "d date"}, {"x integer", "d date"}, {"d date", "x bigint"},
	} {
		if err := (&userType{Form: "c", Schema: "s", Name: "pair", Parts: parts}).make(t.Context(), conn); err != nil {
			t.Fatal(err)
		}
		got := lab.Query(t, url, "CREATE TABLE IF NOT EXISTS uses (p s.pair); SELECT unnest("+attributeList+") FROM pg_type t WHERE typname = 'pair'")
		if !slices.Equal(got, parts) {
			t.Fatalf("got %q, want %q", got, parts)
		}
	}
}
