"""Has engines drop blocks from their own caches, for an erasure or a clear."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from kvstore.core.session import NOT_RESPONDING, Forget, Forgotten
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT
from kvstore.node.engines import Engines, RankControl
from kvstore.node.erased import Erased

Answers = dict[str, list["asyncio.Future[Forgotten]"]]


@dataclass
class _Told:
    """In `Erased.moment`: the erasures up to which it has been asked, and has answered."""

    asked: int = 0
    answered: int = 0


class Forgetting:
    def __init__(self, engines: Engines, erased: Erased) -> None:
        self._engines, self._erased = engines, erased
        self._told: WeakKeyDictionary[RankControl, _Told] = WeakKeyDictionary()

    def owners(self, name: str) -> list[RankControl]:
        """Whoever knows what an engine's own cache holds."""
        if scheduler := self._engines.schedulers.get(name):
            return [scheduler]
        engine = self._engines.by_name.get(name)
        return [rank.control for rank in engine.ranks.values()] if engine else []

    def may_save(self, name: str, tenant: bytes) -> bool:
        """An engine that has yet to carry out an erasure could write the blocks back."""
        erasure = self._erased.erasures.get(tenant)
        if tenant == NO_TENANT or not (erasure or tenant == UNKNOWN_TENANT):
            return True
        told = [self._told.get(owner, _Told()) for owner in self.owners(name)]
        if erasure:
            return all(each.answered >= erasure.began for each in told)
        return all(each.answered == each.asked for each in told)

    def tell_of_erasures(self) -> Answers:
        """Each engine hears of those that are new to its session."""
        answers: Answers = {}
        erased = self._erased
        for name in {*self._engines.by_name, *self._engines.schedulers}:
            for owner in self.owners(name):
                told = self._told.setdefault(owner, _Told())
                if told.asked == erased.moment:
                    continue
                new = {
                    x.record.id: t for t, x in erased.erasures.items() if x.began > told.answered
                }
                told.asked = erased.moment
                if not new:
                    told.answered = told.asked
                    continue
                answer = owner.forget(Forget(erasures=new))
                answer.add_done_callback(partial(_hear, told, told.asked))
                answers.setdefault(name, []).append(answer)
        return answers

    def tell_to_clear(self, names: Iterable[str]) -> Answers:
        return {x: [each.forget(Forget(everything=True)) for each in self.owners(x)] for x in names}


def _hear(told: _Told, moment: int, answer: "asyncio.Future[Forgotten]") -> None:
    if answer.cancelled() or answer.result().refusal == NOT_RESPONDING:
        told.asked = -1  # So it is asked again.
    else:
        told.answered = max(told.answered, moment)


async def gather_answers(answers: Answers, seconds: float) -> tuple[int, dict[str, str]]:
    """The blocks that were dropped, and for each engine that may have some left, why."""
    if every := [answer for each in answers.values() for answer in each]:
        await asyncio.wait(every, timeout=seconds)
    late = Forgotten(refusal="has not answered, and drops them when it does")
    results = {
        name: [answer.result() if answer.done() else late for answer in each]
        for name, each in answers.items()
    }
    refusals = {name: max((x.refusal for x in each), default="") for name, each in results.items()}
    blocks = sum(result.blocks for each in results.values() for result in each)
    return blocks, {name: refusal for name, refusal in refusals.items() if refusal}
