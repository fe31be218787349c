import pytest
from celery import Celery

import sagas
from sagas.runtime import registry


def installed(embedded=None, **config):
    app = Celery(set_as_current=False)
    sagas.install(app, embedded=embedded)
    app.config_from_object(config)  # after install: nothing is read until it is needed
    return registry.current()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"saga_database_url": None}, "saga_database_url is not set"),
        ({"saga_database_url": "mysql://db"}, "saga_database_url must name"),
        ({"saga_database_url": "sqlite://"}, "saga_database_url must name"),
        ({"saga_database_url": "nonsense"}, "saga_database_url is not a"),
        ({"saga_leese": 3}, "unknown setting saga_leese. Did you mean 'saga_lease'"),
        ({"saga_lease": "10"}, "saga_lease must be seconds"),
        ({"saga_sweep_interval": 0}, "saga_sweep_interval must be between"),
        ({"saga_secret_keys": "one"}, "saga_secret_keys must be a list"),
        ({"saga_secret_keys": ["short"]}, "saga_secret_keys must hold Fernet keys"),
    ],
)
def test_a_wrong_setting_is_named(config, message):
    engine = installed(**{"saga_database_url": "sqlite:///unused", **config})
    with pytest.raises(sagas.ConfigurationError, match=message):
        engine.database  # noqa: B018


def test_embedded_fills_in_only_what_the_config_leaves_out(tmp_path):
    engine = installed(tmp_path / "a", broker_url="redis://localhost")
    assert (engine.app.conf.broker_url, engine.database.dialect.name) == (
        "redis://localhost",
        "sqlite",
    )
    assert (tmp_path / "a/secret.key").stat().st_mode & 0o077 == 0

    engine = installed(tmp_path / "b", saga_database_url="postgres://u:password@localhost/d")
    assert engine.app.conf.broker_url.startswith("folder://")
    assert str(engine.database) == "postgresql://u:***@localhost/d"
    assert not (tmp_path / "b/secret.key").exists()


@pytest.mark.parametrize(
    ("config", "is_near"),
    [
        ({"broker_url": "redis://:secret@far.invalid"}, False),
        ({"broker_url": "amqp://localhost;amqp://far.invalid"}, False),
        ({"broker_url": ["amqp://localhost", "amqp://192.0.2.1"]}, False),
        ({"broker_url": "sentinel://far.invalid:26379;sentinel://localhost"}, False),
        ({"broker_url": "sqs://"}, False),
        ({"broker_url": "sqs://key:secret@"}, False),
        ({"broker_write_url": "redis://far.invalid"}, False),
        ({"broker_url": "amqp://"}, True),
        ({"broker_url": "redis://127.0.0.2:1;redis://[::1]:1"}, True),
        ({"broker_url": "redis+socket:///run/redis.sock"}, True),
        ({"broker_url": "memory://"}, True),
        ({"broker_url": "redis://far.invalid", "saga_database_url": "sqlite:///named"}, True),
        ({"saga_database_url": "postgresql://u:secret@far.invalid/d"}, False),
        ({"saga_database_url": "postgresql:///d?host=localhost,far.invalid"}, False),
        ({"saga_database_url": "postgresql:///d?host=localhost:1&host=far.invalid:2"}, False),
        ({"saga_database_url": "postgresql://localhost/d?hostaddr=192.0.2.1"}, False),
        ({"saga_database_url": "postgresql:///d?service=far"}, False),
        ({"saga_database_url": "postgresql:///d?service=near"}, True),
        ({"saga_database_url": "postgresql:///d"}, True),
        ({"saga_database_url": "postgresql:///d?host=/run/postgresql"}, True),
        ({"saga_database_url": "postgresql://[::1]/d"}, True),
        ({"saga_database_url": "postgresql://far.invalid/d", "broker_url": "amqp://"}, True),
    ],
)
def test_half_an_embedded_set_up_is_refused(tmp_path, monkeypatch, config, is_near):
    """Reading the settings connects to nothing."""
    (tmp_path / "services").write_text("[far]\nhost=far.invalid\n[near]\nhost=localhost\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.delenv("PGHOST", raising=False)
    engine = installed(tmp_path / "embedded", **config)
    if is_near:
        assert engine.settings
        return
    missing = "broker_url" if "saga_database_url" in config else "saga_database_url"
    with pytest.raises(sagas.ConfigurationError, match=f"^{missing} is not set") as refusal:
        engine.settings  # noqa: B018
    assert "secret" not in str(refusal.value)
