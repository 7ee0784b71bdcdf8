"""Reads the one field of a multipart form that the gateway needs."""

import re

_MODEL = re.compile(
    rb'\r\n(?i:content-disposition: *form-data; *name)="?model"?\r\n'
    rb"(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r]{0,512})\r\n--"
)


def model_of(form: bytes) -> str:
    """The form's model, or "" if none is found.

    This only steers the request. The engine parses the form itself, and refuses a bad one.
    """
    return found[1].decode(errors="replace") if (found := _MODEL.search(form)) else ""
