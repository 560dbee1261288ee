"""Reading JSONL, JSON and Parquet, as people really save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("pyarrow")
import pyarrow.parquet

from moe_ref.finetune import records

RECORDS = [{"text": "Où est\nle [café], {là}?"}, {"text": "a" * 40_000}, {"text": "\u2028]"}]


def read(path, encoding="utf-8"):
    assert not records.is_plain_text(path, encoding)
    return list(records.read_records(path, encoding))


def lines(separator="\n", **options):
    return separator.join(json.dumps(each, ensure_ascii=False, **options) for each in RECORDS)


@pytest.mark.parametrize(
    ("name", "text", "encoding", "starts"),
    [
        ("a.jsonl", lines() + "\n", "utf-8", [1, 2, 3]),
        ("a.JSONL", lines("\r\n"), "utf-8-sig", [1, 2, 3]),
        ("a.jsonl", lines("\r"), "utf-8", [1, 2, 3]),
        ("a.jsonl", "\n" + lines("\n\n") + "\n\n", "utf-16", [2, 4, 6]),
        ("a.jsonl", lines(indent=1), "utf-8", [1, 4, 7]),
        ("a.json", lines(), "utf-8", [1, 2, 3]),
        ("a.json", json.dumps(RECORDS), "utf-8", [1, 1, 1]),
        ("a.txt", json.dumps(RECORDS, indent=2), "utf-8", [2, 5, 8]),
    ],
    ids=range(8),
)
def test_every_way_of_saving_gives_the_same_records(tmp_path, name, text, encoding, starts):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    found = read(path, encoding.removesuffix("-sig"))
    assert found == [(f"{path}, line {n}", each) for n, each in zip(starts, RECORDS, strict=True)]


TEXTS = st.text(st.characters(exclude_characters="\ufeff", exclude_categories=["Cs"]))


@given(st.lists(st.tuples(TEXTS, st.integers(0, 20_000)), max_size=5), st.sampled_from([None, 1]))
def test_an_array_reads_as_the_json_module_reads_it(tmp_path_factory, sizes, indent):
    values = [{"text": text + "x" * size, "n": [size]} for text, size in sizes]
    path = tmp_path_factory.mktemp("array") / "a.json"
    path.write_text(json.dumps(values, indent=indent, ensure_ascii=False), encoding="utf-8")
    assert [record.values for record in read(path)] == values


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS * 50), path, row_group_size=70)
    assert read(path) == [(f"{path}, row {n}", each) for n, each in enumerate(RECORDS * 50, 1)]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged or is not a Parquet file"):
        read(path)


GOOD = '{"text": "a"}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD * 5000 + '{"text": "a"\n' + GOOD, "line 5001: the record is not valid JSON"),
        (GOOD + "{'text': 'a'}\n", "line 2: .* double quotes, in line 2 at \"'text'"),
        (GOOD + '{"text": "a', "line 2: .*Unterminated string"),
        ('[\n{\n"text": "a"\n"b": 1}]', "line 2: .* in line 4"),
        ("[" + GOOD + ",", "ends before its closing"),
        ('{"a":' * 100_000, "line 1: the record is nested too deeply"),
    ],
    ids=range(6),
)
def test_a_bad_record_is_named_by_its_line(tmp_path, text, message):
    (path := tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(path)


@pytest.mark.parametrize("extra", [1, 10 * 2**16])
def test_a_record_has_a_limit_but_a_file_has_none(tmp_path, monkeypatch, extra):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", limit := 2**16)
    (path := tmp_path / "a.jsonl").write_text(GOOD + json.dumps({"text": "a" * (limit + extra)}))
    with pytest.raises(ValueError, match="line 2: a record must have at most 65,536 characters"):
        read(path)
    path.write_text(GOOD + "{oops}\n" + GOOD * limit)
    with pytest.raises(ValueError, match="line 2: the record is not valid JSON"):
        read(path)
    path.write_text(GOOD * (limit // 10))
    assert len(read(path)) == limit // 10


def test_only_text_is_taken_for_text(tmp_path):
    (path := tmp_path / "notes").write_text('[1] {a} "b":')
    assert records.is_plain_text(path, "utf-8")
    with pytest.raises(ValueError, match=r"got the \.csv file"):
        records.is_plain_text(tmp_path / "chats.csv", "utf-8")
    with pytest.raises(ValueError, match="one regular file"):
        records.is_plain_text(tmp_path, "utf-8")
