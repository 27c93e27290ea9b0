"""Chooses the tier below host memory from the settings. A new tier is added here."""

from kvstore.config import CacheConfig
from kvstore.core.checks import Check
from kvstore.core.stats import Stats
from kvstore.core.tiers import LowerTier
from kvstore.tiers.redis import doctor
from kvstore.tiers.redis.tier import RedisTier


def open_lower_tier(config: CacheConfig, stats: Stats) -> LowerTier | None:
    return RedisTier(config, stats) if config.redis_url else None


def check_lower_tiers(config: CacheConfig) -> list[Check]:
    """For `kvstore doctor`. It blocks for a few of their timeouts at most."""
    return doctor.check_redis(config)
