import copy
import errno
import json
import os
import re
import signal
import sys
import threading

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import constraints

import functional_reparam as fr
from functional_reparam.checkpoint import _container, _files
from tests.checkpoint.helpers import assert_same, join, split

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, links and resource limits")


@pytest.fixture
def path(tmp_path):
    weight, other = torch.randn(2, 3), torch.randn(2, 2)
    tree = {"w": weight, "w_mask": weight > 0, "a": other.T, "b": other[1], "step": (7, 1j)}
    transforms = {"w": fr.Mask(), "a": (constraints.less_than(torch.ones(2)), nn.PReLU())}
    fr.save(tmp_path / "run.safetensors", tree, transforms, compact=True)
    return tmp_path / "run.safetensors"


def assert_refused(path, raw, cause):
    path.write_bytes(raw)
    with pytest.raises(ValueError, match=f"^{re.escape(repr(str(path)))} .*(?:{cause})"):
        fr.load(path)


def test_every_truncation(path):
    raw = path.read_bytes()
    for size in [*range(12), *range(12, len(raw), 37), *range(len(raw) - 30, len(raw))]:
        assert_refused(path, raw[:size], "truncated")
    assert_refused(path, raw + b"\0", "damaged")


def test_a_flipped_bit_anywhere(path):
    tree = {"w": torch.randn(3), "m": torch.ones(3, dtype=torch.bool)}
    fr.save(path, tree, {})
    raw = path.read_bytes()
    unread = re.search(b'format":"pt', raw).span()  # It is there for other programs.
    for index in [*range(unread[0]), *range(unread[1], len(raw))]:
        for bit in range(8) if index < 9 or index > len(raw) - 150 else [index % 8]:
            flipped = raw[:index] + bytes([raw[index] ^ 1 << bit]) + raw[index + 1 :]
            assert_refused(path, flipped, "damaged")


def test_foreign_files(path):
    for zipped, cause in ((True, "zip archive"), (False, "pickle")):
        torch.save({"w": torch.ones(1)}, path, _use_new_zipfile_serialization=zipped)
        assert_refused(path, path.read_bytes(), f"{cause}.*from_state_dict")
    assert_refused(path, safetensors.torch.save({"w": torch.ones(1)}), "fr.save did not write")
    assert_refused(path, b"version https://git-lfs.example/spec/v1\n", "Git LFS")
    assert_refused(path, b"<html>Not found</html>", "not a safetensors file")
    with pytest.raises(FileNotFoundError, match="absent"):
        fr.load(path.with_name("absent"))


def test_a_newer_version_is_named_whatever_else_it_holds(path):
    header, _, data = split(path.read_bytes())
    assert_refused(path, join(header, {"version": 2}, data), "version 2.*Upgrade")


def test_a_file_cannot_make_python_import(path):
    header, document, data = split(path.read_bytes())
    for kind in ("builtin", "custom", "function", "object", "module", "layer", "distributions"):
        document["transforms"]["items"][0][1] = {"type": kind, "name": "this.s", "fields": {}}
        assert_refused(path, join(header, document, data), "this.s")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("entry", "change", "cause"),
    [
        ("a", {"shape": [2**40, 2**20], "stride": [2**20, 1]}, "should be F32 of shape"),
        ("a", {"stride": [2**40, 1]}, "stride"),
        ("a", {"shape": [1] * 65}, "more than 64 dimensions"),
        ("a", {"dtype": "float99"}, "float99"),
        ("w:kept", {"shape": [2**40, 2**20]}, "disagrees with its mask"),
        ("w_mask:bits", {"shape": [2**50]}, "should be U8 of shape"),
    ],
)
def test_declared_sizes_are_checked_before_anything_is_allocated(path, entry, change, cause):
    header, document, data = split(path.read_bytes())
    document["entries"][entry] |= change
    assert_refused(path, join(header, document, data), cause)


def test_sizes_that_agree_with_each_other_but_not_with_the_data(path):
    fr.save(path, {"w": torch.ones(2)}, {})
    header, document, data = split(path.read_bytes())
    header["w"] |= {"shape": [2**50], "data_offsets": [0, 2**52]}
    document["entries"]["w"]["shape"] = [2**50]
    assert_refused(path, join(header, document, data), "truncated.*but it has 8")


def test_a_view_cannot_leave_its_entry(path):
    header, document, data = split(path.read_bytes())
    document["tensors"][-1]["view"]["offset"] = 12
    assert_refused(path, join(header, document, data), "reaches outside")


def test_the_header_limit(path, monkeypatch):
    assert_refused(path, (100_000_001).to_bytes(8, "little") + b"{}", "limit is 100,000,000")
    monkeypatch.setattr(_container, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="limit is 1,000"):
        fr.save(path, list(range(1000)), {})


