"""What nodes record in Redis for each other."""

import json

import pytest

from kvstore.node import records
from support.servers import ROOT

KINDS = {
    records.ERASURES: records.ErasureRecord,
    records.NODES: records.NodeRecord,
    records.PINS: records.PinRecord,
    records.TRACE_KEYS: records.TraceKey,
}


@pytest.mark.parametrize("name", KINDS)
def test_the_released_sample_opens_whole(name):
    stored = json.loads((ROOT / "tests/data/redis_v1_fleet.json").read_text())[name]
    read = records.read_records(KINDS[name], stored)
    assert {key: x.model_dump(mode="json", exclude_unset=True) for key, x in read.items()} == stored
