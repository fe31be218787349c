"""Reads a page's forms as a browser would send them."""

import re
from html import unescape

_HIDDEN = re.compile(r'<input type="hidden" name="(\w+)" value="([^"]*)"')


def form_in(html, **having):
    """The hidden fields of the one form that has these."""
    forms = (
        {name: unescape(value) for name, value in _HIDDEN.findall(form)}
        for form in html.split("<form")[1:]
    )
    [found] = (fields for fields in forms if having.items() <= fields.items())
    return found
