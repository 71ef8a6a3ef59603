"""Managed tensors against ordinary ones and the driver's own answers, and their ops on a CPU."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import gpulab
from gpulab import is_uvm_tensor, new_uvm_tensor, uvm_prefetch, uvm_to_cpu, uvm_to_cpu_clone

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
shapes = st.lists(st.integers(0, 6), max_size=3)


def managed(*size, dtype=torch.float32):
    return new_uvm_tensor(torch.empty(0, dtype=dtype, device="cuda"), size)


def the_driver_says_managed(address):
    from cuda.bindings import driver

    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED
    status, answer = driver.cuPointerGetAttribute(attribute, address)
    return status == driver.CUresult.CUDA_SUCCESS and bool(answer)


@given(shapes, st.sampled_from(DTYPES))
def test_on_a_cpu_it_is_an_ordinary_tensor(size, dtype):
    x = new_uvm_tensor(torch.empty(0, dtype=dtype), size)
    assert (list(x.shape), x.dtype, x.is_cpu, is_uvm_tensor(x)) == (size, dtype, True, False)
    uvm_prefetch(x)
    for op in (uvm_to_cpu, uvm_to_cpu_clone):
        with pytest.raises(RuntimeError, match="never a UVM tensor"):
            op(x)


class Table(torch.nn.Module):
    def forward(self, x):
        return gpulab.new_uvm_tensor(x, [3, x.shape[0]]).fill_(2).sum(0) + x


class ToCpu(torch.nn.Module):
    def forward(self, x):
        return gpulab.uvm_to_cpu(x) + gpulab.uvm_to_cpu_clone(x)


def test_a_saved_program_loads_with_no_gpu_and_no_cuda_library(tmp_path):
    for module in (Table(), ToCpu()):
        program = torch.export.export(module, (torch.ones(2),))
        assert "gpulab." in str(program)
        torch.export.save(program, tmp_path / f"{type(module).__name__}.pt2")
    script = """if True:
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.modules["cuda"] = sys.modules["cuda.bindings"] = None  # importing them now fails
        import torch, gpulab
        torch.export.load(sys.argv[1] + "/ToCpu.pt2")
        print(torch.export.load(sys.argv[1] + "/Table.pt2").module()(torch.ones(2)).tolist())
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed == "[7.0, 7.0]\n"


def test_tracing_gives_shapes_and_bakes_in_no_answer():
    with FakeTensorMode():
        x = managed(4, 3).T
        view, copy = uvm_to_cpu(x), uvm_to_cpu_clone(x)
        assert x.is_cuda and view.is_cpu and copy.is_cpu
        assert (view.stride(), copy.stride()) == ((1, 3), (4, 1))
        with pytest.raises(RuntimeError, match="needs a real tensor"):
            is_uvm_tensor(x)


CUTS = [
    lambda x: x,
    lambda x: x.flatten()[1::2],
    lambda x: x.flatten()[-1:].expand(2, -1),
    lambda x: x[None].movedim(0, -1).transpose(0, -1)[..., 1:],
    lambda x: x.flatten().view(torch.uint8)[3:],
]


@pytest.mark.gpu
@given(shapes, st.sampled_from(DTYPES), st.sampled_from(CUTS))
def test_any_view_reads_what_the_gpu_wrote(size, dtype, cut):
    ordinary = torch.randint(0, 100, size, device="cuda").to(dtype)
    x = managed(*size, dtype=dtype).copy_(ordinary)
    assert (x.device, x.dtype, list(x.shape)) == (ordinary.device, dtype, size)
    assert is_uvm_tensor(cut(x)) and not is_uvm_tensor(ordinary)
    assert the_driver_says_managed(x.untyped_storage().data_ptr())
    uvm_prefetch(cut(x), to_cpu=True)
    view, copy = uvm_to_cpu(cut(x)), uvm_to_cpu_clone(cut(x))
    assert view.equal(cut(ordinary).cpu()) and copy.equal(view) and copy.is_contiguous()
    assert not view.numel() or view.data_ptr() == cut(x).data_ptr() != copy.data_ptr()


@pytest.mark.gpu
def test_the_cpu_waits_for_a_write_on_any_stream_and_the_gpu_sees_the_cpus():
    x = managed(1000).zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.fill_(3)
    view = uvm_to_cpu(x)
    assert view.sum() == 3000
    view[:500] = 1
    assert x.sum() == 2000


@pytest.mark.gpu
@pytest.mark.parametrize("keep", [lambda x: x[5:], lambda x: uvm_to_cpu(x[2:])[3:]])
def test_the_last_view_frees_it_from_any_thread(keep):
    x = managed(2**22).fill_(7)
    address, kept = x.data_ptr(), [keep(x)]
    del x
    gc.collect()
    assert the_driver_says_managed(address) and (kept[0] == 7).all()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kept.clear).result()
    assert not the_driver_says_managed(address)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2**20, 9 * 2**20])  # in one piece, and in three
def test_a_prefetch_moves_a_slices_pages_and_no_others(length):
    from cuda.bindings import driver

    def last_prefetched_to(x):
        attribute = driver.CUmem_range_attribute.CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION
        return driver.cuMemRangeGetAttribute(4, attribute, x.data_ptr(), x.nbytes)[1]

    x = managed(4, length).zero_()
    uvm_prefetch(x, to_cpu=True)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(uvm_prefetch, x[1:3].T).result()
    assert [last_prefetched_to(row) for row in x] == [-1, 0, 0, -1]  # -1 is the CPU


@pytest.mark.gpu
def test_more_than_is_free_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**7, 10**8))  # safe if it fails
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError, match=r"12,000,000 bytes .* than the 10,000,000"):
        managed(3 * 10**6)
    first = managed(2 * 10**6)
    with pytest.raises(torch.OutOfMemoryError, match="on top of 8,000,000"):
        managed(10**6)
    del first
    assert is_uvm_tensor(managed(10**6))


@pytest.mark.gpu
def test_faults_are_named():
    with pytest.raises(RuntimeError, match="negative dimension"):
        managed(-2, -3)
    with pytest.raises(RuntimeError, match="not from new_uvm_tensor"):
        uvm_to_cpu(torch.ones(3, device="cuda"))
