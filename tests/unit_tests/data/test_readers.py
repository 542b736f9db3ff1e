"""A file gives the same tokens however it was saved, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import sys

import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtune.components.data.reading.rows import MAX_NESTING, MAX_ROW_CHARACTERS, DataFile, Reading
from meshtune.components.data.reading.sources import read_file
from meshtune.components.errors import UserError
from tests.unit_tests.data.helpers import TOKENIZER, assistant, load, replies_of, samples_of, texts_of, user

HEADER = ["prompt", "completion"]
PAIRS = [["null", "NA"], ["007", "1.50"], ["{braces}", 'say "hi"; or,\tnot'], ["two\nlines", "café \u2019 €"]]
OBJECTS = [dict(zip(HEADER, pair, strict=True)) for pair in PAIRS]
EXPECTED = [TOKENIZER.apply_chat_template([user(asked), assistant(said)], tokenize=False) for asked, said in PAIRS]


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


CSV = table([HEADER, *PAIRS])
LINES = [json.dumps(row, ensure_ascii=False) for row in OBJECTS]
JSONL = "\n".join(LINES) + "\n"
TEXTS = {
    "clean.csv": CSV,
    "semicolons.csv": table([HEADER, *PAIRS], ";"),
    "tabs.tsv": table([HEADER, *PAIRS], "\t"),
    "tabs.csv": table([HEADER, *PAIRS], "\t"),
    "all-quoted.csv": table([HEADER, *PAIRS], quoting=csv.QUOTE_ALL),
    "padded.csv": "".join(", ".join(table([[cell]]).rstrip("\n") for cell in row) + "\n" for row in [HEADER, *PAIRS]),
    "partly-padded.csv": "prompt, completion\n"
    + "".join(table([pair]).replace(",", ", ", 1) for pair in PAIRS[:2])
    + table(PAIRS[2:], quoting=csv.QUOTE_ALL),
    "title.csv": 'Export of 12" records, by Ann, in May\n\n' + CSV,
    "one-word-title.csv": "Text\n" + CSV,
    "wide-title.csv": "Export,\n,\n" + CSV,
    "separator-line.csv": "sep=;\n" + table([HEADER, *PAIRS], ";"),
    "empty-rows.csv": table([[], HEADER, ["", ""], *PAIRS[:2], [], [" ", ""], *PAIRS[2:], []]),
    "header-case.csv": table([[" Prompt", " COMPLETION "], *PAIRS]),
    "repeated-header.csv": table([HEADER, *PAIRS[:2], HEADER, *PAIRS[2:]]),
    "index-column.csv": table([["", *HEADER, ""], *([index, *pair, ""] for index, pair in enumerate(PAIRS))]),
    "clean.jsonl": JSONL,
    "lines.json": JSONL.rstrip(),
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "array.jsonl": json.dumps(OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS, "by": ["Ann"]}, indent=1),
    "lists.json": json.dumps({column: [row[column] for row in OBJECTS] for column in HEADER}),
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
}
ENCODINGS = {
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", TEXTS)
def test_ways_to_save_a_table(saved, name):
    assert texts_of(load(saved(name, TEXTS[name]))) == EXPECTED


@pytest.mark.parametrize("name", ["clean.csv", "clean.jsonl", "array.json"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_plain_and_gzipped(saved, name, encoding):
    content = ENCODINGS[encoding](TEXTS[name])
    assert texts_of(load(saved(name, content))) == EXPECTED
    assert texts_of(load(saved(f"{name}.gz", gzip.compress(content)))) == EXPECTED


CODE_PAGES = {
    "cp1250": ["Proszę o pomoc. Łódź", "Příliš žluťoučký kůň"],
    "cp1251": ["привет", "Где моя карта?"],
    "cp1252": ["Häääää was?", "naïve résumé", "Größe", "señor, ¿qué?", "It costs £20 a month", "I don\u2019t know"],
    "cp1253": ["Καλημέρα κόσμε"],
    "koi8-r": ["Привет, как дела?"],
    "shift_jis": ["こんにちは世界"],
    "gbk": ["你好世界"],
    "utf-8": ["é", "<meta charset=iso-8859-2> é", "~{<:Ky2;S{#~}", "\x1b$B +AGE-"],
}


def cells_of(path, **options):
    reading = Reading(lambda names: set(HEADER) <= set(names), **options)
    return [row.cells for row in read_file(DataFile(path.name, path), reading)], reading.warnings


@pytest.mark.parametrize(("encoding", "text"), [(name, text) for name, texts in CODE_PAGES.items() for text in texts])
@pytest.mark.parametrize("rows_before", [0, 20_000])
def test_code_pages_however_late_they_show(saved, encoding, text, rows_before):
    content = table([HEADER, *[["What is my balance?", "ten"]] * rows_before, [text, "ok"]])
    rows, warnings = cells_of(saved("a.csv", content.encode(encoding)))
    assert rows[-1]["prompt"] == text
    assert ["dataset.encoding" in warning for warning in warnings] == [True] * (encoding != "utf-8")


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251", "cp1252"])
def test_a_code_page_is_found_among_the_english_words_of_json(saved, encoding):
    turns = [user(CODE_PAGES[encoding][0]), assistant("ok")]
    path = saved("a.jsonl", json.dumps({"messages": turns}, ensure_ascii=False).encode(encoding))
    assert texts_of(load(path)) == [TOKENIZER.apply_chat_template(turns, tokenize=False)]


def test_an_encoding_that_is_named_is_not_guessed(saved, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "chardet", None)
    path = saved("a.csv", "text\nGröße\n".encode("cp850"))
    assert texts_of(load(path, encoding="cp850")) == texts_of(load(saved("b.csv", "text\nGröße\n"))) == ["Größe<|eos|>"]
    load(saved("b.csv", "text\nGröße\n"), encoding="cp850")
    assert "b.csv looks like UTF-8, but dataset.encoding has it read as cp850" in caplog.text
    for name in ("klingon", "zlib"):
        with pytest.raises(ValueError, match="is no text encoding"):
            load(path, encoding=name)


@pytest.mark.parametrize(
    "pairs",
    [
        [["a", '"Open'], ["b", "c"], ["d", 'shut"']],
        [['"Open', "a"], ["b", "c"], ['5"', "d"]],
        [['"Hello" she said', "a"], ['"b"', "c"]],
    ],
)
def test_a_tsv_that_was_written_without_quoting(saved, pairs):
    path = saved("a.tsv", "".join("\t".join(row) + "\n" for row in [HEADER, *pairs]))
    expected = [dict(zip(HEADER, pair, strict=True)) for pair in pairs]
    rows, (warning,) = cells_of(path)
    assert rows == expected and "set dataset.quoting" in warning
    assert cells_of(path, quoting=False) == (expected, [])


def test_quoting_can_be_insisted_on(saved):
    rows, _ = cells_of(saved("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n'), quoting=True)
    assert rows == [{"prompt": "a", "completion": "b\nc\td"}]


def test_excels_unicode_text(saved):
    def excel(header):
        return saved("a.txt", table([header, *PAIRS], "\t").replace("\n", "\r\n").encode("utf-16"))

    assert texts_of(load(excel(HEADER))) == EXPECTED
    assert texts_of(load(excel(["q", "a"]), prompt="{q}", completion="{a}")) == EXPECTED


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize(("index", "indent"), [([3, 1, 10, 2], None), (list("abcd"), 2)])
def test_each_way_that_pandas_writes_json(saved, orient, index, indent):
    text = pandas.DataFrame(OBJECTS, index).to_json(orient=orient, indent=indent)
    assert texts_of(load(saved("a.json", text))) == EXPECTED


def test_guesses_are_told(saved, caplog):
    load(saved("a.csv", TEXTS["title.csv"].encode("cp1252")))
    assert "a.csv is not UTF-8, so it is read as Windows-1252" in caplog.text
    assert "a.csv: the header is on line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "lines"),
    [("title.csv", [4, 5, 6, 7]), ("blank-lines.jsonl", [2, 4, 6, 8]), ("array.json", [2, 6, 10, 14])],
)
def test_the_origin_is_the_line_that_an_editor_shows(saved, name, lines):
    origins = [sample.origin for sample in samples_of(load(saved(name, TEXTS[name])).train)]
    assert origins == [f"{name}:{line}" for line in lines]


def test_commas_are_text_in_a_table_of_one_column(saved):
    corpus = load(saved("a.csv", 'text\nOne, two\n"Three, four"\n'))
    assert texts_of(corpus) == ["One, two<|eos|>", "Three, four<|eos|>"]


def test_a_table_inside_a_cell_is_not_the_header(saved):
    cell = "Look:\nid|prompt|completion"
    assert replies_of(load(saved("a.csv", table([HEADER, ["a", cell]])))) == [[f"{cell}<|im_end|>"]]


def test_a_txt_file_is_one_document(saved):
    assert texts_of(load(saved("a.txt", "One\r\n\r\nTwo"))) == ["One\n\nTwo<|eos|>"]


def test_an_array_that_is_longer_than_a_block(saved):
    rows = [{"text": "é" * (index * 37 % 501), "n": [index, True, 1e-3]} for index in range(2000)]
    path = saved("a.json", json.dumps([*rows, {"text": "x" * 300_000}]))
    assert [row.cells for row in read_file(DataFile("a.json", path), Reading(bool))][:-1] == rows


def test_parquet_adds_no_null_keys(tmp_path):
    def row(arguments):
        return {"messages": [user("Go"), assistant("", tool_calls=[{"name": "fly", "arguments": arguments}])]}

    pq.write_table(pa.Table.from_pylist([row({"up": 1}), row({"left": 2})]), tmp_path / "a.parquet")
    assert replies_of(load(tmp_path / "a.parquet")) == [
        ['<call>{"name": "fly", "arguments": {"up": 1}}</call><|im_end|>'],
        ['<call>{"name": "fly", "arguments": {"left": 2}}</call><|im_end|>'],
    ]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_with_notes_and_a_title(tmp_path):
    workbook(Notes=[["Made in May"]], Data=[["Export"], [], HEADER, *PAIRS, []]).save(tmp_path / "a.xlsx")
    corpus = load(tmp_path / "a.xlsx")
    assert texts_of(corpus) == EXPECTED
    assert samples_of(corpus.train)[0].origin == "a.xlsx:4"


def test_a_workbook_with_two_tables_needs_a_name(tmp_path):
    workbook(Old=[HEADER, ["a", "b"]], New=[HEADER, *PAIRS]).save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"several sheets: \['Old', 'New'\]"):
        load(tmp_path / "a.xlsx")
    assert texts_of(load(tmp_path / "a.xlsx", name="New")) == EXPECTED


def test_workbook_cells_are_what_the_sheet_shows(tmp_path):
    cells = [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (-1234.5, "#,##0", "-1,235"),
        (0.125, "0.0%", "12.5%"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 1, 2), "dd/mm/yyyy", "2024-01-02"),
    ]
    book = workbook(Data=[["text"], *([value] for value, _, _ in cells)])
    for row, (_, number_format, _) in enumerate(cells, 2):
        book["Data"].cell(row, 1).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert texts_of(load(tmp_path / "a.xlsx")) == [f"{shown}<|eos|>" for _, _, shown in cells]


PIECES = ["a", "007", "NA", ",", ";", "\t", "|", '"', "\n", " ", "é", "prompt", "{", "\\", "\u2028"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "Export\n", "a,b;c,d,e\n\n"]),
    encoding=st.sampled_from(["bom-crlf", "utf-16", "utf-16-be"]),
)
def test_any_table_is_read_back_cell_for_cell(tmp_path_factory, rows, delimiter, quoting, title, encoding):
    columns = ["id", *HEADER]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(ENCODINGS[encoding](title + table([columns, *rows], delimiter, quoting=quoting)))

    found = read_file(DataFile("any.csv", path), Reading(lambda names: set(HEADER) <= set(names)))
    assert [row.cells for row in found] == [
        dict(zip(columns, row, strict=True)) for row in rows if "".join(row).strip()
    ]


def nested(depth):
    return '{"text": "a", "more": ' + "[" * depth + "]" * depth + "}"


FAULTS = {
    "comma.csv": ("prompt,completion\na,b\nc, d,e\n", ":3: the header has 2 columns, but this row has 3"),
    "break.csv": ("text,label\na\nb,c\n", ":2: the header has 2 columns, but this row has 1"),
    "quote.csv": ('prompt,completion\n"a\nb",c\nd,"e\nf,g\n', ":4: a quote is not closed"),
    "twice.csv": ("text,text\na,b\n", ":1: two columns are called 'text'"),
    "cases.csv": ("Text,TEXT\na,b\n", ":2: 'text' could mean the column 'Text' or 'TEXT'"),
    "unknown.csv": ("Export\nq;a\n1;2\n3;4\n", ":3: no format fits. The columns are: 'q', 'a'"),
    "word.csv": ("question,answer\nWhat is it?,text\nWhat else?,image\n", ":2: no format fits.*'question', 'answer'"),
    "later.csv": ("id;kind;note\n1;a;b\n2;messages;\n3;c;d\n", ":2: no format fits.*'id', 'kind', 'note'"),
    "mixed.csv": ("text\ncafé\n".encode() + "café\n".encode("cp1252"), ":3: the text is not valid Unicode"),
    "noise.csv": (bytes(range(1, 256)) * 4, " does not look like text"),
    "header.csv": ("text\n", " holds no rows"),
    "empty.json": ("", " holds no rows"),
    "syntax.jsonl": ('{"text": "a"}\n\n{"text": "b}\n', ":3: the line is not valid JSON"),
    "syntax.json": ('[\n{"text": "a"},\n{"text": b}\n]', ":3: this is not valid JSON"),
    "one-line.json": ('[{"text": "a"}, {"text": "b"}, {"text": ""}]', r":1 \(row 3\): the column 'text' is empty"),
    "cut.json": ('[{"text": "a"}', ":1: this is not valid JSON"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', ":1: the key 'text' occurs twice"),
    "deep.jsonl": (nested(MAX_NESTING - 1) + "\n" + nested(MAX_NESTING), ":2: the row is nested deeper"),
    "deeper.json": (f"[{nested(100_000)}]", ":1: the row is nested deeper"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], " cannot be read"),
    "fake.parquet": ("text\na\n", " cannot be read"),
    "fake.xlsx": ("text\na\n", " cannot be read"),
    "pointer.csv": ("version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_name_the_file_the_line_and_the_cause(saved, name):
    content, message = FAULTS[name]
    with pytest.raises(UserError, match=f"^{name}{message}"):
        load(saved(name, content))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_a_row_past_the_size_limit_is_refused(saved, name, start):
    with pytest.raises(UserError, match=r"the row is longer than the limit of 16,000,000 characters"):
        load(saved(f"{name}.gz", gzip.compress(start.encode() + b"a" * (MAX_ROW_CHARACTERS + 9), 1)))
