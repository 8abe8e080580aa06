package kafka

import (
	"encoding/binary"
	"encoding/json"
	"math/big"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/hamba/avro/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/targettest"
)

// fakeRegistry answers as Confluent's API reference says, with hamba/avro as the judge of schemas.
type fakeRegistry struct {
	*httptest.Server
	mu       sync.Mutex
	schemas  []avro.Schema // by id, less one
	texts    []string
	subjects map[string][]int
	// strict enforces FULL_TRANSITIVE compatibility, and outage fails that many requests.
	strict   bool
	password string
	outage   int
}

func newFakeRegistry(t *testing.T) *fakeRegistry {
	f := &fakeRegistry{subjects: map[string][]int{}}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /subjects", func(w http.ResponseWriter, _ *http.Request) { answer(w, http.StatusOK, []string{}) })
	mux.HandleFunc("POST /subjects/{subject}/versions", f.register)
	f.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if _, password, _ := r.BasicAuth(); password != f.password {
			refuse(w, 40101, "Unauthorized")
		} else if f.outage--; f.outage >= 0 {
			refuse(w, 50001, "Error in the backend data store")
		} else {
			mux.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(f.Close)
	return f
}

func answer(w http.ResponseWriter, status int, body any) {
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

func refuse(w http.ResponseWriter, code int, message string) {
	answer(w, code/100, map[string]any{"error_code": code, "message": message})
}

func (f *fakeRegistry) register(w http.ResponseWriter, r *http.Request) {
	var body struct{ Schema string }
	_ = json.NewDecoder(r.Body).Decode(&body)
	schema, err := avro.ParseWithCache(body.Schema, "", &avro.SchemaCache{})
	if err != nil || r.Header.Get("Content-Type") != "application/vnd.schemaregistry.v1+json" {
		refuse(w, 42201, "Invalid schema")
		return
	}
	subject, id := r.PathValue("subject"), slices.Index(f.texts, body.Schema)+1
	if !slices.Contains(f.subjects[subject], id) {
		for _, earlier := range f.subjects[subject] {
			judge, old := avro.NewSchemaCompatibility(), f.schemas[earlier-1]
			if f.strict && (judge.Compatible(schema, old) != nil || judge.Compatible(old, schema) != nil) {
				refuse(w, 40900, "Schema being registered is incompatible with an earlier schema")
				return
			}
		}
		if id == 0 {
			f.texts, f.schemas, id = append(f.texts, body.Schema), append(f.schemas, schema), len(f.texts)+1
		}
		f.subjects[subject] = append(f.subjects[subject], id)
	}
	answer(w, http.StatusOK, map[string]int{"id": id})
}

func (f *fakeRegistry) settings() options {
	return options{"format": "avro", "schema.registry.url": f.URL}
}

// decode reads a key or a value in Confluent's wire format, and requires that it has no bytes to spare.
func (f *fakeRegistry) decode(t *testing.T, data []byte) map[string]any {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	var value map[string]any
	r := avro.NewReader(nil, 0).Reset(data[5:])
	if r.ReadVal(f.schemas[binary.BigEndian.Uint32(data[1:])-1], &value); r.Error != nil || data[0] != 0 {
		t.Fatalf("%q: %v", data, r.Error)
	}
	if r.Read(make([]byte, 1)); r.Error == nil {
		t.Fatalf("%q has bytes after its value", data)
	}
	return value
}

// member returns the one value of a union of records.
func member(union any) map[string]any {
	for _, value := range union.(map[string]any) {
		return value.(map[string]any)
	}
	return nil
}

func TestAvroIsReadByAnotherLibrary(t *testing.T) {
	registry := newFakeRegistry(t)
	b := newBroker(t, registry.settings())
	s := table("9 lives", 1, targettest.EveryType()...)
	s.Columns[1].Name, s.Columns[2].Name, s.Columns[3].Name = "Net €", "a_u0020b", "a b"
	loaded := targettest.RandomRows(rand.New(rand.NewPCG(5, 6)), s, 0, 200)
	b.drive().Load(s, loaded)

	records := b.consume("test.main.9--20lives")
	equal(t, loaded.Len(), len(records))
	for row, r := range records {
		equal[any](t, int64(row), registry.decode(t, r.Key)["c0"])
		value := registry.decode(t, r.Value)
		equal(t, []any{"r", nil, "9 lives"}, []any{value["op"], value["before"], value["source"].(map[string]any)["table"]})
		after := member(value["after"])
		for c, name := range map[int]string{1: "Net_u0020_u20ac", 2: "a_u005fu0020b", 3: "a_u0020b", 4: "c4", 6: "c6", 7: "c7", 8: "c8", 10: "c10", 14: "c14", 15: "c15", 18: "c18"} {
			var want any
			cell, kind := loaded.Columns[c].Cell(row), s.Columns[c].Type
			switch kind.Kind {
			case change.Bool:
				want = cell[0] == 1
			case change.Int16, change.Int32, change.Date:
				want = int(change.Int(cell))
			case change.Int64, change.Timestamp:
				want = change.Int(cell)
			case change.Float64:
				want = change.Float(cell)
			case change.Bytes:
				want = append([]byte{}, cell...)
			default:
				want = kind.Format(cell)
			}
			got, found := after[name]
			if number, ok := got.(*big.Rat); ok {
				got = number.FloatString(kind.Scale)
			}
			if loaded.Columns[c].States[row] == change.Null {
				want = nil
			}
			equal(t, []any{name, true, want}, []any{name, found, got})
		}
	}
}

func TestAvroSchemasEvolve(t *testing.T) {
	registry := newFakeRegistry(t)
	registry.strict = true
	b := newBroker(t, registry.settings())
	d, wider := b.drive(), table("pets", 1, integer, words, words)
	d.Apply(rows(pets, 1, "Rex"))
	d.Apply(add(rows(wider, 2, "Tom", "cat"), change.Delete, 1))
	d.Check(wider)
	records := b.consume(petsTopic)
	equal(t, map[string]any{"c0": int64(2), "c1": "Tom", "c2": "cat"}, member(registry.decode(t, records[1].Value)["after"]))
	equal(t, [][]byte{records[0].Key, nil}, [][]byte{records[3].Key, records[3].Value})
	equal(t, map[string][]int{petsTopic + "-key": {1}, petsTopic + "-value": {2, 3}}, registry.subjects)

	retyped := table("pets", 1, integer, integer)
	staged, txn := d.Stage(rows(retyped, 1, 1)), d.Begin()
	defer txn.Rollback()
	expectFault(t, txn.Replace(t.Context(), retyped, staged), change.StopTable, petsTopic+"-value", "incompatible", "compatibility level")
}

func TestAvroInASharedTopic(t *testing.T) {
	registry := newFakeRegistry(t)
	registry.strict = true
	d, toys := newBroker(t, registry.settings()).drive(options{"topic": "all"}), table("toys", 1, words)
	d.Apply(rows(pets, 1, "Rex"))
	d.Apply(rows(toys, "ball"))
	d.Check(pets)
	d.Check(toys)
	equal(t, []int{4}, registry.subjects["all-test.main.toys.Envelope"])
}

func TestRegistryFaults(t *testing.T) {
	registry := newFakeRegistry(t)
	registry.password, registry.outage = "zebra", 1
	b := newBroker(t, registry.settings())
	d := b.drive(options{"schema.registry.username": "app", "schema.registry.password": "okapi"})
	err := attempt(d, rows(pets, 1, "Rex"))
	expectFault(t, err, change.StopJob, "401", "schema.registry.password")
	findings, _ := d.Target.Check(t.Context(), nil)
	if len(findings) != 1 || strings.Contains(err.Error()+findings[0].Text, "okapi") {
		t.Fatalf("got %v and %v", err, findings)
	}
	d.Use(b.open(options{"schema.registry.username": "app", "schema.registry.password": "zebra"}))
	expectFault(t, attempt(d, rows(pets, 1, "Rex")), change.Passing, "500")
	d.Apply(rows(pets, 1, "Rex"))
	d.Check(pets)
}
