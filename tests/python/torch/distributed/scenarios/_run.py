"""What torchrun starts: `_run.py FOLDER MODULE.SCENARIO...` runs those, in order, on all ranks.

A scenario is a function `scenario_NAME(world)` in a module of this folder. Each rank leaves
FOLDER/MODULE.NAME.RANK.passed, or .failed with the traceback. A rank that fails ends the launch,
since the others may be waiting for it.
"""

import datetime
import faulthandler
import importlib
import os
import pathlib
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist

# A scenario that takes longer is taken to hang.
SECONDS = 240


def main(folder, names):
    sys.path.insert(0, str(pathlib.Path(__file__).parent))
    from _world import World

    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2 * SECONDS))
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = {n: dist.new_group(list(range(n))) for n in range(1, size)} | {size: dist.group.WORLD}
    for name in names:
        module, scenario = name.split(".")
        (folder / name).mkdir(exist_ok=True)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        started = time.process_time()
        try:
            function = getattr(importlib.import_module(module), f"scenario_{scenario}")
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.filterwarnings("ignore", "TypedStorage")  # In torch 2.10's checkpoints.
                function(World(rank, size, folder / name, groups))
            dist.barrier()
        except BaseException:
            (folder / f"{name}.{rank}.failed").write_text(traceback.format_exc())
            os._exit(1)
        (folder / f"{name}.{rank}.passed").write_text(f"{time.process_time() - started:.2f}")
    faulthandler.cancel_dump_traceback_later()
    dist.barrier()


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2:])
