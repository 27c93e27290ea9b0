from kvstore.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EngineMessage(_message.Message):
    __slots__ = ("id", "attach", "find", "fetch", "stop", "drop", "reserve", "commit", "vote", "order_progress", "heartbeat", "track", "device_counted", "advise", "answer", "arrival")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    FIND_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    ORDER_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    TRACK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_COUNTED_FIELD_NUMBER: _ClassVar[int]
    ADVISE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    id: int
    attach: Attach
    find: Find
    fetch: Fetch
    stop: Stop
    drop: Drop
    reserve: Reserve
    commit: Commit
    vote: Vote
    order_progress: OrderProgress
    heartbeat: Heartbeat
    track: Track
    device_counted: DeviceCounted
    advise: Advise
    answer: Answer
    arrival: Arrival
    def __init__(self, id: _Optional[int] = ..., attach: _Optional[_Union[Attach, _Mapping]] = ..., find: _Optional[_Union[Find, _Mapping]] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ..., drop: _Optional[_Union[Drop, _Mapping]] = ..., reserve: _Optional[_Union[Reserve, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., vote: _Optional[_Union[Vote, _Mapping]] = ..., order_progress: _Optional[_Union[OrderProgress, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., track: _Optional[_Union[Track, _Mapping]] = ..., device_counted: _Optional[_Union[DeviceCounted, _Mapping]] = ..., advise: _Optional[_Union[Advise, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., arrival: _Optional[_Union[Arrival, _Mapping]] = ...) -> None: ...

class ServiceMessage(_message.Message):
    __slots__ = ("id", "welcome", "refusal", "settings", "found", "fetched", "reserved", "written", "agreed", "order", "end_order", "clear_pool", "rank_replaced", "tracked", "evicted", "count_device", "question")
    ID_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    FETCHED_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    AGREED_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    END_ORDER_FIELD_NUMBER: _ClassVar[int]
    CLEAR_POOL_FIELD_NUMBER: _ClassVar[int]
    RANK_REPLACED_FIELD_NUMBER: _ClassVar[int]
    TRACKED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    COUNT_DEVICE_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    id: int
    welcome: Welcome
    refusal: Refusal
    settings: Settings
    found: Found
    fetched: Fetched
    reserved: Reserved
    written: Written
    agreed: Agreed
    order: Order
    end_order: EndOrder
    clear_pool: ClearPool
    rank_replaced: RankReplaced
    tracked: Tracked
    evicted: Evicted
    count_device: CountDevice
    question: Question
    def __init__(self, id: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., settings: _Optional[_Union[Settings, _Mapping]] = ..., found: _Optional[_Union[Found, _Mapping]] = ..., fetched: _Optional[_Union[Fetched, _Mapping]] = ..., reserved: _Optional[_Union[Reserved, _Mapping]] = ..., written: _Optional[_Union[Written, _Mapping]] = ..., agreed: _Optional[_Union[Agreed, _Mapping]] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., end_order: _Optional[_Union[EndOrder, _Mapping]] = ..., clear_pool: _Optional[_Union[ClearPool, _Mapping]] = ..., rank_replaced: _Optional[_Union[RankReplaced, _Mapping]] = ..., tracked: _Optional[_Union[Tracked, _Mapping]] = ..., evicted: _Optional[_Union[Evicted, _Mapping]] = ..., count_device: _Optional[_Union[CountDevice, _Mapping]] = ..., question: _Optional[_Union[Question, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("oldest_protocol", "protocol", "version", "boot_id", "arena_bytes", "takes_packed_tokens", "takes_arrivals")
    OLDEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    ARENA_BYTES_FIELD_NUMBER: _ClassVar[int]
    TAKES_PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TAKES_ARRIVALS_FIELD_NUMBER: _ClassVar[int]
    oldest_protocol: int
    protocol: int
    version: str
    boot_id: str
    arena_bytes: int
    takes_packed_tokens: bool
    takes_arrivals: bool
    def __init__(self, oldest_protocol: _Optional[int] = ..., protocol: _Optional[int] = ..., version: _Optional[str] = ..., boot_id: _Optional[str] = ..., arena_bytes: _Optional[int] = ..., takes_packed_tokens: bool = ..., takes_arrivals: bool = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("protocol", "version", "engine", "rank", "num_ranks", "namespaces", "has_device_pool", "counts_device", "former_namespaces", "model_names", "tokenizer", "local_ranks", "answers_questions", "takes_packed_tokens")
    class FormerNamespacesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _types_pb2.Namespace
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_types_pb2.Namespace, _Mapping]] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NUM_RANKS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    HAS_DEVICE_POOL_FIELD_NUMBER: _ClassVar[int]
    COUNTS_DEVICE_FIELD_NUMBER: _ClassVar[int]
    FORMER_NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANKS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    TAKES_PACKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    engine: str
    rank: int
    num_ranks: int
    namespaces: _containers.RepeatedCompositeFieldContainer[_types_pb2.Namespace]
    has_device_pool: bool
    counts_device: bool
    former_namespaces: _containers.MessageMap[str, _types_pb2.Namespace]
    model_names: _containers.RepeatedScalarFieldContainer[str]
    tokenizer: str
    local_ranks: _containers.RepeatedScalarFieldContainer[int]
    answers_questions: bool
    takes_packed_tokens: bool
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., engine: _Optional[str] = ..., rank: _Optional[int] = ..., num_ranks: _Optional[int] = ..., namespaces: _Optional[_Iterable[_Union[_types_pb2.Namespace, _Mapping]]] = ..., has_device_pool: bool = ..., counts_device: bool = ..., former_namespaces: _Optional[_Mapping[str, _types_pb2.Namespace]] = ..., model_names: _Optional[_Iterable[str]] = ..., tokenizer: _Optional[str] = ..., local_ranks: _Optional[_Iterable[int]] = ..., answers_questions: bool = ..., takes_packed_tokens: bool = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("mode", "require_salt", "max_request_keys", "has_disk")
    MODE_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_SALT_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_KEYS_FIELD_NUMBER: _ClassVar[int]
    HAS_DISK_FIELD_NUMBER: _ClassVar[int]
    mode: _types_pb2.Mode
    require_salt: bool
    max_request_keys: int
    has_disk: bool
    def __init__(self, mode: _Optional[_Union[_types_pb2.Mode, str]] = ..., require_salt: bool = ..., max_request_keys: _Optional[int] = ..., has_disk: bool = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("keys", "parent", "salted", "tenant")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    SALTED_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    parent: bytes
    salted: bool
    tenant: bytes
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., parent: _Optional[bytes] = ..., salted: bool = ..., tenant: _Optional[bytes] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("rank", "namespace_id")
    RANK_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    rank: int
    namespace_id: str
    def __init__(self, rank: _Optional[int] = ..., namespace_id: _Optional[str] = ...) -> None: ...

class Find(_message.Message):
    __slots__ = ("span", "timeout_seconds")
    SPAN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    span: Span
    timeout_seconds: float
    def __init__(self, span: _Optional[_Union[Span, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class Found(_message.Message):
    __slots__ = ("num_blocks", "host_blocks", "disk_blocks")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    host_blocks: int
    disk_blocks: int
    def __init__(self, num_blocks: _Optional[int] = ..., host_blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("span", "timeout_seconds", "priority", "streaming", "hint", "shards", "hinted")
    SPAN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    STREAMING_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    HINTED_FIELD_NUMBER: _ClassVar[int]
    span: Span
    timeout_seconds: float
    priority: int
    streaming: bool
    hint: bool
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    hinted: bool
    def __init__(self, span: _Optional[_Union[Span, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., priority: _Optional[int] = ..., streaming: bool = ..., hint: bool = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., hinted: bool = ...) -> None: ...

class Arrival(_message.Message):
    __slots__ = ("span", "shards", "advice")
    SPAN_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    span: Span
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    advice: _types_pb2.Advice
    def __init__(self, span: _Optional[_Union[Span, _Mapping]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., advice: _Optional[_Union[_types_pb2.Advice, _Mapping]] = ...) -> None: ...

class Fetched(_message.Message):
    __slots__ = ("places", "num_blocks", "from_remote", "reason", "from_disk")
    PLACES_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FROM_REMOTE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FROM_DISK_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Places]
    num_blocks: int
    from_remote: int
    reason: _types_pb2.Reason
    from_disk: int
    def __init__(self, places: _Optional[_Iterable[_Union[Places, _Mapping]]] = ..., num_blocks: _Optional[int] = ..., from_remote: _Optional[int] = ..., reason: _Optional[_Union[_types_pb2.Reason, str]] = ..., from_disk: _Optional[int] = ...) -> None: ...

class Places(_message.Message):
    __slots__ = ("first", "offsets")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    first: int
    offsets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, first: _Optional[int] = ..., offsets: _Optional[_Iterable[int]] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Drop(_message.Message):
    __slots__ = ("before",)
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    before: int
    def __init__(self, before: _Optional[int] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("span", "shard", "follows")
    SPAN_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    span: Span
    shard: Shard
    follows: int
    def __init__(self, span: _Optional[_Union[Span, _Mapping]] = ..., shard: _Optional[_Union[Shard, _Mapping]] = ..., follows: _Optional[int] = ...) -> None: ...

class Reserved(_message.Message):
    __slots__ = ("num_keys", "positions", "offsets")
    NUM_KEYS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    num_keys: int
    positions: _containers.RepeatedScalarFieldContainer[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, num_keys: _Optional[int] = ..., positions: _Optional[_Iterable[int]] = ..., offsets: _Optional[_Iterable[int]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Written(_message.Message):
    __slots__ = ("dropped_blocks",)
    DROPPED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    dropped_blocks: int
    def __init__(self, dropped_blocks: _Optional[int] = ...) -> None: ...

class Vote(_message.Message):
    __slots__ = ("topic", "num_blocks", "reason", "deadline")
    TOPIC_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    topic: bytes
    num_blocks: int
    reason: _types_pb2.Reason
    deadline: float
    def __init__(self, topic: _Optional[bytes] = ..., num_blocks: _Optional[int] = ..., reason: _Optional[_Union[_types_pb2.Reason, str]] = ..., deadline: _Optional[float] = ...) -> None: ...

class Agreed(_message.Message):
    __slots__ = ("num_blocks", "reason")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    reason: _types_pb2.Reason
    def __init__(self, num_blocks: _Optional[int] = ..., reason: _Optional[_Union[_types_pb2.Reason, str]] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("order_id", "keys", "salted", "timeout_seconds", "priority", "pin_seconds", "prompt", "advised", "to_other_machines", "tenant")
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SALTED_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    PIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ADVISED_FIELD_NUMBER: _ClassVar[int]
    TO_OTHER_MACHINES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    order_id: str
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    salted: bool
    timeout_seconds: float
    priority: int
    pin_seconds: float
    prompt: _types_pb2.Prompt
    advised: bool
    to_other_machines: bool
    tenant: bytes
    def __init__(self, order_id: _Optional[str] = ..., keys: _Optional[_Iterable[bytes]] = ..., salted: bool = ..., timeout_seconds: _Optional[float] = ..., priority: _Optional[int] = ..., pin_seconds: _Optional[float] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ..., advised: bool = ..., to_other_machines: bool = ..., tenant: _Optional[bytes] = ...) -> None: ...

class OrderProgress(_message.Message):
    __slots__ = ("order_id", "num_blocks", "from_device", "from_remote", "reason", "declined", "from_disk")
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FROM_DEVICE_FIELD_NUMBER: _ClassVar[int]
    FROM_REMOTE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    FROM_DISK_FIELD_NUMBER: _ClassVar[int]
    order_id: str
    num_blocks: int
    from_device: int
    from_remote: int
    reason: _types_pb2.Reason
    declined: str
    from_disk: int
    def __init__(self, order_id: _Optional[str] = ..., num_blocks: _Optional[int] = ..., from_device: _Optional[int] = ..., from_remote: _Optional[int] = ..., reason: _Optional[_Union[_types_pb2.Reason, str]] = ..., declined: _Optional[str] = ..., from_disk: _Optional[int] = ...) -> None: ...

class EndOrder(_message.Message):
    __slots__ = ("order_id", "release")
    ORDER_ID_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    order_id: str
    release: bool
    def __init__(self, order_id: _Optional[str] = ..., release: bool = ...) -> None: ...

class CountDevice(_message.Message):
    __slots__ = ("keys", "key_bytes")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_BYTES_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    key_bytes: int
    def __init__(self, keys: _Optional[bytes] = ..., key_bytes: _Optional[int] = ...) -> None: ...

class DeviceCounted(_message.Message):
    __slots__ = ("num_blocks",)
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    def __init__(self, num_blocks: _Optional[int] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("number", "find", "weights_name", "forget")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIND_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_NAME_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    number: int
    find: Find
    weights_name: str
    forget: Forget
    def __init__(self, number: _Optional[int] = ..., find: _Optional[_Union[Find, _Mapping]] = ..., weights_name: _Optional[str] = ..., forget: _Optional[_Union[Forget, _Mapping]] = ...) -> None: ...

class Forget(_message.Message):
    __slots__ = ("everything", "erasures")
    EVERYTHING_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    everything: bool
    erasures: _containers.RepeatedCompositeFieldContainer[Erasure]
    def __init__(self, everything: bool = ..., erasures: _Optional[_Iterable[_Union[Erasure, _Mapping]]] = ...) -> None: ...

class Erasure(_message.Message):
    __slots__ = ("tenant", "id")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tenant: bytes
    id: str
    def __init__(self, tenant: _Optional[bytes] = ..., id: _Optional[str] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("number", "found", "refusal", "forgotten_blocks")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    number: int
    found: Found
    refusal: str
    forgotten_blocks: int
    def __init__(self, number: _Optional[int] = ..., found: _Optional[_Union[Found, _Mapping]] = ..., refusal: _Optional[str] = ..., forgotten_blocks: _Optional[int] = ...) -> None: ...

class Advise(_message.Message):
    __slots__ = ("span", "prompt", "advice", "names", "released")
    SPAN_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    span: Span
    prompt: _types_pb2.Prompt
    advice: _types_pb2.Advice
    names: _containers.RepeatedScalarFieldContainer[bytes]
    released: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, span: _Optional[_Union[Span, _Mapping]] = ..., prompt: _Optional[_Union[_types_pb2.Prompt, _Mapping]] = ..., advice: _Optional[_Union[_types_pb2.Advice, _Mapping]] = ..., names: _Optional[_Iterable[bytes]] = ..., released: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ClearPool(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RankReplaced(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Track(_message.Message):
    __slots__ = ("keys", "shards", "label", "on_disk")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ON_DISK_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    label: bytes
    on_disk: bool
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., label: _Optional[bytes] = ..., on_disk: bool = ...) -> None: ...

class Tracked(_message.Message):
    __slots__ = ("positions",)
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, positions: _Optional[_Iterable[int]] = ...) -> None: ...

class Evicted(_message.Message):
    __slots__ = ("keys", "on_disk")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ON_DISK_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    on_disk: bool
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., on_disk: bool = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("gauges", "counts", "adapters", "prompt_tokens", "saved_seconds")
    class GaugesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class CountsEntry(_message.Message):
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
    GAUGES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    gauges: _containers.ScalarMap[str, int]
    counts: _containers.ScalarMap[str, int]
    adapters: _containers.RepeatedCompositeFieldContainer[_types_pb2.Lora]
    prompt_tokens: _containers.RepeatedCompositeFieldContainer[PromptTokens]
    saved_seconds: _containers.ScalarMap[str, float]
    def __init__(self, gauges: _Optional[_Mapping[str, int]] = ..., counts: _Optional[_Mapping[str, int]] = ..., adapters: _Optional[_Iterable[_Union[_types_pb2.Lora, _Mapping]]] = ..., prompt_tokens: _Optional[_Iterable[_Union[PromptTokens, _Mapping]]] = ..., saved_seconds: _Optional[_Mapping[str, float]] = ...) -> None: ...

class PromptTokens(_message.Message):
    __slots__ = ("tenant", "by_source")
    class BySourceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TENANT_FIELD_NUMBER: _ClassVar[int]
    BY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    tenant: bytes
    by_source: _containers.ScalarMap[str, int]
    def __init__(self, tenant: _Optional[bytes] = ..., by_source: _Optional[_Mapping[str, int]] = ...) -> None: ...
