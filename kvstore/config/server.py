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
        (), "Addresses to serve gRPC on. Defaults to a Unix socket for this user."
    )
    socket_mode: Annotated[str, matching(r"0?6[06][06]", '"600", "660" or "666"')] = for_service(
        "600", "Permissions of the Unix sockets. Whoever may open them can read the arena."
    )
    tls_cert_file: Path | None = for_service(None, "The PEM certificate for TCP addresses.")
    tls_key_file: Path | None = for_service(None, "Its private key.")
    tls_client_ca_file: Path | None = for_service(None, "Require client certificates from this CA.")
    hint_token_file: Path | None = for_service(None, "Tokens that may look up and prefetch.")
    data_token_file: Path | None = for_service(None, "Tokens that may also put and get blocks.")
    admin_token_file: Path | None = for_service(None, "Tokens that may do everything.")
    allow_unauthenticated: bool = for_service(False, "Permit a non-local address without tokens.")
    require_salt: bool = for_service(False, "Refuse requests that have no salt.")

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ValueError("tls_cert_file and tls_key_file are needed together")
        if self.tls_client_ca_file and not self.tls_cert_file:
            raise ValueError("tls_client_ca_file needs tls_cert_file and tls_key_file")
        return self


class LimitSettings(BaseModel):
    max_request_keys: Count = for_service(1 << 18, "Blocks in one request.")
    max_remembered_keys: Count = for_service(
        1 << 19, "Keys of routers' recent prompts that need no hashing again, at 95 bytes each."
    )
    max_message_size: Annotated[Size, Field(lt=1 << 31)] = for_service(
        64 << 20, "Bytes in one gRPC message."
    )
    max_prefetches: Count = for_service(4096, "Prefetches running or waiting at once.")
    max_pinned: Size | None = for_service(
        None, "Bytes that hints and operators may pin. Defaults to half of the arena."
    )


class ReportSettings(BaseModel):
    node_name: Annotated[Label, AfterValidator(check_name)] | None = for_service(
        None,
        "What erasures and the fleet's reports call this node. It should outlive a restart."
        " Defaults to the host's name.",
    )
    metrics_listen: AddressText | None = for_service(
        None, "A host:port for metrics and `/healthz`."
    )
    trace_file: Path | None = for_service(None, "Append requests to this file, for `kvstore plan`.")
    trace_key_file: Path | None = for_service(
        None, "A secret that nodes share, so that their traces compare. Defaults to one in Redis."
    )
    max_trace_size: Size = for_service(1 << 30, "Recording stops when the file is this large.")
    log_format: Annotated[str, one_of(("plain", "json"))] = for_service(
        "plain", "`plain` or `json`."
    )
    log_level: Annotated[str, one_of(("debug", "info", "warning", "error"))] = for_service(
        "info", "`debug`, `info`, `warning` or `error`."
    )

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        if self.metrics_listen and Address.parse(self.metrics_listen).path:
            raise ValueError("metrics_listen must be host:port")
        return self
