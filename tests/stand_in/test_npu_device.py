"""`npu` behaves as a device. Expected values are the CPU's."""

import copy
import gc
import io
import pickle
import signal
import threading
import time

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from npujax.torch._device import memory

FIRST, SECOND = torch.device("npu:0"), torch.device("npu:1")
TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices,"

MAKERS = [
    lambda device: torch.ones(2).to(device),
    lambda device: torch.ones(2).to(torch.device(device), non_blocking=True),
    lambda device: torch.ones(2).npu(device),
    lambda device: torch.ones(2, device=device),
    lambda device: torch.tensor([1.0, 1.0], device=device),
    lambda device: torch.ones_like(torch.zeros(2), device=device),
    lambda device: torch.arange(2, device=device).fill_(1),
    lambda device: nn.LayerNorm(2).to(device).weight,
    lambda device: torch.empty(0, device=device).new_tensor([1, 1]),
    lambda device: torch.empty(0, device=device).new([1, 1]),
    lambda device: torch.empty(0, device=device).new(2).fill_(1),
    lambda device: torch.empty(0, device=device).new().resize_(2).fill_(1),
    lambda device: torch.empty(0, device=device).new(size=(2,)).fill_(1),
    lambda device: torch.empty(0, device=device).new(torch.ones(2, device=device)),
    lambda device: torch.npu.FloatTensor(device=device).resize_(2).fill_(1),
    lambda device: torch.ones(2, device=device).int().type(torch.npu.FloatTensor),
    lambda device: torch.ones(2).type_as(torch.empty(0, device=device)),
    lambda device: torch.ones(3, device=device)[[0, 2]],
    lambda device: torch.npu.HalfTensor([1, 1], device=device),
]


@pytest.mark.parametrize("make", MAKERS)
def test_ways_to_the_device(make):
    assert make("npu").device == FIRST and make("npu:1").device == SECOND
    with torch.npu.device(1):
        assert make("npu").device == SECOND and make("npu:0").device == FIRST
    assert make("npu").is_npu and make("npu").tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="invalid device npu:7"):
        make("npu:7")


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_move_is_a_copy(non_blocking):
    chain = [torch.zeros(2)]
    for device in ("npu", "npu:1", "cpu"):
        chain.append(chain[-1].to(device, non_blocking=non_blocking))
    for i, tensor in enumerate(chain):
        tensor += i
    assert [t.tolist() for t in chain] == [[i, i] for i in range(4)]
    assert not chain[-1].is_npu and chain[1].npu() is chain[1]
    assert repr(chain[2]) == "tensor([2., 2.], device='npu:1')"
    with pytest.raises(TypeError, match="can't convert npu:0"):
        chain[1].numpy()


def test_the_current_device():
    assert torch.npu is torch_npu.npu and torch.npu.is_available()
    assert torch.npu.device_count() == torch.accelerator.device_count() == 2
    torch.npu.set_device("npu:1")
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.npu.current_device()))
    thread.start()
    thread.join()
    assert (torch.npu.current_device(), seen, torch.ones(1).npu().device) == (1, [0], SECOND)
    torch.set_default_device("npu")
    assert (torch.ones(1) + 1).device == SECOND
    torch.npu.set_device(0)
    assert torch.ones(1).device == FIRST
    torch.set_default_device(None)
    with pytest.raises(RuntimeError, match="invalid device npu:2"):
        torch.npu.set_device(2)


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.matmul,
        F.linear,
        torch.equal,
        lambda a, b: b.add_(a),
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: F.embedding(b.long(), a),
    ],
)
def test_devices_do_not_mix(mix, other):
    with pytest.raises(RuntimeError, match=TWO_DEVICES):
        mix(torch.ones(2, 2).npu(), torch.ones(2, 2, device=other))


def test_cpu_numbers_indices_and_copies_do_mix():
    x = torch.arange(3.0).npu()
    assert (torch.tensor(2.0) * x)[torch.tensor([2, 1])].tolist() == [4, 2]
    x[torch.tensor([True, False, False])] = 7
    x[1:] = torch.ones(2)
    assert torch.zeros(3).copy_(x).tolist() == [7, 1, 1]
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3)[x.long() % 2]


