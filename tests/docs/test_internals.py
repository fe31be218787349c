import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "sagas"
PAGE = (ROOT / "docs/internals.md").read_text()
FILE = r"[\w/]+\.py\b"
BY_FILE = ("runtime", "store")


def test_each_file_of_the_runtime_and_the_store_is_named_once():
    named = Counter(re.findall(FILE, PAGE))
    files = [
        path.relative_to(PACKAGE).as_posix()
        for folder in BY_FILE
        for path in (PACKAGE / folder).rglob("*.py")
        if path.name != "__init__.py"
    ]
    assert files
    assert {name: named[name] for name in files if named[name] != 1} == {}


def test_each_other_package_is_named_by_its_folder():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert set(re.findall(r"`(\w+)/`", PAGE)) == packages - set(BY_FILE)


def test_no_missing_file_is_named():
    named = re.findall(FILE, PAGE + (ROOT / "docs/storage.md").read_text())
    assert [name for name in named if not (PACKAGE / name).is_file()] == []
