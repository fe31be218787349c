import ast
import itertools
import re

import pytest

import sagas.testing
from sagas.console.cli import main
from tests.docs.reader import follow
from tests.simulation.world import World
from tests.support.cluster import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run_as_printed(page, tmp_path, request):
    variables = {}
    if 'os.environ["DATABASE_URL"]' in page.read_text():
        variables["DATABASE_URL"] = request.getfixturevalue("postgres").create_database()
    assert follow(page, tmp_path, **variables) > 0


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                # As GitHub makes them: without punctuation.
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page, anchor)


def test_the_front_page_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/index.md").read_text()))
    assert {page.name for page in ROOT.glob("docs/*.md")} - linked == {"index.md"}


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M))
    public = {f"{each.__name__}.{name}" for each in (sagas, sagas.testing) for name in each.__all__}
    assert public - listed == set()


def test_every_name_on_the_api_page_has_a_docstring():
    # Griffe is what the site is built with. Unlike `__doc__`, it sees the docstrings of fields.
    griffe = pytest.importorskip("griffe", reason="it comes with the dev extra")
    package = griffe.load("sagas", search_paths=[ROOT])
    page = (ROOT / "docs/api.md").read_text()
    shown = {}
    for path, members in re.findall(
        r"^::: sagas\.(\S+)(?:\s+options:\s+members: (.*))?", page, re.M
    ):
        shown[path] = found = package[path]
        if found.is_class and members != "false":
            public = [name for name in found.all_members if not name.startswith("_")]
            for name in re.findall(r"\w+", members) or public:
                shown[f"{path}.{name}"] = found.all_members[name]
    assert {"Status.parked", "Context.attempt"} <= shown.keys()
    assert [path for path, found in shown.items() if not found.docstring] == []


def test_the_command_line_page_has_every_command():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/cli.md").read_text()))
    assert main.commands.keys() - listed == set()


def test_troubleshooting_quotes_messages_that_the_product_has():
    texts = "\n".join(
        node.value
        for path in ROOT.glob("sagas/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    parts = [part.strip() for message in messages for part in message.split("...")]
    assert parts
    assert [part for part in parts if part not in texts] == []


def test_the_state_diagram_has_every_transition_that_happens():
    drawn = set(re.findall(r"(\w+) --> (\w+)", (ROOT / "docs/outcomes.md").read_text()))
    seen = set()
    for seed in range(1000):
        world = World(seed)
        world.play()
        for run in world.runs:
            states = [entry.state for run_id, entry in world.history if run_id == run]
            seen |= {pair for pair in itertools.pairwise(states) if pair[0] != pair[1]}
    assert len(seen) > 8
    assert seen <= drawn
