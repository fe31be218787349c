"""Carries the ids that an admin confirmation page counted to the requests that repair them.

They travel as one field, since Django limits the number of fields. Where that field would make the
request too large, they wait in the session and the field holds their digest.
"""

from dataclasses import asdict
from hashlib import sha256

from django.conf import settings
from django.core import signing
from django.http import HttpRequest

from sagas.console.bulk import Progress

_NAME = "sagas.selection"
MAX_FIELD_BYTES = 512 * 1024  # half of the body that nginx takes by default


def dump(request: HttpRequest, progress: Progress) -> str:
    packed = signing.dumps(asdict(progress), salt=_NAME, compress=True)
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    if len(packed) <= MAX_FIELD_BYTES and (limit is None or len(packed) <= limit / 2):
        return packed
    digest = sha256(packed.encode()).hexdigest()
    request.session[_NAME] = {digest: packed}
    return digest


def load(request: HttpRequest, token: str) -> Progress | None:
    """None if the token is damaged, or the session no longer holds its ids."""
    # Taken out, or every later request of this user would read them too.
    packed = request.session.pop(_NAME)[token] if token in request.session.get(_NAME, ()) else token
    try:
        return Progress(**signing.loads(packed, salt=_NAME))
    except signing.BadSignature:
        return None
