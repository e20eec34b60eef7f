"""Field types, and the JSON Schema that follows from a TypedDict made of them.

A field's `Annotated` metadata is JSON Schema keywords. `x-classification` is one of them, so the
schema alone says how a record is split, and a deployment's own schema can say it the same way.
"""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from tallystick.contract.findings import Json

CLASSIFICATION = "x-classification"


class Rule:
    """JSON Schema keywords for one field."""

    def __init__(self, **keywords: Any) -> None:
        self.keywords = keywords


PUBLIC = Rule(**{CLASSIFICATION: "public"})
CONFIDENTIAL = Rule(**{CLASSIFICATION: "confidential"})
"""A field that is marked neither way is internal."""

Id = Annotated[str, Rule(pattern="^[a-z][a-z0-9_]+$")]
Code = Annotated[str, Rule(pattern="^[A-Z][A-Z0-9_]+$")]
Version = Annotated[str, Rule(pattern=r"^[0-9]+\.[0-9]+\.[0-9]+$")]
Digest = Annotated[str, Rule(pattern="^sha256:[a-f0-9]{64}$")]
Uuid = Annotated[str, Rule(format="uuid")]
Time = Annotated[str, Rule(format="date-time")]
TraceId = Annotated[str, Rule(pattern="^[a-f0-9]{32}$")]
SpanId = Annotated[str, Rule(pattern="^[a-f0-9]{16}$")]
Reference = Annotated[str, Rule(minLength=1, maxLength=128, pattern="^[A-Za-z0-9][A-Za-z0-9._:@/-]*$")]
Signature = Annotated[str, Rule(minLength=43, maxLength=128, pattern="^[A-Za-z0-9_-]+$")]
NonEmpty = Annotated[str, Rule(minLength=1)]

# Version 1.2.0 puts no bound on its identifiers. Our own types do.
ShortId = Annotated[Id, Rule(maxLength=64)]
ShortCode = Annotated[Code, Rule(maxLength=64)]
ShortVersion = Annotated[Version, Rule(maxLength=32)]
Count = Annotated[int, Rule(minimum=0, maximum=2**40)]
Ordinal = Annotated[Count, Rule(minimum=1)]
Dollars = Annotated[float, Rule(minimum=0, maximum=10**9)]
Pseudonym = Annotated[Digest, CONFIDENTIAL]

FEW = Rule(maxItems=32, uniqueItems=True)

_SCALARS: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


def schema_of(kind: Any, *, closed: bool = True) -> Json:
    """The JSON Schema of a type. Objects refuse undeclared members unless `closed` is false."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return {}
    if origin is Annotated:
        schema = schema_of(arguments[0], closed=closed)
        for rule in arguments[1:]:
            schema |= rule.keywords
        return schema
    if origin is NotRequired:
        return schema_of(arguments[0], closed=closed)
    if origin is Literal:
        return {"const": arguments[0]} if len(arguments) == 1 else {"enum": list(arguments)}
    if origin in (Union, UnionType):
        (present,) = (member for member in arguments if member is not NoneType)
        schema = schema_of(present, closed=closed)
        return schema | {"type": [schema["type"], "null"]}
    if origin is list:
        return {"type": "array", "items": schema_of(arguments[0], closed=closed)}
    if origin is dict:
        if arguments[1] is Any:
            return {"type": "object"}
        names, values = (schema_of(argument, closed=closed) for argument in arguments)
        return {"type": "object", "propertyNames": names, "additionalProperties": values}
    if is_typeddict(kind):
        members = get_type_hints(kind, include_extras=True)
        return {
            "type": "object",
            "additionalProperties": not closed,
            "required": [name for name in members if name in kind.__required_keys__],
            "properties": {name: schema_of(member, closed=closed) for name, member in members.items()},
        }
    return {"type": _SCALARS[kind]}


def numeric_paths(schema: Json) -> Iterator[tuple[str, ...]]:
    """The members of a closed object, at most one object down, in or under which there can be a number."""
    for name, member in schema["properties"].items():
        if "properties" in member and member["type"] == "object":
            yield from ((name, inner) for inner, below in member["properties"].items() if _admits_number(below))
        elif _admits_number(member):
            yield (name,)


def _admits_number(schema: Json) -> bool:
    if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
        return not all(isinstance(value, str) for value in listed)
    if schema.get("type") == "object":
        return any(map(_admits_number, schema.get("properties", {}).values()))
    if schema.get("type") == "array":
        return _admits_number(schema["items"])
    return schema.get("type") not in ("string", "boolean", ["string", "null"])


def confidential_paths(schema: Json) -> Iterator[tuple[str, ...]]:
    for name, member in schema.get("properties", {}).items():
        if member.get(CLASSIFICATION) == "confidential":
            yield (name,)
        else:
            yield from ((name, *below) for below in confidential_paths(member))
