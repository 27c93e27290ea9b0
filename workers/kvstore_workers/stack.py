"""The tiers below host memory, asked in turn. A chain may be served partly by each."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import cycle

from kvstore.core.namespace import Namespace
from kvstore.core.tiers import Interrupt, LocalTier, LowerTier, Straggler
from kvstore.core.turns import Place


class Stack:
    def __init__(self, disk: LocalTier | None, remote: LowerTier | None) -> None:
        self.disk, self.remote = disk, remote
        # Fastest first.
        self.tiers: list[LowerTier] = [each for each in (disk, remote) if each]
        self.width = max((each.width for each in self.tiers), default=0)

    @property
    def usable(self) -> bool:
        return any(each.usable for each in self.tiers)

    async def leading_counts(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place
    ) -> AsyncIterator[int]:
        """How many of these blocks lead up to the first gap, each time that a tier adds some."""
        count = asked_at_this_gap = 0
        for tier in cycle(self.tiers):
            if count == len(keys) or asked_at_this_gap == len(self.tiers):
                return
            if more := await tier.count_leading(namespace, keys[count:], place):
                count, asked_at_this_gap = count + more, 0
                yield count
            asked_at_this_gap += 1

    async def read(
        self,
        namespace: Namespace,
        keys: Sequence[bytes],
        into: Sequence[memoryview],
        report: Callable[[int, str], None],
        interrupt: Interrupt,
    ) -> list[Straggler]:
        """As a tier's, but it reports which tier had a block, or "" if none has a sound copy."""
        stragglers: list[Straggler] = []
        settled: set[int] = set()

        def tell(tier: LowerTier, positions: list[int], number: int, is_sound: bool) -> None:
            if is_sound or tier is self.tiers[-1]:
                settled.add(positions[number])
                report(positions[number], tier.level if is_sound else "")

        for tier in self.tiers:
            left = [at for at in range(len(keys)) if at not in settled]
            if not left or interrupt.fired:
                break
            wanted, targets = [keys[at] for at in left], [into[at] for at in left]
            told = partial(tell, tier, left)
            for numbers, done in await tier.read(namespace, wanted, targets, told, interrupt):
                stragglers.append(Straggler([left[number] for number in numbers], done))
                settled.update(stragglers[-1].positions)
        return stragglers

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()
