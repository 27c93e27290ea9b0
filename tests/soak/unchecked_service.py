"""The `kvstore` command with the checksums off, to show that the suite can fail."""

from kvstore.cli import main
from kvstore.tiers.disk import format
from kvstore.tiers.redis import value

value.check_header = lambda *_: b"any writer"
format.checksum_of = lambda *_: bytes(16)
main()
