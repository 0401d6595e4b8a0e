"""Run a notebook cell on a rank."""

import ast
import itertools
import linecache
import sys
from typing import Any

_numbers = itertools.count(1)


def shell() -> Any:
    """The running IPython, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def label(file: str) -> str:
    """`In[3]` in place of the made-up file name that IPython gives a cell."""
    named = ipython.compile.format_code_name(file) if (ipython := shell()) else None
    return str(named[1]) if named else file


def label_site(site: str) -> str:
    """The same for a "file:line"."""
    file, colon, line = site.rpartition(":")
    return label(file) + colon + line


def running_cell() -> str | None:
    """The name that the notebook gives the cell that is running, if it is a `%%ranks` cell."""
    inputs = shell().history_manager.input_hist_raw  # the first entry is empty, and the n-th is In[n]
    return f"In[{len(inputs) - 1}]" if inputs[-1].lstrip().startswith("%%ranks") else None


def remember(source: str, name: str | None = None) -> str:
    """Check the syntax, and give the source a file name under which tracebacks find its lines."""
    name = name or f"<ranks cell {next(_numbers)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    compile(source, name, "exec")
    return name


# These run on a rank, where `__main__` is an empty module that holds the cells' variables.


def run_cell(source: str, name: str) -> None:
    """As in a notebook, a final expression is shown unless it is None or ends in a semicolon."""
    variables = vars(sys.modules["__main__"])
    tree = ast.parse(source, name)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or source.rstrip().endswith(";"):
        exec(compile(tree, name, "exec"), variables)
        return
    tree.body.pop()
    exec(compile(tree, name, "exec"), variables)
    value = eval(compile(ast.Expression(last.value), name, "eval"), variables)
    if value is not None:
        print(repr(value))


def get_variable(name: str) -> object:
    variables = vars(sys.modules["__main__"])
    if name not in variables:
        raise NameError(f"no cell has set {name!r} on this rank")
    return variables[name]


def set_variable(name: str, value: object) -> None:
    setattr(sys.modules["__main__"], name, value)
