"""From a raw row to its content, if the source's `where` and `redact` let it pass."""

from mixtune.spec import SourceSpec
from mixtune_data.examples.fitting import Recipe
from mixtune_data.examples.tally import RowCase, Tally
from mixtune_data.rows.reading import parse_row
from mixtune_data.rows.record import Row
from mixtune_data.rows.shapes import RowContent, read_row
from mixtune_data.rows.where import require_match
from mixtune_data.rows.windows import RawRow
from mixtune_data.sensitive.screen import Screen


def admitted(row: RawRow, recipe: Recipe, tally: Tally, *, has_template: bool) -> RowContent:
    """Raises `SkippedRowError` for the caller to count."""
    values = chosen_values(row, recipe.source, tally)
    content = read_row(values, recipe.source, has_template=has_template, version=recipe.version)
    return screened(content, row, recipe.source, tally) if recipe.screened else content


def chosen_values(row: RawRow, source: SourceSpec, tally: Tally) -> Row:
    values = parse_row(row.content, source)
    if source.where is not None:
        require_match(source.where, values, tally.tested_columns)
    return values


def screened(content: RowContent, row: RawRow, source: SourceSpec, tally: Tally) -> RowContent:
    screen = Screen(source.redact)
    shapes = screen.shapes(content.shapes)
    if not screen.found:
        return content
    for kind, described in screen.found.items():
        tally.found(kind, RowCase(row.file, row.line, described))
    screen.require_trainable()
    return content._replace(shapes=shapes)
