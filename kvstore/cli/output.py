"""Tables for people and JSON for scripts. What users named is printed as text, never as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from kvstore.core.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    # In a pipe, nothing is wrapped.
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else 1000)


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        result.add_column(line(column), overflow="fold")
    for row in rows:
        result.add_row(*(line(str(cell)) for cell in row))
    return result


def report(data: Any, as_json: bool, *parts: RenderableType) -> None:
    if as_json:
        click.echo(json.dumps(data, indent=2))
        return
    for part in parts:
        console().print(line(part) if isinstance(part, str) else part)


def complain(level: str, message: str) -> None:
    click.echo(f"{level}: {printable(message)}", err=True)


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """In the largest unit of which there are at least two, or one to within a hundredth."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.0005 else "0 s"
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count = seconds / size
        if abs(count - 1) < 0.01:
            return f"1 {'day' if unit == 'days' else unit}"
        if count >= 1.99:
            break
    return f"{count:,.0f} {unit}" if count >= 10 else f"{round(count, 1):g} {unit}"


def parsed_by(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """An option's type. Older releases of click would drop a ValueError's message."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise click.ClickException(
                f"this command needs {package}: install the `{extra}` extra of tiered-kvstore, as"
                f' with `pip install ".[{extra}]"` in a clone'
            )


@contextmanager
def progress_bar(title: str, unit: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function that takes how many are done, and of how many. It draws on stderr."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TextColumn(unit))
    with Progress(*columns, console=console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
