"""The tiers below host memory, asked in turn. A chain may be served partly by each."""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import cycle

from kvstore.core.namespace import Namespace
from kvstore.core.tenants import Ruling
from kvstore.core.tiers import Interrupt, LocalTier, LowerTier, SharedTier, Straggler
from kvstore.core.turns import Place


class Stack:
    def __init__(self, disk: LocalTier | None, remote: SharedTier | None) -> None:
        self.disk, self.remote = disk, remote
        # Fastest first.
        self.tiers: list[LowerTier] = [each for each in (disk, remote) if each]
        self.width = max((each.width for each in self.tiers), default=0)
        # Redis may hold a namespace's blocks under earlier names too.
        self.formers: dict[Namespace, list[Namespace]] = {}

    def sources(self, namespace: Namespace) -> list[tuple[LowerTier, Namespace]]:
        """Where to look for a namespace's blocks and under which name, in turn."""
        sources = [(tier, namespace) for tier in self.tiers]
        if self.remote:
            sources += [(self.remote, former) for former in self.formers.get(namespace, ())]
        return sources

    @property
    def usable(self) -> bool:
        return any(each.usable for each in self.tiers)

    async def leading_counts(
        self, namespace: Namespace, keys: Sequence[bytes], place: Place
    ) -> AsyncIterator[int]:
        """How many of these blocks lead up to the first gap, each time that a tier adds some."""
        count = asked_at_this_gap = 0
        for tier, name in cycle(sources := self.sources(namespace)):
            if count == len(keys) or asked_at_this_gap == len(sources):
                return
            if more := await tier.count_leading(name, keys[count:], place):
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
        judge: Callable[[str, int, bytes], Ruling] = lambda *_: Ruling.SERVE,
    ) -> list[Straggler]:
        """As a tier's, but it reports which tier had a block, or "" if none has a sound copy.

        `judge` is first told the tier's level too.
        """
        stragglers: list[Straggler] = []
        settled: set[int] = set()
        sources = self.sources(namespace)

        def tell(turn: int, positions: list[int], number: int, is_sound: bool) -> None:
            if is_sound or turn == len(sources) - 1:
                settled.add(positions[number])
                report(positions[number], sources[turn][0].level if is_sound else "")

        def ask(level: str, positions: list[int], number: int, tenant: bytes) -> Ruling:
            return judge(level, positions[number], tenant)

        for turn, (tier, name) in enumerate(sources):
            left = [at for at in range(len(keys)) if at not in settled]
            if not left or interrupt.fired:
                break
            wanted, targets = [keys[at] for at in left], [into[at] for at in left]
            told, asked = partial(tell, turn, left), partial(ask, tier.level, left)
            for numbers, done in await tier.read(name, wanted, targets, told, interrupt, asked):
                stragglers.append(Straggler([left[number] for number in numbers], done))
                settled.update(stragglers[-1].positions)
        return stragglers

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()
