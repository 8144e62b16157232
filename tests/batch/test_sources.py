"""Every format, as people save it, gives the clean file's result or names the cause."""

import gzip
import json
import uuid

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataflow_rt as dfrt
from dataflow_rt.batch.recipe import Reading
from dataflow_rt.batch.sources import json_lines, open_source
from dataflow_rt.batch.sources.base import File
from tests.batch.jobs import WEIGHTS, assert_complete, features, linear, read, run, save_rows, save_table

CLEAN = 'id,text\n007,"a, b"\n008,"two\nlines ""quoted"""\n009,#café\n'
CELLS = {"id": ["007", "008", "009"], "text": ["a, b", 'two\nlines "quoted"', "#café"]}


def cells(path, columns=("id", "text"), start=0, **reading):
    with open_source(str(path), Reading(**reading), "/nowhere") as source:
        source.check_columns(columns)
        rows = [row for batch in source.batches(columns, start) for row in batch.to_pylist()]
        assert len(rows) == source.rows - start
    return {name: [row[name] for row in rows] for name in columns}


@pytest.mark.parametrize(
    ("name", "data", "reading"),
    [
        ("a.csv", CLEAN.encode(), {}),
        ("a.CSV", CLEAN.encode("utf-8-sig"), {}),
        ("a [1]'s.csv", CLEAN.replace("id,text", "ID, Text ").encode(), {}),
        (
            "a.csv",
            CLEAN.replace('"\n0', '"\r\n0').replace("t\n", "t\r\n").replace("é\n", "é\r\n").encode(),
            {},
        ),
        ("a.csv", 'id;text\n007;a, b\n008;"two\nlines ""quoted"""\n\n009;#café'.encode(), {}),
        ("a.tsv", 'id\ttext\n007\ta, b\n008\t"two\nlines ""quoted"""\n009\t#café\n'.encode(), {}),
        ("a.csv", f"Sales report\n{CLEAN}".encode(), {}),
        ("a.csv", f"Sales report,\n,\n{CLEAN}".encode(), {"skip_rows": 2}),
        ("a.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.txt", CLEAN.encode("utf-16"), {"encoding": "utf-16", "format": "csv"}),
        ("a.csv", CLEAN.replace("t\n", "t\r\n").encode(), {}),
        ("a.csv.gz", gzip.compress(CLEAN.encode()), {}),
    ],
    ids=range(12),
)
def test_csv_as_it_is_saved(tmp_path, name, data, reading):
    (tmp_path / name).write_bytes(data)
    assert cells(tmp_path / name, **reading) == CELLS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"Sales report,\n{CLEAN}".encode(), r"no column 'id'.*'Sales report'.*--skip-rows"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (b"id,text\n" + b"1,a\n" * 30_000 + b"2,b,c\n", "30002"),
        (b"id,text\n1,a\n2,b,c\n3,d\n", "Line 3 has 3 cells, and the first has 2"),
        (b"id,text\n1,a\n  \n3,d\n", "Line 3 is just '  ', and the first has 2 cells"),
        (b"", "no column 'id'"),
    ],
    ids=range(7),
)
def test_csv_that_cannot_be_read_names_the_cause(tmp_path, data, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(dfrt.InputError, match=message):
        cells(tmp_path / "a.csv")


def test_a_csv_column_may_have_any_name(tmp_path):
    names = ["count_star()", "a.b", 'say "hi"', "it's", "*", "?", "#1", "select", "1"]
    (tmp_path / "a.csv").write_text(
        'count_star(),a.b,"say ""hi""",it\'s,*,?,#1,select,1\n0,1,2,3,4,5,6,7,8\n'
    )
    assert cells(tmp_path / "a.csv", names[::-1]) == {name: [str(at)] for at, name in enumerate(names)}


def test_columns_that_differ_only_in_case_are_never_mistaken(tmp_path):
    (tmp_path / "a.csv").write_text("Text,text\nupper,lower\n")
    with pytest.raises(dfrt.InputError, match="has 'Text', 'text_1'"):
        cells(tmp_path / "a.csv", ["text"])
    assert cells(tmp_path / "a.csv", ["Text", "text_1"]) == {"Text": ["upper"], "text_1": ["lower"]}


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_the_first_quote_may_come_late(tmp_path, name, separator):
    (tmp_path / name).write_text(("id|text\n" + "1|a\n" * 30_000 + '2|"b ""c"""\n').replace("|", separator))
    assert cells(tmp_path / name, start=30_000) == {"id": ["2"], "text": ['b "c"']}


def test_tsv_that_quotes_nothing(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hi," he said\n2\t"open\n3\t5" disk\n')
    assert cells(tmp_path / "a.tsv")["text"] == ['"Hi," he said', '"open', '5" disk']


def test_csv_features(tmp_path, out):
    (tmp_path / "a.csv").write_text("id,a,b,c\n007,1,2, 3\n008,1,,3\n009,1,two,3\n010,1e0,0,0\n")
    columns = run(linear(), tmp_path / "a.csv", out, inputs={"x": ["a", "b", "c"]}, keep="id")
    assert columns["id"] == ["007", "008", "009", "010"]
    assert columns["y"] == [[16, 22], None, None, [0, 1]]
    assert columns["error"][1] == "column 'b' is null"
    assert "column 'b' holds 'two'" in columns["error"][2]


@pytest.mark.parametrize("last", ["1", "1.000"])
def test_decimal_commas(tmp_path, out, last):
    (tmp_path / "a.csv").write_text(f"a;b\n1,5;0\n{last};0\n")
    columns = run(linear(), tmp_path / "a.csv", out, inputs={"x": ["a", "b", "b"]}, decimal_comma=True)
    assert columns["y"] == [[0, 1.5], [0, 1] if last == "1" else None]


def test_lists_in_csv_cells(tmp_path, out):
    (tmp_path / "a.csv").write_text('x\n"[1, 2, 3]"\n"[1, 2]"\n')
    columns = run(linear(), tmp_path / "a.csv", out)
    assert columns["y"] == [[16, 22], None]
    assert "needs rows of shape [3], and this is [2]" in columns["error"][1]


def test_a_damaged_json_line_is_one_bad_row(tmp_path, out):
    lines = [
        b'{"id": "007", "x": [1, 2, 3]}',
        b'{"id": "cut',
        b"",
        b"[1]",
        b'{"id": "caf\xe9"}',
        b'{"id": 9}',
    ]
    (tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*lines, b'{"x": [1, 0, 0.0]}']))
    columns = run(linear(), tmp_path / "a.jsonl", out, keep="id")
    assert columns["id"] == ["007", None, None, None, "9", None]
    assert columns["y"] == [[16, 22], None, None, None, None, [0, 1]]
    for error, part in zip(
        columns["error"][1:5], ["line 2 is not JSON", "line 4", "UTF-8", "null"], strict=True
    ):
        assert part in error


