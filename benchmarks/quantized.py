"""What compressed lower tiers gain and cost: blocks held, quality, and loads on a capped link.

python benchmarks/quantized.py [capacity] [quality] [link]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import kvstore
from kvstore.client.admin_client import AdminClient
from kvstore.core.text import read_text
from kvstore.engine.scales import Scales
from kvstore.tools.bench.rounds import Comparison, measure
from kvstore.tools.local_redis import redis_or_own

MODEL, PREFIX, SCORED = "HuggingFaceTB/SmolLM2-135M-Instruct", 2000, 512
# Layers, KV heads and head_dim.
SHAPES = {"SmolLM2-135M": (30, 3, 64), "Llama-3.1-8B": (32, 8, 128)}
CAP = "ip link set lo up && tc qdisc add dev lo root tbf rate 10gbit burst 1mb limit 32mb"


class Tiers:
    """A store whose pool holds one prompt, `[layer, block, K or V, token, head, dim]`."""

    def __init__(self, like: torch.Tensor, **settings: Any) -> None:
        layers, self._blocks, _, _, heads, size = like.shape
        spec = kvstore.KVSpec(
            model=MODEL,
            revision="0",
            num_layers=layers,
            num_kv_heads=heads,
            head_dim=size,
            dtype=like.dtype,
        )
        config = kvstore.CacheConfig(device="cpu", num_gpu_blocks_override=self._blocks, **settings)
        self.store = kvstore.Store(spec, config)
        self.admin = AdminClient(self.store.address)

    def save(self, kv: torch.Tensor) -> None:
        self.keys = self.store.keys(range(16 * self._blocks), salt=str(random.random()))
        with self.store.allocate(self._blocks) as lease:
            for layer, values in zip(self.store.layers, kv, strict=True):
                layer[lease.block_ids] = values
            self.store.commit(self.keys, lease)
        flushed = self.store.flush(120)
        assert not flushed.dropped + flushed.pending

    def load(self, from_remote: bool) -> tuple[float, list[torch.Tensor]]:
        if from_remote:
            self.admin.clear(None, ["host"])
        with self.store.allocate(self._blocks):
            for layer in self.store.layers:
                layer.zero_()
        time.sleep(0.05)  # torch's own threads spin for a while after their work.
        started = time.perf_counter()
        job = self.store.prefetch(self.keys, 120)
        with job.result() as lease:
            seconds, state = time.perf_counter() - started, job.state()
            assert (state.from_remote if from_remote else state.from_host) == self._blocks
            return seconds, [layer[lease.block_ids] for layer in self.store.layers]

    def close(self) -> None:
        self.admin.close()
        self.store.close()


def choices(stack: ExitStack, scales: Scales, *dtypes: str) -> dict[str, dict[str, Any]]:
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "scales.safetensors"
    scales.save(path)
    kinds: dict[str, Any] = {
        "calibrated": {"kv_scales": path},
        "computed": {"calculate_kv_scales": True},
    }
    return {"lossless": {}} | {
        f"{dtype}, {kind}": {"offload_dtype": dtype} | settings
        for dtype in dtypes
        for kind, settings in kinds.items()
    }


def random_kv(shape: str, blocks: int) -> tuple[torch.Tensor, Scales]:
    layers, heads, size = SHAPES[shape]
    kv = (2 * torch.rand(layers, blocks, 2, 16, heads, size) - 1).bfloat16()
    return kv, Scales(torch.full((layers, 2, heads, 1), 1 / 127), "int8", {})


def capacity(stack: ExitStack, _: argparse.Namespace) -> None:
    kv, scales = random_kv("SmolLM2-135M", PREFIX // 16)
    held = {}
    for name, settings in choices(stack, scales, "int8").items():
        with closing(Tiers(kv, host_memory="256MiB", **settings)) as tiers:
            prompts = []
            for _prompt in range(16):
                tiers.save(kv)
                prompts.append(tiers.keys)
            held[name] = sum(tiers.store.lookup(keys).num_blocks for keys in prompts)
        print(f"{name}: {held[name]} blocks in 256 MiB, {held[name] / held['lossless']:.2f}x")


@torch.no_grad()
def quality(stack: ExitStack, options: argparse.Namespace) -> None:
    import transformers

    from kvstore.integrations.transformers.forward import feed, with_cache
    from kvstore.tools.calibrate import Predictions, measure_scales

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=options.compute)
    manual = "\n".join(topics[name] for name in ("execmodel", "objects", "types"))
    ids, sample = (
        tokenizer(text, verbose=False)["input_ids"]
        for text in (read_text(options.text) if options.text else manual, read_text(options.sample))
    )
    starts = range(0, len(ids) - PREFIX - 1, PREFIX + SCORED)[: options.prompts]
    if not starts:
        sys.exit(f"the text has {len(ids)} tokens, and more than {PREFIX + 1} are needed")
    scales = measure_scales(model, [sample[:2048]], "int8", lambda *_: None)
    url = stack.enter_context(redis_or_own(None))
    pool_dtype = torch.float16 if options.compute == "float16" else torch.bfloat16
    stores: dict[str, Tiers] = {}
    results = defaultdict(list)
    for start in starts:
        prefix, rest = ids[start : start + PREFIX], ids[start + PREFIX :][: SCORED + 1]
        cache: Any = transformers.DynamicCache()
        feed(model, cache, prefix, 0)
        kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
        kv = kv.unflatten(3, (-1, 16)).permute(0, 3, 1, 4, 2, 5).to(pool_dtype)
        stores = stores or {
            name: stack.enter_context(closing(Tiers(kv, redis_url=url, **settings)))
            for name, settings in choices(stack, scales, *options.dtypes).items()
        }
        for name, tiers in stores.items():
            tiers.save(kv)
            cache = transformers.DynamicCache()
            for number, layer in enumerate(tiers.load(from_remote=bool(url))[1]):
                cache.update(
                    *layer.permute(1, 3, 0, 2, 4).flatten(2, 3)[:, None].to(model.dtype), number
                )
            logits = model(torch.tensor([rest[:-1]]), **with_cache(model, cache)).logits[0]
            results[name].append(Predictions.of(logits, rest[1:]))
        # What differs with no quantizing at all.
        whole = model(torch.tensor([prefix + rest[:-1]]), logits_to_keep=len(rest) - 1)
        results["no store, one pass"].append(Predictions.of(whole.logits[0], rest[1:]))
    joined = {
        name: Predictions(torch.cat([p.top for p in parts]), torch.cat([p.loss for p in parts]))
        for name, parts in results.items()
    }
    print(
        f"{len(joined['lossless'].top)} positions after {len(starts)} prefixes of {PREFIX} tokens"
    )
    form = (
        "{}: perplexity {perplexity:.3f} ({perplexity_change:+.2%}), top token {same_top_token:.2%}"
    )
    for name, each in joined.items():
        print(form.format(name, **each.beside(joined["lossless"])))


def link(stack: ExitStack, options: argparse.Namespace) -> None:
    if not options.capped:  # Start again, with a loopback of our own that the kernel paces.
        command = [sys.executable, __file__, "link", "--capped", f"--rounds={options.rounds}"]
        subprocess.run(
            ["unshare", "-rn", "sh", "-c", f'{CAP} && exec "$@"', "sh", *command], check=True
        )
        return
    url = stack.enter_context(redis_or_own(None))
    assert url, "this needs redis-server"
    for shape in SHAPES:
        with ExitStack() as stores:
            compare_loads(stores, shape, url, options.rounds)


def compare_loads(stack: ExitStack, shape: str, url: str, rounds: int) -> None:
    kv, scales = random_kv(shape, PREFIX // 16)

    def load(tiers: Tiers, from_remote: bool, tolerance: float) -> float:
        seconds, loaded = tiers.load(from_remote)
        for number in random.sample(range(len(kv)), 3):
            assert (loaded[number] - kv[number]).abs().max() <= tolerance
        return seconds

    stores = {}
    for name, settings in choices(stack, scales, "int8").items():
        sizes = {"host_memory": 2 * kv.nbytes, "max_write_queue": kv.nbytes}
        stores[name] = stack.enter_context(closing(Tiers(kv, redis_url=url, **sizes, **settings)))
        stores[name].save(kv)
    exact = stores.pop("lossless")
    comparisons = [
        Comparison(
            f"{shape}, {source}, {name}",
            partial(load, tiers, remote, 1 / 127),
            {"lossless": partial(load, exact, remote, 0)},
            kv.nbytes,
        )
        for source, remote in (("Redis at 10 Gbit/s", True), ("host memory", False))
        for name, tiers in stores.items()
    ]
    for row in measure(comparisons, rounds, lambda *_: None):
        ours, theirs = (
            "{median:.2f} GB/s ({min:.2f}-{max:.2f})".format(**row[side])
            for side in ("ours", "limit")
        )
        print(f"{row['path']}: {ours} of 16-bit KV, {row['ratio']:.2f}x the lossless {theirs}")


def main() -> None:
    parts = {part.__name__: part for part in (capacity, quality, link)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--text", help="To evaluate on. Defaults to Python's reference manual.")
    sample = Path(kvstore.__file__).parent / "tools" / "demo.txt"
    parser.add_argument("--sample", default=sample, help="Other text, to calibrate on.")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--dtypes", nargs="+", default=["int8", "fp8", "fp8_e5m2"])
    parser.add_argument("--compute", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--capped", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{min(unknown)} is none of {', '.join(parts)}")
    for name in options.parts:
        with ExitStack() as stack:
            parts[name](stack, options)


if __name__ == "__main__":
    main()
