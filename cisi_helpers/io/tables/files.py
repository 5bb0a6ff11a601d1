"""Read a table however it was saved, and write one that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from statistics import median_high

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cisi_helpers.errors import InputError, listing, reading
from cisi_helpers.io.atomic import Inputs, PathLike, atomic_file
from cisi_helpers.io.tables.layouts import CYCLE
from cisi_helpers.names import as_labels, label_text

KeepText = Callable[[str], bool]
type Source = str | pa.Buffer  # the name of a file, or its content

PARQUET = (".parquet", ".pq")
NUMBER_LIKE = r"^[+\-−]?[.,]?\d[\d.,]*([eE][+\-]?\d+)?$"
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]
_HEAD_LINES, _HEAD_BYTES = 300, 2**21
_SAMPLED_ROWS = 2000
_SPACES = " \t\r\n\u00a0\u202f\u200b\ufeff\0"
_GROUP_GAPS = " \u00a0\u202f'’"
_CODE = r"^(0\d+|\d{16,})$"  # as a number, it would lose its leading zeros or its last digits
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|median|count):?", re.IGNORECASE)
_NOTE = re.compile(r"[#`].*|\S+( \S+){2,}")
_NEEDS_GUARD = rf"'*([=+\-@\t\r]|({'|'.join(_MISSING[1:])})$)"


def read_table(path: PathLike, text: bool | Callable[[str], bool] = False) -> pd.DataFrame:
    """Read a table from delimited text, an Excel workbook, Parquet or FCS.

    The encoding, the separator and the decimal mark are taken from the file. Titles above the
    header, empty rows, unnamed empty columns, copies of a column and stray spaces are left out.

    Parameters
    ----------
    path : str or Path
        The file. Text may be compressed (``.gz``, ``.bz2``, ``.zst``).
    text : bool or callable
        True keeps every column as it was typed, so that the label "1.10" is not the number 1.1.
        A function of the column's name keeps only some.

    Returns
    -------
    DataFrame
        Rows are numbered from 0. A column without a name is called ``Unnamed: 0`` and so on.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from cisi_helpers.io import read_table
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "sheet.csv"
    >>> _ = path.write_text("Run 3\\n\\ncore;dose\\n1.10;0,5\\n1.1;2,5\\n")
    >>> read_table(path, text=lambda name: name == "core").to_dict("list")
    {'core': ['1.10', '1.1'], 'dose': [0.5, 2.5]}
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    keep_text = text if callable(text) else lambda name: text
    with reading(path, f"a {suffix} table" if suffix else "a table"):
        if suffix == ".fcs":
            frame = _read_fcs(path)
        elif suffix in PARQUET:
            frame = _read_parquet(path, keep_text)
        elif suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"):
            frame = _read_delimited(_sheet_as_tsv(path), keep_text, separators="\t")
        else:
            try:
                frame = _read_delimited(str(path), keep_text)
            except csv.Error as error:
                raise ValueError(f"{error}. Look for an unclosed quote.") from error
    firsts: dict[str, pd.Series] = {}
    kept = []
    for name, column in frame.items():
        first = firsts.get(name, firsts.get(re.sub(r"\.\d+$", "", name)))  # as R and pandas rename
        is_padding = name.startswith("Unnamed: ") and column.isna().all()
        kept.append(not is_padding and not column.equals(first))
        firsts.setdefault(name, column)
    return frame if all(kept) else frame.loc[:, kept].copy(deep=False)


def read_text(path: PathLike) -> str:
    """Read UTF-8, UTF-16 with a byte-order mark, or Windows-1252, compressed or not.

    These include what Excel saves as "CSV UTF-8", "Unicode Text" and "CSV".
    """
    with reading(Path(path), "text"):
        return _open(str(path)).read()


