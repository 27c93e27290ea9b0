"""Ending a generation when its cache is full, and saying why each row ended."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from kvstore.integrations.transformers.call import Call

# Each replaces the one of its type that `generate` would make, so `generate` gets them too.
# They keep no state.
_BUILT_IN = (
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.EosTokenCriteria,
)


class Finish:
    """A stopping criterion that runs the caller's own, to learn which rows they stop.

    `capacity` is in tokens of KV. `on_step` is given the rows after each new token.
    """

    def __init__(
        self,
        call: Call,
        capacity: int | None = None,
        on_step: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        given = call.arguments.get("stopping_criteria") or []
        self._call, self._on_step = call, on_step
        # The newest token has no KV yet, so it needs no room.
        self._longest = None if capacity is None else capacity + 1
        self._criteria = transformers.StoppingCriteriaList(given)
        self._built_in = [each for each in given if type(each) in _BUILT_IN]
        by_type = {type(each): each for each in given}
        self._eos = by_type.get(transformers.EosTokenCriteria, call.config).eos_token_id
        if any(hasattr(each, "eos_token_id") for each in given):
            # `generate` pads finished rows only if a criterion has this attribute.
            self.eos_token_id = self._eos
        self._taken_over: dict[str, Any] = {}
        strings, tokenizer = call.config.stop_strings, call.arguments.get("tokenizer")
        if strings and tokenizer is not None:
            self._taken_over["stop_strings"] = None
            if transformers.StopStringCriteria not in by_type:
                self._criteria.append(transformers.StopStringCriteria(tokenizer, strings))
        self._stopped_at: dict[int, int] = {}

    def arguments(self) -> dict[str, Any]:
        """For `generate`, in place of the caller's."""
        criteria = transformers.StoppingCriteriaList([*self._built_in, self])
        return self._taken_over | {"stopping_criteria": criteria}

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        if self._on_step:
            self._on_step(input_ids)
        length, stopped = input_ids.shape[1], self._criteria(input_ids, scores, **options)
        # Beams change rows as they go.
        if self._criteria and self._call.config.num_beams == 1:
            for row in stopped.nonzero().flatten().tolist():
                self._stopped_at.setdefault(row, length)
        return torch.ones_like(stopped) if length == self._longest else stopped

    def ends(self, sequences: torch.Tensor) -> list[tuple[int, str]]:
        """For each row, its length before any padding on the right, and its finish reason."""
        call, total, ends = self._call, sequences.shape[1], []
        eos_ids = set(torch.as_tensor([] if self._eos is None else self._eos).flatten().tolist())
        unstopped = "capacity" if total == self._longest else "stop"
        unstopped = "length" if total >= call.max_length else unstopped
        for row, new in enumerate(sequences[:, call.length :].tolist()):
            stops = [end for end, token in enumerate(new, call.length + 1) if token in eos_ids]
            stops += [self._stopped_at[row]] if row in self._stopped_at else []
            ends.append((min(stops), "stop") if stops else (total, unstopped))
        return ends
