-- Added to pgbench's tables: out-of-line values, changing keys, and a streamed table with no key.
ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
CREATE SEQUENCE keys START 1000000;

ALTER TABLE pgbench_accounts ADD note text, ALTER note SET STORAGE EXTERNAL;
UPDATE pgbench_accounts SET note = repeat(md5(aid::text), 100) WHERE aid % 500 = 0;
CREATE INDEX ON pgbench_accounts (aid) WHERE note IS NOT NULL;

CREATE TABLE documents (id bigint PRIMARY KEY DEFAULT nextval('keys'), shelf int, reads int DEFAULT 0, body text);
ALTER TABLE documents ALTER body SET STORAGE EXTERNAL;
INSERT INTO documents (shelf, body) SELECT i, repeat(md5(i::text), 100) FROM generate_series(1, 50) i;
ANALYZE;
