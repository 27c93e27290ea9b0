from kvstore.v1 import status_pb2 as _status_pb2
from kvstore.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NameWeightsRequest(_message.Message):
    __slots__ = ("target", "name")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    target: _types_pb2.Target
    name: str
    def __init__(self, target: _Optional[_Union[_types_pb2.Target, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class NameWeightsResponse(_message.Message):
    __slots__ = ("engines",)
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    engines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, engines: _Optional[_Iterable[str]] = ...) -> None: ...

class ListNamespacesRequest(_message.Message):
    __slots__ = ("measure_remote",)
    MEASURE_REMOTE_FIELD_NUMBER: _ClassVar[int]
    measure_remote: bool
    def __init__(self, measure_remote: bool = ...) -> None: ...

class NamespaceStatus(_message.Message):
    __slots__ = ("id", "fields", "host_blocks", "host_bytes", "in_remote", "engines", "disk_blocks", "disk_bytes", "remote_blocks", "remote_bytes", "remote_min_idle_seconds", "remote_max_idle_seconds")
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    IN_REMOTE_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    REMOTE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REMOTE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REMOTE_MIN_IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REMOTE_MAX_IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    fields: _containers.ScalarMap[str, str]
    host_blocks: int
    host_bytes: int
    in_remote: bool
    engines: _containers.RepeatedScalarFieldContainer[str]
    disk_blocks: int
    disk_bytes: int
    remote_blocks: int
    remote_bytes: int
    remote_min_idle_seconds: float
    remote_max_idle_seconds: float
    def __init__(self, id: _Optional[str] = ..., fields: _Optional[_Mapping[str, str]] = ..., host_blocks: _Optional[int] = ..., host_bytes: _Optional[int] = ..., in_remote: bool = ..., engines: _Optional[_Iterable[str]] = ..., disk_blocks: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., remote_blocks: _Optional[int] = ..., remote_bytes: _Optional[int] = ..., remote_min_idle_seconds: _Optional[float] = ..., remote_max_idle_seconds: _Optional[float] = ...) -> None: ...

class ListNamespacesResponse(_message.Message):
    __slots__ = ("namespaces", "remote_is_estimate", "remote_problem")
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    REMOTE_IS_ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    REMOTE_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    namespaces: _containers.RepeatedCompositeFieldContainer[NamespaceStatus]
    remote_is_estimate: bool
    remote_problem: str
    def __init__(self, namespaces: _Optional[_Iterable[_Union[NamespaceStatus, _Mapping]]] = ..., remote_is_estimate: bool = ..., remote_problem: _Optional[str] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("target", "prompt", "lifetime_seconds", "timeout_seconds", "label", "fleet")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FLEET_FIELD_NUMBER: _ClassVar[int]
    target: _types_pb2.Target
    prompt: _types_pb2.Prompt
    lifetime_seconds: float
    timeout_seconds: float
    label: str
    fleet: bool
    def __init__(self, target: _Optional[_Union[_types_pb2.Target, _Mapping]] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ..., lifetime_seconds: _Optional[float] = ..., timeout_seconds: _Optional[float] = ..., label: _Optional[str] = ..., fleet: bool = ...) -> None: ...

class PinResponse(_message.Message):
    __slots__ = ("pin", "total_blocks", "reason")
    PIN_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    pin: _status_pb2.Pin
    total_blocks: int
    reason: _types_pb2.Reason
    def __init__(self, pin: _Optional[_Union[_status_pb2.Pin, _Mapping]] = ..., total_blocks: _Optional[int] = ..., reason: _Optional[_Union[_types_pb2.Reason, str]] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class UnpinResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("namespace_id", "all_namespaces", "tiers")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    ALL_NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    namespace_id: str
    all_namespaces: bool
    tiers: _containers.RepeatedScalarFieldContainer[_types_pb2.Tier]
    def __init__(self, namespace_id: _Optional[str] = ..., all_namespaces: bool = ..., tiers: _Optional[_Iterable[_Union[_types_pb2.Tier, str]]] = ...) -> None: ...

class ClearResponse(_message.Message):
    __slots__ = ("device_pools", "host_blocks", "remote_values", "disk_blocks", "device_blocks", "unreached")
    DEVICE_POOLS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REMOTE_VALUES_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNREACHED_FIELD_NUMBER: _ClassVar[int]
    device_pools: int
    host_blocks: int
    remote_values: int
    disk_blocks: int
    device_blocks: int
    unreached: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, device_pools: _Optional[int] = ..., host_blocks: _Optional[int] = ..., remote_values: _Optional[int] = ..., disk_blocks: _Optional[int] = ..., device_blocks: _Optional[int] = ..., unreached: _Optional[_Iterable[str]] = ...) -> None: ...

class EraseRequest(_message.Message):
    __slots__ = ("salt", "tenant_id")
    SALT_FIELD_NUMBER: _ClassVar[int]
    TENANT_ID_FIELD_NUMBER: _ClassVar[int]
    salt: str
    tenant_id: str
    def __init__(self, salt: _Optional[str] = ..., tenant_id: _Optional[str] = ...) -> None: ...

class ErasedOnNode(_message.Message):
    __slots__ = ("node_name", "device_blocks", "host_blocks", "disk_blocks")
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    node_name: str
    device_blocks: int
    host_blocks: int
    disk_blocks: int
    def __init__(self, node_name: _Optional[str] = ..., device_blocks: _Optional[int] = ..., host_blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ...) -> None: ...

class EraseResponse(_message.Message):
    __slots__ = ("tenant_id", "remote_values", "nodes", "unreached")
    TENANT_ID_FIELD_NUMBER: _ClassVar[int]
    REMOTE_VALUES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    UNREACHED_FIELD_NUMBER: _ClassVar[int]
    tenant_id: str
    remote_values: int
    nodes: _containers.RepeatedCompositeFieldContainer[ErasedOnNode]
    unreached: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tenant_id: _Optional[str] = ..., remote_values: _Optional[int] = ..., nodes: _Optional[_Iterable[_Union[ErasedOnNode, _Mapping]]] = ..., unreached: _Optional[_Iterable[str]] = ...) -> None: ...

class SetModeRequest(_message.Message):
    __slots__ = ("mode",)
    MODE_FIELD_NUMBER: _ClassVar[int]
    mode: _types_pb2.Mode
    def __init__(self, mode: _Optional[_Union[_types_pb2.Mode, str]] = ...) -> None: ...

class SetModeResponse(_message.Message):
    __slots__ = ("previous", "mode")
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    previous: _types_pb2.Mode
    mode: _types_pb2.Mode
    def __init__(self, previous: _Optional[_Union[_types_pb2.Mode, str]] = ..., mode: _Optional[_Union[_types_pb2.Mode, str]] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("namespace_id", "drop", "tiers")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    namespace_id: str
    drop: bool
    tiers: _containers.RepeatedScalarFieldContainer[_types_pb2.Tier]
    def __init__(self, namespace_id: _Optional[str] = ..., drop: bool = ..., tiers: _Optional[_Iterable[_Union[_types_pb2.Tier, str]]] = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("checked_values", "checked_bytes", "bad_values", "dropped_values", "bad_keys")
    CHECKED_VALUES_FIELD_NUMBER: _ClassVar[int]
    CHECKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BAD_VALUES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_VALUES_FIELD_NUMBER: _ClassVar[int]
    BAD_KEYS_FIELD_NUMBER: _ClassVar[int]
    checked_values: int
    checked_bytes: int
    bad_values: int
    dropped_values: int
    bad_keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, checked_values: _Optional[int] = ..., checked_bytes: _Optional[int] = ..., bad_values: _Optional[int] = ..., dropped_values: _Optional[int] = ..., bad_keys: _Optional[_Iterable[str]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("target", "prompt")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    target: _types_pb2.Target
    prompt: _types_pb2.Prompt
    def __init__(self, target: _Optional[_Union[_types_pb2.Target, _Mapping]] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ...) -> None: ...

class Chain(_message.Message):
    __slots__ = ("namespace_id", "num_blocks", "host_blocks", "total_blocks", "block_size", "blocks_after_gap", "differences", "disk_blocks")
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_AFTER_GAP_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    namespace_id: str
    num_blocks: int
    host_blocks: int
    total_blocks: int
    block_size: int
    blocks_after_gap: int
    differences: _containers.RepeatedCompositeFieldContainer[Difference]
    disk_blocks: int
    def __init__(self, namespace_id: _Optional[str] = ..., num_blocks: _Optional[int] = ..., host_blocks: _Optional[int] = ..., total_blocks: _Optional[int] = ..., block_size: _Optional[int] = ..., blocks_after_gap: _Optional[int] = ..., differences: _Optional[_Iterable[_Union[Difference, _Mapping]]] = ..., disk_blocks: _Optional[int] = ...) -> None: ...

class Difference(_message.Message):
    __slots__ = ("field", "ours", "theirs")
    FIELD_FIELD_NUMBER: _ClassVar[int]
    OURS_FIELD_NUMBER: _ClassVar[int]
    THEIRS_FIELD_NUMBER: _ClassVar[int]
    field: str
    ours: str
    theirs: str
    def __init__(self, field: _Optional[str] = ..., ours: _Optional[str] = ..., theirs: _Optional[str] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("chains", "neighbours", "findings")
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    chains: _containers.RepeatedCompositeFieldContainer[Chain]
    neighbours: _containers.RepeatedCompositeFieldContainer[Chain]
    findings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, chains: _Optional[_Iterable[_Union[Chain, _Mapping]]] = ..., neighbours: _Optional[_Iterable[_Union[Chain, _Mapping]]] = ..., findings: _Optional[_Iterable[str]] = ...) -> None: ...

class DiagnoseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Check(_message.Message):
    __slots__ = ("name", "level", "finding", "advice")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    name: str
    level: str
    finding: str
    advice: str
    def __init__(self, name: _Optional[str] = ..., level: _Optional[str] = ..., finding: _Optional[str] = ..., advice: _Optional[str] = ...) -> None: ...

class DiagnoseResponse(_message.Message):
    __slots__ = ("checks",)
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    checks: _containers.RepeatedCompositeFieldContainer[Check]
    def __init__(self, checks: _Optional[_Iterable[_Union[Check, _Mapping]]] = ...) -> None: ...
