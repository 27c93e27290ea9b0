"""What the service tells the scheduler unasked, each handed to the part that it concerns."""

from dataclasses import dataclass

from kvstore.client.link import Link, Listener
from kvstore.core.session import Order
from kvstore.engine.device_hints import DeviceHints
from kvstore.integrations.vllm.adapters import Adapters
from kvstore.integrations.vllm.engine_loop import EngineLoop
from kvstore.integrations.vllm.events import Events


@dataclass
class Notices(Listener):
    hints: DeviceHints
    events: Events | None
    adapters: Adapters
    loop: EngineLoop

    def on_attach(self) -> None:
        self.adapters.announce_again()

    def on_close(self) -> None:
        self.loop.wake()  # To tell routers that the host's blocks are gone.

    def on_order(self, link: Link, order: Order) -> None:
        self.hints.on_order(link, order)

    def on_end_order(self, order_id: str, release: bool) -> None:
        self.hints.on_end_order(order_id, release)

    def on_evicted(self, keys: list[bytes]) -> None:
        if self.events:
            self.events.on_evicted(keys)
            self.loop.wake()
