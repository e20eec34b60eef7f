import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings, strategies as st

from tallystick import Finding, Invalid, TallystickError
from tallystick.contract import jsontext, limits
from tallystick.contract.framing import frame

from support import records_of, write_lines

BOM = b"\xef\xbb\xbf"


def lines(records, ending="\n"):
    return "".join(json.dumps(record) + ending for record in records).encode()


AS_SAVED = {
    "bom": lambda records: BOM + lines(records),
    "crlf": lambda records: lines(records, "\r\n"),
    "cr": lambda records: lines(records, "\r"),
    "blank lines": lambda records: b"\n \n" + lines(records, "  \n\n\t\n"),
    "no last newline": lambda records: lines(records).rstrip(),
    "indented": lambda records: lines(records, "\n  "),
    "pretty": lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
    "pretty, flush left": lambda records: "\n".join(json.dumps(record, indent=0) for record in records).encode(),
    "array": lambda records: json.dumps(records).encode(),
    "pretty array": lambda records: BOM + json.dumps(records, indent="\t").replace("\n", "\r\n").encode(),
    "array, one a line": lambda records: b"[\n" + b",\n".join(lines(records).splitlines()) + b"\n]\n",
    "an array a line": lambda records: lines([records[:3], [], records[3:]]),
    "files joined": lambda records: (
        lines(records[:3]).rstrip() + lines(records[3:6]).rstrip() + BOM + lines(records[6:])
    ),
    "gzip": lambda records: gzip.compress(BOM + lines(records, "\r\n")),
    "gzip, joined": lambda records: gzip.compress(lines(records[:3])) + gzip.compress(lines(records[3:])),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_records(log, shop, form):
    records = shop.refund().records
    assert log.ingest(io.BytesIO(AS_SAVED[form](records))).to_json() == {"accepted": 13, "duplicate": 0, "rejected": 0}
    assert log.append(*records).duplicate == 13


BAD_LINES = {
    b"CANARY": "json",
    b"[INFO] CANARY": "json",
    b'"CANARY"': "json",
    b"{": "json",
    b"}": "json",
    b",": "json",
    b'{"CANARY": ': "json",
    b'{"CANARY": [': "json",
    b'{"CANARY": [{"a": 1}': "json",
    b'{"a": "CANARY': "json",
    b'{"a": CANARY}': "json",
    b'{"a": 1}, CANARY': "json",
    b'{"a": NaN}': "json",
    b'{"a": "CANARY\xff"}': "json",
    b'{"a": "CANARY\\ud800"}': "json",
    b"\x00\x00\x00\x00": "json",
    b'{"CANARY": 1, "CANARY": 2}': "duplicate_key",
    b'{"CANARY": "CANARY"}': "schema",
    b'{"event_name": "CANARY"}': "schema",
    b'{"event_name": ["CANARY"]}': "schema",
    b'{"frame_id": "CANARY"}': "schema",
    b'{"a":' * 201 + b"1" + b"}" * 201: "limit",
    b"[" * 100_000: "limit",
}


@pytest.mark.parametrize(("bad", "check"), BAD_LINES.items(), ids=range(len(BAD_LINES)))
def test_a_bad_line_is_placed_and_never_quoted_and_takes_no_good_one_with_it(log, shop, bad, check):
    records = shop.refund().records
    result = log.ingest(io.BytesIO(lines(records[:4]) + bad + b"\n" + lines(records[4:]) + bad))
    assert result.accepted == 13
    assert [(each.line, each.findings[0].check) for each in result.rejections] == [(5, check), (15, check)]
    assert "CANARY" not in repr(result)


def test_a_line_cut_at_any_point_takes_no_other_with_it(shop):
    good = [json.dumps(record).encode() for record in shop.transitions().records[:4]]
    for length in range(1, len(good[1])):
        found = list(frame([b"\n".join((good[0], good[1][:length], *good[2:]))], limits.MIB))
        assert [line for line, _ in found] == [1, 2, 3, 4]
        assert [text for _, text in found if text in good] == [good[0], *good[2:]]


def test_a_bad_element_of_a_pretty_array_is_placed(log, shop):
    first, second, *rest = shop.refund().records
    text = json.dumps([first, 5, second | {"status": "CANARY"}, *rest], indent=2)
    broken = text.replace('"small-model-1"', '"small-model-1', 1)
    result = log.ingest(io.BytesIO(broken.encode()))
    assert (result.accepted, result.rejected) == (11, 3)
    assert [text.splitlines()[each.line - 1] for each in result.rejections] == ["  5,", "  {", "  {"]
    assert str(result.rejections[1]).endswith("$.status: must be one of: ok, error [enum]")


@pytest.mark.parametrize("form", ["array", "gzip"])
def test_a_file_that_was_cut_short_gives_what_it_has_and_says_so(log, shop, form):
    whole = AS_SAVED[form](shop.refund().records)
    result = log.ingest(io.BytesIO(whole[:-1]))
    assert (result.accepted, result.rejected) == (13, 1)
    assert "cut short" in str(result.rejections[0])


@pytest.mark.parametrize(
    "bad", [b"NaN", b'{"schema_version": "1}', b"[" * 300 + b"]" * 300, b'{"a": "%b"}' % (b"x" * 99999)], ids=range(4)
)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_bad_element_takes_no_good_one_with_it_when_elements_share_a_line(shop, bad, indent):
    first, *rest = (json.dumps(record, indent=indent).encode() for record in shop.transitions().records)
    text = b"[ " + b", ".join((first, bad, *rest)) + b" ]"
    found = [text for _, text in frame((text[at : at + 5000] for at in range(0, len(text), 5000)), 50_000)]
    assert [found[0], *found[2:]] == [first, *rest]
    assert isinstance(found[1], Finding)


@pytest.mark.parametrize("start", [b"\x00" * 9 + b"\n", b"{\n"])
def test_a_bad_first_line(log, shop, start):
    result = log.ingest(io.BytesIO(start + b"  " + lines(shop.refund().records, "\n  ")))
    assert (result.accepted, result.rejected) == (13, 1)


def test_nothing_is_believed_of_a_damaged_archive(log, shop):
    whole = gzip.compress(lines(shop.refund().records), compresslevel=0)
    result = log.ingest(io.BytesIO(whole.replace(b'"duration_ms": 12', b'"duration_ms": 13')))
    assert (result.accepted, [each.findings[0].check for each in result.rejections]) == (0, ["gzip"])


def test_utf_16_is_one_clear_rejection(log, shop):
    result = log.ingest(io.BytesIO(lines(shop.refund().records).decode().encode("utf-16")))
    assert [each.findings[0].check for each in result.rejections] == ["encoding"]


def test_a_line_past_the_limit_is_skipped_in_bounded_memory(log, shop):
    records = shop.refund().records
    bomb = gzip.compress(lines(records[:1]) + b'{"a": "') + gzip.compress(b"x" * limits.MIB) * 300
    tracemalloc.start()
    result = log.ingest(io.BytesIO(bomb + gzip.compress(b'"}\n' + lines(records[1:]))))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.accepted == 13
    assert [(each.line, each.findings[0].message) for each in result.rejections] == [(2, "is larger than 16 MiB")]
    assert peak < 5 * limits.INGEST_DOCUMENT_BYTES


def test_the_record_limit_and_the_nesting_limit(log, shop):
    with pytest.raises(Invalid, match="64 KiB"):
        log.append(shop.refund().records[0] | {"state": "a" * limits.RECORD_BYTES})
    assert jsontext.parse(b"[" * limits.NESTING + b"1" + b"]" * limits.NESTING)


def test_a_missing_file_stops_the_ingest_before_it_starts(log, shop, tmp_path):
    good = write_lines(tmp_path / "good.jsonl", records_of(shop.refund()))
    with pytest.raises(TallystickError, match="no such file"):
        log.ingest(good, tmp_path / "gone.jsonl")
    assert not list(log.runs())


TRICKY = st.text('{}[]",:\\\n a\ufeff', max_size=6)
OBJECTS = st.dictionaries(
    TRICKY, st.recursive(TRICKY | st.integers(), lambda x: st.lists(x) | st.dictionaries(TRICKY, x), max_leaves=5)
)


@settings(max_examples=200)
@given(st.lists(OBJECTS, min_size=1, max_size=5), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 50))
def test_documents_are_found_whatever_they_hold_and_wherever_blocks_end(documents, indent, as_array, block):
    def dump(value):
        return json.dumps(value, indent=indent, ensure_ascii=False).encode()

    text = b" " * 4090 + (dump(documents) if as_array else b"\n".join(map(dump, documents)))
    blocks = [text[start : start + block] for start in range(0, len(text), block)]
    found = [text for _, text in frame(blocks, limits.MIB)]
    assert not any(isinstance(each, Finding) for each in found)
    assert list(map(json.loads, found)) == documents
