"""The settings that the vLLM and SGLang integrations take besides the usual ones."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator

from kvstore.config import CacheConfig
from kvstore.config.fields import Label, Size
from kvstore.core.errors import ConfigError
from kvstore.core.text import check_name


class ConnectorSettings(CacheConfig):
    """docs/vllm.md explains these."""

    name: Annotated[Label, AfterValidator(check_name)] | None = None
    revision: Label | None = None
    fixed_weights: bool = False
    training_run: Annotated[Label, AfterValidator(check_name)] | None = None
    max_promised: Size | None = None

    @classmethod
    def for_engine(
        cls, engine: str, given: Mapping[str, Any], flags: Mapping[str, str], **decided: Any
    ) -> Self:
        """`flags` says how the engine sets each setting that the user may not give us."""
        for name in given.keys() & flags.keys():
            raise ConfigError(f"{name} is for {engine} to decide: use {flags[name]}")
        settings = cls.load(**given, **decided)
        if settings.fixed_weights and settings.training_run:
            raise ConfigError("training_run is for weights that change: leave fixed_weights out")
        if "require_service" in settings.model_fields_set:
            return settings
        # An engine's pod may well start before the service's.
        return settings.model_copy(update={"require_service": False})
