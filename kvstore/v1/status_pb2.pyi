from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Engine(_message.Message):
    __slots__ = ("name", "model", "num_ranks", "attached_ranks", "has_device_pool", "block_size", "hash_algo", "hash_seed", "namespace_ids", "model_names", "tokenizer", "ranks_elsewhere")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NUM_RANKS_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_RANKS_FIELD_NUMBER: _ClassVar[int]
    HAS_DEVICE_POOL_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    HASH_ALGO_FIELD_NUMBER: _ClassVar[int]
    HASH_SEED_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_IDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    RANKS_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    num_ranks: int
    attached_ranks: int
    has_device_pool: bool
    block_size: int
    hash_algo: str
    hash_seed: str
    namespace_ids: _containers.RepeatedScalarFieldContainer[str]
    model_names: _containers.RepeatedScalarFieldContainer[str]
    tokenizer: str
    ranks_elsewhere: int
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., num_ranks: _Optional[int] = ..., attached_ranks: _Optional[int] = ..., has_device_pool: bool = ..., block_size: _Optional[int] = ..., hash_algo: _Optional[str] = ..., hash_seed: _Optional[str] = ..., namespace_ids: _Optional[_Iterable[str]] = ..., model_names: _Optional[_Iterable[str]] = ..., tokenizer: _Optional[str] = ..., ranks_elsewhere: _Optional[int] = ...) -> None: ...

class TierStatus(_message.Message):
    __slots__ = ("capacity_bytes", "used_bytes", "pinned_bytes", "blocks", "queried_blocks", "hit_blocks", "read_bytes", "written_bytes", "evicted_blocks")
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    QUERIED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HIT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    capacity_bytes: int
    used_bytes: int
    pinned_bytes: int
    blocks: int
    queried_blocks: int
    hit_blocks: int
    read_bytes: int
    written_bytes: int
    evicted_blocks: int
    def __init__(self, capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., blocks: _Optional[int] = ..., queried_blocks: _Optional[int] = ..., hit_blocks: _Optional[int] = ..., read_bytes: _Optional[int] = ..., written_bytes: _Optional[int] = ..., evicted_blocks: _Optional[int] = ...) -> None: ...

class RedisStatus(_message.Message):
    __slots__ = ("url", "healthy", "problem", "round_trip_seconds", "errors", "checksum_failures")
    URL_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FAILURES_FIELD_NUMBER: _ClassVar[int]
    url: str
    healthy: bool
    problem: str
    round_trip_seconds: float
    errors: int
    checksum_failures: int
    def __init__(self, url: _Optional[str] = ..., healthy: bool = ..., problem: _Optional[str] = ..., round_trip_seconds: _Optional[float] = ..., errors: _Optional[int] = ..., checksum_failures: _Optional[int] = ...) -> None: ...

class DiskHealth(_message.Message):
    __slots__ = ("drives", "healthy", "problem", "errors", "checksum_failures", "write_budget_bytes", "write_budget_left_bytes", "dropped_blocks", "write_budget_is_tight")
    class DroppedBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DRIVES_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FAILURES_FIELD_NUMBER: _ClassVar[int]
    WRITE_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITE_BUDGET_LEFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WRITE_BUDGET_IS_TIGHT_FIELD_NUMBER: _ClassVar[int]
    drives: _containers.RepeatedCompositeFieldContainer[Drive]
    healthy: bool
    problem: str
    errors: int
    checksum_failures: int
    write_budget_bytes: int
    write_budget_left_bytes: int
    dropped_blocks: _containers.ScalarMap[str, int]
    write_budget_is_tight: bool
    def __init__(self, drives: _Optional[_Iterable[_Union[Drive, _Mapping]]] = ..., healthy: bool = ..., problem: _Optional[str] = ..., errors: _Optional[int] = ..., checksum_failures: _Optional[int] = ..., write_budget_bytes: _Optional[int] = ..., write_budget_left_bytes: _Optional[int] = ..., dropped_blocks: _Optional[_Mapping[str, int]] = ..., write_budget_is_tight: bool = ...) -> None: ...

