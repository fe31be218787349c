"""Encrypts the secrets inside stored JSON, and keeps them out of stored text."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, quote_plus

from pydantic_core import from_json, to_json

from sagas.core.errors import ConfigurationError, InvalidInput
from sagas.definition.marks import ascii_json, unmarked

# Imported only where there are keys, since it takes 6 MB of each process.
if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

MARKER = "$sagas.secret"
MASK = "**********"


class Keyring:
    """Encrypts with the first key and decrypts with any."""

    def __init__(self, keys: Sequence[str | bytes], setting: str = "saga_secret_keys") -> None:
        self._setting = setting
        try:
            self._fernet = _fernet_of(keys) if keys else None
        except (ValueError, TypeError):
            raise ConfigurationError(
                f"{setting} must hold Fernet keys, as Fernet.generate_key() makes them"
            ) from None

    @property
    def is_empty(self) -> bool:
        return self._fernet is None

    def seal(self, data: Any) -> Any:
        return _map_secrets(data, lambda plain: {MARKER: self._encrypt(plain)})

    def unseal(self, data: Any, seen: list[Any] | None = None) -> Any:
        """Adds each secret that it opens to `seen`."""

        def reveal(token: str) -> dict[str, Any]:
            plain = self._decrypt(token)
            if seen is not None:
                seen.append(plain)
            return {MARKER: plain}

        return _map_secrets(data, reveal)

    def rotated(self, stored: str) -> str:
        """Under the newest key."""
        return self.resealed(stored, self)

    def resealed(self, stored: str, recipient: "Keyring") -> str:
        return ascii_json(self.pass_on(from_json(stored), recipient))

    def pass_on(self, data: Any, recipient: "Keyring") -> Any:
        return recipient.seal(self.unseal(data))

    def _encrypt(self, plain: Any) -> str:
        return self._keys().encrypt(to_json(plain)).decode()

    def _decrypt(self, token: str) -> Any:
        from cryptography.fernet import InvalidToken

        try:
            return from_json(self._keys().decrypt(token))
        except InvalidToken:
            raise ConfigurationError(
                f"no key in {self._setting} opens a stored secret; put the older key back, "
                "after the newer ones"
            ) from None
        except (TypeError, ValueError):
            raise InvalidInput("a stored secret is damaged") from None

    def _keys(self) -> "MultiFernet":
        if self._fernet is None:
            raise ConfigurationError(
                f"a value holds a secret, so {self._setting} must be set: a list of Fernet keys"
            )
        return self._fernet


def _fernet_of(keys: Sequence[str | bytes]) -> "MultiFernet":
    from cryptography.fernet import Fernet, MultiFernet

    return MultiFernet([Fernet(key) for key in keys])


def masked(stored: str) -> Any:
    return unmarked(_map_secrets(from_json(stored), lambda _: MASK))


def scrubbed(text: str, secrets: Iterable[Any]) -> str:
    spellings = {each for secret in _texts(unmarked(list(secrets))) for each in _spellings(secret)}
    for spelling in sorted(spellings - {""}, key=lambda each: (-len(each), each)):
        text = text.replace(spelling, MASK)
    return text


def _spellings(secret: str) -> set[str]:
    """As it shows in a `repr`, in JSON or in a URL."""
    found, encoded = {secret}, [secret.encode(errors="replace")]
    with suppress(ValueError):  # secret bytes are stored as base64
        encoded.append(b64decode(secret, "-_", validate=True))
    for each in encoded:
        found |= {repr(each)[2:-1], quote(each), quote(each, safe=""), quote_plus(each)}
        with suppress(UnicodeDecodeError):
            found.add(each.decode())
    for _ in range(2):  # also the repr of a JSON body
        found |= {escaped for each in found for escaped in _escaped(each)}
    return found


def _escaped(text: str) -> Iterator[str]:
    for escape in (repr, ascii):
        # Which quote is escaped depends on the text around the secret.
        yield from (escape(text)[1:-1], escape(text + '"')[1:-2])
    yield from (json.dumps(text, ensure_ascii=only)[1:-1] for only in (True, False))


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _texts(each)
    elif data not in ("", None) and not isinstance(data, bool):
        yield str(data)


def _map_secrets(data: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(data, list):
        return [_map_secrets(each, change) for each in data]
    if not isinstance(data, dict):
        return data
    if len(data) == 1 and MARKER in data:
        return change(data[MARKER])
    return {key: _map_secrets(value, change) for key, value in data.items()}