def test_json_lines_keep_their_order_over_many_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "BATCH_BYTES", 400)
    ids = [*range(100), None, *(f"n{row}" for row in range(100))]
    (tmp_path / "a.jsonl").write_text(
        "".join(f'{{"id": {json.dumps(x)}}}\n' if x != 50 else "{\n" for x in ids)
    )
    ids[50] = None
    found = cells(tmp_path / "a.jsonl", ["id"], start=3)["id"]
    assert [str(x) for x in found] == [str(x) for x in ids[3:]]


def test_types_that_differ_between_files_are_widened(tmp_path, out, small_parts):
    (tmp_path / "in").mkdir()
    for name, value in enumerate([None, 1, "007"]):
        (tmp_path / "in" / f"{name}.jsonl").write_text(f"{json.dumps({'id': value, 'x': [1, 2, 3]})}\n" * 40)
    assert run(linear(), tmp_path / "in", out, keep="id")["id"] == [None] * 40 + ["1"] * 40 + ["007"] * 40


@pytest.mark.parametrize("pattern", ["in", "in/*/*.parquet", "in/**/part.*"])
def test_parquet_folders_and_globs_are_read_in_natural_order(tmp_path, out, pattern):
    folder = tmp_path / "in" / "year=2024"
    folder.mkdir(parents=True)
    (folder / "_SUCCESS").touch()
    (folder / ".part.1.parquet").write_text("hidden")
    for index in range(12):
        save_rows(folder / f"part.{index}.parquet", 2, start=2 * index)
    columns = run(linear(), tmp_path / pattern, out, keep=["id", "year"])
    assert_complete(columns, 24)
    assert set(columns["year"]) == {"2024"}


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_one_parquet_file_is_split_and_read_from_any_row(tmp_path, out, small_parts, row_group_size):
    source = save_rows(tmp_path / "a.parquet", 100, row_group_size=row_group_size)
    assert_complete(run(linear(), source, out, keep="id"), 100)
    assert len(list(out.glob("part-*"))) > 1
    assert cells(source, ["id"], start=58)["id"] == list(range(58, 100))


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1, 2, 3]], pa.list_(pa.int8(), 3)),
        pa.array([[[1.0, 2, 3]]], pa.large_list(pa.list_(pa.float64()))),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[[1], [2], [3]]], np.float16)),
    ],
    ids=["fixed", "nested", "tensor"],
)
def test_arrow_types(tmp_path, out, column):
    assert run(linear(), save_table(tmp_path / "a.parquet", features=column), out)["y"] == [[16, 22]]


