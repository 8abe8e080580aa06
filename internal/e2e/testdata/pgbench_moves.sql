-- A pgbench script that changes keys and leaves out-of-line values unchanged.
\set shelf random(1, 50)
\set account random(1, 100000)
\set action random(1, 8)
BEGIN;
\if :action <= 2
  UPDATE documents SET reads = reads + 1 WHERE shelf = :shelf;
\elif :action <= 4
  UPDATE documents SET id = nextval('keys') WHERE shelf = :shelf;
  UPDATE documents SET reads = reads + 1 WHERE shelf = :shelf;
\elif :action = 5
  DELETE FROM documents WHERE shelf = :shelf;
  INSERT INTO documents (shelf, body) VALUES (:shelf, repeat(md5(:account::text), 100));
\elif :action = 6
  UPDATE pgbench_accounts SET aid = nextval('keys')
  WHERE aid = (SELECT min(aid) FROM pgbench_accounts WHERE note IS NOT NULL AND aid >= :account);
\elif :action = 7
  DELETE FROM pgbench_accounts WHERE aid = :account;
\else
  DELETE FROM pgbench_history WHERE ctid = (SELECT ctid FROM pgbench_history LIMIT 1 FOR UPDATE SKIP LOCKED);
\endif
COMMIT;
