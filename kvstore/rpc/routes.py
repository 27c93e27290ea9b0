"""What every gRPC handler shares: rights, errors as status codes, and reading a request."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from kvstore.keys import Span
from kvstore.namespace import Namespace
from kvstore.node import targets
from kvstore.node.node import Node
from kvstore.rpc.access import Access, Right
from kvstore.rpc.convert import EXPECTED_ERRORS, STATUS_OF_ERROR, kind_of, prompt_from_wire
from kvstore.text import check_timeout

Handler = Callable[[Any, Any], Awaitable[Any]]


def add_service(
    server: grpc.aio.Server,
    service: ServiceDescriptor,
    routes: object,
    access: Access,
    right: Right,
) -> None:
    """`routes` has a coroutine for each method. Streams are sent with `context.write`."""

    def guard(handler: Handler) -> Handler:
        async def guarded(request: Any, context: Any) -> Any:
            if refusal := access.check(context, right):
                await context.abort(*refusal)
            try:
                return await handler(request, context)
            except EXPECTED_ERRORS as error:
                await context.abort(STATUS_OF_ERROR[kind_of(error)], str(error)[:2000])

        return guarded

    handlers = {}
    for method in service.methods:
        shape = [
            "stream" if flag else "unary"
            for flag in (method.client_streaming, method.server_streaming)
        ]
        handlers[method.name] = getattr(grpc, "{}_{}_rpc_method_handler".format(*shape))(
            guard(getattr(routes, method.name)),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


async def read_target(node: Node, request: Any) -> targets.Target:
    target = request.target
    match target.WhichOneof("name"):
        case "engine":
            return targets.engine_target(node, target.engine)
        case "model":
            return targets.model_target(node, target.model)
        case "namespace_id":
            namespace = await targets.find_namespace(node, target.namespace_id)
            return targets.namespace_target(node, namespace)
        case "namespace":
            return targets.namespace_target(node, Namespace(target.namespace.fields))
    raise ValueError("the request has no target: name an engine, a model or a namespace")


async def read_chain(node: Node, request: Any) -> tuple[targets.Target, Span]:
    target = await read_target(node, request)
    _, span = await targets.resolve(node, target, prompt_from_wire(request.prompt))
    return target, span


def read_timeout(request: Any, default: float) -> float:
    given = request.timeout_seconds if request.HasField("timeout_seconds") else None
    return check_timeout(given, default)