def test_views_and_resizing():
    def program(device):
        x = torch.arange(12.0, device=device)
        view = x.view(3, 4).T[1:]
        view *= 2
        x.resize_(1000)[12:] = 1
        x[1] = -1
        out = torch.empty(0, device=device)
        torch.mm(view, view.T, out=out)
        other = torch.empty(0, device=device).set_(x)
        other[2] = 5
        grown = torch.empty(0, device=device).set_(out.clone().untyped_storage(), 0, (50,), (1,))
        empty = x.clone().set_()
        return x, view, out, grown[:9], empty, x.view(torch.int32), torch.fft.fft(x[:4]).conj().imag

    assert_close(program("npu:1"), program("cpu"), check_device=False, rtol=0, atol=0)


class Packed(nn.LSTM):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 3, 1, 3], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.Dropout()),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
        lambda: nn.LSTM(8, 5, 2, bidirectional=True),
        lambda: nn.GRU(8, 5),
        lambda: Packed(8, 5, bias=False),
    ],
)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_training_follows_the_cpu(make, options):
    def train(device):
        torch.manual_seed(0)
        model, x = make().to(device), torch.randn(3, 4, 8).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=0.1, **options)
        torch.manual_seed(1)
        for _ in range(2):
            y = model(x)
            (y[0] if isinstance(y, tuple) else y).exp().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model.state_dict()

    assert_close(train("npu:1"), train("cpu"), check_device=False)


def test_a_padded_transformer_in_inference():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()
    x, mask = torch.randn(1, 3, 8), torch.tensor([[False, False, True]])
    with torch.inference_mode():
        expected = model(x, src_key_padding_mask=mask)
        assert_close(model.npu()(x.npu(), src_key_padding_mask=mask.npu()).cpu(), expected)


def test_gradients_cross_devices():
    x = torch.ones(2, requires_grad=True)
    ((x.npu() * 2).to("npu:1") * 3).sum().backward()
    assert x.grad.tolist() == [6, 6]


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_stay_tied():
    model = tied()
    weight = model[0].weight
    for move, device in [(model.npu, "npu:0"), (lambda: model.to(1), "npu:1"), (model.cpu, "cpu")]:
        move()
        assert model[0].weight is model[1].weight is weight and str(weight.device) == device


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda value: torch.load(saved(value)),
        lambda value: torch.load(saved(value, _use_new_zipfile_serialization=False)),
    ],
)
def test_copies_keep_values_devices_and_sharing(duplicate):
    x = torch.arange(6.0, device="npu:1")
    original = {"x": x, "view": x[2:], **tied().npu().bfloat16().state_dict()}
    twin = duplicate(original)
    assert_close(twin, original, rtol=0, atol=0)
    twin["view"].zero_()
    assert (twin["x"].sum().item(), x.sum().item()) == (1, 15)


def test_loading_elsewhere():
    x = torch.arange(3.0)
    assert_close(torch.load(saved(x.npu()), map_location="cpu"), x)
    assert_close(torch.load(saved(x), map_location="npu:1"), x.npu(1))
    assert_close(pickle.loads(pickle.dumps(x.npu())), x.npu())
    model = copy.deepcopy(tied().npu())
    assert model[0].weight is model[1].weight and model[0].weight.is_npu


def test_storages():
    storage = torch.UntypedStorage([1, 2, 3], device="npu:1")
    assert storage.device == storage.new().device == storage.clone().device == SECOND
    assert storage.resize_(100).cpu().tolist()[:3] == [1, 2, 3]
    assert torch.UntypedStorage(2).npu().is_npu


def test_seeds():
    def draw(device):
        return F.dropout(torch.randn(20, device=device)).tolist()

    torch.manual_seed(1)
    on_cpu, first = draw("cpu"), draw("npu")
    assert first != draw("npu")
    torch.manual_seed(1)
    assert (draw("npu:1"), draw("npu"), draw("cpu")) == (first, first, on_cpu)
    torch.manual_seed(1)
    torch.npu.manual_seed(2)
    state = torch.npu.get_rng_state()
    assert (draw("cpu"), draw("npu:1"), torch.npu.initial_seed()) == (on_cpu, first, 2)
    second = draw("npu")
    torch.npu.set_rng_state(state)
    assert draw("npu") == second != first


