"""Factorisations and solvers, on LAPACK through XLA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.compat import symints
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.common import (
    aten,
)
from dynamo_xla.lowering.padding.rules import (
    Operand,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.registry import lowers

LinAlgError = torch.linalg.LinAlgError


def _adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def _diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def _first(flags: Array) -> Array:
    """LAPACK's `info`: the position of the first true flag counted from 1, or 0."""
    if flags.shape[-1] == 0:
        return jnp.zeros(flags.shape[:-1], np.int32)
    return jnp.where(flags.any(-1), jnp.argmax(flags, -1) + 1, 0)


def _same_batch(a: Array, b: Array) -> tuple[Array, Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return jnp.broadcast_to(a, batch + a.shape[-2:]), jnp.broadcast_to(b, batch + b.shape[-2:])


def _identity_like(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


@lowers(aten._linalg_check_errors)
def check_errors(info: Array, api_name: str, *, is_matrix: bool) -> None:
    cause = "is not positive-definite" if "cholesky" in api_name else "is singular"
    context.check(info == 0, LinAlgError, f"{api_name}: the input {cause} (info {{}})", info)


@padding_rule(aten._linalg_check_errors)
def check_errors_padding(result: Operand, info: Operand, *_: Any) -> PaddingRule:
    return PaddingRule({info: info.labels()}, [[]], checked=[info])


def _reported(info: Array, api_name: str, check: bool) -> Array:
    if check:
        check_errors(info, api_name, is_matrix=True)
    return info


@lowers(aten.linalg_cholesky_ex)
def cholesky_ex(
    a: Array, *, upper: bool = False, check_errors: bool = False
) -> tuple[Array, Array]:
    a = _adjoint(a) if upper else a
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    failed = jnp.isnan(_diagonal(factor)).any(-1)
    info = lax.cond(failed.any(), _failing_minor, lambda a: jnp.zeros(a.shape[:-2], np.int64), a)
    info = _reported(jnp.where(failed, info, 0), "linalg.cholesky_ex", check_errors)
    return _adjoint(factor) if upper else factor, info


def _failing_minor(a: Array) -> Array:
    """The order of the first leading minor that is not positive-definite, by bisection."""
    size = a.shape[-1]

    def narrow(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad + 1) // 2
        inside = jnp.arange(size) < middle[..., None]
        minor = jnp.where(inside[..., None] & inside[..., None, :], a, _identity_like(a))
        fails = jnp.isnan(_diagonal(lax.linalg.cholesky(minor, symmetrize_input=False))).any(-1)
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    start = jnp.zeros(a.shape[:-2], np.int64)
    return lax.fori_loop(0, size.bit_length(), narrow, (start, start + size))[1]


@lowers(aten.cholesky)
def cholesky(a: Array, upper: bool = False) -> Array:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return lax.linalg.triangular_solve(
        *_same_batch(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@lowers(aten.triangular_solve)
def triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Array, Array]:
    a, b = _same_batch(a, b)
    system = a.mT if transpose else a
    return solve_triangular(system, b, upper=upper != transpose, unitriangular=unitriangular), a


@lowers(aten.cholesky_solve)
def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    lower = _adjoint(factor) if upper else factor
    return solve_triangular(_adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)


@lowers(aten.cholesky_inverse)
def cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    _reported(_first(_diagonal(factor) == 0), "the factor's inverse", True)
    return cholesky_solve(_identity_like(factor), factor, upper)


@lowers(aten.linalg_lu_factor_ex)
def lu_factor(a: Array, *, pivot: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    lu, pivots, _ = lax.linalg.lu(a)
    info = _reported(_first(_diagonal(lu) == 0), "linalg.lu_factor_ex", check_errors)
    return lu, pivots + 1, info


def _permutation_matrix(pivots: Array, size: int, dtype: Any) -> Array:
    rows = lax.linalg.lu_pivots_to_permutation(cast(pivots - 1, np.int32), size)
    return (rows[..., None, :] == jnp.arange(size)[:, None]).astype(dtype)


@lowers(aten.lu_unpack)
def lu_unpack(
    lu: Array, pivots: Array, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Array, ...]:
    rows, rank, nothing = lu.shape[-2], min(lu.shape[-2:]), jnp.zeros(0, lu.dtype)
    lower = jnp.tril(lu[..., :rank], -1) + jnp.eye(rows, rank, dtype=lu.dtype)
    factors = (lower, jnp.triu(lu[..., :rank, :])) if unpack_data else (nothing, nothing)
    return _permutation_matrix(pivots, rows, lu.dtype) if unpack_pivots else nothing, *factors


@lowers(aten.linalg_lu)
def lu(a: Array, *, pivot: bool = True) -> tuple[Array, ...]:
    factors, pivots, _ = lu_factor(a)
    return lu_unpack(factors, pivots)


@lowers(aten.linalg_lu_solve)
def lu_solve(
    lu: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(lu_solve(lu, pivots, _adjoint(b), adjoint=not adjoint))
    lu, b = _same_batch(lu, b)
    rows = lax.linalg.lu_pivots_to_permutation(cast(pivots - 1, np.int32), lu.shape[-1])
    rows = jnp.broadcast_to(rows, b.shape[:-1])[..., None]
    if adjoint:
        b = solve_triangular(_adjoint(lu), b, upper=False)
        b = solve_triangular(_adjoint(lu), b, upper=True, unitriangular=True)
        return jnp.take_along_axis(b, jnp.argsort(rows, -2), -2)
    b = solve_triangular(lu, jnp.take_along_axis(b, rows, -2), upper=False, unitriangular=True)
    return solve_triangular(lu, b, upper=True)


@lowers(aten._linalg_solve_ex)
def solve(
    a: Array, b: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array, ...]:
    lu, pivots, info = lu_factor(a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = lu_solve(lu, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x, lu, pivots, _reported(info, "linalg.solve", check_errors)


@lowers(aten.linalg_inv_ex)
def inverse(a: Array, *, check_errors: bool = False) -> tuple[Array, Array]:
    lu, pivots, info = lu_factor(a)
    return lu_solve(lu, pivots, _identity_like(a)), _reported(info, "linalg.inv", check_errors)


def _determinant_factors(a: Array) -> tuple[Array, ...]:
    """The LU factors that a determinant returns.

    Eager factors the transpose of a contiguous real matrix, and its backward relies on that.
    """
    example = nodes.example(context.current().node.args[0])
    return lu_factor(a.mT if symints.looks_contiguous(example) and not example.is_complex() else a)[
        :2
    ]


def _pivot_sign(pivots: Array) -> Array:
    return 1 - 2 * (jnp.sum(pivots != jnp.arange(1, pivots.shape[-1] + 1), -1) % 2)


@lowers(aten._linalg_det)
def det(a: Array) -> tuple[Array, ...]:
    lu, pivots = _determinant_factors(a)
    return cast(_pivot_sign(pivots), a.dtype) * jnp.prod(_diagonal(lu), -1), lu, pivots


@lowers(aten._linalg_slogdet)
def slogdet(a: Array) -> tuple[Array, ...]:
    lu, pivots = _determinant_factors(a)
    sign = cast(_pivot_sign(pivots), a.dtype) * jnp.prod(jnp.sign(_diagonal(lu)), -1)
    return sign, jnp.sum(jnp.log(jnp.abs(_diagonal(lu))), -1), lu, pivots


@lowers(aten.linalg_qr)
def qr(a: Array, mode: str = "reduced") -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(a, "complete" if mode == "complete" else "reduced")
    return jnp.zeros(0, a.dtype) if mode == "r" else q, r


@lowers(aten.linalg_householder_product)
def householder_product(reflectors: Array, tau: Array) -> Array:
    return lax.linalg.householder_product(reflectors, tau)


def _require_finite(a: Array, api_name: str) -> None:
    context.check(jnp.isfinite(a), LinAlgError, f"{api_name}: the input has non-finite values")


@lowers(aten._linalg_svd)
def svd(a: Array, full_matrices: bool = False, compute_uv: bool = True, **driver: Any) -> Any:
    _require_finite(a, "linalg.svd")
    if compute_uv:
        return tuple(jnp.linalg.svd(a, full_matrices))
    nothing = jnp.zeros(0, a.dtype)
    return nothing, jnp.linalg.svd(a, compute_uv=False), nothing


@lowers(aten._linalg_eigh)
def eigh(a: Array, triangle: str = "L", compute_v: bool = True) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(a, lower=triangle.upper() == "L", symmetrize_input=False)
    return values, vectors if compute_v else jnp.zeros(0, a.dtype)


@lowers(aten.linalg_pinv.atol_rtol_tensor)
def pinv(a: Array, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Array:
    if hermitian:
        values, u = eigh(a)
        v = u
    else:
        u, values, vh = svd(a)
        v = _adjoint(vh)
    if rtol is None:
        rtol = jnp.finfo(values.dtype).eps * max(a.shape[-2:])
        rtol = rtol if atol is None else jnp.where(atol > 0, 0, rtol)
    cutoff = jnp.maximum(0 if atol is None else atol, rtol * jnp.abs(values).max(-1))
    inverted = jnp.where(jnp.abs(values) > cutoff[..., None], 1 / values, 0)
    return (v * inverted[..., None, :]) @ _adjoint(u)


def _refuses_16_bits(node: Node) -> str | None:
    is_narrow = nodes.example(node).dtype.itemsize == 2
    return "eager's 16-bit kernel gives other results" if is_narrow else None


@lowers(aten.linalg_matrix_exp, refuses=_refuses_16_bits)
def matrix_exp(a: Array) -> Array:
    precise = cast(a, jnp.promote_types(a.dtype, np.float64))
    return jax.scipy.linalg.expm(precise, max_squarings=64)


@padding_rule(
    *(aten.linalg_cholesky_ex, aten.cholesky, aten.cholesky_inverse, aten.linalg_inv_ex),
    *(aten._linalg_det, aten._linalg_slogdet, aten._linalg_eigh, aten._linalg_svd),
    *(aten.linalg_qr, aten.linalg_lu, aten.linalg_lu_factor_ex, aten.linalg_matrix_exp),
)
def batched_matrix_padding(result: Operand, x: Operand, *_: Any) -> PaddingRule:
    """Pad only the batch, with copies of true matrices: LAPACK may take long over NaN."""
    batch = range(x.rank - 2)
    return PaddingRule({x: batch}, [batch], checked=[x])
