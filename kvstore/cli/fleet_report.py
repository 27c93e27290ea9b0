"""How many nodes' answers are printed, and what they make the exit status."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from kvstore.cli.fleet import Answer, Node
from kvstore.cli.output import complain, report, table
from kvstore.client.admin_client import Reply

_MOST_NAMED = 8


def replies(answers: Sequence[Answer]) -> list[Reply]:
    return [answer.reply for answer in answers if not answer.error]


def by_node(answers: Sequence[Answer]) -> dict[str, Any]:
    """The JSON of many nodes. Each entry has the fields that one node's JSON has."""
    entries = []
    for answer in answers:
        entry = {"service": str(answer.node.address), "node_name": answer.node.name}
        if answer.error:
            entry["skipped" if answer.is_skipped else "error"] = str(answer.error)
        entries.append(entry | answer.reply)
    return {"nodes": entries}


def node_table(
    columns: Sequence[str],
    answers: Sequence[Answer],
    row: Callable[[Reply], Sequence[object]],
    total: Sequence[object] = (),
) -> Table:
    """A row for each node, and one for the total."""
    rows: list[list[object]] = []
    for answer in answers:
        if answer.error:
            cells: Sequence[object] = ["skipped" if answer.is_skipped else "FAILED"]
        else:
            cells = row(answer.reply)
        rows.append([answer.node.label, *cells])
    if total and (answered := len(replies(answers))):
        rows.append([f"total ({answered} of {len(answers)})", *total])
    result = table(["node", *columns], rows)
    result.columns[0].no_wrap = True
    return result


def name_nodes(nodes: Sequence[Node]) -> str:
    more = f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else ""
    return ", ".join(node.label for node in nodes[:_MOST_NAMED]) + more


def report_nodes(
    answers: Sequence[Answer], as_json: bool, *parts: RenderableType, **fields: Any
) -> None:
    """Exits with 1 if a node failed, or if all were skipped."""
    skipped = [f"skipped {a.node}: {a.error}" for a in answers if a.is_skipped and replies(answers)]
    report(by_node(answers) | fields, as_json, *parts, *skipped)
    exit_on_failure(answers)


def exit_on_failure(answers: Sequence[Answer]) -> None:
    failed = [each for each in answers if each.has_failed] if replies(answers) else answers
    for answer in failed:
        complain("error", f"{answer.node}: {answer.error}")
    if failed:
        sys.exit(1)
