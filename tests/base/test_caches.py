"""Our cache on disk, OpenVINO's, and exported models. What must outlive a process is tested in another one."""

import io
import logging
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

import ov_mlir_ext
from ov_mlir_ext.base import checkout, disk_cache
from support import processes
from support.models import small_attention
from support.routes import core, needs_cpu_plugin, on_both_hosts

ATTENTION = """
model, arrays, expected = small_attention()
with launches() as seen:
    compiled = core().compile_model(model, sys.argv[1], ON)
    EVALUATE.check(compiled(arrays)[0], expected)
assert seen or layers_in(compiled)
"""
NO_COMPILER = """
from ov_mlir_ext.compiler import pipeline
pipeline.simplify = None
"""


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
@on_both_hosts
@pytest.mark.slow
def test_several_processes_fill_one_cache_and_the_next_compiles_nothing(tmp_path, host, count):
    for process in [processes.start(ATTENTION, host, OV_MLIR_CACHE_DIR=tmp_path) for _ in range(count)]:
        processes.output_of(process)
    processes.run(NO_COMPILER + ATTENTION, host, OV_MLIR_CACHE_DIR=tmp_path)
    assert not [path for path in entries(tmp_path) if path.suffix == ".partial"]


@pytest.mark.gpu
@needs_cpu_plugin
def test_a_second_process_builds_no_source(tmp_path):
    processes.run(ATTENTION, "CPU", OV_MLIR_CACHE_DIR=tmp_path)
    only_binaries = """
import pyopencl as cl
build = cl.Program.build
def checked(self, *args, **kwargs):
    assert self._prg.kind() == cl.program_kind.BINARY
    return build(self, *args, **kwargs)
cl.Program.build = checked
"""
    processes.run(only_binaries + ATTENTION, "CPU", OV_MLIR_CACHE_DIR=tmp_path)


@on_both_hosts
@pytest.mark.slow
def test_a_kill_in_mid_write_and_truncated_entries(tmp_path, host):
    killed = "os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    processes.output_of(processes.start(killed + ATTENTION, host, OV_MLIR_CACHE_DIR=tmp_path), -signal.SIGKILL)
    processes.run(ATTENTION, host, OV_MLIR_CACHE_DIR=tmp_path)
    assert len(entries(tmp_path)) > 2
    for path in entries(tmp_path):
        os.truncate(path, path.stat().st_size // 2)
    processes.run(ATTENTION, host, OV_MLIR_CACHE_DIR=tmp_path)


@on_both_hosts
def test_a_home_that_cannot_be_written(tmp_path, host):
    (blocked := tmp_path / "file").touch()  # not even root can make a folder there
    processes.run(ATTENTION, host, OV_MLIR_CACHE_DIR="", HOME=blocked, XDG_CACHE_HOME=blocked)


@on_both_hosts
def test_a_full_disk(tmp_path, host):
    full = """
import errno, tempfile
make = tempfile.mkstemp
def on_a_full_disk(*args, dir=None, **kwargs):
    handle, path = make(*args, dir=dir, **kwargs)
    if path.startswith(os.environ["OV_MLIR_CACHE_DIR"]):
        os.dup2(os.open("/dev/full", os.O_WRONLY), handle)
    return handle, path
tempfile.mkstemp = on_a_full_disk
"""
    processes.run(full + ATTENTION, host, OV_MLIR_CACHE_DIR=tmp_path)
    assert not entries(tmp_path)


def test_the_cap_holds_and_what_is_used_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OV_MLIR_CACHE_SIZE", "1")
    (theirs := tmp_path / "other" / "notes").parent.mkdir()
    theirs.write_text("the user's")
    for n in range(200):
        disk_cache.store("test", [n], bytes(20_000))
        assert disk_cache.load("test", [0]) == bytes(20_000)
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= 2**20
    assert disk_cache.load("test", [1]) is None
    assert theirs.exists()
    monkeypatch.setenv("OV_MLIR_CACHE_SIZE", "much")
    with pytest.raises(ov_mlir_ext.ConfigError, match="OV_MLIR_CACHE_SIZE"):
        disk_cache.load("test", [0])


@processes.needs_posix
def test_a_folder_that_others_could_write_is_closed_and_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(tmp_path / "first"))
    disk_cache.store("test", ["key"], "value")
    (tmp_path / "first").rename(tmp_path / "second")
    (root := tmp_path / "second" / "ov-mlir-ext").chmod(0o777)
    monkeypatch.setenv("OV_MLIR_CACHE_DIR", str(root.parent))
    assert disk_cache.load("test", ["key"]) is None
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


