"""`torch.compile`, `torch.jit.trace` and `torch.func`, with Ascend's operators inside."""

import pytest
import torch
import torch_npu
from torch import nn
from torch.testing import assert_close

TRIANGLE = torch.ones(2048, 2048, dtype=bool).triu(1).npu()
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, keep_prob=1.0):
        super().__init__()
        self.keep_prob = keep_prob
        self.gamma, self.up = nn.Parameter(torch.rand(8)), nn.Parameter(torch.randn(16, 8))

    def forward(self, x):
        h = torch_npu.npu_rms_norm(x, self.gamma)[0]
        h = torch_npu.npu_rotary_mul(h, x[:1].cos(), x[:1].sin())
        options = {"atten_mask": TRIANGLE, "sparse_mode": 2, "keep_prob": self.keep_prob}
        h = torch_npu.npu_fusion_attention(h, h, h, 2, "BSH", **options)[0]
        h = torch_npu.npu_swiglu(torch_npu.npu_linear(h.flatten(0, 1), self.up))
        return torch_npu.npu_cross_entropy_loss(h, x.flatten(0, 1).argmax(1))[0].sum()


def loss_and_gradients(f, model, length):
    torch.manual_seed(length)
    x = torch.randn(3, length, 8).npu()
    loss = f(x) + f(x)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("keep_prob", [1.0, 0.5])
def test_compile_follows_eager_and_new_lengths_share_a_graph(fullgraph, keep_prob):
    model = Block(keep_prob).npu()
    compiled = torch.compile(model, fullgraph=fullgraph)
    for length in (4, 5, 6, 7):
        with torch.compiler.set_stance("fail_on_recompile" if length > 5 else "default"):
            got = loss_and_gradients(compiled, model, length)
        assert_close(got, loss_and_gradients(model, model, length))


def test_a_compiled_graph_draws_at_each_call_and_returns_what_it_drew():
    def twice(x):
        return [torch_npu.npu_fusion_attention(x, x, x, 2, "BSH", keep_prob=0.5) for _ in range(2)]

    x, runs = torch.randn(1, 5, 8).npu(), []
    for f in (twice, torch.compile(twice, fullgraph=True)):
        torch.manual_seed(7)
        runs.append(f(x) + f(x))
    assert [results[4:] for results in runs[1]] == [(7, offset, 50) for offset in range(4)]
    assert_close(*runs)


def test_a_graph_break_compiles_none_of_the_stand_ins_own_code():
    def f(x):
        attended = torch_npu.npu_fusion_attention(x, x, x, 2, "BSH")[0]
        return attended[attended > 0].sum().item() + attended.nonzero().sum()

    files = set()

    def backend(graph, inputs):
        traces = (node.stack_trace or "" for node in graph.graph.nodes)
        files.update(line.split('"')[1] for t in traces for line in t.split("\n") if "File" in line)
        return graph

    x = torch.randn(1, 5, 8).npu()
    assert_close(torch.compile(f, backend=backend)(x), f(x))
    assert files == {__file__}


def test_results_that_are_none_or_lists():
    def f(x, logits):
        mix, nothing, _ = torch_npu.npu_mhc_sinkhorn(logits)
        return nothing, torch_npu.npu_grouped_matmul([x], [mix[0]], group_type=-1)

    inputs = torch.randn(3, 4).npu(), torch.randn(2, 4, 4).npu()
    assert_close(torch.compile(f, fullgraph=True, dynamic=True)(*inputs), f(*inputs))


def test_an_operator_that_writes():
    def step(var, m, v):
        torch_npu.npu_apply_adam(
            0.9, 0.9, 0.1, 0.9, 0.9, 1e-8, var * 2, False, False, out=(var, m, v)
        )

    eager, compiled = ([torch.ones(3).npu() for _ in range(3)] for _ in range(2))
    step(*eager)
    torch.compile(step, fullgraph=True)(*compiled)
    assert_close(compiled, eager)
    assert eager[0].lt(1).all()


@pytest.mark.parametrize("device", ["npu", "npu:1"])
def test_ordinary_layers_under_autocast(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8), nn.GELU()).to(device)

    def f(x):
        with torch.autocast("npu", torch.bfloat16):
            return model(x.to("npu") + x.new_tensor(1.0).to("npu")).sum()

    with torch.npu.device(device):
        got = loss_and_gradients(torch.compile(f, fullgraph=True), model, 4)
        assert_close(got, loss_and_gradients(f, model, 4))


def test_func_grad():
    model, x = Block().npu(), torch.randn(3, 4, 8).npu()
    params = dict(model.named_parameters())
    got = torch.func.grad(lambda params: torch.func.functional_call(model, params, x))(params)
    assert_close(tuple(got.values()), torch.autograd.grad(model(x), list(params.values())))


def test_func_grad_of_grad():
    def second(gelu, x):
        first = torch.func.grad(lambda x: gelu(x).sum())
        return torch.func.grad(lambda x: first(x).square().sum())(x)

    x = torch.randn(5)
    assert_close(second(torch_npu.npu_gelu, x.npu()).cpu(), second(nn.functional.gelu, x))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(3, 2, 3),
        lambda: nn.Sequential(nn.ConvTranspose1d(4, 2, 3), nn.BatchNorm1d(2), nn.ReLU()),
        lambda: nn.LSTM(8, 2),
        lambda: nn.TransformerEncoderLayer(8, 2, 16),
        Block,
    ],
)
def test_a_trace_computes_on_its_new_input(make, is_frozen):
    model = make().npu().eval().requires_grad_(not is_frozen)
    first, second = torch.randn(2, 3, 4, 8).npu()
    assert_close(torch.jit.trace(model, first)(second), model(second))


def test_streams_and_synchronize_do_not_break_the_graph():
    def f(x):
        stream = torch.npu.current_stream()
        stream.wait_event(stream.record_event())
        torch.npu.synchronize()
        return x + 1

    assert torch.compile(f, fullgraph=True)(torch.ones(1).npu()).item() == 2
