"""What every gRPC handler shares: rights, errors as status codes, and reading a request."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.text import check_timeout
from kvstore.node import targets
from kvstore.node.engines import Target
from kvstore.node.node import Node
from kvstore.server.access import Access, Right
from kvstore.server.intake import Intake
from kvstore.wire.convert import EXPECTED_ERRORS, STATUS_OF_ERROR, kind_of, prompt_from_wire

Handler = Callable[[Any, Any], Awaitable[Any]]

# A model's name may be a path.
_MAX_NAME_LENGTH = 4096
_intake = Intake()


def add_service(
    server: grpc.aio.Server,
    service: ServiceDescriptor,
    routes: object,
    access: Access,
    right: Right,
) -> None:
    """`routes` has a coroutine for each method. Streams are sent with `context.write`."""

    def guard(handler: Handler, parse: Callable[[bytes], Any] | None) -> Handler:
        """With `parse`, the request comes as bytes, so that a refusal costs next to nothing."""

        async def guarded(request: Any, context: Any) -> Any:
            if refusal := access.check(context, right):
                await context.abort(*refusal)
            try:
                if not parse:
                    return await handler(request, context)
                with _intake.admit(len(request)):
                    return await handler(parse(request), context)
            except DecodeError:
                refusal = grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed"
            except EXPECTED_ERRORS as error:
                refusal = STATUS_OF_ERROR[kind_of(error)], str(error)[:2000]
            # The abort's exception would keep the request in memory until a full collection.
            del request
            await context.abort(*refusal)

        return guarded

    handlers = {}
    for method in service.methods:
        shape = [
            "stream" if flag else "unary"
            for flag in (method.client_streaming, method.server_streaming)
        ]
        parse, streams = GetMessageClass(method.input_type).FromString, method.client_streaming
        handlers[method.name] = getattr(grpc, "{}_{}_rpc_method_handler".format(*shape))(
            guard(getattr(routes, method.name), None if streams else parse),
            parse if streams else None,
            GetMessageClass(method.output_type).SerializeToString,
        )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


async def read_target(node: Node, request: Any) -> Target:
    target = request.target
    if (length := len(target.engine + target.model + target.namespace_id)) > _MAX_NAME_LENGTH:
        raise ValueError(f"a target's name has at most {_MAX_NAME_LENGTH} characters, not {length}")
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


async def read_chain(node: Node, request: Any) -> tuple[Target, Span]:
    target = await read_target(node, request)
    _, span = await targets.resolve(node, target, prompt_from_wire(request.prompt))
    return target, span


def read_timeout(request: Any, default: float) -> float:
    given = request.timeout_seconds if request.HasField("timeout_seconds") else None
    return check_timeout(given, default)