def test_generators():
    generator = torch.Generator("npu:1").manual_seed(4)
    assert generator.device == SECOND and torch.Generator().device.type == "cpu"
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    expected = torch.rand(3, generator=torch.Generator().manual_seed(4))
    assert_close(torch.rand(3, generator=generator, device="npu:1").cpu(), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_dropout(use_reentrant):
    x = torch.ones(50, device="npu:1", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize(
    ("context", "dtype"),
    [
        (lambda: torch.autocast("npu"), torch.float16),
        (lambda: torch.autocast("npu", torch.bfloat16), torch.bfloat16),
        (torch.npu.amp.autocast, torch.float16),
    ],
)
@pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")
def test_autocast(context, dtype):
    layer, x = nn.Linear(3, 2).npu(), torch.randn(4, 3).npu()
    with context():
        y = layer(x)
        assert torch.equal(y, F.linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype)))
        assert F.rms_norm(y, (2,)).dtype == F.interpolate(y[None], 4).dtype == dtype
        assert y.relu().dtype == y.sum(dtype=dtype).dtype == dtype
        assert y.softmax(1).dtype == y.addcmul(y, y.float()).dtype == torch.float32
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32
        assert (x.double() @ x.double().T).dtype == torch.float64
        loss = F.cross_entropy(y, torch.zeros(4, dtype=torch.long).npu())
    loss.backward()
    assert loss.dtype == layer.weight.grad.dtype == torch.float32
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32


