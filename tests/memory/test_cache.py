"""The cache of artifacts: stable names, second starts, damage, eviction, privacy and concurrent writers."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import dataflow_rt as dfrt
from dataflow_rt.cache import cache_folder
from dataflow_rt.frontends import hub
from dataflow_rt.lowering.artifact import Artifact, store_artifact
from dataflow_rt.lowering.packings import PackingStore
from dataflow_rt.ops import registry
from dataflow_rt.runtime import compiler, source_index
from tests.memory.graphs import assert_right, layers, onnx_layers, rows

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and no operator left by another test."""
    monkeypatch.setenv("DATAFLOW_RT_CACHE", str(tmp_path / "cache"))
    for name, operator in list(registry.all_operators().items()):
        if not operator.compute.__module__.startswith("dataflow_rt."):
            monkeypatch.delitem(registry._OPERATORS, name)
    return tmp_path / "cache"


@pytest.fixture
def parses(monkeypatch):
    sources = []
    monkeypatch.setattr(compiler, "load", lambda source: sources.append(source) or dfrt.load(source))
    return sources


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx_layers(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check(source, seed=0, backend="numpy", **options):
    with dfrt.compile(source, backend, **options) as model:
        assert_right(model.run(rows(5)), rows(5), seed)
        return model.engine.artifact.folder


def start(code, *arguments, **environment):
    command = [sys.executable, "-c", f"import sys, dataflow_rt as dfrt\n{code}", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | environment
    )


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()


def with_unknown_sizes():
    builder = dfrt.GraphBuilder()
    x, y = (builder.input(name, np.float32, (None, None, None)) for name in "xy")
    found = [builder.op("NonZero", builder.op(name, x, y)) for name in ("Add", "Mul", "Sub")]
    builder.output("z", builder.op("Reshape", builder.op("Concat", *found, axis=1), [-1]))
    return builder.build()


def test_names_are_the_same_in_every_process_and_differ_with_the_weights(path):
    code = (
        "from tests.memory.test_cache import with_unknown_sizes\n"
        "for graph in with_unknown_sizes(), dfrt.load(sys.argv[1]):\n"
        "    print(dfrt.compile(graph, 'numpy').engine.artifact.name)"
    )
    elsewhere = start(code, path, PYTHONHASHSEED="1", DATAFLOW_RT_CACHE=str(path.parent / "other"))
    (name,) = {dfrt.compile(with_unknown_sizes(), "numpy").engine.artifact.name for _ in range(10)}
    assert check(path) == check(path.read_bytes()) == check(onnx_layers()) != check(onnx_layers(1), 1)
    assert output_of(elsewhere).split() == [name, check(path).name]


def test_a_second_process_imports_no_parser(path):
    check(path)
    code = (
        "print(dfrt.compile(sys.argv[1], 'numpy').run({'x': [[0] * 64]})['y'].shape)\n"
        "print({'onnx', 'ml_dtypes'} & sys.modules.keys())"
    )
    assert output_of(start(code, path)) == "(1, 64)\nset()"


def test_only_what_changes_the_artifact_is_parsed_again(path, parses):
    for source in path, path.read_bytes():
        parses.clear()
        check(source)
        check(source, executor="linear", memory_limit="1MB", granularity="op")
        assert len(parses) == 1


def test_a_model_from_the_hub_is_not_parsed_again_for_its_weight_files(path, monkeypatch):
    monkeypatch.setattr(hub, "_fetch", lambda *_: path)
    check("hf://org/repo/model.onnx")
    monkeypatch.setitem(sys.modules, "dataflow_rt.frontends.onnx.reader", None)
    check("hf://org/repo/model.onnx")


@pytest.mark.parametrize("by_stamp", [False, True])
@pytest.mark.parametrize("external", [False, True])
def test_a_file_changed_in_place_is_noticed(tmp_path, parses, monkeypatch, external, by_stamp):
    if by_stamp:
        monkeypatch.setattr(source_index, "LARGE_FILE_BYTES", 0)
        monkeypatch.setattr(source_index, "SETTLED_SECONDS", 0.03)
    for seed in 0, 1:
        (tmp_path / str(seed)).mkdir()
        onnx.save(
            onnx_layers(seed), tmp_path / f"{seed}/m.onnx", save_as_external_data=external, location="w"
        )
    time.sleep(0.05)
    for _ in range(2):
        check(tmp_path / "0/m.onnx")
        check(tmp_path / "1/m.onnx", 1)
    assert len(parses) == 2

    changed = tmp_path / "0" / ("w" if external else "m.onnx")
    before = changed.stat()
    with changed.open("r+b") as file:
        file.write((tmp_path / "1" / changed.name).read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.05)
    check(tmp_path / "0/m.onnx", 1)
    changed.unlink()
    with pytest.raises(dfrt.ModelError, match=r"missing|no such file"):
        check(tmp_path / "0/m.onnx")


def test_a_file_that_changes_while_it_is_compiled_is_not_remembered(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "load", lambda source: onnx.save(onnx_layers(1), path) or dfrt.load(source))
        check(path, 1)
    onnx.save(onnx_layers(0), path)
    check(path, 0)


def test_an_operator_that_the_user_replaces_is_not_served_from_the_cache(path, parses, monkeypatch):
    check(path)
    mine = registry.Operator("Mine", lambda xp, x: x)
    monkeypatch.setitem(registry._OPERATORS, "Mine", mine)
    check(path)
    assert len(parses) == 2


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x40
    file.write_bytes(data)


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "early bit": lambda file: flip(file, 3),
    "late bit": lambda file: flip(file, -20),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "files", ["artifacts/*/graph.pickle", "artifacts/*/constants", "*/*/packed-*", "sources/*"]
)
def test_damage_is_mended(path, cache, parses, files, damage):
    check(path, backend="cpu")
    (file,) = cache.glob(files)
    sound = file.read_bytes()
    DAMAGE[damage](file)
    check(path, backend="cpu")
    assert file.read_bytes() == sound
    parses.clear()
    check(path, backend="cpu")
    assert not parses


