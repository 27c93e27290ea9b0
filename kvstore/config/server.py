"""Who may call the service, how much they may ask, and what it reports."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from kvstore.config.fields import (
    AddressText,
    Count,
    Label,
    Size,
    addresses,
    for_service,
    matching,
    one_of,
)
from kvstore.core.address import Address
from kvstore.core.text import check_name


class AccessSettings(BaseModel):
    listen: Annotated[tuple[str, ...], BeforeValidator(addresses)] = for_service(
        (),
        "The addresses to serve gRPC on, each as `unix:///path` or `host:port`. Defaults to a"
        " Unix socket for the current user.",
    )
    socket_mode: Annotated[str, matching(r"0?6[06][06]", '"600", "660" or "666"')] = for_service(
        "600",
        "The permissions of the Unix sockets: 600, 660 or 666. Anyone who can open them can read"
        " and write the cached blocks.",
    )
    tls_cert_file: Path | None = for_service(
        None, "A PEM certificate, which turns on TLS for TCP addresses."
    )
    tls_key_file: Path | None = for_service(None, "The private key of the TLS certificate.")
    tls_client_ca_file: Path | None = for_service(
        None, "Require client certificates that this CA has signed (mutual TLS)."
    )
    hint_token_file: Path | None = for_service(
        None, "A file of bearer tokens that may look up and prefetch blocks, one token a line."
    )
    data_token_file: Path | None = for_service(
        None, "A file of bearer tokens that may look up, prefetch, put and get blocks."
    )
    admin_token_file: Path | None = for_service(
        None, "A file of bearer tokens that may make every call, including admin calls."
    )
    allow_unauthenticated: bool = for_service(
        False,
        "Let callers without a token use a TCP address that other machines can reach. They get no"
        " admin rights.",
    )
    require_salt: bool = for_service(False, "Refuse requests that have no cache salt.")

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ValueError("tls_cert_file and tls_key_file are needed together: set both")
        if self.tls_client_ca_file and not self.tls_cert_file:
            raise ValueError("tls_client_ca_file needs tls_cert_file and tls_key_file")
        return self


class LimitSettings(BaseModel):
    max_request_keys: Count = for_service(1 << 18, "The most blocks that one request may name.")
    max_remembered_keys: Count = for_service(
        1 << 19,
        "How many block keys of routers' recent prompts to remember, to avoid hashing them again."
        " Each takes 95 bytes.",
    )
    max_message_size: Annotated[Size, Field(lt=1 << 31)] = for_service(
        64 << 20, "The size of the largest gRPC message."
    )
    max_prefetches: Count = for_service(
        4096, "The most prefetches that may be running or waiting at once."
    )
    max_pinned: Size | None = for_service(
        None,
        "The most host memory that hints and `kvstore pin` may pin. Defaults to half of host"
        " memory.",
    )


class ReportSettings(BaseModel):
    node_name: Annotated[Label, AfterValidator(check_name)] | None = for_service(
        None,
        "This node's name in fleet reports and erasures. Keep it the same across restarts."
        " Defaults to the hostname.",
    )
    metrics_listen: AddressText | None = for_service(
        None, "The `host:port` on which to serve Prometheus metrics and `/healthz`."
    )
    trace_file: Path | None = for_service(
        None, "Record requests by appending to this file, as input for `kvstore plan`."
    )
    trace_key_file: Path | None = for_service(
        None,
        "A file with the secret that traces are hashed with. Nodes need the same secret to be"
        " planned together. Defaults to one kept in Redis.",
    )
    max_trace_size: Size = for_service(
        1 << 30, "Stop recording when the trace file reaches this size."
    )
    log_format: Annotated[str, one_of(("plain", "json"))] = for_service(
        "plain", "The log format: `plain` or `json`."
    )
    log_level: Annotated[str, one_of(("debug", "info", "warning", "error"))] = for_service(
        "info", "The lowest level to log: `debug`, `info`, `warning` or `error`."
    )

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        if self.metrics_listen and Address.parse(self.metrics_listen).path:
            raise ValueError("metrics_listen must be host:port")
        return self
