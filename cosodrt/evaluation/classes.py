"""Reading the super-class of each group from a CSV file, as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path

from cosodrt.errors import InputError, first_line
from cosodrt.masks import indented_list, normalise_name

_DELIMITERS = ",;\t|"
_GROUP_HEADING = re.compile(r"groups?([ _-]?name)?")
_CLASS_HEADING = re.compile(r"(super[ _-]?)?class(es)?([ _-]?name)?")

_Table = list[list[str]]


def read_classes(path: Path, groups: Collection[str]) -> dict[str, list[str]]:
    """Read which super-class each group belongs to.

    Args:
        path: A CSV file with a column of groups and a column of classes. Rows that name none of `groups`, such as
            titles, are skipped.
        groups: The names of the groups, each of which must have a class.

    Returns:
        The groups of each class, by the class's name.
    """
    wanted = set(map(_key, groups))
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = [_parse(text, delimiter) for delimiter in _DELIMITERS]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f'Cannot read {path} ({first_line(error)}); expected CSV text. Save it as "CSV UTF-8".'
        ) from error
    table = max(tables, key=lambda table: max(_matches(table, wanted)))
    first, group_column, class_column = _layout(table, wanted, path)

    class_of: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for number, row in enumerate(table[first:], first + 1):
        group, name = _key(row[group_column]), row[class_column]
        if group in wanted and name:
            name = spellings.setdefault(_key(name), name)
            if class_of.setdefault(group, name) != name:
                raise InputError(
                    f"{path}, row {number}: '{row[group_column]}' is in both '{class_of[group]}' and "
                    f"'{name}'; expected one class for each group. Remove one of its rows."
                )
    if missing := [group for group in groups if _key(group) not in class_of]:
        raise InputError(
            f"{path} gives no class for these groups. Give each a row with its folder's name and its class:"
            + indented_list(missing)
        )
    return {name: [g for g in groups if class_of[_key(g)] == name] for _, name in sorted(spellings.items())}


def _key(name: str) -> str:
    """Normalise a name so that case, spacing, full-width letters and a final full stop do not affect matching."""
    return normalise_name(" ".join(unicodedata.normalize("NFKC", name).split())).removesuffix(".")


def _parse(text: str, delimiter: str) -> _Table:
    """Split CSV text into rows that are padded to equal length, and collapse the white space in each cell."""
    rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
    width = max([2, *map(len, rows)])
    return [[" ".join(cell.split()) for cell in row] + [""] * (width - len(row)) for row in rows]


def _matches(table: _Table, wanted: set[str]) -> list[int]:
    """Return, for each column, how many of the groups it names."""
    return [len(wanted.intersection(map(_key, column))) for column in zip_longest(*table)] or [0]


def _layout(table: _Table, wanted: set[str], path: Path) -> tuple[int, int, int]:
    """Return the indices of the first row of data, the column of groups and the column of classes."""
    for index, row in enumerate(table):
        group_columns, class_columns = (
            [column for column, cell in enumerate(row) if heading.fullmatch(_key(cell))]
            for heading in (_GROUP_HEADING, _CLASS_HEADING)
        )
        if len(group_columns) == len(class_columns) == 1:
            return index + 1, group_columns[0], class_columns[0]

    matches = _matches(table, wanted)
    if not any(matches):
        raise InputError(
            f"{path} names none of the groups, such as '{min(wanted)}'; expected rows of group and class. "
            'Use the names of the mask folders, and save it as "CSV UTF-8".'
        )
    group_column = matches.index(max(matches))
    rows = [row for row in table if _key(row[group_column]) in wanted]
    others = {column for row in rows for column, cell in enumerate(row) if cell} - {group_column}
    if len(others) != 1:
        raise InputError(
            f"{path} has {len(others)} columns beside the groups; expected one, with their classes. "
            "Head the two columns to use with 'group' and 'class'."
        )
    return 0, group_column, others.pop()
