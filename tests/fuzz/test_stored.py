"""What the database holds reads back equal. Damaged, it is refused and never misread in silence."""

# ruff: noqa: PT017

import json
import re
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from cryptography.fernet import Fernet
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from sagas import ConfigurationError, InvalidInput, SagaError
from sagas.core.events import Entry
from sagas.core.run import Progress
from sagas.core.state import Operation, State
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.secrets import MARKER, Keyring
from sagas.store import records
from tests.fuzz.inputs import any_json, damaged, fuzzed, text, with_a_splice

STORAGE = ValueSettings(Keyring([Fernet.generate_key()]), 20_000)
FAILED = State.FAILED


class Payment(BaseModel):
    amount: Decimal
    at: datetime
    ref: int | Decimal | str
    lines: dict[tuple[int, int], str]
    note: Any = None
    parts: list["Payment"] = []


AT = datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))
PAYMENT = Payment(amount=1, at=AT, ref=Decimal(2), lines={(1, 2): "a"})
PAYMENTS, CARDS = Codec(Payment, "the result"), Codec(SecretStr, "the card")
STORED = PAYMENTS.encode(PAYMENT.model_copy(update={"parts": [PAYMENT]}), STORAGE)
TOKEN = json.loads(CARDS.encode(SecretStr("4242"), STORAGE))[MARKER]


@fuzzed(200, stored=damaged(STORED))
def test_a_damaged_value_is_refused_or_has_its_type(stored):
    try:
        value = PAYMENTS.decode(stored, STORAGE.keyring)
    except (InvalidInput, ConfigurationError) as error:
        assert re.search("^the result (is invalid|cannot be read): |a stored secret", str(error))
    else:
        assert Payment.model_validate(dict(value), strict=True) == value


@fuzzed(100, token=with_a_splice(TOKEN) | any_json)
def test_a_damaged_secret_never_opens_as_another(token):
    try:
        card = CARDS.decode(json.dumps({MARKER: token}), STORAGE.keyring)
    except ConfigurationError as error:
        assert "no key in saga_secret_keys opens a stored secret" in str(error)
    except InvalidInput as error:
        assert "is damaged" in str(error)
    else:
        assert card == SecretStr("4242")  # base64 has several spellings


@fuzzed(60, words=st.lists(text, min_size=3, max_size=3))
def test_any_text_in_a_record_reads_back_and_keeps_to_its_line(words):
    entries = (Entry("cancelled", FAILED, detail=words[0], by=words[1]), Entry(words[2], FAILED))
    operation = Operation("charge", reason=words[0], rejection=words[1])
    for form, record, stored in [
        (records.ENTRIES, entries, records.history_line(entries)),
        (records.OPERATION, operation, records.without_result(operation)),
    ]:
        assert form.load(stored) == record
        assert (stored.splitlines(), "\t" in stored, "\0" in stored) == ([stored], False, False)


RECORDS = [
    (records.ENTRIES, (Entry("cancelled", FAILED, detail="why"),)),
    (records.OPERATION, Operation("charge", reason="why")),
    (records.PROGRESS, Progress(headers="{}")),
]


@fuzzed(80, sample=st.sampled_from(RECORDS), data=st.data())
def test_a_damaged_record_is_refused_or_is_a_whole_record(sample, data):
    form, record = sample
    try:
        found = form.load(data.draw(damaged(form.dump(record))))
    except SagaError as error:
        assert "is damaged" in str(error)
    else:
        assert type(found) is type(record)
        assert form.load(form.dump(found)) == found


def test_text_that_is_not_json_is_refused_whatever_marks_it_has():
    for mark in ("$sagas.secret", "$sagas.as", "$sagas.unset"):
        with pytest.raises(InvalidInput, match="the result"):
            PAYMENTS.decode(f'{{"{mark}": ', STORAGE.keyring)
