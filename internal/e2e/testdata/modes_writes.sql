-- A pgbench script. Item 0 changes in every transaction.
\set a random(1, 200)
\set b random(1, 200)
\set c random(1, 200)
\set d random(1, 200)
BEGIN;
UPDATE turns SET turn = turn + 1 RETURNING turn \gset
UPDATE items SET turn = :turn WHERE id IN (0, :a);
INSERT INTO items VALUES (:b, :turn, repeat(md5(random()::text), 100)) ON CONFLICT (id) DO UPDATE SET turn = :turn;
UPDATE items SET id = :c, turn = :turn WHERE id = :a AND NOT EXISTS (SELECT FROM items WHERE id = :c);
DELETE FROM items WHERE id = :d;
COMMIT;
