from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_UNSPECIFIED: _ClassVar[Tier]
    TIER_DEVICE: _ClassVar[Tier]
    TIER_HOST: _ClassVar[Tier]
    TIER_REMOTE: _ClassVar[Tier]
    TIER_DISK: _ClassVar[Tier]

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_COMPLETE: _ClassVar[Reason]
    REASON_MISS: _ClassVar[Reason]
    REASON_TIMEOUT: _ClassVar[Reason]
    REASON_CANCELLED: _ClassVar[Reason]
    REASON_CAPACITY: _ClassVar[Reason]

class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODE_UNSPECIFIED: _ClassVar[Mode]
    MODE_ON: _ClassVar[Mode]
    MODE_READ_ONLY: _ClassVar[Mode]
    MODE_OFF: _ClassVar[Mode]
TIER_UNSPECIFIED: Tier
TIER_DEVICE: Tier
TIER_HOST: Tier
TIER_REMOTE: Tier
TIER_DISK: Tier
REASON_UNSPECIFIED: Reason
REASON_COMPLETE: Reason
REASON_MISS: Reason
REASON_TIMEOUT: Reason
REASON_CANCELLED: Reason
REASON_CAPACITY: Reason
MODE_UNSPECIFIED: Mode
MODE_ON: Mode
MODE_READ_ONLY: Mode
MODE_OFF: Mode

class Namespace(_message.Message):
    __slots__ = ("fields",)
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.ScalarMap[str, str]
    def __init__(self, fields: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("engine", "model", "namespace_id", "namespace")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_ID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    engine: str
    model: str
    namespace_id: str
    namespace: Namespace
    def __init__(self, engine: _Optional[str] = ..., model: _Optional[str] = ..., namespace_id: _Optional[str] = ..., namespace: _Optional[_Union[Namespace, _Mapping]] = ...) -> None: ...

class Lora(_message.Message):
    __slots__ = ("name", "path", "revision")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    revision: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("id", "offset", "length")
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    id: str
    offset: int
    length: int
    def __init__(self, id: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("block_size", "algo", "seed")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALGO_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    algo: str
    seed: str
    def __init__(self, block_size: _Optional[int] = ..., algo: _Optional[str] = ..., seed: _Optional[str] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("token_ids", "keys", "salt", "salted", "lora", "media", "recipe", "tenant", "packed_token_ids")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    SALTED_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PACKED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    salt: str
    salted: bool
    lora: Lora
    media: _containers.RepeatedCompositeFieldContainer[Media]
    recipe: Recipe
    tenant: bytes
    packed_token_ids: bytes
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., keys: _Optional[_Iterable[bytes]] = ..., salt: _Optional[str] = ..., salted: bool = ..., lora: _Optional[_Union[Lora, _Mapping]] = ..., media: _Optional[_Iterable[_Union[Media, _Mapping]]] = ..., recipe: _Optional[_Union[Recipe, _Mapping]] = ..., tenant: _Optional[bytes] = ..., packed_token_ids: _Optional[bytes] = ...) -> None: ...

class Advice(_message.Message):
    __slots__ = ("return_in_seconds", "retain_seconds", "never")
    RETURN_IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RETAIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NEVER_FIELD_NUMBER: _ClassVar[int]
    return_in_seconds: float
    retain_seconds: float
    never: bool
    def __init__(self, return_in_seconds: _Optional[float] = ..., retain_seconds: _Optional[float] = ..., never: bool = ...) -> None: ...
