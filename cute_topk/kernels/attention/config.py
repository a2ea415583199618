"""Lists the attention kernels that are built for a shape, and chooses one for a call. Imports no compiler.

Each family of kernels has a `config` module with three functions:

    supports(storage)           whether its kernels can read a cache
    variants(shape, limits)     its kernels for a shape; none if the family does not apply
    plans(shape, device, work)  the ways in which it could serve a call, each with an estimated time
"""

import math
from typing import NamedTuple

from ..contract import Device, KernelConfig, Limits, zeros
from .arguments import MAX_PARTS, SLOT_STATS_BYTES, TOKEN_COST, UNIT, AttentionConfig, Plan, Shape, Sharing, Work
from .decode import config as decode
from .general import config as general
from .wide import config as wide

FAMILIES = (decode, wide, general)

# A window's length is known only on the device. Of the plans that lose little on a short one, it gets the best for a long one.
SHORT_WINDOW, LONG_WINDOW, SHORT_WINDOW_SLACK = 512, 32768, 1.08
LEAST_UNEVEN_LIST = 4096  # positions: the counts of shorter lists cannot differ by enough to share tokens out
SPARE_SHARE = 1 / 4  # of a wave: the fewest spare places. Those that find no work mostly hide behind the last blocks that have some
MOST_SHARING_TOKENS = 4096  # each needs a word of shared memory; so many hide a long one anyway

INVARIANT_TOKENS, INVARIANT_POSITIONS = (1, 32, 128), 2048  # the calls that one batch-invariant plan must suit
INVARIANT_SLACK = 1.45  # what it may lose on the batches, by the estimates, for the sake of one token
TAIL_GAIN = 0.97  # the estimates must promise this much of one launch's time, or less, for a second
CUTS_TRIED = 3  # ways to divide a batch between two launches


class Lengths(NamedTuple):
    """What the host knows of one source's entries."""

    most: int | None  # `k * span` for a list, and None for a window
    counted: bool = False  # a list has `counts`


class Choice(NamedTuple):
    """One launch: the tokens that it serves, its kernel and its grid."""

    tokens: range
    config: AttentionConfig
    grid: tuple[int, int]
    cluster: int
    sharing: Sharing  # without its addresses

    @property
    def counters(self) -> int:
        return self.sharing.slots // 2 * self.sharing.work_tiles


def variants(shape: Shape, limits: Limits) -> tuple[KernelConfig, ...]:
    """List every kernel that `choose` can return for this shape. Raises ValueError for a cache that this GPU cannot read."""
    for source in shape.sources:
        source.require_support(limits)
    return tuple(config for family in FAMILIES for config in family.variants(shape, limits))


def slot_bytes(shape: Shape) -> int:
    return shape.heads * (2 * shape.value_dim + SLOT_STATS_BYTES)


def choose(
    shape: Shape, device: Device, tokens: int, lengths: tuple[Lengths, ...], *, aligned: bool, batch_invariant: bool, room: int
) -> list[Choice]:
    """Choose the launches with the lowest estimated time. That takes about a millisecond, so callers keep the answer.

    `aligned` says that every cache address and stride is a multiple of 16 bytes. `room` is the workspace's size in bytes.
    """
    if batch_invariant:
        return [_launch(shape, _invariant_plan(shape, device, aligned), range(tokens), zeros(Sharing))]
    uneven = any(own.most is None or (own.counted and own.most >= LEAST_UNEVEN_LIST) for own in lengths)
    positions = (tuple(guess if own.most is None else own.most for own in lengths) for guess in (SHORT_WINDOW, LONG_WINDOW))
    work, long = (Work(tokens, own, aligned, may_share=uneven and tokens <= MOST_SHARING_TOKENS) for own in positions)
    if not uneven:
        return _even_launches(shape, device, work, room)
    if_short, if_long = _slowdowns(shape, device, work), _slowdowns(shape, device, long)
    plan = min((plan for plan, slowdown in if_short.items() if slowdown <= SHORT_WINDOW_SLACK), key=if_long.__getitem__)
    spare = MAX_PARTS * tokens if work.is_shared_out(plan.cluster) else 0
    return [_launch(shape, plan, range(tokens), _sharing(shape, device, plan, tokens, spare, SPARE_SHARE, room))]