def write_table(
    frame: pd.DataFrame, path: PathLike, index: bool = False, inputs: Inputs = ()
) -> None:
    """Write a table as CSV, or as tab-separated text or Parquet if the suffix says so.

    Text that a spreadsheet would run as a formula gets an apostrophe before it, which
    :func:`read_table` takes off again. The file is written whole or not at all.

    Parameters
    ----------
    frame : DataFrame
    path : str or Path
    index : bool
        Whether the row labels become the first column.
    inputs : iterable of paths
        Files that must not be replaced.
    """
    suffix = Path(path).suffix.lower()
    if index:
        labels = ["" if name is None else name for name in frame.index.names]
        frame = frame.reset_index(names=labels, allow_duplicates=True)
    frame = frame.rename(columns=str)
    with atomic_file(path, inputs) as draft:
        if suffix in PARQUET:
            frame.to_parquet(draft, index=False)
            return
        names = _guarded(frame.columns).to_pylist()
        table = pa.table([_guarded(column) for _, column in frame.items()], names)
        options = pyarrow.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
        with pa.output_stream(str(draft)) as stream:
            pyarrow.csv.write_csv(table, stream, options)


def _guarded(column: pd.Series | pd.Index) -> pa.Array:
    """Put an apostrophe before text that would be read as a formula or as a missing value."""
    if pd.api.types.is_numeric_dtype(column):
        return pa.array(column, from_pandas=True)
    codes, labels = pd.factorize(column)
    unsafe = re.compile(rf"(?![+\-]\d+(\.\d+)?$){_NEEDS_GUARD}")
    guarded = [f"'{text}" if unsafe.match(text) else text for text in map(str, labels)]
    return pa.array(guarded, pa.string()).take(pa.array(codes, mask=codes < 0))


def _read_fcs(path: Path) -> pd.DataFrame:
    from flowio import FlowData

    data = FlowData(str(path))
    channels, stains = data.pnn_labels, [stain.strip() for stain in data.pns_labels]
    pairs, counts = list(zip(channels, stains, strict=True)), Counter(stains)
    if any(re.fullmatch(CYCLE, name, re.IGNORECASE) for name in (*channels, *stains)):
        names = [f"{channel}:{stain or channel}" for channel, stain in pairs]  # as in CODEX's CSV
    else:
        names = [s if s and counts[s] == 1 else f"{s} {channel}".strip() for channel, s in pairs]
    return pd.DataFrame(data.as_array(), columns=names)


def _read_parquet(path: Path, keep_text: KeepText) -> pd.DataFrame:
    frame = pd.read_parquet(path).rename(columns=str)
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    for name in filter(keep_text, frame.columns):
        frame[name] = as_labels(frame[name]).astype(object)
    return frame


def _sheet_as_tsv(path: Path) -> pa.Buffer:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as book:
        sheets = [book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names]
    filled = [sheet for sheet in sheets if sheet.height > 1 and sheet.width > 1] or sheets[:1]
    if len(filled) > 1:
        names = listing(sheet.name for sheet in filled)
        raise InputError(f"{path} has tables on several sheets: {names}. Save one as its own file.")
    return _as_tsv(map(label_text, row) for row in filled[0].to_python())


# Delimited text. Faults are raised as ValueError, and ``reading`` adds the name of the file.


def _read_delimited(source: Source, keep_text: KeepText, separators: str = "\t;,|") -> pd.DataFrame:
    """The table in delimited text, with each column in the type that fits all of its fields."""
    head = list(islice(_open(source, _HEAD_BYTES), _HEAD_LINES))
    separator = max(separators, key=lambda candidate: _agreement(head, candidate))
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows, ends = zip(*((row, reader.line_num) for row in reader), ([], 0), strict=True)
    place, names = _header(list(rows))

    def read_as_text(lines: Iterable[str]) -> tuple[pa.Table, str]:
        even = _as_tsv(_even_rows(lines, separator, rows[place], len(names), ends[place]))
        table = _read_csv(even, names, [False] * len(names), "\t", ".", 0)
        return table, _decimal_mark(table, keep_text, separator)

    # The first rows show which columns hold numbers, and Arrow reads those straight as such.
    sample, mark = read_as_text(head)
    sample = _typed_table(sample, keep_text, mark)
    numeric = [c.type == pa.float64() and c.null_count < len(c) for c in sample.columns]
    table = None
    if any(numeric) and f'{separator} "' not in "".join(head):  # Arrow takes such a quote for text
        with suppress(pa.ArrowInvalid):
            table = _read_csv(source, names, numeric, separator, mark, ends[place])
    if table is None:  # some row is of another length, or some field is no plain number or UTF-8
        table, mark = read_as_text(_open(source))
    table = _typed_table(table, keep_text, mark)
    for at, column in enumerate(table.columns):
        if column.type == pa.float64():
            with suppress(pa.ArrowInvalid):  # it has fractions
                table = table.set_column(at, names[at], column.cast(pa.int64()))
        elif _any(column, "\n") and _open(source).read().count('"') % 2:
            raise csv.Error(f"a field of {names[at]!r} runs over several lines")
    frame = table.to_pandas(split_blocks=True, self_destruct=True)
    pa.default_memory_pool().release_unused()
    return frame