PRODUCTS = """
def product(seed, length):
    weights, x = normal(32, 16, seed=seed, dtype=np.float16), normal(5, 16)
    parameter = ops.parameter([length, 16], np.float32, name="x")
    widened = ops.convert(ops.constant(weights, name="w"), np.float32, name="c")
    node = ops.matmul(parameter, widened, False, True, name="m")
    return ov.Model([ops.result(node, name="y")], [parameter], "product"), x, x @ weights.astype(np.float64).T

def check(compiled, x, expected):
    with launches() as seen:
        EVALUATE.check(compiled(x)[0], expected)
    assert seen or layers_in(compiled)
"""


@pytest.mark.parametrize("length", [pytest.param(5, marks=pytest.mark.slow), -1])
@on_both_hosts
def test_cache_dir_in_a_new_process_tells_constants_apart(tmp_path, host, length):
    code = f"""{PRODUCTS}
core().set_property({{"CACHE_DIR": sys.argv[2]}})
for seed in sys.argv[3]:
    model, x, expected = product(int(seed), {length})
    check(compiled := core().compile_model(model, sys.argv[1], ON), x, expected)
    print(compiled.get_property("LOADED_FROM_CACHE"))
"""
    assert processes.run(code, host, tmp_path, "0").split() == ["False"]
    # A resident model stores only its binaries, which serve for other weights too.
    is_resident = host == "GPU" and "OV_MLIR_ROUTE" not in os.environ
    hits = [is_resident or host == "CPU" or length > 0, is_resident]
    assert processes.run(code, host, tmp_path, "01").split() == [*map(str, hits)]


@on_both_hosts
def test_an_exported_model_runs_in_a_new_process(tmp_path, host):
    start = f"{PRODUCTS}\nfrom pathlib import Path\nmodel, x, expected = product(0, 5)\nblob = Path(sys.argv[2])\n"
    export = "blob.write_bytes(core().compile_model(model, sys.argv[1], ON).export_model().getvalue())"
    processes.run(start + export, host, tmp_path / "blob")
    load = (
        'check(core().import_model(blob.read_bytes(), sys.argv[1], {"INFERENCE_PRECISION_HINT": "f32"}), x, expected)'
    )
    processes.run(start + load, host, tmp_path / "blob", OV_MLIR_CACHE_DIR=tmp_path)


@pytest.mark.gpu
@pytest.mark.plugin_route
def test_dynamic_layers_bypass_cache_dir_and_refuse_an_export(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ov_mlir_ext")
    config = {"GPU_ENABLE_MLIR": True, "CACHE_DIR": str(tmp_path)}
    compiled = core().compile_model(small_attention(dynamic=(2,))[0], "GPU", config)
    assert "CACHE_DIR is bypassed" in caplog.text
    for own in (compiled, compiled.create_infer_request().get_compiled_model()):
        with pytest.raises(ov_mlir_ext.ConfigError, match="dynamic shapes"):
            own.export_model(io.BytesIO())


@processes.needs_posix
@pytest.mark.slow
def test_an_edit_anywhere_in_the_package_changes_the_key(tmp_path, monkeypatch):
    package = tmp_path / "ov_mlir_ext"
    shutil.copytree(Path(ov_mlir_ext.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "converters").rename(tmp_path / "converters")
    (package / "converters").symlink_to(tmp_path / "converters")  # as in a checkout
    (package / "patterns").rename(tmp_path / "patterns")  # as in one on Windows
    monkeypatch.setattr(checkout, "PACKAGE", package)
    monkeypatch.setattr(checkout, "UNLINKED", [tmp_path / "patterns"])
    monkeypatch.setattr(disk_cache, "_release", disk_cache._release.__wrapped__)
    files, seen = entries(tmp_path), {disk_cache._path("programs", ["text"])}
    assert {".py", ".cl"} <= {path.suffix for path in files}
    for path in set(map(Path.resolve, files)):
        path.write_bytes(path.read_bytes() + b"\n")
        key = disk_cache._path("programs", ["text"])
        assert key not in seen, path
        seen.add(key)
