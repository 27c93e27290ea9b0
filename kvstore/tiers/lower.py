"""Chooses the tiers below host memory from the settings. A new tier is added here."""

from kvstore.config import CacheConfig
from kvstore.core.checks import Check
from kvstore.core.stats import Stats
from kvstore.tiers.disk.doctor import check_disk
from kvstore.tiers.disk.tier import DiskTier
from kvstore.tiers.redis.doctor import check_redis
from kvstore.tiers.redis.tier import RedisTier
from kvstore_workers.stack import Stack


def open_lower_tier(config: CacheConfig, stats: Stats) -> Stack:
    remote = RedisTier(config, stats) if config.redis_url else None
    return Stack(DiskTier(config, stats) if config.disk_path else None, remote)


def check_lower_tiers(config: CacheConfig, is_serving: bool) -> list[Check]:
    """For `kvstore doctor`. It blocks for a few of their timeouts at most."""
    return [*check_disk(config, is_serving), *check_redis(config)]