@pytest.mark.parametrize("item", ["[]", "{}"])
def test_millions_of_containers_are_refused_before_they_are_built(path, monkeypatch, item):
    many, loads = f"[{f'{item},' * 8_000_000}0]", json.loads
    inner = join({}, f'{{"version":1,"tree":{many}}}', b"")
    outer = f'{{"a":{many}}}'.encode()

    def watched(text):
        assert b"__metadata__" in text[:20]
        return loads(text)

    monkeypatch.setattr(json, "loads", watched)
    assert_refused(path, len(outer).to_bytes(8, "little") + outer, "header has more than 8,000,000")
    assert_refused(path, inner, "document has more than 8,000,000")


def test_the_container_limit_is_the_same_for_saving_and_loading(path, monkeypatch):
    monkeypatch.setattr(_container, "MAX_CONTAINERS", 100)
    monkeypatch.setattr(_container, "_PIECE", 7)
    texts = ['"[{' * 100, "\\", "[" * 200, '\\"[' * 100]  # Brackets in strings do not count.
    tree = texts + [[]] * 93  # The document has 7 of its own.
    fr.save(path, tree, {})
    assert fr.load(path)[0] == tree
    with pytest.raises(ValueError, match="lists and objects"):
        fr.save(path, [*tree, []], {})
    header, document, data = split(path.read_bytes())
    assert_refused(path, join(header, document | {"tree": [*tree, []]}, data), "lists and objects")


def test_the_nesting_limit_is_the_same_for_saving_and_loading(path):
    tree = 1
    for _ in range(64):
        tree = {"a": tree}
    fr.save(path, tree, {})
    assert fr.load(path)[0] == tree
    loop = []
    loop.append(loop)
    for deeper in ([tree], loop):
        with pytest.raises(ValueError, match="more than 64 levels"):
            fr.save(path, deeper, {})
    header, document, data = split(path.read_bytes())
    assert_refused(path, join(header, document | {"tree": [document["tree"]]}, data), "64 levels")
    assert_refused(path, join(header, "[" * 100_000, data), "64 levels")


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from places(node[key])


JUNK = [None, True, -1, 0, 3, 2**62, 2**70, 1.5, "", "bool", "bits", "a", [], [[]], [2**62], {}]


@settings(max_examples=400)
@given(st.integers(0, 9999), st.sampled_from([*JUNK, KeyError]), st.booleans())
def test_a_damaged_header_with_a_good_checksum_loads_or_is_refused(path, place, junk, outer):
    header, document, data = split(path.read_bytes())
    options = list(places(header if outer else document))
    parent, key = options[place % len(options)]
    if junk is KeyError:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(junk)
    damaged = path.with_name("damaged")
    damaged.write_bytes(join(header, None if outer else document, data))
    try:
        tree, _ = fr.load(damaged)
    except ValueError as error:
        assert str(error).startswith(repr(str(damaged)))
    else:
        if outer:
            assert_same(tree, fr.load(path)[0])


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(path, monkeypatch, step, error):
    def fail(*args):
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        fr.save(path, torch.ones(3), {})
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_an_error_from_an_early_flush_is_not_lost(path, monkeypatch):
    failed, before = threading.Event(), path.read_bytes()

    def fail_once(descriptor):
        if not failed.is_set():
            failed.set()
            raise OSError(errno.EIO, "Input/output error")

    def slowly(*args, write=_files.write_entry):
        write(*args)
        assert failed.wait(60)

    monkeypatch.setattr(os, "fsync", fail_once)
    monkeypatch.setattr(_files, "write_entry", slowly)
    with pytest.raises(OSError, match="Input/output error"):
        fr.save(path, torch.ones(3), {})
    assert path.read_bytes() == before


def in_child(work):
    """The exit code of a fork that runs `work`."""
    pid = os.fork()
    if not pid:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_running_out_of_room_leaves_the_earlier_file(path):
    import resource

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(OSError, match=r"earlier file is unchanged.*run\.safetensors'"):
            fr.save(path, torch.ones(5000), {})

    before = path.read_bytes()
    assert in_child(work) == 0
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_in_the_middle_leaves_the_earlier_file(path):
    def work(write=_files.write_entry):
        _files.write_entry = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
        fr.save(path, [torch.ones(5000), torch.ones(5000)], {})

    before = path.read_bytes()
    assert in_child(work) == -signal.SIGKILL
    assert path.read_bytes() == before
    assert list(path.parent.glob("*.safetensors")) == [path]


@posix
def test_links_and_permissions_survive(path):
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    fr.save(link, 5, {})
    assert link.is_symlink() and fr.load(path)[0] == 5 and path.stat().st_mode & 0o777 == 0o640


def test_paths_that_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        fr.save(tmp_path, 1, {})
    with pytest.raises(FileNotFoundError, match=r"absent.f'$"):
        fr.save(tmp_path / "absent" / "f", 1, {})
    fr.save(tmp_path / ("n" * 250), 1, {})
    assert fr.load(tmp_path / ("n" * 250)) == (1, {})


def test_a_flipped_bit_in_a_large_tensor(path):
    tensor = torch.rand(1500, 1000)
    fr.save(path, {"w": tensor}, {})
    assert torch.equal(fr.load(path)[0]["w"], tensor)
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    assert_refused(path, raw, "the data of 'w' does not match")