class Drive(_message.Message):
    __slots__ = ("path", "state", "problem", "capacity_bytes", "used_bytes", "direct_io")
    PATH_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIRECT_IO_FIELD_NUMBER: _ClassVar[int]
    path: str
    state: str
    problem: str
    capacity_bytes: int
    used_bytes: int
    direct_io: bool
    def __init__(self, path: _Optional[str] = ..., state: _Optional[str] = ..., problem: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., direct_io: bool = ...) -> None: ...

class PrefetchStatus(_message.Message):
    __slots__ = ("running", "outcomes", "wasted", "used")
    class OutcomesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    WASTED_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    running: int
    outcomes: _containers.ScalarMap[str, int]
    wasted: int
    used: int
    def __init__(self, running: _Optional[int] = ..., outcomes: _Optional[_Mapping[str, int]] = ..., wasted: _Optional[int] = ..., used: _Optional[int] = ...) -> None: ...

class AdviceStatus(_message.Message):
    __slots__ = ("active", "host_bytes", "accepted", "ignored")
    ACTIVE_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELD_NUMBER: _ClassVar[int]
    active: int
    host_bytes: int
    accepted: int
    ignored: int
    def __init__(self, active: _Optional[int] = ..., host_bytes: _Optional[int] = ..., accepted: _Optional[int] = ..., ignored: _Optional[int] = ...) -> None: ...

class WriteStatus(_message.Message):
    __slots__ = ("queued_bytes", "max_queued_bytes", "dropped_blocks", "declined_blocks")
    class DroppedBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DECLINED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    queued_bytes: int
    max_queued_bytes: int
    dropped_blocks: _containers.ScalarMap[str, int]
    declined_blocks: int
    def __init__(self, queued_bytes: _Optional[int] = ..., max_queued_bytes: _Optional[int] = ..., dropped_blocks: _Optional[_Mapping[str, int]] = ..., declined_blocks: _Optional[int] = ...) -> None: ...

class Pin(_message.Message):
    __slots__ = ("id", "num_blocks", "size_bytes", "seconds_left", "label", "fleet", "total_blocks")
    ID_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FLEET_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    id: str
    num_blocks: int
    size_bytes: int
    seconds_left: float
    label: str
    fleet: bool
    total_blocks: int
    def __init__(self, id: _Optional[str] = ..., num_blocks: _Optional[int] = ..., size_bytes: _Optional[int] = ..., seconds_left: _Optional[float] = ..., label: _Optional[str] = ..., fleet: bool = ..., total_blocks: _Optional[int] = ...) -> None: ...

class Savings(_message.Message):
    __slots__ = ("prompt_tokens", "saved_seconds")
    class PromptTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SavedSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: _containers.ScalarMap[str, int]
    saved_seconds: _containers.ScalarMap[str, float]
    def __init__(self, prompt_tokens: _Optional[_Mapping[str, int]] = ..., saved_seconds: _Optional[_Mapping[str, float]] = ...) -> None: ...

class TenantStatus(_message.Message):
    __slots__ = ("id", "host_bytes", "disk_bytes", "share", "prompt_tokens")
    class PromptTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: str
    host_bytes: int
    disk_bytes: int
    share: float
    prompt_tokens: _containers.ScalarMap[str, int]
    def __init__(self, id: _Optional[str] = ..., host_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., share: _Optional[float] = ..., prompt_tokens: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ErasureStatus(_message.Message):
    __slots__ = ("unfinished", "behind_seconds")
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    BEHIND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    unfinished: _containers.RepeatedScalarFieldContainer[str]
    behind_seconds: float
    def __init__(self, unfinished: _Optional[_Iterable[str]] = ..., behind_seconds: _Optional[float] = ...) -> None: ...
