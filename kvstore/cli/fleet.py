"""The nodes that `--service` names, which are asked at once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import click

from kvstore.cli.discovery import resolve, without_spare_family
from kvstore.client.admin_client import AdminClient, Reply
from kvstore.client.blocking import on_new_thread
from kvstore.core.address import Address
from kvstore.core.errors import KVStoreError, UnavailableError


class NotHereError(KVStoreError):
    """A node lacks what a command is about. That is a failure only if every node does."""


@dataclass(eq=False)
class Node:
    address: Address
    _client: AdminClient | None = None
    # Why it could not be surveyed. It is then not asked, so that it costs only one timeout.
    problem: Exception | None = None
    # From the survey. It is empty if that failed, or if there is only one address.
    status: Reply = field(default_factory=dict)
    # For tables: its name, unless it has none or shares it with another node.
    label: str = ""

    @property
    def client(self) -> AdminClient:
        if self.problem:
            raise self.problem
        assert self._client
        return self._client

    @property
    def name(self) -> str:
        return str(self.status.get("node_name", ""))

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.name else str(self.address)


@dataclass
class Answer:
    node: Node
    reply: Reply = field(default_factory=dict)
    error: Exception | None = None

    @property
    def is_skipped(self) -> bool:
        return isinstance(self.error, NotHereError)

    @property
    def has_failed(self) -> bool:
        return bool(self.error) and not self.is_skipped


def predates_fleets(status: Reply) -> bool:
    """Whether the service is of a release without tenants, fleet pins and savings."""
    return not status["node_name"]


def ask(nodes: Iterable[Node], question: Callable[[Node], Reply]) -> list[Answer]:
    """All at once. The answers are in the nodes' order."""

    def answer(node: Node) -> Answer:
        if node.problem:
            return Answer(node, error=node.problem)
        try:
            return Answer(node, question(node))
        except (KVStoreError, ValueError, click.UsageError) as error:
            return Answer(node, error=error)

    return [future.result() for future in [on_new_thread(partial(answer, n)) for n in nodes]]


class Fleet:
    """It calls nobody until its nodes are asked for."""

    def __init__(self, services: Sequence[str], **credentials: Any) -> None:
        self._services = list(dict.fromkeys(map(Address.parse, services)))
        self._credentials = credentials
        # By the address that was given and the one that is dialled.
        self._clients: dict[tuple[Address, Address], AdminClient] = {}
        self._nodes: list[Node] = []

    @property
    def nodes(self) -> list[Node]:
        return self._nodes or self.survey(even_one=False)

    @property
    def is_one_node(self) -> bool:
        return len(self.nodes) == 1

    @property
    def client(self) -> AdminClient:
        """Of the only node."""
        if not self.is_one_node:
            command = click.get_current_context().info_name
            raise click.UsageError(
                f"`{command}` takes one node, but --service names {len(self.nodes)}:"
                f" give one of {', '.join(str(node.address) for node in self.nodes)}"
            )
        return self.nodes[0].client

    def survey(self, even_one: bool = True) -> list[Node]:
        """Resolves the names anew, and reads each node's status. Its boot id tells it apart."""
        lookups = [on_new_thread(partial(resolve, service)) for service in self._services]
        before, self._clients, by_service = self._clients, {}, []
        for service, lookup in zip(self._services, lookups, strict=True):
            try:
                by_service.append([self._node(service, each, before) for each in lookup.result()])
            except UnavailableError as error:
                by_service.append([Node(service, problem=error)])
        _close(client for key, client in before.items() if key not in self._clients)
        self._nodes = [node for nodes in by_service for node in nodes]
        if even_one or len(self._nodes) > 1:
            for answer in ask(self._nodes, lambda node: node.client.status()):
                answer.node.status, answer.node.problem = answer.reply, answer.error
            self._nodes = _distinct(by_service)
        names = Counter(node.name for node in self._nodes)
        for node in self._nodes:
            node.label = node.name if node.name and names[node.name] == 1 else str(node.address)
        return self._nodes

    def _node(
        self, service: Address, address: Address, known: dict[tuple[Address, Address], AdminClient]
    ) -> Node:
        options = self._credentials
        if options["ca_file"] and address != service:  # The certificate is for the name.
            options = options | {"server_name": options["server_name"] or service.host.rstrip(".")}
        client = known.get((service, address)) or AdminClient(str(address), **options)
        self._clients[service, address] = client
        return Node(address, client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not KeyboardInterrupt:  # Other threads are then still using the clients.
            _close(self._clients.values())


def _distinct(by_service: list[list[Node]]) -> list[Node]:
    distinct: dict[object, Node] = {}
    for nodes in by_service:
        answered = {node.address for node in nodes if node.status}
        kept = without_spare_family([node.address for node in nodes], answered)
        for node in nodes:
            if node.address in kept:
                distinct.setdefault(node.status.get("boot_id") or node.address, node)
    return list(distinct.values())


def _close(clients: Iterable[AdminClient]) -> None:
    wait([on_new_thread(client.close) for client in clients])


def group_by(nodes: Iterable[Node], value: Callable[[Node], str]) -> dict[str, list[Node]]:
    """The most common value comes first."""
    values = {node: value(node) for node in nodes}
    return {
        each: [node for node in values if values[node] == each]
        for each, _ in Counter(values.values()).most_common()
    }
