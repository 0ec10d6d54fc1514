"""Joining the other processes of a torchrun launch."""

import os
from datetime import timedelta
from typing import Any

from roundel.io.output.ranks import RankLostError, Ranks

_JOINING = timedelta(minutes=2)
# Ranks may have very different amounts of work. One that dies closes its connections, which ends
# the wait at once.
_WAITING = timedelta(days=7)


def join() -> Ranks:
    """Connect to the other ranks, if torchrun started this process among several."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return Ranks()
    from roundel._bridge.collectives import gather_json

    group = _connect()

    def gather(message: object) -> list[Any]:
        try:
            return gather_json(message, group, _WAITING)
        except RuntimeError as error:
            raise RankLostError("another rank has stopped") from error

    return Ranks(group.rank(), group.size(), gather)


def _connect() -> Any:
    """A Gloo backend for this command alone, which closes when it is dropped."""
    import torch.distributed

    distributed: Any = torch.distributed  # Its stores and groups are only partly typed.
    try:
        store, rank, size = next(distributed.rendezvous("env://", timeout=_JOINING))
        # The launcher's store outlives a command, so each restart and each command has its keys.
        attempt = f"roundel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        prefix = f"{attempt}/command{store.add(f'{attempt}/rank{rank}', 1)}"
        store = distributed.PrefixStore(prefix, store)
        return distributed.ProcessGroupGloo(store, rank, size, _JOINING)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionError(
            f"cannot join the other ranks ({cause}); every rank must run this command, or set "
            "WORLD_SIZE=1 to run it alone"
        ) from error
