"""A replay has a card's meaning: what a capture fixes, and when a task group's update counts."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.testing import assert_close

from npujax.torch import CardWarning
from tests.stand_in.table import PADDED
from tests.stand_in.tensors import HALF, npu

attend = torch_npu.npu_fused_infer_attention_score
# A query of zeros averages the values, and the value at a position is that position.
VALUES = torch.arange(16, dtype=HALF).view(1, 16, 1)


def mean_of_the_first(count):
    return (count - 1) / 2


def captured(f, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = f()
    return graph, result


def test_a_capture_runs_nothing_and_fixes_numbers_and_memory():
    x, written, calls, n = torch.ones(2).npu(), torch.zeros(2).npu(), [], 2

    def step():
        calls.append(torch.npu.is_current_stream_capturing())
        written.add_(x)
        return x * n

    graph, y = captured(step)
    assert y.tolist() == written.tolist() == [0, 0]
    address, n = y.data_ptr(), 5
    x.fill_(3)
    x = torch.full_like(x, 7)
    for replays in (1, 2):
        graph.replay()
        assert y.tolist() == [6, 6] and written.tolist() == [3 * replays] * 2
    assert calls == [True] and y.data_ptr() == address
    assert not torch.npu.is_current_stream_capturing()


def test_a_training_step_follows_the_cpus():
    def stepping(device):
        torch.manual_seed(0)
        layers = torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 9)
        model = torch.nn.Sequential(*layers).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        tokens = torch.zeros(2, 3, dtype=torch.long, device=device)

        def step():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return tokens, step

    (tokens, step), (cpu_tokens, cpu_step) = stepping("npu"), stepping("cpu")
    graph, loss = captured(step)
    for _ in range(3):
        tokens.copy_(cpu_tokens.random_(9))
        graph.replay()
        assert_close(loss.cpu(), cpu_step())


@pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")
@pytest.mark.parametrize(
    "case", ["rms_norm", "dropout", "routing", "in place", "latent cache", "paged"]
)
def test_ascends_operators_and_their_gradients_replay_as_they_run(case):
    def calling():
        torch.manual_seed(0)
        name, args, options = PADDED[case](9)
        inputs = [a for a in args if getattr(a, "requires_grad", False)]

        def call():
            results = getattr(torch_npu, name)(*args, **options) or ()
            gradients = torch.autograd.grad(results[0].sum(), inputs) if inputs else ()
            return [t for t in (*args, *results, *gradients) if torch.is_tensor(t)]

        return call

    expected = calling()()
    graph, got = captured(calling())
    graph.replay()
    assert_close(got, expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: F.batch_norm(x, x.new_zeros(2), x.new_ones(2)),
        lambda x: F.embedding_bag(x.new_ones(2, 3, dtype=torch.long), x),
        lambda x: F.multi_margin_loss(x, x.new_ones(3, dtype=torch.long)),
    ],
)
def test_operators_whose_shapes_the_meta_device_does_not_give(f):
    def with_gradient(x):
        return f(x), torch.autograd.grad(f(x).square().sum(), x)

    x = npu(3, 2).requires_grad_()
    graph, got = captured(lambda: with_gradient(x))
    graph.replay()
    assert_close(got, with_gradient(x.cpu()), check_device=False)


def test_results_that_are_resized_and_an_input_that_is_later_an_out():
    x = torch_npu.npu_swiglu(npu(3, 4))  # Its memory is JAX's, which an `out=` would replace.
    out = torch.empty(0).npu()
    graph, _ = captured(lambda: torch.add(x, torch.tensor(1.0), out=out))
    torch.ones(3, 2, device="npu", out=x)
    graph.replay()
    assert out.tolist() == [[2, 2]] * 3


def test_random_operators_draw_at_each_replay_and_not_at_the_capture():
    torch.manual_seed(0)
    expected = [torch.rand(3, device="npu").tolist() for _ in range(2)]
    torch.manual_seed(0)
    graph, drawn = captured(lambda: torch.rand(3, device="npu"))
    for values in expected:
        graph.replay()
        assert drawn.tolist() == values


def test_pinned_memory_is_read_and_written_at_each_replay():
    source = torch.zeros(2, pin_memory=True)
    graph, back = captured(lambda: (source.npu(non_blocking=True) + 1).to("cpu", non_blocking=True))
    source.fill_(4)
    graph.replay()
    assert back.tolist() == [5, 5]


def test_a_custom_operators_python_runs_only_at_the_capture():
    factors = [2]

    @torch.library.custom_op("graph_tests::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * factors.pop()

    x = torch.ones(1).npu()
    graph, y = captured(lambda: scale(x))
    graph.replay()
    assert y.item() == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["inductor", "npujax"])
def test_a_compiled_function_and_a_fused_optimizer(backend):
    weight = torch.nn.Parameter(torch.ones(2).npu())
    weight.grad = torch.ones(2).npu()
    optimizer = torch_npu.optim.NpuFusedAdam([weight], lr=0.25)
    double = torch.compile(lambda x: 2 * x, backend=backend)
    double(weight.detach())
    optimizer.step()
    graph, y = captured(lambda: (optimizer.step(), double(weight.detach()))[1])
    assert weight.tolist() == pytest.approx([0.75] * 2)
    graph.replay()
    assert y.tolist() == pytest.approx([1, 1])


def test_graphs_that_share_a_pool_take_the_memory_of_one():
    x, pool = torch.ones(2**16).npu(), torch.npu.graph_pool_handle()

    def long_chain():
        y = x
        for _ in range(20):
            y = y + 1
        return torch_npu._C._weak_ref_tensor(y)

    gc.collect()
    before = torch.npu.memory_allocated()
    graphs = [captured(long_chain, pool=pool) for _ in range(3)]
    assert torch.npu.memory_allocated() - before == 2 * x.nbytes
    for graph, y in graphs:
        graph.replay()
        assert graph.pool() == pool and (y == 21).all()
    del graphs, graph, y
    assert torch.npu.memory_allocated() == before


def test_a_stream_joins_a_capture_by_waiting_for_it_and_another_runs_at_once():
    x, joined, apart = torch.ones(1).npu(), torch.npu.Stream(), torch.npu.Stream()

    def forked():
        joined.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(joined):
            later = x + 1
        with torch.npu.stream(apart):
            at_once = x + 2
        torch.npu.current_stream().wait_stream(joined)
        return later, at_once

    graph, (later, at_once) = captured(forked)
    assert (later.item(), at_once.item()) == (0, 3)
    x.fill_(5)
    graph.replay()
    assert (later.item(), at_once.item()) == (6, 3)


class Decoder:
    """Attention in a task group, and then more work, as vllm-ascend captures it."""

    def __init__(self, has_event=True):
        self.query, self.values = torch.zeros(1, 1, 1, dtype=HALF).npu(), VALUES.npu()
        self.out = [torch.empty_like(self.query), torch.empty(1).npu()]
        self.event, self.stream = torch.npu.ExternalEvent(), torch.npu.Stream()
        self.graph = torch.npu.NPUGraph()
        with torch.npu.graph(self.graph):
            stream = torch.npu.current_stream()
            if has_event:
                self.event.wait(stream)
                self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.attend(2)
            self.handle = torch.npu.graph_task_group_end(stream)
            self.result = self.out[0] + 100

    def attend(self, length):
        arrays = self.query, self.values, self.values
        lengths = {"actual_seq_lengths_kv": [length]}
        workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(*arrays, **lengths)
        attend.out(*arrays, **lengths, workspace=workspace, out=self.out)

    def update(self, length):
        with torch.npu.stream(self.stream):
            torch.npu.graph_task_update_begin(self.stream, self.handle)
            self.attend(length)
            torch.npu.graph_task_update_end(self.stream)

    def record(self):
        self.event.record(self.stream)


def test_a_length_stays_until_its_group_is_updated():
    decoder = Decoder(has_event=False)
    assert isinstance(decoder.handle, torch_npu._C._NPUTaskGroupHandle)
    decoder.graph.replay()
    decoder.update(7)  # It runs nothing, and comes too late for that replay.
    assert decoder.out[0].item() == mean_of_the_first(2)
    for _ in range(2):
        decoder.graph.replay()
        assert decoder.result.item() == 100 + mean_of_the_first(7)


def test_a_replay_returns_and_resumes_at_the_record_once_for_each():
    decoder = Decoder()
    for length in (3, 9):
        decoder.graph.replay()
        behind_it, done = decoder.result * 2, torch.npu.Event()
        done.record()
        decoder.update(length)
        assert not done.query() and not torch.npu.current_stream().query()
        decoder.record()
        assert done.query() and behind_it.item() == 2 * (100 + mean_of_the_first(length))
    decoder.update(5)
    decoder.record()
    decoder.graph.replay()
    assert decoder.result.item() == 100 + mean_of_the_first(5)


def on_another_stream(f):
    with torch.npu.stream(torch.npu.Stream()):
        return f()


def after_waiting(f):
    waiting = torch.npu.Stream()
    waiting.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(waiting):
        return f()


@pytest.mark.parametrize(
    "read",
    [
        lambda result: result.item(),
        lambda result: result.cpu(),
        lambda result: torch.npu.synchronize(),
        lambda result: torch.npu.current_stream().synchronize(),
        lambda result: torch.npu.current_stream().record_event().synchronize(),
        lambda result: on_another_stream(result.cpu),
        lambda result: after_waiting(lambda: (result + 1).item()),
    ],
)
def test_what_would_hang_a_card_is_an_error_and_loses_nothing(read):
    decoder = Decoder()
    decoder.graph.replay()
    try:
        with pytest.raises(RuntimeError, match="would hang a card"):
            read(decoder.result)
        assert on_another_stream(decoder.values.sum).is_npu
    finally:
        decoder.record()
    assert decoder.result.item() == 100 + mean_of_the_first(2)


def test_another_thread_may_record_the_event():
    decoder = Decoder()
    decoder.graph.replay()
    thread = threading.Thread(target=lambda: (decoder.update(4), decoder.record()))
    thread.start()
    thread.join()
    assert decoder.result.item() == 100 + mean_of_the_first(4)


def test_an_update_with_other_operators_is_refused_and_changes_nothing():
    decoder = Decoder(has_event=False)
    with torch.npu.stream(decoder.stream):
        torch.npu.graph_task_update_begin(decoder.stream, decoder.handle)
        decoder.out[0].fill_(1)
        with pytest.raises(RuntimeError, match="must call its task group's operators"):
            torch.npu.graph_task_update_end(decoder.stream)
    decoder.graph.replay()
    assert decoder.result.item() == 100 + mean_of_the_first(2)


def three_attentions():
    query, values = torch.zeros(1, 1, 1, dtype=HALF).npu(), VALUES.npu()
    cache, table = values[..., None], torch.zeros(1, 1, dtype=torch.int32).npu()
    lengths, out = torch.tensor([2], dtype=torch.int32), torch.empty_like(query)

    def run():
        first, _ = attend(query, values, values, actual_seq_lengths_kv=[2])
        second, _ = torch_npu.npu_fused_infer_attention_score_v2(query, values, values)
        paged = query, cache, cache, 1, 1, 1.0, table, lengths, out
        torch_npu._npu_paged_attention(
            *paged, workspace=torch_npu._npu_paged_attention_get_workspace(*paged)
        )
        return torch.cat([first, second, out]).flatten()

    return run, lengths


def test_atbs_lengths_on_the_cpu_are_fixed_too():
    run, lengths = three_attentions()
    graph, means = captured(run)
    lengths.fill_(9)
    graph.replay()
    assert means[2].item() == mean_of_the_first(2)


def test_automatic_groups_replace_only_the_arguments_that_were_given():
    graph, means = captured(three_attentions()[0], auto_dispatch_capture=True)
    for_all = {"actual_seq_lengths_kv": [7], "actual_seq_kvlen": [7]}
    graph.replay()
    graph.update([for_all | {"context_lens": torch.tensor([5], dtype=torch.int32)}])
    assert means.tolist() == list(map(mean_of_the_first, [7, 16, 5]))
    graph.update([{"actual_seq_lengths_kv": [3]}, {}, {}])
    graph.replay()
    assert means.tolist() == list(map(mean_of_the_first, [3, 16, 5]))
    with pytest.raises(RuntimeError, match="one for each of the 3 captured calls, but got 2"):
        graph.update([{}, {}])


@pytest.mark.parametrize(
    "message, refused",
    [
        ("item.. waits for the device", lambda x: x.sum().item()),
        ("nonzero waits for the device", lambda x: x.nonzero()),
        ("waits for the device", lambda x: x[x > 0]),
        ("a copy between the host and the device", lambda x: x.cpu()),
        ("a copy between the host and the device", lambda x: torch.tensor([1], device="npu")),
        ("non_blocking and pinned", lambda x: x.copy_(torch.ones(2), non_blocking=True)),
        ("synchronize waits", lambda x: torch.npu.synchronize()),
        ("generator cannot be made", lambda x: torch.Generator("npu")),
        ("generator cannot be cloned", lambda x: torch.npu.default_generators[0].clone_state()),
        ("must have an even", lambda x: torch_npu.npu_swiglu(x[:1])),
    ],
)
def test_what_a_capture_refuses_leaves_no_graph(message, refused):
    x, graph = torch.ones(2).npu(), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match=message), torch.npu.graph(graph):
        refused(x)
    assert (x + 1).tolist() == [2, 2] and torch.npu.current_stream() == torch.npu.default_stream()
    with pytest.raises(RuntimeError, match="replay needs a graph whose capture has ended"):
        graph.replay()


def test_an_older_operator_is_warned_of():
    x = torch.ones(1).npu()
    with pytest.warns(CardWarning, match="cannot capture npu_mish"):
        graph, y = captured(lambda: torch_npu.npu_mish(x))
    graph.replay()
    assert_close(y, F.mish(x))


def test_an_error_in_a_replay_leaves_the_stream_working():
    index, table = torch.zeros(1, dtype=torch.long).npu(), npu(2, 2)
    graph, row = captured(lambda: F.embedding(index, table))
    index.fill_(2)
    with pytest.raises(IndexError):
        graph.replay()
    index.fill_(1)
    graph.replay()
    assert torch.equal(row, table[1:])


def test_the_wrong_order_of_calls(monkeypatch):
    graph = torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="same stream"):
            on_another_stream(graph.capture_end)
        graph.capture_end()
        with pytest.raises(RuntimeError, match="reset"):
            graph.capture_begin()
    with pytest.raises(RuntimeError, match="auto_dispatch_capture=True"):
        graph.update([{}])
    with pytest.raises(RuntimeError, match="a stream that is being captured"):
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
    with pytest.raises(NotImplementedError, match="make_graphed_callables"):
        torch.npu.make_graphed_callables(abs, ())
    graph.reset()
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE=2"), torch.npu.graph(graph):
        pass


def _by_a_view(mask):
    mask[5, 2:3].fill_(1)


def _by_an_operator_of_ascends(mask):
    place, one = torch.tensor([[5, 2]]).npu(), torch.ones(1, dtype=mask.dtype).npu()
    torch_npu.npu_scatter_nd_update_(mask, place, one)


@pytest.mark.parametrize("spoil", [_by_a_view, _by_an_operator_of_ascends, "a replay"])
def test_a_compressed_mask_is_checked_again_after_a_write(spoil):
    with torch.inference_mode():  # As in a server, where a tensor has no version.
        x, mask = VALUES.npu(), torch.ones(2048, 2048, dtype=torch.int8).triu(1).npu()
        if spoil == "a replay":
            graph, _ = captured(lambda: _by_a_view(mask))
        for _ in range(2):
            out, _ = attend(x, x, x, atten_mask=mask, sparse_mode=3, scale=0.0)
            assert out.flatten().tolist() == [mean_of_the_first(n) for n in range(1, 17)]
        graph.replay() if spoil == "a replay" else spoil(mask)
        with pytest.raises(RuntimeError, match="true above the diagonal, and only there"):
            attend(x, x, x, atten_mask=mask, sparse_mode=3, scale=0.0)
