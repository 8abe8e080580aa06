package e2e

// history is something that happens to a table t, in a schema of its own.
type history struct {
	name string
	// setup runs before the first load, and defaults to plainTable.
	setup string
	// The copy must be exact after each step.
	steps []string
	// reloads is set if the log cannot tell the whole story.
	reloads bool
	// columns, if set, are the copy's at the end.
	columns string
}

const (
	plainTable = `CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b');`
	toastTable = `CREATE TABLE t (id int PRIMARY KEY, n int, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
		INSERT INTO t VALUES (1, 0, repeat('q', 9000)), (2, 0, repeat('r', 9000));`
	partitionedTable = `CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
		CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (10) TO (20);
		INSERT INTO t VALUES (1, 'a'), (2, 'b'), (11, 'c');`
	// alterPublication runs an ALTER PUBLICATION on the one that the pipeline made.
	alterPublication = `CREATE PROCEDURE public.alter_publication(how text) LANGUAGE plpgsql AS $$ BEGIN
		EXECUTE format('ALTER PUBLICATION %I %s', (SELECT pubname FROM pg_publication), how); END $$;`
)

var histories = []history{
	{name: "one_key_many_times", steps: []string{
		`INSERT INTO t VALUES (7, 'a'); UPDATE t SET v = 'b' WHERE id = 7; DELETE FROM t WHERE id = 7; INSERT INTO t VALUES (7, 'c');
			INSERT INTO t VALUES (40, 'brief'); DELETE FROM t WHERE id = 40; UPDATE t SET v = 'x' WHERE id = 1; UPDATE t SET v = 'y' WHERE id = 1`,
		`UPDATE t SET v = 'd' WHERE id = 7; DELETE FROM t WHERE id = 1; COMMIT; INSERT INTO t VALUES (1, 'back')`,
	}},
	{name: "key_update_and_swap", steps: []string{
		`UPDATE t SET id = -1 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = -1`,
		`UPDATE t SET id = 50 WHERE id = 1`,
	}},
	{name: "swap_in_identity_index", setup: `CREATE TABLE t (id int PRIMARY KEY, v text NOT NULL UNIQUE);
		ALTER TABLE t REPLICA IDENTITY USING INDEX t_v_key; INSERT INTO t VALUES (1, 'a'), (2, 'b')`, steps: []string{
		`UPDATE t SET v = '' WHERE id = 1; UPDATE t SET v = 'a' WHERE id = 2; UPDATE t SET v = 'b' WHERE id = 1; UPDATE t SET id = id + 10`,
	}},
	{name: "swap_of_deferrable_key", setup: `CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, v text);
		ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a'), (2, 'b')`, steps: []string{`UPDATE t SET id = 3 - id`}},
	{name: "truncate", steps: []string{`INSERT INTO t VALUES (3, 'c'); TRUNCATE t; INSERT INTO t VALUES (2, 'new')`, `TRUNCATE t`}},
	{name: "rolled_back_savepoint", steps: []string{
		`BEGIN; INSERT INTO t VALUES (3, 'kept'); SAVEPOINT s; INSERT INTO t SELECT i, 'undone' FROM generate_series(10, 5000) i;
			DELETE FROM t WHERE id = 1; ROLLBACK TO s; INSERT INTO t VALUES (4, 'kept'); COMMIT;
			BEGIN; INSERT INTO t SELECT i, 'undone' FROM generate_series(10, 5000) i; ROLLBACK`,
	}},
	{name: "duplicates_with_no_key", setup: `CREATE TABLE t (a int, b text); ALTER TABLE t REPLICA IDENTITY FULL;
		INSERT INTO t VALUES (1, NULL), (1, NULL), (1, NULL)`, steps: []string{
		`DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t)`,
		`INSERT INTO t VALUES (1, NULL); UPDATE t SET b = '' WHERE ctid = (SELECT min(ctid) FROM t)`,
	}},

	{name: "unchanged_large_value", setup: toastTable, steps: []string{
		`UPDATE t SET n = 1; INSERT INTO t VALUES (3, 0, repeat('s', 9000)); COMMIT; UPDATE t SET n = 1 WHERE id = 3`,
		`UPDATE t SET body = NULL WHERE id = 1; UPDATE t SET n = 2`,
	}},
	{name: "large_value_with_full_identity", setup: toastTable, steps: []string{`ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET n = 1`}},
	{name: "large_value_follows_its_key", setup: toastTable, steps: []string{
		`UPDATE t SET id = -1 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = -1; UPDATE t SET n = id`,
	}},
	{name: "key_out_of_line", setup: `CREATE TABLE t (id text PRIMARY KEY, n int); ALTER TABLE t ALTER id SET STORAGE EXTERNAL;
		INSERT INTO t VALUES (repeat('k', 2400), 0), (repeat('k', 2401), 1)`, steps: []string{
		`UPDATE t SET n = 2 WHERE n = 0; DELETE FROM t WHERE n = 1`,
	}},
	{name: "value_of_20_megabytes", setup: toastTable, steps: []string{
		`UPDATE t SET body = repeat('0123456789', 2000000) WHERE id = 1`, `UPDATE t SET n = 1`, `DELETE FROM t WHERE id = 1`,
	}},

	{name: "new_column", columns: "id v at", steps: []string{
		`INSERT INTO t VALUES (3, 'c'); ALTER TABLE t ADD at timestamp; INSERT INTO t VALUES (4, 'd', '2024-01-01 09:00:00.0007')`,
	}},
	{name: "new_column_and_no_write", columns: "id v w", steps: []string{`ALTER TABLE t ADD w int`}},
	{name: "new_columns_with_defaults", reloads: true, steps: []string{
		`ALTER TABLE t ADD tier int DEFAULT 4; INSERT INTO t VALUES (3, 'c', NULL)`,
		`ALTER TABLE t ADD token uuid DEFAULT gen_random_uuid()`,
	}},
	{name: "column_renamed_then_replaced", reloads: true, columns: "id w", steps: []string{
		`ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (3, 'c')`,
		`ALTER TABLE t DROP w; ALTER TABLE t ADD w text; INSERT INTO t VALUES (4, 'd')`,
	}},
	{name: "rewrite_with_no_event", reloads: true, steps: []string{`ALTER TABLE t ALTER v TYPE text USING upper(v)`}},
	{name: "vacuum_full", steps: []string{`CLUSTER t USING t_pkey; COMMIT; UPDATE t SET v = 'x' WHERE id = 1`}},
	{name: "dropped_and_created", reloads: true, steps: []string{
		`DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (5, 'new')`, `INSERT INTO t VALUES (6, 'later')`,
	}},
	{name: "swapped_by_renaming", reloads: true, setup: plainTable + `CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (9, 'u')`, steps: []string{
		`ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u; INSERT INTO t VALUES (10, 't')`, `DELETE FROM t WHERE id = 9`,
	}},
	{name: "out_of_the_publication", reloads: true, steps: []string{
		`CALL public.alter_publication('DROP TABLE t'); INSERT INTO t VALUES (3, 'unseen'); CALL public.alter_publication('ADD TABLE t')`,
		`CALL public.alter_publication('DROP TABLE t'); COMMIT; DELETE FROM t WHERE id = 1`,
	}},
	{name: "created_later", setup: `SELECT`, steps: []string{plainTable, `DELETE FROM t WHERE id = 1`}},

	{name: "partition_added", setup: partitionedTable, steps: []string{
		`CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 'd')`, `UPDATE t SET id = 22 WHERE id = 1`,
	}},
	{name: "partition_attached_and_detached", setup: partitionedTable, reloads: true, steps: []string{
		`CREATE TABLE t3 (LIKE t); INSERT INTO t3 VALUES (21, 'd'); ALTER TABLE t ATTACH PARTITION t3 FOR VALUES FROM (20) TO (30)`,
		`ALTER TABLE t DETACH PARTITION t1`,
	}},
	{name: "partition_truncated", setup: partitionedTable, reloads: true, steps: []string{`TRUNCATE t1`}},
}
