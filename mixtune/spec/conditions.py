"""Internal: what a source's `where` may hold. It is checked here, and evaluated where the rows are read."""

import ast
import functools
import re
import warnings

FUNCTIONS = ("len", "lower", "column")
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_ALLOWED = (
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div),
    *(ast.Compare, ast.cmpop, ast.Name, ast.Attribute, ast.Subscript, ast.Call),
    *(ast.Constant, ast.List, ast.Tuple, ast.Load),
)
_MOST_PARTS = 2000
_MOST_DEPTH = 50
_EXAMPLE = "such as \"rating >= 4 and lang == 'en'\""
_SLIPS = {
    r"(?<![=!<>])=(?!=)": "compare with ==",
    r"&|\||\b(AND|OR|NOT|IN)\b|!(?!=)": "write and, or, not and in, as words in small letters",
    r"<>": "write != for unequal",
    r"[‘’“”]": "use straight quotes",
    r"`|\b(class|from)\b|\w +(?!and\b|or\b|not\b|in\b|is\b)(?<!and )(?<!or )(?<!not )(?<!in )(?<!is )\w": (
        "write a column's spaces as _, or name it as column('NAME')"
    ),
}


@functools.lru_cache(maxsize=256)
def parse_condition(text: str) -> ast.expr:
    """Raises `ValueError` with what it should be."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"should be a condition {_EXAMPLE}{_advice(text)}") from None
    parts = list(ast.walk(tree))
    if len(parts) > _MOST_PARTS or _is_too_deep(tree):
        raise ValueError("should be a shorter condition")
    if not all(map(_is_allowed, parts)):
        raise ValueError(f"should only compare columns, and call only {', '.join(FUNCTIONS)}{_advice(text)}")
    if not columns_in(tree):
        raise ValueError(f"should name a column, without quotes around it, {_EXAMPLE}")
    return tree


def columns_in(node: ast.AST) -> list[str]:
    """Each by its path, as in `meta.lang`."""
    if (path := column_path(node)) is not None:
        return [path]
    inner = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return list(dict.fromkeys(path for child in inner for path in columns_in(child)))


def column_path(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) if name.lower() not in CONSTANTS:
            return name
        case ast.Call(func=ast.Name(id="column"), args=[ast.Constant(value=str(name))]):
            return name
        case ast.Attribute(value=outer, attr=step) if root := column_path(outer):
            return f"{root}.{step}"
        case ast.Subscript(value=outer, slice=ast.Constant() | ast.UnaryOp(operand=ast.Constant()) as index):
            root = column_path(outer)
            return root and f"{root}.{ast.unparse(index).strip(chr(39))}"
    return None


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="len" | "lower"), args=[_], keywords=[]):
            return True
        case ast.Call() | ast.Attribute() | ast.Subscript():
            return column_path(node) is not None
        case ast.Constant(value=value):
            return value is None or isinstance(value, str | int | float)
    return isinstance(node, _ALLOWED)


def _is_too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(_MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)


def _advice(text: str) -> str:
    unquoted = re.sub(r"""'[^']*'|"[^"]*\"""", "''", text)
    return next((f" ({advice})" for slip, advice in _SLIPS.items() if re.search(slip, unquoted)), "")
