"""CSV parsing that detects the separator, title rows and decimal commas, with line numbers in its errors."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from flyvla.errors import UserError, require
from flyvla.geometry import Array

SEPARATORS = ",;\t| "
MAX_BYTES = 256 << 20
MAX_TITLE_ROWS = 50
NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
NUMERIC_PREFIX_PATTERN = re.compile(r"[+\-\u2212]?([.,]?\d|nan$|inf$)", re.IGNORECASE)
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"

# Maps the name of each column to the headings that it may have in a file.
ColumnHeadings = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class CsvTable:
    """The requested columns of a CSV file, as text."""

    path: Path
    separator: str
    line_numbers: list[int]  # the line in the file of each row
    columns: dict[str, list[str]]  # the cells of each requested column that the file has
    footer_row_count: int = 0  # rows dropped from the end of a log
    truncated_row_count: int = 0  # 1 if the last row of a log was incomplete and was dropped

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def format_location(self, row: int) -> str:
        """Return the path and the line number of the row at index `row`, for an error message."""
        return f"{self.path}, line {self.line_numbers[row]}"

    def select_rows(self, rows: Array) -> "CsvTable":
        """Return a table with only the rows at the indices `rows`."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, line_numbers=[self.line_numbers[row] for row in rows], columns=columns)

    def reject_rows(self, is_invalid: Array, cause: str) -> None:
        """Raise a UserError with `cause` for the first row at which `is_invalid` is true."""
        if is_invalid.any():
            raise UserError(f"{self.format_location(int(is_invalid.argmax()))}: {cause}")

    def parse_numbers(self, name: str, default: float | None = None) -> Array:
        """Return the column `name` as finite floats. An empty cell is `default`, or an error if that is None."""
        values = []
        for row, cell in enumerate(self.columns[name]):
            text = cell.replace("\N{MINUS SIGN}", "-")
            value = float(text.replace(",", ".")) if NUMBER_PATTERN.fullmatch(text) else math.nan if text else default
            if value is None or not math.isfinite(value):
                raise UserError(f'{self.format_location(row)}: {name} is "{cell}", expected a number.')
            if "," in text and not self._has_decimal_commas:
                raise UserError(
                    f'{self.format_location(row)}: {name} is "{cell}", whose comma could mark thousands or decimals. '
                    "Write every number with the same decimal mark, and no thousands separator."
                )
            values.append(value)
        return np.array(values)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether a comma in a number is unambiguously the decimal mark."""
        numeric_cells = [
            cell for cells in self.columns.values() for cell in cells if NUMBER_PATTERN.fullmatch(cell.lstrip("\u2212"))
        ]
        comma_cells = (cell for cell in numeric_cells if "," in cell)
        could_mark_thousands = self.separator != ";" and all(map(THOUSANDS_PATTERN.fullmatch, comma_cells))
        return not could_mark_thousands and not any("." in cell for cell in numeric_cells)


@dataclass(frozen=True)
class _Header:
    separator: str
    line_number: int
    cells: list[str]


def read_table(path: Path, required: ColumnHeadings, optional: ColumnHeadings, is_log: bool = False) -> CsvTable:
    """Read the `required` and `optional` columns of the CSV file at `path`.

    A column matches any of its headings, ignoring case. The header is the first row with all `required` columns.
    With `is_log`, footer rows and an incomplete last row are dropped and counted.
    """
    require(
        not path.is_file() or path.stat().st_size <= MAX_BYTES,
        f"{path} is larger than {MAX_BYTES >> 20} MB. Split it into several files.",
    )
    try:
        # Invalid bytes are an error only in the requested columns.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    header = _detect_header(path, text, required)
    column_count = len(header.cells)
    column_indices = _map_columns(path, header, {**required, **optional})

    table = CsvTable(path, header.separator, line_numbers=[], columns={name: [] for name in column_indices})
    # These describe whole rows, which the table does not store.
    cell_counts = []
    has_numbers = []
    first_cells = []
    for line_number, cells in _iter_rows(path, text, header.separator):
        if line_number > header.line_number and any(cells):
            # An unclosed quote would merge the following rows into one cell.
            require(
                "\n" not in "".join(cells),
                f"{path}, line {line_number}: a cell spans several lines. Check for an unclosed quote.",
            )
            table.line_numbers.append(line_number)
            cell_counts.append(len(cells) if any(cells[column_count:]) else min(len(cells), column_count))
            has_numbers.append(any(map(NUMERIC_PREFIX_PATTERN.match, cells)))
            first_cells.append(cells[0])
            for name, index in column_indices.items():
                table.columns[name].append(cells[index] if index < len(cells) else "")
    if is_log and len(table):
        table = _drop_log_tail(table, cell_counts=cell_counts, has_numbers=has_numbers, first_cells=first_cells)
    require(len(table), f"{path} has no rows below its header.")
    _validate_cells(table, np.array(cell_counts[: len(table)]), column_count)
    return table


def _drop_log_tail(
    table: CsvTable, cell_counts: list[int], has_numbers: list[bool], first_cells: list[str]
) -> CsvTable:
    """Drop footer rows, and then the last row if it has fewer cells than every other row."""

    def is_footer(row: int) -> bool:
        is_numeric = NUMERIC_PREFIX_PATTERN.match
        has_label = is_numeric(first_cells[0]) and not is_numeric(first_cells[row] or "0")
        return bool(has_label) or not has_numbers[row]

    row_count = len(table)
    while row_count > 1 and is_footer(row_count - 1):
        row_count -= 1
    truncated_count = int(cell_counts[row_count - 1] < min(cell_counts[: row_count - 1], default=0))
    data_rows = table.select_rows(np.arange(row_count - truncated_count))
    return replace(data_rows, footer_row_count=len(table) - row_count, truncated_row_count=truncated_count)


def _validate_cells(table: CsvTable, cell_counts: Array, column_count: int) -> None:
    # Spaces cannot delimit an empty cell, so a missing cell would shift the rest of its row.
    is_misaligned = cell_counts != column_count if table.separator == " " else cell_counts > column_count
    table.reject_rows(
        is_misaligned,
        f"it has {cell_counts[is_misaligned.argmax()]} cells, and the header has {column_count}. "
        f'Quote any cell that contains "{table.separator}".',
    )
    for name, cells in table.columns.items():
        is_undecodable = np.array([REPLACEMENT_CHARACTER in cell for cell in cells])
        table.reject_rows(is_undecodable, f"{name} is not UTF-8 text. Save the file as UTF-8.")


def _detect_header(path: Path, text: str, required: ColumnHeadings) -> _Header:
    """Try every separator on the first lines of `text`, and return the row that best matches `required`."""

    def find_missing_columns(header: _Header) -> list[str]:
        return [headings[0] for headings in required.values() if not _find_column_indices(header, headings)]

    def get_sort_key(header: _Header) -> tuple[int, bool, int, int]:
        # A space is the separator only if no other separator matches as many columns.
        return len(find_missing_columns(header)), header.separator == " ", -len(header.cells), header.line_number

    first_lines = "".join(itertools.islice(io.StringIO(text), MAX_TITLE_ROWS + 1))
    candidates = [
        _Header(separator, line_number, cells)
        for separator in SEPARATORS
        for line_number, cells in _iter_rows(path, first_lines, separator)
    ]
    require(candidates, f"{path} is empty.")
    header = min(candidates, key=get_sort_key)
    if missing_columns := find_missing_columns(header):
        require(REPLACEMENT_CHARACTER not in first_lines, f"{path} is not UTF-8 text. Save it as UTF-8.")
        raise UserError(
            f"{path} has no column {', '.join(missing_columns)}. "
            f"Line {header.line_number} has: {', '.join(header.cells)[:300]}."
        )
    if header.separator == " ":
        # In "# timestamp tx ty", the comment marker is not a column.
        return replace(header, cells=[cell for cell in header.cells if cell.strip("#%")])
    return header


def _map_columns(path: Path, header: _Header, columns: ColumnHeadings) -> dict[str, int]:
    """Return the index in `header` of each of `columns` that it has."""
    column_indices = {}
    for name, headings in columns.items():
        indices = _find_column_indices(header, headings)
        require(
            len(indices) < 2,
            f"{path}, line {header.line_number}: {len(indices)} columns could be {name}. Rename all but one.",
        )
        if indices:
            column_indices[name] = indices[0]
    return column_indices


def _find_column_indices(header: _Header, headings: Sequence[str]) -> list[int]:
    expected = {heading.casefold() for heading in headings}
    # Loggers often write their header as a comment.
    return [index for index, cell in enumerate(header.cells) if cell.lstrip("#% ").casefold() in expected]


def _iter_rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row of `text`. Errors name `path`."""
    text = text.replace("\t", " ") if separator == " " else text
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check for an unclosed quote.") from error
