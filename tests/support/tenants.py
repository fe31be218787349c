"""A PostgreSQL database with careless defaults and a tenant, which notes how each write commits."""

NOTING = """
    CREATE TABLE commits (name text, setting text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
        IF to_jsonb(NEW) -> 'awaited' <> to_jsonb(OLD) -> 'awaited' THEN
            RETURN NULL;  -- a waiter's mark, whose loss costs only time
        END IF;
        INSERT INTO public.commits VALUES (TG_TABLE_NAME, current_setting('synchronous_commit'));
        RETURN NULL;
    END $$;
    DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT tablename FROM pg_tables WHERE tablename ^@ 'sagas_' LOOP
            EXECUTE 'CREATE CONSTRAINT TRIGGER noted AFTER INSERT OR UPDATE OR DELETE ON ' || name
                || ' INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()';
        END LOOP;
    END $$
"""
# Its role may not touch our tables, and its deferred trigger works only on its own search path.
TENANT = """
    DO $$ BEGIN CREATE ROLE acme; EXCEPTION WHEN duplicate_object THEN NULL; END $$;
    CREATE SCHEMA acme AUTHORIZATION acme CREATE TABLE holds (ref text);
    CREATE FUNCTION acme.audit() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM FROM holds; RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER audited AFTER INSERT ON acme.holds
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION acme.audit()
"""
HOLD = "INSERT INTO holds VALUES ('held')"
AS_TENANT = [
    ["SET LOCAL search_path = acme", HOLD],
    ["SET search_path = acme", HOLD],
    ["SET ROLE acme", HOLD],  # its schema is "$user"
    ["SET SESSION AUTHORIZATION acme", HOLD],
]
WHO = "SELECT current_user || ' ' || current_setting('search_path')"
AS_BEFORE = 'sagas "$user", public'


def prepare(cluster, synchronous_commit="off"):
    """For connections that are opened from here on."""
    database = cluster.engine.database
    default = (
        f"ALTER DATABASE {database.url.database} SET synchronous_commit = {synchronous_commit}"
    )
    for statements in (NOTING, TENANT, default):
        cluster.sql(statements)
    database.close()


def commits(cluster):
    """The setting that each table's writes have committed under.

    Reserving work or a row of the outbox need not wait for the disk, as its loss costs only time.
    """
    noted = cluster.sql("SELECT name, string_agg(DISTINCT setting, ' ') FROM commits GROUP BY 1")
    queues = ("sagas_work", "sagas_outbox")
    return {name: each.removeprefix("off " * (name in queues)) for name, each in noted}


def holds(cluster):
    return cluster.sql("SELECT count(*) FROM acme.holds")[0][0]
