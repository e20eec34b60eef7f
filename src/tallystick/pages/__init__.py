"""HTML for people. Whatever a record supplied stays text: it is escaped, and cannot turn the line round."""

from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from tallystick.contract.text import inert, plural

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def environment() -> "Environment":
    """The only way to a template. Every one of them is escaped, whatever its name."""
    import jinja2

    def as_text(value: Any) -> Any:
        return value if hasattr(value, "__html__") else inert(str(value))

    made = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters["plural"] = plural
    return made


@cache
def stylesheet(name: str) -> str:
    return files(__name__).joinpath("styles", name).read_text(encoding="utf-8")