def _plans(shape: Shape, device: Device, work: Work) -> list[Plan]:
    """The general kernel serves only what no tuned kernel offers to."""
    tuned = [plan for family in (decode, wide) for plan in family.plans(shape, device, work)]
    return tuned or list(general.plans(shape, device, work))


def _fastest(shape: Shape, device: Device, work: Work) -> Plan:
    return min(_plans(shape, device, work), key=lambda plan: plan.microseconds)


def _slowdowns(shape: Shape, device: Device, work: Work) -> dict[Plan, float]:
    """Return each plan, without its time, and that time over the least."""
    plans = _plans(shape, device, work)
    least = min(plan.microseconds for plan in plans)
    return {plan._replace(microseconds=0): plan.microseconds / least for plan in plans}


def _invariant_plan(shape: Shape, device: Device, aligned: bool) -> Plan:
    """A token's bits follow from the kernel and the cluster size. Of the pairs that suit batches, take that with the least worst loss."""
    positions = (INVARIANT_POSITIONS // len(shape.sources),) * len(shape.sources)
    alone, *batches = (_slowdowns(shape, device, Work(tokens, positions, aligned, any_cluster=True)) for tokens in INVARIANT_TOKENS)
    in_batches = {plan: max(batch[plan] for batch in batches) for plan in alone}
    return min(alone, key=lambda plan: (max(INVARIANT_SLACK, in_batches[plan]), max(alone[plan], in_batches[plan])))


def _even_launches(shape: Shape, device: Device, work: Work, room: int) -> list[Choice]:
    """Serve tokens of about one length. If they would fill the last wave badly, those of that wave get a launch of their own."""
    plans = sorted(_plans(shape, device, work), key=lambda plan: plan.microseconds)
    best, least = [(plans[0], range(work.tokens))], plans[0].microseconds * TAIL_GAIN
    cuts = dict.fromkeys(_tokens_in_whole_waves(shape, device, plan, work.tokens) for plan in plans)
    for cut in [cut for cut in cuts if work.tokens / 2 <= cut < work.tokens][:CUTS_TRIED]:
        pair = [(_fastest(shape, device, work._replace(tokens=len(own))), own) for own in (range(cut), range(cut, work.tokens))]
        (first, _), (second, _) = pair
        if (total := first.config.time_before_second_launch(first.microseconds) + second.microseconds) < least:
            best, least = pair, total
    plan, spare = plans[0], 0
    if len(best) == 1 and isinstance(plan.config, general.GeneralConfig):  # its tiles are slow enough for parts to pay on even tokens
        spare = work.tokens * (min(sum(work.positions) // (plan.config.least_part * plan.cluster), MAX_PARTS) - 1)
    return [_launch(shape, plan, tokens, _sharing(shape, device, plan, len(tokens), spare, 0, room)) for plan, tokens in best]


def _tokens_in_whole_waves(shape: Shape, device: Device, plan: Plan, tokens: int) -> int:
    work_tiles, per_wave = plan.config.work_tiles(shape), dict(device.waves)[plan.cluster]
    return tokens * work_tiles // per_wave * per_wave // work_tiles


def _sharing(shape: Shape, device: Device, plan: Plan, tokens: int, most_spare: int, least_share: float, room: int) -> Sharing:
    """The spare places are the rest of a wave. Where lengths may differ, they are at least `least_share` of one."""
    work_tiles, least_part = plan.config.work_tiles(shape), plan.config.least_part
    slots = min(dict(device.waves)[plan.cluster] // work_tiles, room // slot_bytes(shape))
    spare = min(max(slots - tokens, math.ceil(slots * least_share)), slots - 1, most_spare)
    if not least_part or spare <= 0 or (not least_share and spare < tokens):
        return zeros(Sharing)
    least_units = max(least_part * plan.cluster // UNIT, tokens * TOKEN_COST // slots)
    return Sharing(spare, slots, least_units, work_tiles, counters=0, partials=0)


def _launch(shape: Shape, plan: Plan, tokens: range, sharing: Sharing) -> Choice:
    grid_x, grid_y = plan.config.grid(shape, len(tokens) + sharing.spare, plan.cluster)
    return Choice(tokens, plan.config, (min(grid_x, plan.max_blocks or grid_x), grid_y), plan.cluster, sharing)
