"""A kernel gives the same bits on any number of threads."""

import sys

import numpy as np
import pytest

from npujax import compat
from npujax._cpu import native
from tests.helpers import bits, normal, run_python

EVERY_KERNEL = """
import hashlib, os, jax, numpy as np, npujax
from tests.helpers import normal
from tests.helpers import both_ways
from tests.ops.table import OPERATORS

def show(name, results):
    data = b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(results))
    print(name, hashlib.sha256(data).hexdigest())

def show_both_ways(name, f, *arrays):
    show(name, both_ways(f)(*arrays))

for name in ("bert_apply_adam", "mhc_post", "mhc_pre", "mhc_head", "mhc_sinkhorn", "rms_norm"):
    show_both_ways(name, OPERATORS[name], *OPERATORS[name].arrays(tokens=70_001))
heads = [normal(seed, (500, count, 24)) for seed, count in enumerate((4, 2, 2))]
show_both_ways("attention", lambda *a: npujax.attention(*a, local_window_size=(150, 7)), *heads)
for name in ("gated_delta_rule", "causal_conv1d"):
    show_both_ways(name, OPERATORS[name], *OPERATORS[name].arrays(tokens=30_001))
lhs, rhs = normal(0, (900, 1000)), normal(1, (2, 1000, 300))
show_both_ways("grouped", lambda *a: npujax.grouped_matmul(*a, [799, 101]), lhs, rhs)
show_both_ways("linear", npujax.linear, lhs, rhs[0].T)
show_both_ways("loss", lambda x: npujax.cross_entropy(x, np.arange(900), reduction="mean"), lhs)
show("thin", npujax.linear(lhs[:3], lhs))
weight, scale = npujax.quantize(lhs, np.int8, block=(1, None))
show("int8", npujax.quantized_matmul(lhs[:3], weight.T, None, scale.T, dtype=np.float32))
packed = npujax.quantize_weight(lhs)
show("4 bits", [both_ways(lambda x: npujax.linear(x, packed))(x) for x in (lhs[:3], lhs)])
pages = [array.reshape(50, 10, 2, 24) for array in heads[1:]]
show("paged", npujax.paged_attention(heads[0][:1], *pages, [[*range(50)] * 3], [1499]))
(table,) = OPERATORS["embedding_renorm"].arrays(tokens=70_001)
show("renorm", npujax.embedding_renorm(table, np.arange(-70_001, 70_001, 3), 1))
grads, optimizer = [table, table[1:]], npujax.optim.bert_adam(0.1)
show("norm", optimizer.step(grads, optimizer.init(grads), grads))
print(len(os.listdir("/proc/self/task")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts the threads in /proc")
@pytest.mark.usefixtures("default_choice")
def test_on_the_threads_of_xla():
    def run(count):
        done = run_python("-c", EVERY_KERNEL, PJRT_NPROC=count, NPUJAX_KERNELS="1")
        assert done.returncode == 0, done.stderr
        *digests, threads = done.stdout.splitlines()
        return digests, int(threads)

    (on_one, few), (on_seven, many) = run("1"), run("7")
    assert many >= few + 6 and on_one == on_seven


@pytest.mark.edges
@pytest.mark.usefixtures("each_kernel")
def test_on_the_host_every_thread_flushes_subnormals_and_the_callers_mode_is_kept(monkeypatch):
    grad = normal(0, 2**20 + 3)
    grad[::2] = 1e-20  # Its square is subnormal.

    def step(threads):
        monkeypatch.setattr(native, "_usable_cores", lambda: threads)
        out = [np.zeros_like(grad) for _ in range(3)]
        return np.stack(compat.npu_bert_apply_adam(0.1, 0.9, 0.5, 1e-6, grad, 0, 0, 0, out=out))

    on_one, on_seven = step(1), step(7)
    np.testing.assert_array_equal(bits(on_one), bits(on_seven))
    v = on_seven[2]
    assert v[1::2].all() and not bits(v)[::2].any()
    assert bits(grad[0] * grad[0]) != 0


IDLE = """
import os, time, jax, npujax
from pathlib import Path
from tests.helpers import normal

def states():
    tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    stats = [Path(f"/proc/self/task/{task}/stat").read_text() for task in tasks]
    return [stat.rpartition(")")[2].split()[0] for stat in stats]

x, weight = normal(0, (1, 1000)), normal(1, (1000, 1000))
jax.block_until_ready([npujax.linear(x, weight) for _ in range(100)])
for _ in range(600):
    if "R" not in states():
        print("asleep")
        break
    time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' states in /proc")
@pytest.mark.usefixtures("default_choice")
def test_the_helpers_go_to_sleep_once_there_is_no_work():
    done = run_python("-c", IDLE, PJRT_NPROC="4")
    assert done.stdout == "asleep\n", done.stderr
