"""What the generators share."""

import ast
import inspect
import itertools


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def one_line(text):
    return " ".join(text.split())


def attribute_docstrings(cls):
    """The string under each annotated attribute of a class, by the attribute's name."""
    body = ast.parse(inspect.getsource(cls)).body[0].body
    return {
        field.target.id: one_line(after.value.value)
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