def test_an_artifact_of_other_code_is_refused(monkeypatch):
    folder = check(layers())
    monkeypatch.setattr("dataflow_rt.lowering.artifact.source_digest", lambda _: "0" * 16)
    with pytest.raises(dfrt.Error, match="another version"):
        Artifact(folder)
    assert check(layers()) != folder


def test_a_live_model_survives_the_deletion_of_the_cache(cache):
    with dfrt.compile(layers(201)) as model:
        shutil.rmtree(cache)
        assert_right(model.run(rows(3)), rows(3), 201)
        shutil.rmtree(cache)
        assert_right(pickle.loads(pickle.dumps(model)).run(rows(9)), rows(9), 201)


def test_a_pickle_that_outlives_its_artifact_says_what_to_do(cache):
    with dfrt.compile(layers(202), "numpy") as model:
        pickled = pickle.dumps(model)
    shutil.rmtree(cache)
    with pytest.raises(dfrt.Error, match="compile the model again"):
        pickle.loads(pickled).run(rows(1))


def test_eviction_keeps_the_limit_and_spares_the_recent_the_live_kernels_and_strangers(cache, monkeypatch):
    monkeypatch.setenv("DATAFLOW_RT_CACHE_LIMIT", "512KiB")
    strangers = [
        cache_folder("artifacts") / "notes.txt",
        cache / ("a" * 32),
        cache_folder("kernels") / ("b" * 16),
    ]
    for file in strangers:
        file.write_text("mine")
    with dfrt.compile(layers(), "numpy") as live:
        oldest = check(layers(1), 1)
        for seed in range(3, 30):
            time.sleep(0.005)
            favourite, newest = check(layers(2), 2), check(layers(seed), seed)
            assert sum(file.stat().st_size for file in cache.glob("*/*/*")) <= 512 << 10
            assert favourite.exists() and newest.exists()
        assert live.engine.artifact.folder.exists() and not oldest.exists()
    assert all(file.exists() for file in strangers)


