"""The package as users get it: built, and installed outside the checkout."""

import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.docs.reader import follow
from tests.support.cluster import ROOT

pytestmark = [pytest.mark.package, pytest.mark.timeout(600)]


def run(*command, cwd):
    return subprocess.check_output([str(part) for part in command], cwd=cwd, text=True)


@pytest.fixture
def clone(tmp_path):
    """A repository of the files as they stand, committed or not."""
    folder = tmp_path / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init", "-q"), ("add", "-A"), (*author, "commit", "-qm", "test")):
        run("git", *words, cwd=folder)
    return folder


def wheel_of(clone):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", "dist", ".", cwd=clone)
    [wheel] = clone.glob("dist/*.whl")
    names = set(ZipFile(wheel).namelist())
    sources = set(run("git", "ls-files", "sagas", cwd=clone).splitlines())
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert {"sagas/py.typed", "sagas/store/migrations/versions/v0001_runs.py"} <= names
    return wheel


def test_the_quickstart_runs_on_a_base_install_from_git_and_from_a_wheel(clone, tmp_path):
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    install = (*pip, "install", "-q", "--no-compile", "-c", clone / "constraints.txt")
    sources = {
        "git": [f"git+{clone.as_uri()}"],
        "wheel": ["--force-reinstall", "--no-deps", wheel_of(clone)],
    }
    for name, source in sources.items():
        (home := tmp_path / name).mkdir()
        run(*install, *source, cwd=home)
        assert follow(ROOT / "README.md", home, programs) == 3
    assert not {"django", "flask", "redis"} & set(run(*pip, "list", cwd=tmp_path).lower().split())


def test_the_library_imports_no_web_framework():
    # Celery itself imports django.utils where it is installed.
    code = "import sagas.console.cli, sys; print({'django.db', 'flask'} & sys.modules.keys())"
    assert run(sys.executable, "-c", code, cwd=ROOT) == "set()\n"


def test_the_floors_that_are_tested_are_those_that_are_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints-floors.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if "==" in line)
    pinned = {canonicalize_name(name): Version(version) for name, version in pins}
    listed = chain(project["dependencies"], *project["optional-dependencies"].values())
    floors = {
        canonicalize_name(each.name): Version(bound.version)
        for each in map(Requirement, listed)
        for bound in each.specifier
        if bound.operator == ">="
    }
    assert floors == {name: pinned.get(name) for name in floors}
