package shape

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// rules reads settings that start on line 2 of a file.
func rules(t *testing.T, text string) *Rules {
	t.Helper()
	head := "{source: {url: 'a1:x'}, targets: [{url: 'b1:y'}],\n"
	p, err := spec.Parse("f", strings.NewReader(head+text+"}"), func(string, spec.Role) ([]string, error) { return nil, nil })
	if err != nil {
		t.Fatal(err)
	}
	return New(p)
}

var names = []change.Name{
	{Schema: "public", Table: "orders"}, {Schema: "public", Table: "tmp_a"}, {Schema: "public", Table: "tmp_b"},
	{Schema: "hr", Table: "orders"}, {Schema: "public.x", Table: "y"},
}

func TestSelects(t *testing.T) {
	const hideTmp = "{match: tmp_*, exclude: true}"
	for list, want := range map[string]string{
		"":                                "public.orders public.tmp_a public.tmp_b hr.orders public.x.y",
		hideTmp:                           "public.orders hr.orders public.x.y",
		"{match: public.*}":               "public.orders public.tmp_a public.tmp_b",
		"{match: orders}":                 "public.orders hr.orders",
		"{match: '*.tmp_?'}":              "public.tmp_a public.tmp_b",
		`{match: 'public\.x.y'}`:          "public.x.y",
		"{match: Orders}":                 "",
		"{match: hr.orders, mode: merge}": "hr.orders",
		"{match: public.*}, " + hideTmp + ", {match: public.tmp_b}":                       "public.orders public.tmp_b",
		"{match: public.tmp_b}, " + hideTmp:                                               "",
		hideTmp + ", {match: public.*, columns: {a: {type: string}}}":                     "public.orders",
		hideTmp + ", {match: public.tmp_a, exclude: false, columns: {a: {type: string}}}": "public.tmp_a",
	} {
		r := rules(t, "tables: ["+list+"]")
		var got []string
		for _, name := range names {
			if r.Selects(name) {
				got = append(got, name.String())
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("[%s] selects %v, want %s", list, got, want)
		}
	}
}

func orders() *change.Schema {
	return &change.Schema{Name: names[0], Key: []int{0}, Columns: []change.Column{
		{Name: "id", Type: change.Type{Kind: change.Int64}},
		{Name: "total", Type: change.Type{Kind: change.Numeric}},
		{Name: "tax", Type: change.Type{Kind: change.Numeric}},
	}}
}

func TestShape(t *testing.T) {
	s := orders()
	shaped, err := rules(t, `types: [{from: numeric, to: string}, {from: numeric, to: "decimal(38,9)"}], tables: [
		{match: '*', columns: {id: {type: "decimal(9,0)"}, tax: {type: "decimal(9,2)"}}},
		{match: public.orders, columns: {id: {type: string}}},
		{match: hr.orders, columns: {total: {type: string}}}]`).Shape(s)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, c := range shaped.Columns {
		got = append(got, c.Type.String())
	}
	if diff := cmp.Diff([]string{"string", "decimal(38,9)", "decimal(9,2)"}, got); diff != "" {
		t.Error(diff)
	}
	if !s.Equal(orders()) {
		t.Error("the shared schema was changed")
	}
	if same, _ := rules(t, "types: [{from: json, to: string}]").Shape(s); same != s {
		t.Error("a schema that no rule touches was copied")
	}
	_, err = rules(t, `tables: [{match: orders, columns: {id: {type: "decimal(9,0)"}}}]`).Shape(s)
	if change.ClassOf(err) != change.StopTable {
		t.Errorf("an integer became a decimal: %v", err)
	}
}

func TestMisses(t *testing.T) {
	r := rules(t, `tables: [{match: "*", columns: {tax: {type: string}}},
		{match: hr.order},
		{match: public.Tmp_b, exclude: true},
		{match: sales.*},
		{match: orders, columns: {totl: {type: string}}}]`)
	var got []string
	for _, miss := range r.Misses(names, []*change.Schema{orders(), {Name: names[1]}}) {
		fix, _, _ := strings.Cut(miss.Fix, ";")
		got = append(got, miss.Error()+"; "+fix)
	}
	want := []string{
		`f:3: no table matches "hr.order"; did you mean "hr.orders"?`,
		`f:4: no table matches "public.Tmp_b"; did you mean "public.tmp_b"?`,
		`f:5: no table matches "sales.*"; correct or remove the pattern`,
		`f:6: no table that matches "orders" has a column "totl"; did you mean "total"?`,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
