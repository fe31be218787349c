"""Durations, times, page numbers and settings mean what was given, or are refused by name."""

# ruff: noqa: PT017

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from math import isclose

import pytest
from celery import Celery
from hypothesis import strategies as st

from sagas import ConfigurationError, DefinitionError, InvalidInput, Retry, TryAgain
from sagas.console import paging, parsing
from sagas.definition.durations import LONGEST, seconds
from sagas.definition.exceptions import MAX_RETRY_AFTER, retry_after_of
from sagas.runtime.framework import Framework
from sagas.runtime.settings import DEFAULTS, read_settings
from tests.fuzz.inputs import any_json, any_text, fuzzed, numbers, with_a_splice

HTTP_DATE = "Wed, 21 Oct 2065 07:28:00 GMT"
UNITS = {"s": 1, " sec": 1, "m": 60, " MIN": 60, "h": 3600, " hours": 3600, "d": 86400}


@fuzzed(100, given=numbers | st.timedeltas() | any_json | st.just(10**5000))
def test_a_duration_is_its_seconds_or_is_refused(given):
    value = given.total_seconds() if isinstance(given, timedelta) else given
    if type(value) in (int, float) and 0 <= value <= LONGEST:
        assert seconds("timeout", given) == value
    else:
        with pytest.raises(DefinitionError, match=r"^timeout must be .*seconds"):
            seconds("timeout", given)


def test_a_number_too_large_for_a_float_is_refused_as_any_other():
    for make in (TryAgain, lambda n: Retry(delay=n)):
        with pytest.raises(DefinitionError, match=r"(after=\)|delay) must be between"):
            make(10**5000)


@fuzzed(
    60,
    amounts=st.lists(
        st.tuples(st.integers(0, 10**6), st.sampled_from(list(UNITS))), min_size=1, max_size=4
    ),
    between=st.sampled_from(["", " ", ", ", " and "]),
)
def test_a_typed_duration_is_the_sum_of_its_parts(amounts, between):
    typed = between.join(f"{count / 4}{unit}" for count, unit in amounts)
    assert isclose(parsing.duration(typed), sum(n / 4 * UNITS[unit] for n, unit in amounts))


@fuzzed(100, typed=any_text | with_a_splice("1h 30m") | with_a_splice("2030-12-31T23:59:00+01:00"))
def test_other_text_is_refused_or_is_a_duration_or_a_time(typed):
    for parse, what, fits in [
        (parsing.duration, "a duration", lambda found: 0 <= found < 1e16),
        (parsing.moment, "a time", lambda found: found.timestamp() < 1e12),
    ]:
        try:
            found = parse(typed)
        except InvalidInput as error:
            assert str(error).startswith(f"{typed[:40]!r} is not {what}, such as")
        else:
            assert fits(found)
            assert any(each in "0123456789" for each in typed)


@fuzzed(
    60,
    after=any_text | with_a_splice("120") | with_a_splice(HTTP_DATE),
    now=with_a_splice(HTTP_DATE),
)
def test_a_providers_retry_after_is_a_bounded_wait_or_is_ignored(after, now):
    error = OSError()
    error.headers = {"Retry-After": after, "Date": now}
    wait = retry_after_of(error)
    if after.isascii() and after.isdigit():
        assert wait == min(Decimal(after), MAX_RETRY_AFTER)
    else:
        assert wait is None or 0 <= wait <= MAX_RETRY_AFTER


@fuzzed(40, moment=st.datetimes(), between=st.sampled_from("T "), zone=st.sampled_from(["", "Z"]))
def test_a_typed_time_is_in_utc(moment, between, zone):
    found = parsing.moment(moment.isoformat(between) + zone)
    assert found == datetime.combine(moment.date(), moment.time(), UTC)


@fuzzed(60, typed=any_text | st.integers(-1, 9).map(str), total=st.integers(0, 30))
def test_a_page_number_gives_that_page_or_is_refused(typed, total):
    if typed.isascii() and typed.isdigit() and len(typed) < 10 and typed[0] != "0":
        page = paging.asked_for({"items_page": typed}).items_page
        first = min(int(typed) - 1, max(total - 1, 0) // 4) * 4
        assert paging.page_of(range(total), page, 4)[0] == list(range(total)[first : first + 4])
    else:
        with pytest.raises(InvalidInput, match="items_page must be a whole number"):
            paging.asked_for({"items_page": typed})


@fuzzed(100, name=st.sampled_from(list(DEFAULTS)), value=any_json)
def test_a_setting_is_taken_or_is_refused_by_its_name(name, value):
    app = Celery(set_as_current=False, fixups=[])
    app.conf.update({"saga_database_url": "sqlite://", name: value})
    try:
        found = read_settings(app, None, Framework())  # which connects to nothing
    except ConfigurationError as error:
        assert name in str(error)
    else:
        assert isinstance(found.fallback_url, str)
        assert min(found.lease, found.sweep_interval, found.storage.max_bytes) > 0
        assert {type(found.token), type(found.read_token)} <= {str, type(None)}
