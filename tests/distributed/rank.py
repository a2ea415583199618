"""One gloo rank: `python -m tests.distributed.rank RANK RANKS RENDEZVOUS_FILE`."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist

from .cases import CASES


def main(rank, ranks, rendezvous):
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks, timeout=datetime.timedelta(minutes=2))
    for case in CASES:
        case.verify(case.run(rank, ranks, cpu), rank, ranks, cpu)
        print("right:", case, flush=True)

    # In a subgroup, the layout goes by the ranks within it.
    members = list(range(ranks // 2, ranks))
    group = dist.new_group(members)
    for case in (CASES[1], CASES[-1]):
        if rank in members:
            place = (members.index(rank), len(members), cpu)
            case.verify(case.run(*place, group), *place)
        else:
            with pytest.raises(ValueError, match="group must be one that this process belongs to"):
                case.run(0, len(members), cpu, group)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
