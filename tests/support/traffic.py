"""Made-up traffic, seeded. A request is a list of ids, each of which names a whole prefix."""

import heapq
import itertools
import random


class _Ids:
    def __init__(self):
        self._count = itertools.count()

    def take(self, number):
        return list(itertools.islice(self._count, number))


def chats(requests, seed=0, at_once=40):
    """Short conversations that go on, among long documents that are sent once."""
    draw, ids = random.Random(seed), _Ids()
    system, talking = ids.take(2), [[] for _ in range(at_once)]
    for _ in range(requests):
        if draw.random() < 0.5:
            yield system + ids.take(draw.randint(20, 40))
            continue
        talk = draw.choice(talking)
        if len(talk) > 16:
            talk.clear()
        talk += ids.take(draw.randint(1, 4))
        yield system + talk


def agents(*arguments, **options):
    return (request for _, request in timed_agents(*arguments, **options))


def timed_agents(requests, seed=0, at_once=24):
    """Long sessions of tool calls, which pause for a person and compact their context."""
    draw, ids, due = random.Random(seed), _Ids(), []
    prompts = [ids.take(draw.randint(40, 200)) for _ in range(4)]

    def start(time):
        chain = draw.choice(prompts) + ids.take(draw.randint(3, 40))
        heapq.heappush(due, (time, chain, draw.lognormvariate(3, 1)))

    for _ in range(at_once):
        start(draw.uniform(0, 100))
    for _ in range(requests):
        time, chain, turns_left = heapq.heappop(due)
        yield time, chain + ids.take(1)
        if turns_left < 1:
            start(time + draw.expovariate(1 / 30))
            continue
        chain = chain + ids.take(int(draw.lognormvariate(2, 1.1)))
        if len(chain) > 1200:
            chain = chain[:40] + ids.take(60)
        pause = (1.8, 0.8) if draw.random() < 0.9 else (4.5, 1.2)
        heapq.heappush(due, (time + draw.lognormvariate(*pause), chain, turns_left - 1))


def paced_agents(requests, seed=0):
    """Each has a pace of its own, from seconds to minutes. Gives the times too."""
    draw, ids = random.Random(seed), _Ids()
    due = [(draw.uniform(0, 60), 2 * 1.3**number, ids.take(100)) for number in range(16)]
    heapq.heapify(due)
    for _ in range(requests):
        time, pause, chain = heapq.heappop(due)
        yield time, chain
        chain = ids.take(100) if len(chain) > 200 else chain + ids.take(2)
        heapq.heappush(due, (time + pause * draw.lognormvariate(0, 0.3), pause, chain))


def as_keys(requests, start=0):
    return [[(start + each).to_bytes(32) for each in request] for request in requests]
