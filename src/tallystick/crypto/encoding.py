"""Base64 with one spelling for each value: a second spelling would be an edit that nothing notices."""

from binascii import a2b_base64, b2a_base64


def to_base64url(data: bytes) -> str:
    return to_base64(data).rstrip("=").replace("+", "-").replace("/", "_")


def from_base64url(text: str) -> bytes:
    """Raises `ValueError` unless `text` is unpadded and canonical."""
    data = a2b_base64(text.replace("-", "+").replace("_", "/") + "==")
    if to_base64url(data) != text:
        raise ValueError("not canonical base64url")
    return data


def to_base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def from_base64(text: str) -> bytes:
    """Raises `ValueError` unless `text` is padded and canonical."""
    data = a2b_base64(text)
    if to_base64(data) != text:
        raise ValueError("not canonical base64")
    return data
