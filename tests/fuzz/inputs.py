"""How many examples a target gets, and the awkward input that several targets share."""

import json
import os
from contextlib import suppress

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz.caps import with_a_cpu_cap

SEED = int(os.environ.get("FUZZ_SEED", "0"))
SCALE = int(os.environ.get("FUZZ_SCALE", "1"))


def fuzzed(examples, **strategies):
    options = settings(
        max_examples=examples * SCALE,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(options(given(**strategies)(with_a_cpu_cap(test))))


def nested(levels, wrap=lambda inner: [inner], value=1):
    for _ in range(levels):
        value = wrap(value)
    return value


# Text that some layer might take for more than text.
LOOKS_SPECIAL = [
    *("", " ", "\0", "a\0b", "\n", "\t", "\x1b[2J", "\u2028", "\ufeff1", "é", "😀", "\U0010ffff"),
    *("null", "true", "NaN", "-Infinity", "1e999", "007", "1_000", "\u0661\u0662", "[]", "{}"),
    *("2030-01-01", "=1+1", "%", "_", "%s", "%(id)s", "{0}", "{{7*7}}", ":id", "'", '"', "\\"),
    *("<b>bold</b>", "a/b", "a,b", "..", "--json", "$sagas.secret", "$sagas.as", "$sagas.unset"),
]
text = st.sampled_from(LOOKS_SPECIAL) | st.text(max_size=12)
any_text = text | st.sampled_from(["\ud800", "a\udcffb", "9" * 5000, "a" + " " * 50_000 + "b"])
numbers = st.sampled_from([-1, 2**31, 2**53 + 1, 2**64, 10**400]) | st.integers() | st.floats()


def json_of(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )


any_json = json_of(st.none() | st.booleans() | numbers | any_text, any_text) | st.builds(
    nested, st.sampled_from([65, 300])
)


def _places(data, path=()):
    yield path
    if isinstance(data, dict | list):
        for name in data if isinstance(data, dict) else range(len(data)):
            yield from _places(data[name], (*path, name))


def _replaced(data, path, value):
    if not path:
        return value
    changed = data.copy()
    changed[path[0]] = _replaced(data[path[0]], path[1:], value)
    return changed


def with_a_part_replaced(data, parts=any_json):
    return st.builds(_replaced, st.just(data), st.sampled_from(list(_places(data))), parts)


def with_a_splice(good):
    """Some of the text or bytes are cut out, and others put in."""
    noise = st.binary(max_size=3) if isinstance(good, bytes) else text
    return st.builds(
        lambda at, cut, new: good[:at] + new + good[at + cut :],
        st.integers(0, len(good)),
        st.sampled_from([0, 1, 4, len(good)]),
        noise,
    )


def damaged(good):
    """JSON text with a part replaced, or no longer JSON at all."""
    with suppress(ValueError):
        return with_a_part_replaced(json.loads(good)).map(json.dumps) | with_a_splice(good)
    return with_a_splice(good)
