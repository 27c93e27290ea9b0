from kvstore.v1 import status_pb2 as _status_pb2
from kvstore.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PrefetchState(_message.Message):
    __slots__ = ("id", "reason", "tier", "num_blocks", "total_blocks", "block_size", "from_device", "from_host", "from_remote", "detail", "from_disk")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    FROM_DEVICE_FIELD_NUMBER: _ClassVar[int]
    FROM_HOST_FIELD_NUMBER: _ClassVar[int]
    FROM_REMOTE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FROM_DISK_FIELD_NUMBER: _ClassVar[int]
    id: str
    reason: _types_pb2.Reason
    tier: _types_pb2.Tier
    num_blocks: int
    total_blocks: int
    block_size: int
    from_device: int
    from_host: int
    from_remote: int
    detail: str
    from_disk: int
    def __init__(self, id: _Optional[str] = ..., reason: _Optional[_Union[_types_pb2.Reason, str]] = ..., tier: _Optional[_Union[_types_pb2.Tier, str]] = ..., num_blocks: _Optional[int] = ..., total_blocks: _Optional[int] = ..., block_size: _Optional[int] = ..., from_device: _Optional[int] = ..., from_host: _Optional[int] = ..., from_remote: _Optional[int] = ..., detail: _Optional[str] = ..., from_disk: _Optional[int] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("target", "prompt", "timeout_seconds")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    target: _types_pb2.Target
    prompt: _types_pb2.Prompt
    timeout_seconds: float
    def __init__(self, target: _Optional[_Union[_types_pb2.Target, _Mapping]] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("num_blocks", "host_blocks", "total_blocks", "block_size", "device_blocks", "disk_blocks", "takes_packed_tokens")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TAKES_PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    host_blocks: int
    total_blocks: int
    block_size: int
    device_blocks: int
    disk_blocks: int
    takes_packed_tokens: bool
    def __init__(self, num_blocks: _Optional[int] = ..., host_blocks: _Optional[int] = ..., total_blocks: _Optional[int] = ..., block_size: _Optional[int] = ..., device_blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ..., takes_packed_tokens: bool = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ("target", "prompt", "tier", "timeout_seconds", "priority", "wait", "id")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    target: _types_pb2.Target
    prompt: _types_pb2.Prompt
    tier: _types_pb2.Tier
    timeout_seconds: float
    priority: int
    wait: bool
    id: str
    def __init__(self, target: _Optional[_Union[_types_pb2.Target, _Mapping]] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ..., tier: _Optional[_Union[_types_pb2.Tier, str]] = ..., timeout_seconds: _Optional[float] = ..., priority: _Optional[int] = ..., wait: bool = ..., id: _Optional[str] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ("state", "timeout_seconds", "takes_packed_tokens")
    STATE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TAKES_PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    state: PrefetchState
    timeout_seconds: float
    takes_packed_tokens: bool
    def __init__(self, state: _Optional[_Union[PrefetchState, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., takes_packed_tokens: bool = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: PrefetchState
    def __init__(self, state: _Optional[_Union[PrefetchState, _Mapping]] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: PrefetchState
    def __init__(self, state: _Optional[_Union[PrefetchState, _Mapping]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AdviseRequest(_message.Message):
    __slots__ = ("target", "prompt", "advice")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    target: _types_pb2.Target
    prompt: _types_pb2.Prompt
    advice: _types_pb2.Advice
    def __init__(self, target: _Optional[_Union[_types_pb2.Target, _Mapping]] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ..., advice: _Optional[_Union[_types_pb2.Advice, _Mapping]] = ...) -> None: ...

class AdviseResponse(_message.Message):
    __slots__ = ("takes_packed_tokens",)
    TAKES_PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    takes_packed_tokens: bool
    def __init__(self, takes_packed_tokens: bool = ...) -> None: ...

class ListEnginesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListEnginesResponse(_message.Message):
    __slots__ = ("engines",)
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    engines: _containers.RepeatedCompositeFieldContainer[_status_pb2.Engine]
    def __init__(self, engines: _Optional[_Iterable[_Union[_status_pb2.Engine, _Mapping]]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "boot_id", "uptime_seconds", "mode", "device", "host", "remote", "redis", "prefetches", "writes", "engines", "pins", "engine_socket", "advice", "disk", "disk_health", "savings", "tenants", "num_tenants", "erasures", "node_name")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    REDIS_FIELD_NUMBER: _ClassVar[int]
    PREFETCHES_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_SOCKET_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    DISK_HEALTH_FIELD_NUMBER: _ClassVar[int]
    SAVINGS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    NUM_TENANTS_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    version: str
    boot_id: str
    uptime_seconds: float
    mode: _types_pb2.Mode
    device: _status_pb2.TierStatus
    host: _status_pb2.TierStatus
    remote: _status_pb2.TierStatus
    redis: _status_pb2.RedisStatus
    prefetches: _status_pb2.PrefetchStatus
    writes: _status_pb2.WriteStatus
    engines: _containers.RepeatedCompositeFieldContainer[_status_pb2.Engine]
    pins: _containers.RepeatedCompositeFieldContainer[_status_pb2.Pin]
    engine_socket: str
    advice: _status_pb2.AdviceStatus
    disk: _status_pb2.TierStatus
    disk_health: _status_pb2.DiskHealth
    savings: _status_pb2.Savings
    tenants: _containers.RepeatedCompositeFieldContainer[_status_pb2.TenantStatus]
    num_tenants: int
    erasures: _status_pb2.ErasureStatus
    node_name: str
    def __init__(self, version: _Optional[str] = ..., boot_id: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., mode: _Optional[_Union[_types_pb2.Mode, str]] = ..., device: _Optional[_Union[_status_pb2.TierStatus, _Mapping]] = ..., host: _Optional[_Union[_status_pb2.TierStatus, _Mapping]] = ..., remote: _Optional[_Union[_status_pb2.TierStatus, _Mapping]] = ..., redis: _Optional[_Union[_status_pb2.RedisStatus, _Mapping]] = ..., prefetches: _Optional[_Union[_status_pb2.PrefetchStatus, _Mapping]] = ..., writes: _Optional[_Union[_status_pb2.WriteStatus, _Mapping]] = ..., engines: _Optional[_Iterable[_Union[_status_pb2.Engine, _Mapping]]] = ..., pins: _Optional[_Iterable[_Union[_status_pb2.Pin, _Mapping]]] = ..., engine_socket: _Optional[str] = ..., advice: _Optional[_Union[_status_pb2.AdviceStatus, _Mapping]] = ..., disk: _Optional[_Union[_status_pb2.TierStatus, _Mapping]] = ..., disk_health: _Optional[_Union[_status_pb2.DiskHealth, _Mapping]] = ..., savings: _Optional[_Union[_status_pb2.Savings, _Mapping]] = ..., tenants: _Optional[_Iterable[_Union[_status_pb2.TenantStatus, _Mapping]]] = ..., num_tenants: _Optional[int] = ..., erasures: _Optional[_Union[_status_pb2.ErasureStatus, _Mapping]] = ..., node_name: _Optional[str] = ...) -> None: ...
