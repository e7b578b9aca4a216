"""Single messages that are repeated until they are acknowledged."""

from ddl_mpi.network.mail import Mail
from ddl_mpi.network.neighbourhood import Neighbourhood


class Courier:
    """For one phase of one stream. A message may arrive twice, if its acknowledgement was lost."""

    def __init__(self, network: Neighbourhood, stream: int) -> None:
        self._network, self._stream = network, stream
        self.waiting: dict[int, bytes] = {}

    def post(self, link: int, payload: bytes) -> None:
        self.waiting[link] = payload

    def wait(self, due: int | None = None) -> bool:
        """Whether any node has more to send, or a timer that is still running. `due` is the next one here."""
        return self._network.wait(0 if self.waiting else due, self._stream)

    def round(self) -> tuple[list[tuple[int, bytes]], list[int]]:
        """Returns what arrived, by link, and the links whose neighbours have just been given up for dead."""
        links = sorted(self.waiting)
        sent = Mail.of(links, [self.waiting[link] for link in links])
        mail, acknowledged = self._network.send(self._stream, sent)
        dead = [] if acknowledged.all() else sent.links[~self._network.quality.alive(sent.links)].tolist()
        for link in (*sent.links[acknowledged].tolist(), *dead):
            del self.waiting[link]
        return mail.payloads(), dead