def test_old_kernels_and_abandoned_drafts_go(cache):
    old, new = (cache_folder("kernels") / (digit * 16) for digit in "01")
    draft = cache_folder("sources") / ".writing-abc"
    for folder in old, new, draft:
        folder.mkdir()
        (folder / "file").write_text("code")
    for file in old / "file", old, draft / "file", draft:
        os.utime(file, (0, 0))
    check(layers())
    assert new.exists() and not old.exists() and not draft.exists()


def test_the_next_writer_clears_what_a_killed_one_left():
    folder = check(layers())
    (folder / "graph.pickle").unlink()
    (folder / ".writing-abc").mkdir()
    check(layers())
    assert {file.name for file in folder.iterdir()} == {"constants", "graph.pickle", "lock"}


def test_a_cache_that_others_can_write_is_refused(cache, monkeypatch):
    check(layers())
    assert {folder.stat().st_mode & 0o777 for folder in (cache, *cache.iterdir())} == {0o700}
    for folder in cache, cache / "artifacts":
        folder.chmod(0o777)
        with pytest.raises(dfrt.Error, match=r"other users can change.*DATAFLOW_RT_CACHE"):
            check(layers())
        folder.chmod(0o755)
    check(layers())
    assert (cache / "artifacts").stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(dfrt.Error, match="other users can change"):
        check(layers())


def test_a_cache_that_cannot_be_made_is_a_clear_error(path, monkeypatch):
    monkeypatch.setenv("DATAFLOW_RT_CACHE", str(path / "cache"))
    with pytest.raises(dfrt.Error, match="cannot use the cache"):
        check(path)


def pack(artifact, variant, calls):
    """Packs the first weight as its transpose."""
    store = artifact if isinstance(artifact, PackingStore) else PackingStore(artifact)
    source = store._artifact.graph.constants()[0].type.value

    def transpose(array):
        calls.append(variant)
        time.sleep(0.02)
        return array.T

    packing = store.request(source, variant, source.nbytes, transpose)
    with store.preparing([packing]):
        return packing.get().view(source.dtype).reshape(source.shape[::-1])


def test_writers_that_race_make_each_file_once_and_share_it(cache):
    calls = []
    with ThreadPoolExecutor(6) as pool:
        packed = list(pool.map(lambda _: pack(store_artifact(layers()), "transposed", calls), range(6)))
    assert calls == ["transposed"]
    for array in packed:
        np.testing.assert_array_equal(array, layers().constants()[0].type.value.T)
    if psutil.LINUX:
        assert not [x for x in psutil.Process().memory_maps() if str(cache) in x.path and "deleted" in x.path]


def test_processes_that_start_together_on_a_tiny_cache_all_get_their_results():
    code = (
        "from tests.memory.graphs import *\n"
        "for seed in [*range(12)] * 4:\n"
        "    model = dfrt.compile(onnx_layers(seed).SerializeToString(), 'numpy')\n"
        "    assert_right(model.run(rows(2)), rows(2), seed)\n"
        "print('right')"
    )
    processes = [start(code, DATAFLOW_RT_CACHE_LIMIT="200KB") for _ in range(3)]
    assert [*map(output_of, processes)] == ["right"] * 3


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_only_the_packing_in_use_is_resident(cache):
    builder = dfrt.GraphBuilder()
    weight = np.ones((2048, 1024), np.float32)
    builder.output("y", builder.op("MatMul", builder.input("x", np.float32, (1, 2048)), weight))
    store = PackingStore(store_artifact(builder.build()))
    for variant in "first", "second":
        assert pack(store, variant, []).sum() == weight.size
        resident = sum(x.rss for x in psutil.Process().memory_maps() if str(cache) in x.path)
        assert weight.nbytes <= resident < 1.1 * weight.nbytes


def test_a_slow_start_says_what_it_is_doing_and_a_warm_one_is_silent(path, caplog, monkeypatch):
    monkeypatch.setattr(compiler, "_SLOW_MODEL_BYTES", 0)
    check(path)
    assert "compiling model.onnx" in caplog.text
    caplog.clear()
    compiler.announce.cache_clear()
    check(path)
    assert not caplog.text
