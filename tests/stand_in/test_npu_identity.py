"""Which card the stand-in plays, and the names by which frameworks ask."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path

import pytest
import torch
import torch_npu

from npujax.torch import CardWarning, install

CHIPS = [
    (None, "Ascend910B3", 223, 20, 40),
    ("910B3", "Ascend910B3", 223, 20, 40),
    ("910_93", "Ascend910_9382", 253, 24, 48),
    ("950", "Ascend950DT_9582", 260, 32, 64),
    (950, "Ascend950DT_9582", 260, 32, 64),
]


@pytest.mark.usefixtures("restored_settings")
@pytest.mark.parametrize(("chip", "name", "version", "cubes", "vectors"), CHIPS)
def test_a_chip(chip, name, version, cubes, vectors):
    install(chip=chip)
    install()  # It keeps what it is not given.
    properties = torch.npu.get_device_properties(1)
    assert torch.npu.get_device_name() == properties.name == name
    assert torch.npu.get_soc_version() == torch.npu.utils.get_soc_version() == version
    assert properties.cube_core_num == cubes
    assert properties.vector_core_num == properties.multi_processor_count == vectors
    assert torch.npu.get_device_limit(0) == {"cube_core_num": cubes, "vector_core_num": vectors}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chip": "910"}, "chip must be one of 910B3, 910_93, 950, got '910'"),
        ({"memory": "lots"}, "such as 64G or 512M, got 'lots'"),
        ({"memory": "-1G"}, "positive size"),
        ({"memory": 0}, "positive size"),
        ({"memory": True}, "positive size"),
        ({"report_json": "no/such/folder/report.json"}, "a folder that can be written"),
        ({"report_json": "."}, "a regular file"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    with pytest.raises(ValueError, match=message):
        install(**{"chip": "950", "strict": True, **options})
    assert torch.npu.get_soc_version() == 223


def test_the_versions_agree():
    for name in ("torch_npu", "torch-npu"):
        assert importlib.metadata.version(name) == torch_npu.__version__
    assert torch_npu.__version__.split(".")[:2] == torch.__version__.split(".")[:2]
    (file,) = Path(os.environ["ASCEND_HOME_PATH"]).rglob("ascend_*_install.info")
    line = next(line for line in file.read_text().splitlines() if "version" in line)
    versions = torch_npu.utils.get_cann_version(), torch_npu.utils.collect_env.get_cann_version()
    assert {line.split("=")[-1], torch.version.cann, *versions} == {"9.0.0"}
    assert torch_npu.utils.get_cann_version("UNKNOWN") == ""
    is_at_least = torch.npu.utils._is_gte_cann_version
    assert [is_at_least(v) for v in ("8.1.RC1", "9.0.RC2", "9.0.0", "9.1.0")] == [True] * 3 + [
        False
    ]


def test_a_home_without_cann(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert torch_npu.utils.collect_env.get_cann_version() == "not known"


@pytest.mark.usefixtures("restored_settings")
@pytest.mark.parametrize("setting", ["", "8", "8.0.1", "eight"])
def test_the_capability_is_the_variables(setting, monkeypatch):
    install(strict=True)
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", setting)
    with pytest.warns(CardWarning, match="TORCH_NPU_DEVICE_CAPABILITY"):
        assert torch.npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    assert torch.npu.get_device_capability() == (8, 0)


def test_what_mindspeed_imports():
    import torchair
    from torch_npu.npu import _lazy_call, device
    from torch_npu.utils.collect_env import get_cann_version
    from torchair.ge import DataType, Tensor, TensorSpec

    def converter(x: Tensor, dtype: DataType, meta_outputs: TensorSpec): ...

    assert torchair.register_fx_node_ge_converter(torch.ops.aten.neg)(converter) is converter
    state = torch.Generator().manual_seed(3).get_state()
    with device(1):
        _lazy_call(lambda: torch.npu.default_generators[1].set_state(state))
        assert torch.npu.initial_seed() == 3
    assert re.fullmatch(r"\d+\.\d+\.\d+", get_cann_version())
    assert torch.qint8 in torch_npu.unsupported_dtype and len(torch_npu.unsupported_dtype) == 5


def test_a_storages_use_count():
    x = torch.ones(2).npu()
    storage = x.untyped_storage()
    before = torch_npu._C._storage_Use_Count(storage._cdata)
    view = x[1:]
    assert torch_npu._C._storage_Use_Count(storage._cdata) == before + 1 and view.item() == 1


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_legacy_storages():
    storage = torch.npu.HalfStorage([1, 2])
    assert (storage.dtype, storage.device.type, storage.tolist()) == (torch.half, "npu", [1, 2])
    assert isinstance(torch.ones(1).npu().storage(), torch.npu.FloatStorage)
    assert not isinstance(torch.ones(1).storage(), torch.npu.FloatStorage)


@pytest.mark.parametrize(
    ("write", "read", "value", "kept"),
    [
        ("set_sync_debug_mode", "get_sync_debug_mode", "error", 2),
        ("set_task_queue_enable", "get_task_queue_enable", "2", 2),
        ("set_mm_bmm_format_nd", "get_mm_bmm_format_nd", False, False),
        ("use_compatible_impl", "are_compatible_impl_enabled", True, True),
    ],
)
def test_an_option_is_kept(write, read, value, kept):
    write, read = getattr(torch.npu, write), getattr(torch.npu, read)
    before = read()
    write(value)
    assert read() == kept != before
    write(before)


def test_a_streams_cores():
    stream = torch.npu.SyncLaunchStream(1)
    torch.npu.set_stream_limit(stream, cube_num=4)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 4, "vector_core_num": 40}
    assert torch.npu.get_stream_limit(torch.npu.Stream(1))["cube_core_num"] == 20
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream)["cube_core_num"] == 20


def test_determinism_holds_between_its_switches_in_both_passes():
    seen = []
    x = torch.npu.enable_deterministic_with_backward(torch.ones(1).npu().requires_grad_()) * 2
    seen.append(torch.are_deterministic_algorithms_enabled())
    x.register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
    torch.npu.disable_deterministic_with_backward(x * 2).backward()
    assert seen == [True, True] and not torch.are_deterministic_algorithms_enabled()


def test_overflow_flags_are_refused_as_on_a_card():
    with pytest.raises(RuntimeError, match="npu_check_overflow"):
        torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(
    "name",
    [
        "torch_npu.asd",
        "torch_npu.HiFloat8Tensor",
        "torch_npu._C._npu_init",
        "torch_npu._C._distributed_c10d.ParallelStore",
        "torch_npu.utils.save_async",
        "torch_npu.profiler.dynamic_profile.init",
        "torch_npu.contrib.module",
        "torch.npu.MemPool",
        "torchair.dynamo_export",
    ],
)
def test_the_error_says_that_the_stand_in_lacks_a_name(name):
    owner, _, attribute = name.rpartition(".")
    with pytest.raises(AttributeError, match=f"^the npujax stand-in has no {name}$"):
        getattr(importlib.import_module(owner), attribute)


def test_a_module_that_it_lacks():
    assert importlib.util.find_spec("torch_npu.onnx") is None
    with pytest.raises(ModuleNotFoundError, match=r"stand-in has no module torch_npu\.onnx"):
        import torch_npu.onnx  # noqa: F401
    with pytest.raises(ImportError, match="cannot import name 'onnx'"):
        from torch_npu import onnx  # noqa: F401
