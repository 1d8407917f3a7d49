"""The names of a source's columns, for a person to choose from."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.rows.reading import parse_row, read_records
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.tables import NoHeaderError

_ROWS = 20
_MOST_NAMES = 200


def column_names(files: Sequence[DataFile], source: SourceSpec) -> list[str]:
    """Of the first rows of the first file; none if it cannot be read."""
    names: list[str] = []
    try:
        for record in itertools.islice(read_records(files[0], source) if files else (), _ROWS):
            with suppress(SkippedRowError):
                names += parse_row(record.content, source)
    except NoHeaderError as error:
        names += error.columns
    except UserError:
        return []
    return [name for name in dict.fromkeys(names) if name.isprintable()][:_MOST_NAMES]
