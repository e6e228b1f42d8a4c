"""Gives every operation that has a CPU kernel one for the simulated GPU."""

from functools import cache

import torch

from tests.simulated_gpu.pytorch import copies, fused_optimizers, operations, shim, twins

_library = torch.library.Library("aten", "IMPL")

_IN_THE_SHIM = {"empty.memory_format", "empty_strided"}
# These change or read only a tensor's description, so the CPU's kernels serve as they are.
_DENSE_BOOKKEEPING = """
    view as_strided _reshape_alias unfold view_as_real view_as_complex is_set_to
    set_.source_Tensor set_.source_Storage set_.source_Storage_storage_offset
"""
_SPARSE_BOOKKEEPING = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_dim dense_dim
    _dimI _dimV _nnz is_coalesced _coalesced_ _indices _values indices values crow_indices
    col_indices ccol_indices row_indices empty.memory_format empty_like clone copy_ zero_ resize_
    copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_
"""


def _names(kind):
    """The operations with a kernel for `kind` of tensor. CUDA builds have more."""
    listed = torch._C._dispatch_get_registrations_for_dispatch_key
    names = {*listed(f"{kind}CPU"), *listed(f"{kind}CUDA")}
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _register(name, key, make):
    # Most operations are never called, and looking one up takes a while.
    make = cache(make)

    @shim.hide_from_compiler
    def kernel(*arguments, **options):
        return make(name)(*arguments, **options)

    _library.m.impl(name, key, kernel, False)


def install():
    every_name = torch._C._dispatch_get_all_op_names()
    on_lists = {name[6:] for name in every_name if name.startswith("aten::_foreach_")}
    on_lists = {name for name in on_lists if not name.endswith("out")}
    special = {**dict.fromkeys(on_lists, operations.on_lists), **copies.KERNELS}
    special |= fused_optimizers.KERNELS
    for kind in ("", "Sparse", "SparseCsr"):
        key, names = f"{kind}CUDA", _names(kind)
        if not kind:
            names = {*names, *special, *twins.TWINS} - _IN_THE_SHIM
        bookkeeping = (_SPARSE_BOOKKEEPING if kind else _DENSE_BOOKKEEPING).split()
        for name in names:
            if name in bookkeeping:
                shim.library.share_cpu_kernel(name.encode(), key.encode())
            else:
                _register(name, key, (not kind and special.get(name)) or operations.Operation)