@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_numpy_files(tmp_path, out, arrange):
    x = arrange(features(9))
    np.save(tmp_path / "a.npy", x)
    np.savez_compressed(tmp_path / "a.npz", x=x, id=np.arange(9), name=np.array(list("abcdefghi")), version=1)
    assert run(linear(), tmp_path / "a.npy", out)["y"] == (x @ WEIGHTS).tolist()
    assert_complete(run(linear(), tmp_path / "a.npz", tmp_path / "other", keep="id"), 9)
    assert cells(tmp_path / "a.npy", ["array"], start=7) == {"array": x[7:].tolist()}
    assert cells(tmp_path / "a.npz", ["x", "name"], start=7) == {"x": x[7:].tolist(), "name": ["h", "i"]}


def test_damaged_and_unsafe_files_are_refused(tmp_path, out):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "uneven.npz", x=features(2), id=np.arange(3))
    np.save(tmp_path / "cut.npy", features(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    for name in ("text.parquet", "text.npz", "text.jsonl", "text.xlsx"):
        (tmp_path / name).write_text("hello")
    for name, message in {
        "objects.npy": "pickle",
        "uneven.npz": "one number of rows",
        "cut.npy": "ends before",
        "text.parquet": "cannot read",
        "text.npz": "cannot read",
        "text.jsonl": "line 1 is not JSON",
        "text.xlsx": "--format",
        "absent.csv": "no file or folder",
        "*.csv": "no files",
        "": "several formats",
    }.items():
        with pytest.raises(dfrt.InputError, match=message):
            run(linear(), tmp_path / name, out)


def test_a_file_without_the_column_is_named_before_any_work(tmp_path, out):
    save_rows(tmp_path / "1.parquet", 2)
    save_table(tmp_path / "2.parquet", other=[1])
    with pytest.raises(dfrt.InputError, match=r"no column 'x'; 2\.parquet has 'other'"):
        run(linear(), tmp_path, out)
    assert not out.exists()


def test_an_empty_source_gives_an_empty_table(tmp_path, out):
    assert run(linear(), save_rows(tmp_path / "a.parquet", 0), out, keep="id") == {
        "id": [],
        "y": [],
        "error": [],
    }


def test_an_output_inside_the_source_is_no_part_of_it(tmp_path, out):
    save_rows(tmp_path / "a.parquet", 5)
    run(linear(), tmp_path, out, keep="id")
    assert dfrt.run_batch(linear(), tmp_path, out, keep="id").resumed_rows == 5
    with pytest.raises(dfrt.InputError, match="in the output folder"):
        run(linear(), out, out, overwrite=True)
    assert_complete(read(out), 5)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_urls(name):
    system, root = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"
    with system.open(f"{root}/in/a.parquet", "wb") as file:
        pq.write_table(pa.table({"x": [[1, 2, 3]]}), file)
    system.pipe({f"{root}/in/a.csv": b'x\n"[1,2,3]"\n', f"{root}/in/a.jsonl": b'{"x": [1, 2, 3]}'})
    for resumed in (0, 1):
        summary = dfrt.run_batch(
            linear(), f"memory://{root}/in/{name}", f"memory://{root}/out", progress=False
        )
        assert summary.resumed_rows == resumed
    assert pq.read_table(f"{root}/out", filesystem=system)["y"].to_pylist() == [[16, 22]]


@pytest.mark.parametrize(
    "odd",
    [
        '{"when": "2024-01-02", "x": [1.5], "id": 2.5}',
        '{"when": 7, "x": [[1]], "id": "007"}',
        '{"id": 9007199254740993}',
        '{"when": "\\udc00"}',
        '{"id": 1.5, "id": 2.5}',
        '{"id": 1}{"id": 2}',
        '{"id": 1}{"id":\n2}',
        '{"id": 1,}',
        "null",
    ],
)
def test_json_lines_are_read_in_blocks_as_they_are_one_by_one(tmp_path, monkeypatch, odd):
    plain = '{"when": "2024-01-01", "x": [0.1, null], "id": 0.5}\n' * 20
    (path := tmp_path / "a.jsonl").write_text(f"{plain}{odd}\n{plain}")
    reader = json_lines.JsonLinesReader(File(fsspec.filesystem("file"), str(path), Reading()))
    (in_blocks,) = reader.batches(["when", "x", "id"], 0)
    monkeypatch.setattr(json_lines, "_all_at_once", lambda *_: None)
    assert [in_blocks] == list(reader.batches(["when", "x", "id"], 0))
