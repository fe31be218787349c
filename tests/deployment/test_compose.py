"""No container runs here. Compose reads the file, and each service's command runs on this host."""

import json
import re
import shutil
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from tests.support.cluster import ROOT, clean_environment
from tests.support.processes import Process, free_port
from tests.support.servers import binary
from tests.support.waiting import until
from tests.support.web import checkout, fetch, outcome


@pytest.fixture
def compose(tmp_path):
    plugin = subprocess.run("docker compose version", shell=True, capture_output=True)
    program = [binary("docker-compose", "Docker Compose")] if plugin.returncode else []
    for name in ("docker-compose.yml", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    command = [*(program or ["docker", "compose"]), "config", "--format", "json"]
    options = {"cwd": tmp_path, "env": clean_environment(), "capture_output": True, "text": True}
    return lambda: subprocess.run(command, **options)


@pytest.fixture
def services(compose, tmp_path):
    assert "run make .env" in compose().stderr
    subprocess.run(["make", ".env"], cwd=tmp_path, check=True)
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    return json.loads(compose().stdout.replace("$$", "$"))["services"]


def test_every_service_is_watched_and_nothing_is_open_to_the_network(services):
    for name, service in services.items():
        assert name == "migrate" or service["healthcheck"]["test"]
        assert service["restart"] == ("no" if name == "migrate" else "unless-stopped")
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        assert "container_name" not in service  # which would keep it from being scaled
    assert re.findall(r"^USER (.*)", (ROOT / "Dockerfile").read_text(), re.M) == ["shop"]


def test_an_older_env_file_gains_the_missing_secrets_and_keeps_its_own(compose, tmp_path):
    (tmp_path / ".env").write_text("SAGA_SECRET_KEYS=kept")
    subprocess.run(["make", ".env"], cwd=tmp_path, check=True)
    environment = json.loads(compose().stdout)["services"]["dashboard"]["environment"]
    assert environment["SAGA_SECRET_KEYS"] == "kept"


def test_the_services_own_commands_take_an_order(services, cluster):
    # Only what the Dockerfile leaves in the image's working folder.
    image = cluster.folder / "image"
    image.mkdir()
    after_install = (ROOT / "Dockerfile").read_text().partition("rm -r sagas")[2]
    for name in re.findall(r"^COPY (\S+)", after_install, re.M):
        (image / name).symlink_to(ROOT / name)
    web, flower, dashboard = free_port(), free_port(), free_port()
    local = {
        r"postgresql://.*": cluster.config["saga_database_url"],
        r"redis://.*": cluster.config["broker_url"],
        r"0\.0\.0\.0": "127.0.0.1",
        r"\b8000\b": str(web),
        r"\b5555\b": str(flower),
        r"\b8555\b": str(dashboard),
        r"(?<!\S)/data": str(cluster.folder),
    }

    def here(text):
        for pattern, value in local.items():
            text = re.sub(pattern, value, text)
        return text

    def launch(name, command):
        env = clean_environment() | {"no_proxy": "127.0.0.1"}
        env |= {key: here(value) for key, value in services[name]["environment"].items()}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        process = Process(map(here, command), cluster.folder / f"{name}.log", cwd=image, env=env)
        cluster.processes.append(process)
        return process

    def healthy(name):
        kind, command = services[name]["healthcheck"]["test"]
        assert kind == "CMD-SHELL"
        return launch(name, ["sh", "-c", command]).popen.wait() == 0

    assert launch("migrate", services["migrate"]["command"]).popen.wait(90) == 0
    ours = [name for name in services if "build" in services[name] and name != "migrate"]
    assert not healthy("web")
    assert not healthy("beat")
    assert not healthy("dashboard")
    running = {name: launch(name, services[name]["command"]) for name in ours}
    until(lambda: fetch(web, "/health")[0] == 200, timeout=120)
    assert outcome(web, checkout(web, "o-1")) == "completed"
    for name in ours:
        until(lambda: healthy(name))  # noqa: B023
    login = b64encode(services["flower"]["environment"]["FLOWER_BASIC_AUTH"].encode()).decode()
    assert fetch(flower, "/api/tasks")[0] == 401
    assert fetch(flower, "/api/tasks", Authorization=f"Basic {login}")[0] == 200
    token = services["dashboard"]["environment"]["SAGA_DASHBOARD_TOKEN"]
    assert fetch(dashboard, "/api/runs/o-1")[0] == 401
    shown = fetch(dashboard, "/api/runs/o-1", Authorization=f"Bearer {token}")[1]
    assert (shown["state"], token in running["dashboard"].output) == ("completed", False)
    assert running["payments"].stop() == running["dashboard"].stop() == 0
