"""Words for people, on a terminal or a page."""


def inert(text: str) -> str:
    """With an escape in place of whatever could move a cursor, start a line or turn the text round."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def percent(share: float) -> str:
    """One failure in a million must not read as none."""
    text = f"{share:.2%}"
    return "<0.01%" if share and text == "0.00%" else ">99.99%" if share < 1 and text == "100.00%" else text