def test_loss_scaling_skips_an_overflow():
    p = torch.zeros(1, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([p], 1), torch.npu.amp.GradScaler(2.0**16)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(p.half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (p.item(), scaler.get_scale()) == (-1, 2**15)


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_with_pinned_memory(workers):
    data = torch.arange(4.0)
    batches = list(DataLoader(data, 2, pin_memory=True, num_workers=workers))
    assert all(batch.is_pinned() for batch in batches) and not data.is_pinned()
    assert [batch.npu(non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]


def test_memory_is_counted_and_freed():
    gc.collect()
    before = torch.npu.memory_allocated(1)
    torch.npu.reset_peak_memory_stats(1)
    view = torch.zeros(1000, device="npu:1")[5:]
    gc.collect()
    assert torch.npu.memory_allocated(1) == before + 4000 and view.sum().item() == 0
    del view
    assert torch.npu.memory_allocated(1) == before
    assert torch.npu.max_memory_allocated(1) >= before + 4000


def test_streams_and_events():
    stream, start, end = torch.npu.Stream(), torch.npu.Event(True), torch.npu.Event(True)
    with pytest.raises(RuntimeError, match="be recorded"):
        start.elapsed_time(end)
    start.record()
    with torch.npu.stream(stream):
        torch.ones(1).npu().record_stream(stream)
    torch.npu.current_stream().wait_stream(stream)
    stream.record_event(end).synchronize()
    torch.npu.synchronize()
    assert start.elapsed_time(end) >= 0 and stream.query()


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 1 / 0)


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: 1 / 0)
    return y


def nested(x):
    return checkpoint(Failing.apply, x, use_reentrant=True)


@pytest.mark.parametrize("device", ["npu", "npu:1", "cpu"])
@pytest.mark.parametrize("fail", [Failing.apply, hooked, nested])
def test_an_exception_in_a_backward_pass_is_raised(fail, device):
    x = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(ZeroDivisionError):
        fail(x).sum().backward()
    assert torch.autograd.grad((x * 3).sum(), x)[0].tolist() == [3, 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.Embedding(3, 2, sparse=True).npu()(torch.tensor([1]).npu()).sum().backward(),
        lambda: torch.eye(2).npu().to_sparse(),
        lambda: torch.eye(2).to_sparse().npu(),
        lambda: torch.quantize_per_tensor(torch.eye(2).npu(), 0.1, 0, torch.qint8),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_layouts_are_refused(call):
    with pytest.raises(NotImplementedError, match="no sparse, quantized or nested"):
        call()


def test_autocast_to_float32():
    x = torch.ones(2, 2, device="npu").half()
    with torch.autocast("npu", torch.float32):
        assert torch.npu.is_autocast_enabled() and (x @ x).dtype == torch.float32
    assert not torch.npu.is_autocast_enabled()


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_autograd_notices_a_write_to_a_list_of_tensors(options):
    w = torch.ones(2, device="npu", requires_grad=True)
    w.grad, y = torch.ones_like(w), (w * w).sum()
    torch.optim.SGD([w], 0.1, **options).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


DRAWS = [
    lambda device: F.dropout(torch.ones(50, device=device), 0.25),
    lambda device: torch.native_dropout(torch.ones(50, device=device), 0.25, True)[1],
    lambda device: torch.randn(50, device=device),
    lambda device: torch.rand(50, out=torch.empty(0, device=device)),
    lambda device: torch.randint_like(torch.ones(50, device=device), 9),
    lambda device: torch.randperm(50, device=device),
    lambda device: torch.poisson(torch.ones(50, device=device)),
    lambda device: torch.ones(50, device=device).multinomial(9),
    lambda device: F.rrelu(-torch.ones(50, device=device), training=True),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_is_the_cpus_from_the_devices_own_generator(draw):
    torch.manual_seed(3)
    before = torch.get_rng_state()
    got = draw("npu:1")
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(got.cpu(), draw("cpu"))


def test_draws_in_another_thread_leave_the_cpus_stream_alone():
    done, x = threading.Event(), torch.ones(10_000, device="npu")

    def drop_out():
        while not done.is_set():
            F.dropout(x)

    thread = threading.Thread(target=drop_out)
    torch.manual_seed(0)
    thread.start()
    got = torch.cat([torch.rand(1) for _ in range(1000)])
    done.set()
    thread.join()
    generator = torch.Generator().manual_seed(0)
    assert torch.equal(got, torch.cat([torch.rand(1, generator=generator) for _ in range(1000)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.cdist(x[0], x[1], 1),
        lambda x: F.avg_pool3d(x, 2),
        lambda x: torch.ops.aten.avg_pool3d.out(x, [2] * 3, out=x.new_empty(0)),
        lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True),
    ],
)
def test_16_bits_where_the_cpu_has_no_kernel(f, dtype):
    x = torch.randn(2, 2, 4, 4).to(dtype)
    got = f(x.npu())
    assert got.is_npu and torch.equal(got.cpu(), f(x.float()).to(dtype))


def test_a_widened_backward_pass():
    x = torch.ones(1, 2, 2, 2, dtype=torch.half, device="npu", requires_grad=True)
    F.avg_pool3d(x, 2).sum().backward()
    assert x.grad.eq(1 / 8).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: torch.zeros(2, **options),
        lambda **options: torch.tensor([0.0, 0.0], **options),
        lambda **options: torch.zeros_like(torch.ones(2), **options),
    ],
)
def test_a_factory_pins(make):
    assert make(pin_memory=True).is_pinned() and not make().is_pinned()
    assert make(pin_memory=True).npu().tolist() == [0, 0]


def test_a_lazy_module():
    layer = nn.LazyLinear(2).npu()
    assert layer(torch.ones(3).npu()).is_npu and layer.weight.shape == (2, 3)


def test_a_stream_brings_its_device():
    stream = torch.npu.Stream(1)
    for context in (torch.npu.stream(stream), stream):
        with context:
            assert torch.ones(1).npu().device == SECOND and torch.npu.current_stream() == stream
        assert torch.npu.current_device() == 0
        assert torch.npu.current_stream(1) == torch.npu.default_stream(1) != stream


def test_a_signal_anywhere_in_a_backward_pass_is_raised():
    loss = x = torch.ones(1, device="npu", requires_grad=True)
    for _ in range(200):
        loss = loss.view(1)  # Next to no work, so that much of the time goes to the device's guard.
    delays = iter(range(1, 200))
    loss.register_hook(lambda _: signal.setitimer(signal.ITIMER_REAL, next(delays) * 1e-5) and None)
    x.register_hook(lambda _: time.sleep(0.003))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(199):
        with pytest.raises(KeyboardInterrupt):
            loss.backward(retain_graph=True)
    assert signal.signal(signal.SIGALRM, previous) is signal.default_int_handler


def test_a_signal_anywhere_in_a_training_step_is_raised_and_leaves_autograd_on():
    layer, x = nn.Linear(4, 4).npu(), torch.ones(2, 4).npu()
    optimizer = torch_npu.optim.NpuFusedAdamW(layer.parameters())

    def train(steps):
        for _ in range(steps):
            torch_npu.npu_swiglu(layer(x).view(2, 4)[:, :4]).sum().backward()
            optimizer.step()

    train(2)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in range(1, 400):
        with pytest.raises(KeyboardInterrupt), torch.enable_grad():
            signal.setitimer(signal.ITIMER_REAL, delay * 1e-5)
            train(1000)
    assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    assert signal.signal(signal.SIGALRM, previous) is signal.default_int_handler


def test_a_replaced_factory_does_not_reach_the_devices_own_tensors(monkeypatch):
    """DeepSpeed's `zero.Init` replaces it with one that changes the dtype."""
    x, empty = torch.ones(2).npu(), torch.empty
    memory._blank.cache_clear()
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).half())
    assert (x + x).tolist() == [2, 2] and x.new(2).dtype == torch.float32
