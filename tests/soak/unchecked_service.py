"""The `kvstore` command with the checksum off, to show that the suite can fail."""

from kvstore.cli import main
from kvstore.tiers.redis import value

value.check_header = lambda *_: b"any writer"
main()
