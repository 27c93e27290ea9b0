"""What every `DeviceCache` must do. Import these tests into a module that has a `device` fixture.

A `device` has a pool of 64 blocks of 16 tokens, and these methods:

    store(tokens)    leave a prompt in host memory, and not on the device
    hint(tokens)     a router's hint to the device, and its result
    own_hit(tokens)  run a request, check its bytes, and give the tokens that the device had
    is_idle()        whether every block can be allocated
"""

import random


def _prompt(blocks, number=0):
    """One token more than whole blocks, since an engine computes the last."""
    return random.Random(number).choices(range(1000), k=16 * blocks + 1)


def test_a_hint_lands_on_the_device_and_holds_up_nothing(device):
    device.store(_prompt(8))
    done = device.hint(_prompt(8))
    assert (done.tier, done.num_blocks, done.from_host, done.reason) == ("device", 8, 8, "complete")
    assert device.is_idle()
    assert device.own_hit(_prompt(8)) == 128


def test_a_hint_brings_only_what_is_stored_and_the_device_lacks(device):
    device.store(_prompt(6))
    assert device.hint(_prompt(2)).num_blocks == 2
    done = device.hint(_prompt(8))
    assert (done.num_blocks, done.from_device, done.from_host, done.reason) == (6, 2, 4, "miss")
    assert device.hint(_prompt(8, 1)).num_blocks == 0


def test_unused_hints_do_not_flush_the_cache(device):
    hinted = [_prompt(8, number) for number in range(1, 13)]
    for tokens in hinted:
        device.store(tokens)
    assert device.own_hit(_prompt(16)) == 0
    assert [device.hint(tokens).num_blocks for tokens in hinted] == [8] * 12
    assert device.own_hit(_prompt(16)) == 256