def _open(source: Source, most: int | None = None) -> io.TextIOWrapper:
    """The text of a file, or the whole lines among its first ``most`` bytes."""
    from bs4 import UnicodeDammit

    with pa.input_stream(source) as stream:
        data = stream.read(most) or b"\n"  # the library warns about no bytes at all
    if len(data) == most:  # end at a line break, and on an even byte for UTF-16
        data = data[: (max(map(data.rfind, b"\r\n")) + 1) // 2 * 2]
    text = str(UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup)
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")


def _as_tsv(rows: Iterable[Iterable[str]]) -> pa.Buffer:
    """Rows as tab-separated UTF-8."""
    text = io.TextIOWrapper(data := io.BytesIO(), "utf-8", newline="", write_through=True)
    csv.writer(text, delimiter="\t").writerows(rows)
    return pa.py_buffer(data.getvalue() or b"\n")


def _filled(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def _agreement(lines: list[str], separator: str) -> int:
    """How many lines a separator cuts into the same number of fields."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _header(rows: list[list[str]]) -> tuple[int, list[str]]:
    """The header's last row, and the names in it. A blank one is named as pandas names it."""
    if not (full := {at: count for at, row in enumerate(rows) if (count := _filled(row))}):
        raise ValueError("it is empty.")
    usual = median_high([count for count in full.values() if count > 1] or [1])
    width = median_high(len(rows[at]) for at in full if full[at] >= usual)
    for place in full:
        header = rows[place]
        # Titles and notes are emptier. pandas leaves the index's name blank, and R leaves it out.
        unnamed_index = not header[0].strip() or 1 < full[place] == len(header) == width - 1
        is_note = header[0].startswith("#") and len(header) != width
        if full[place] + unnamed_index >= 0.8 * usual and not is_note:
            break
    n_numbers = sum(bool(re.match(NUMBER_LIKE, field)) for field in header)
    if 2 * n_numbers > len(header) and any(re.fullmatch(r"-?\d+[.,]\d+", f) for f in header):
        raise ValueError(f"row {place + 1} has numbers, not column names. Add a row of names.")
    below = rows[place + 1]
    if 2 * len(set(header)) < len(header) == len(below) and "ObjectNumber" in below:
        place += 1  # CellProfiler writes the object's name above each measurement's
        header = [f"{upper}_{lower}" for upper, lower in zip(header, below, strict=True)]
    body = [rows[at] for at in full if at > place]
    if body and all(len(row) == len(header) + 1 and row[-1].strip() for row in body):
        header = ["", *header]
    if not any(_filled(row[len(header) :]) for row in body):  # the rows end in a separator
        header = header + [""] * (width - len(header))
    trimmed = [" ".join(field.strip(_SPACES).split()) for field in header]
    names = _unguard(pa.array(trimmed, pa.string())).to_pylist()
    suffix = ".1" * any(name.startswith("Unnamed: ") for name in names)  # it was saved twice
    return place, [name or f"Unnamed: {at}{suffix}" for at, name in enumerate(names)]


def _even_rows(
    lines: Iterable[str], separator: str, header: list[str], width: int, skip: int
) -> Iterator[list[str]]:
    """The rows, all equally long, without the headers of tables that were pasted below."""
    reader = csv.reader(islice(lines, skip, None), delimiter=separator, skipinitialspace=True)
    start = 1 if len(header) > 2 else 0  # the first name may come with a byte-order mark
    for row in reader:
        if _filled(row[width:]):
            raise ValueError(
                f"Line {skip + reader.line_num} has {len(row)} fields, but the header has {width}. "
                "Look there for a stray separator, or a decimal comma without quotes."
            )
        if width == 1 or row[start:] != header[start:]:
            yield row[:width] + [""] * (width - len(row))


def _read_csv(
    source: Source, names: list[str], numeric: list[bool], sep: str, mark: str, skip: int
) -> pa.Table:
    """Read the rows that are not empty, as floats where ``numeric`` and else as tidy text."""
    types = {str(at): pa.float64() if it else pa.string() for at, it in enumerate(numeric)}
    table = pyarrow.csv.read_csv(
        pa.input_stream(source),
        pyarrow.csv.ReadOptions(column_names=list(types), skip_rows=skip, block_size=_HEAD_BYTES),
        pyarrow.csv.ParseOptions(delimiter=sep, newlines_in_values=not any(numeric)),  # it is slow
        pyarrow.csv.ConvertOptions(column_types=types, decimal_point=mark, null_values=_MISSING),
    )
    table = pa.table([_tidy(c) if c.type == pa.string() else c for c in table.columns], names)
    if all(column.null_count for column in table.columns):
        return table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    return table


def _ends_in_footer(table: pa.Table) -> bool:
    first, *rest = (str(column[-1]) for column in table.columns if column[-1].is_valid)
    if rest:
        return bool(_SUMMARY.fullmatch(first)) and all(re.match(NUMBER_LIKE, f) for f in rest)
    return table.num_columns > 2 and bool(_NOTE.fullmatch(first))


def _typed_table(table: pa.Table, keep_text: KeepText, mark: str) -> pa.Table:
    """Drop the totals and notes at the end, and give each column of text its type."""
    while len(table) > 1 and _ends_in_footer(table):
        table = table.slice(0, len(table) - 1)
    for at, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.type == pa.string():
            typed = _unguard(column) if keep_text(name) else _typed(column, mark)
            table = table.set_column(at, name, typed)
    return table


def _tidy(fields: pa.Array) -> pa.Array:
    """Trim the fields, and turn the words for "missing" into nulls."""
    fields = pc.replace_substring(pc.utf8_trim(fields, _SPACES), "\u00a0", " ")
    return pc.if_else(pc.is_in(fields, pa.array(_MISSING)), pa.scalar(None, fields.type), fields)


def _number(mark: str) -> str:
    gaps = _GROUP_GAPS + ("," if mark == "." else ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{gaps}]\d{{3}})+)"
    return rf"^[+\-−]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+\-]?\d+)?|(?i:inf|infinity))$"


