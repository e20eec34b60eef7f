import enum
import json
import struct

import pytest
import rfc8785
from hypothesis import given, settings, strategies as st

from tallystick import Invalid
from tallystick.contract import catalog, jsontext
from tallystick.crypto.canonical import canonical, is_plain

from support import records_of

NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**53) + 1, 2**53 - 1)
KEYS = st.text() | st.text("a\ue000\uffff\U00010000\U0001f600", max_size=2)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def test_the_reference_files(conformance):
    inputs = sorted((conformance / "jcs/input").iterdir())
    assert len(inputs) == 6
    for file in inputs:
        assert canonical(jsontext.parse(file.read_bytes())) == (conformance / "jcs/output" / file.name).read_bytes()


def test_the_numbers_of_appendix_b(conformance):
    for bits, text in json.loads((conformance / "jcs/rfc8785_appendix_b_numbers.json").read_text()).items():
        (number,) = struct.unpack(">d", bytes.fromhex(bits))
        if text is None:
            with pytest.raises(Invalid):
                canonical([number])
        else:
            assert canonical([number]) == f"[{text}]".encode()


@settings(max_examples=1000)
@given(VALUES)
def test_agrees_with_rfc8785_and_survives_being_read_back(value):
    assert canonical(value) == rfc8785.dumps(value)
    assert canonical(jsontext.parse(canonical(value))) == canonical(value)


@settings(max_examples=2000)
@given(st.floats(1e-5, 1e17) | st.floats(9e-5, 1.1e-4))
def test_floats_at_the_edges_of_the_fast_path(number):
    assert canonical({"n": number}) == rfc8785.dumps({"n": number})


def test_every_character_is_escaped_alike():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10000)]))
    assert canonical({"text": text}) == rfc8785.dumps({"text": text})


def test_a_schema_finds_every_number_in_its_records(shop):
    run = shop.refund(approver="someone")
    run.verification("accepted")
    for record in records_of(run):
        spelt_as_floats = json.loads(json.dumps(record), parse_int=float)
        kind = catalog.Catalog().identify(record)
        assert canonical(spelt_as_floats, is_known_plain=is_plain(kind.numbers(spelt_as_floats))) == rfc8785.dumps(
            record
        )


@pytest.mark.parametrize(
    "value", [2**53 + 1, 10**400, float("nan"), float("inf"), {1: 2}, {"a"}, b"bytes", "\ud800", {"\ud800": 1}]
)
def test_what_it_cannot_express_is_refused(value):
    with pytest.raises(Invalid):
        canonical({"member": value})


def test_tuples_and_string_enums_are_what_they_look_like():
    colour = enum.StrEnum("Colour", ["red"])
    assert canonical({colour.red: (colour.red, 1.0)}) == b'{"red":["red",1]}'


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(Invalid, match="nested"):
        canonical(loop)
