-- Every transaction first takes the next turn, so the ledger is in commit order.
CREATE TABLE turns (turn int);
INSERT INTO turns VALUES (0);
CREATE TABLE items (id int PRIMARY KEY, turn int, body text);
ALTER TABLE items ALTER body SET STORAGE EXTERNAL;
CREATE TABLE ledger (n serial, at int, op text, id int, turn int, body text);

CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE at int := (SELECT turn FROM turns); moved bool := OLD.id IS DISTINCT FROM NEW.id;
BEGIN
  IF moved AND TG_OP <> 'INSERT' THEN
    INSERT INTO ledger VALUES (DEFAULT, at, 'D', OLD.id, OLD.turn, md5(OLD.body));
  END IF;
  IF TG_OP <> 'DELETE' THEN
    INSERT INTO ledger VALUES (DEFAULT, at, CASE WHEN at = 0 THEN 'L' WHEN moved THEN 'I' ELSE 'U' END, NEW.id, NEW.turn, md5(NEW.body));
  END IF;
  RETURN NULL;
END $$;
CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON items FOR EACH ROW EXECUTE FUNCTION note();

-- The log leaves a body of this size out of an update that does not change it.
INSERT INTO items SELECT i, 0, repeat(md5(i::text), 100) FROM generate_series(0, 100) i;
