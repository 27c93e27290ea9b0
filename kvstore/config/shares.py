"""Reads `tenant_shares`. No error quotes its text, where a salt may stand in place of an id."""

from collections.abc import Iterator, Mapping

from kvstore.core.tenants import parse_tenant, tenant_name


class Shares(dict[str, float]):
    """By tenants' ids. It has a hash because a CacheConfig has one."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        return ",".join(f"{name}={share}" for name, share in self.items())


def read_shares(value: object) -> dict[str, float]:
    """From a mapping, from `ID=0.3,ID=0.1`, or from a list of such texts and of pairs."""
    shares: dict[str, float] = {}
    for number, (key, share) in enumerate(_entries(value), 1):
        try:
            if not isinstance(key, str):
                raise ValueError("a tenant's id is text: quote it, or its digits may be misread")
            name = tenant_name(parse_tenant(key.strip().lower()))
            if name in shares:
                raise ValueError("an earlier entry has the same id")
            shares[name] = _share(share)
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
    return shares


def _entries(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
        return
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, tuple) and len(each) == 2:
            yield each
            continue
        for text in filter(str.strip, str(each).split(",")):
            key, equals, share = text.rpartition("=")
            if not equals:
                raise ValueError("give each as ID=SHARE, as in 0123456789abcdef=0.3,none=0.1")
            yield key, share


def _share(value: object) -> float:
    try:
        share = float(str(value))
    except ValueError:
        raise ValueError("a share is a number such as 0.3") from None
    if not 0 < share <= 1:
        raise ValueError(f"a share must be above 0 and at most 1, not {share:g}")
    return share