def _decimal_mark(table: pa.Table, keep_text: KeepText, separator: str) -> str:
    """Tell a decimal point from a decimal comma by which of them explains more fields."""
    sample = table.take(np.arange(0, len(table), 1 + len(table) // _SAMPLED_ROWS))
    measured = [sample[at] for at, name in enumerate(table.column_names) if not keep_text(name)]
    fields = pa.chunked_array([chunk for c in measured for chunk in c.chunks], pa.string())
    point, comma = (fields.filter(pc.match_substring_regex(fields, _number(m))) for m in ".,")
    if not point.equals(comma):
        return "." if len(point) >= len(comma) else ","
    either = point.filter(pc.match_substring(point, ","))
    if len(either) and separator != ";":
        raise ValueError(
            f"{either[0].as_py()!r} could hold a decimal comma or a thousands separator. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return "," if len(either) else "."


def _any(fields: pa.Array, text: str) -> bool:
    return fields.type == pa.string() and bool(pc.any(pc.match_substring(fields, text)).as_py())


def _all(fields: pa.Array, pattern: str) -> bool:
    parts = (fields[:10], fields)  # the first few usually settle it
    return all(pc.all(pc.match_substring_regex(p, pattern), min_count=0).as_py() for p in parts)


def _unguard(fields: pa.Array) -> pa.Array:
    pattern = f"^'({_NEEDS_GUARD})"
    return pc.replace_substring_regex(fields, pattern, r"\1") if _any(fields, "'") else fields


def _typed(fields: pa.Array, mark: str) -> pa.Array:
    """Turn tidy fields into floats or truth values if all of them are such."""
    if fields.null_count < len(fields) and _all(fields, "(?i)^(true|false)$"):
        return fields.cast(pa.bool_())
    is_code = _all(fields, r"^-?\d+$") and pc.any(pc.match_substring_regex(fields, _CODE)).as_py()
    if is_code or not _all(fields, _number(mark)):
        return _unguard(fields)
    plain = pc.replace_substring_regex(fields, f"[{_GROUP_GAPS}{',' if mark == '.' else '.'}]", "")
    return pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-").cast(pa.float64())
