"""These functions wrap mbarriers, bulk copies and a cluster's distributed shared memory. They need sm_90 or later."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64

from .arithmetic import where
from .asm import compute, registers, statement


def cluster_rank() -> Int32:
    return compute("mov.u32 $0, %cluster_ctarank;")


def cluster_size() -> Int32:
    return compute("mov.u32 $0, %cluster_nctarank;")


def mapa(address: Int32, rank: Any) -> Int32:
    """Map a shared-memory address to the same place in the cluster's block of this rank."""
    return compute("mapa.shared::cluster.u32 $0, $1, $2;", address, rank)


def mbarrier_init(barrier: Int32, arrivals: Any, when: Any = None) -> None:
    statement("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, arrivals, when=when)


def fence_mbarrier_init() -> None:
    """Order this thread's `mbarrier_init`s before its next `cluster_arrive`. This costs less than a full release."""
    statement("fence.mbarrier_init.release.cluster;")


def cluster_arrive(order: str = "relaxed") -> None:
    """Arrive at the cluster's barrier.

    The hardware does not wait here, but under compute-sanitizer's memcheck a warp waits for the rest of its block. So
    no warp's arrival may depend on another warp having passed this point.
    """
    statement(f"barrier.cluster.arrive.{order}.aligned;")


def cluster_wait() -> None:
    """Wait until every thread of the cluster has arrived or exited."""
    statement("barrier.cluster.wait.acquire.aligned;")


def mbarrier_arrive(barrier: Int32, when: Any = None) -> None:
    statement("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when=when)


def mbarrier_arrive_expect_tx(barrier: Int32, size: Any, when: Any = None) -> None:
    """Arrive at one of this block's mbarriers, and make its phase wait for `size` more bytes."""
    statement("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, size, when=when)


def mbarrier_arrive_remote(barrier: Int32, when: Any = None) -> None:
    """Arrive at another block's mbarrier, whose address `mapa` gave. The arrival is relaxed: it orders no memory access."""
    statement("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [$0];", barrier, when=when)


def fence_release_smem() -> None:
    """Make the next relaxed arrival release this block's shared memory. This costs far less than releasing global memory too."""
    statement("fence.release.sync_restrict::shared::cta.cluster;")


def mbarrier_wait(barrier: Int32, parity: Any = 0, scope: str = "cta") -> None:
    """Wait until the phase with this parity completes. `scope` must be "cluster" if other blocks sent the data."""
    test = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 done, [$0], $1;"
    statement(f"{{ .reg .pred done; again: {test} @!done bra again; }}", barrier, parity)


def mbarrier_test(barrier: Int32, parity: Any) -> Boolean:
    """Return whether the phase with this parity has completed, without waiting."""
    return statement("mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;", barrier, parity, results=[Boolean])[0]


def st_async(target: Int32, barrier: Int32, *words: Any, when: Any = None) -> None:
    """Store 1, 2 or 4 words to a block of the cluster, and count their bytes on its mbarrier. `mapa` gives both addresses."""
    shape = "b32" if len(words) == 1 else f"v{len(words)}.b32"
    text = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{shape} [$0], {registers(2, len(words))}, [$1];"
    statement(text, target, barrier, *words, when=when)


def cp_async_bulk(target: Int32, source: Int64, size: Any, barrier: Int32, when: Any = None) -> None:
    """Start a bulk copy to shared memory, and count its bytes on an mbarrier. Addresses and size are multiples of 16."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    statement(text, target, source, size, barrier, when=when)


def prefetch_bulk(source: Int64, size: Any, when: Any = None) -> None:
    """Prefetch a range of global memory to L2. Its address and size are multiples of 16."""
    statement("cp.async.bulk.prefetch.L2.global [$0], $1;", source, size, when=when)


def cluster_id() -> Int32:
    """Return the cluster's index along x."""
    return compute("mov.u32 $0, %clusterid.x;")


def cp_async_mbarrier_arrive(barrier: Int32) -> None:
    """Make an mbarrier's phase wait for the `cp_async`s that this thread has started. It does not count as an arrival."""
    statement("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", barrier)


def ld_dsmem(when: Any, address: Int32, otherwise: list[Any]) -> list[Any]:
    """Load 1, 2 or 4 words from an address that `mapa` gave. Unless `when`, return `otherwise` and access nothing."""
    count = len(otherwise)
    text = f"ld.shared::cluster.{'b32' if count == 1 else f'v{count}.b32'} {registers(0, count)}, [${2 * count}];"
    return statement(text, *otherwise, address, results=[type(word) for word in otherwise], tied=count, when=when)


def l2_policy(evict_first: Boolean) -> Int64:
    """A cache policy for a copy: its lines are the first to leave the L2 cache, or are treated as any others."""
    first, normal = (compute(f"createpolicy.fractional.L2::evict_{name}.b64 $0, 1.0;", kind=Int64) for name in ("first", "normal"))
    return where(evict_first, first, normal)


def cp_async_bulk_tensor(target: Int32, tensor_map: Int64, box: Sequence[Any], barrier: Int32, policy: Int64, when: Any = None) -> None:
    """Start a TMA copy of the box that begins at these coordinates, innermost first. All its bytes count on the barrier."""
    text = f"cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    statement(f"{text} [$0], [$1, {registers(4, len(box))}], [$2], $3;", target, tensor_map, barrier, policy, *box, when=when)


def prefetch_bulk_tensor(tensor_map: Int64, box: Sequence[Any], when: Any = None) -> None:
    """Prefetch to L2 the box that `cp_async_bulk_tensor` would copy."""
    statement(f"cp.async.bulk.prefetch.tensor.{len(box)}d.L2.global [$0, {registers(1, len(box))}];", tensor_map, *box, when=when)


def prefetch_tensor_map(tensor_map: Int64, when: Any = None) -> None:
    statement("prefetch.tensormap [$0];", tensor_map, when=when)
