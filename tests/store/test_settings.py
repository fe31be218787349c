import pytest
from celery import Celery

import sagas
from sagas.runtime import installation


def installed(embedded=None, **config):
    app = Celery(set_as_current=False)
    sagas.install(app, embedded=embedded)
    app.config_from_object(config)  # after install: nothing is read until it is needed
    return installation.current()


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
    engine = installed(tmp_path / "a", broker_url="redis://example.invalid")
    assert (engine.app.conf.broker_url, engine.database.dialect.name) == (
        "redis://example.invalid",
        "sqlite",
    )
    assert (tmp_path / "a/secret.key").stat().st_mode & 0o077 == 0

    engine = installed(tmp_path / "b", saga_database_url="postgres://u:password@example.invalid/d")
    assert engine.app.conf.broker_url.startswith("folder://")
    assert str(engine.database) == "postgresql://u:***@example.invalid/d"
    assert not (tmp_path / "b/secret.key").exists()
