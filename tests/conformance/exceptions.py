"""Every entry that is compared more loosely than the rest or known to differ, with its reason."""

import torch

F = "nn.functional."
SINGLE, HALF = ("float32",), ("bfloat16", "float16")
#: Four units in the last place.
_HALF_TOLERANCE = {"bfloat16": 2**-5, "float16": 2**-8}

#: Entries whose spoiled samples are not tried, since eager itself crashes or hangs on some.
EAGER_CRASHES = {}

UNINITIALISED = [
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
]


def _selected_by_indices(call, output):
    dim = call.args[2] if len(call.args) > 2 else call.kwargs.get("dim", -1)
    x, indices = torch.atleast_1d(call.args[0], output.indices)
    indices = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    return output.values, x.gather(dim, indices)


def _magnitudes(call, output):
    return [part.abs() for part in output]


def _recomposed(call, output):
    u, s, v = output
    return (u * s[..., None, :] @ v.mH).contiguous(), s


def _where_defined(call, output):
    return output.masked_fill(torch.as_tensor(call.args[0]).isnan(), 0)


_POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
]
_UNDEFINED = "not compared at NaN", "there eager returns a variable that it has not initialised"
_TIES = (
    "compared by the values that the indices select",
    "torch leaves the order of equal values open",
)
_SIGNS = "vectors compared by magnitude", "each vector's sign or phase is LAPACK's choice"
_RANDOM_BASIS = "compared as the product of the factors", "the factors come from a random basis"
CANONICAL = {
    "topk": (_selected_by_indices, *_TIES),
    "kthvalue": (_selected_by_indices, *_TIES),
    "linalg.eigh": (_magnitudes, *_SIGNS),
    "linalg.svd": (_magnitudes, *_SIGNS),
    "svd": (_magnitudes, *_SIGNS),
    "pca_lowrank": (_recomposed, *_RANDOM_BASIS),
    **{f"special.{name}": (_where_defined, *_UNDEFINED) for name in _POLYNOMIALS},
}

_UNPOOL = "eager keeps a channels-last input's order, but torch's tracing says contiguous"
_NO_DROPOUT = "where nothing is dropped eager returns its input, and torch's tracing a dense copy"
_PERMUTED = "for a permuted input, torch's tracing gives the result another order than eager does"
OTHER_STRIDES = {
    **dict.fromkeys(
        ["floor_divide", "xlogy", "special.xlog1py", f"{F}logsigmoid", f"{F}rrelu"], _PERMUTED
    ),
    f"{F}max_unpool2d": _UNPOOL,
    f"{F}max_unpool2d.grad": _UNPOOL,
    f"{F}dropout": _NO_DROPOUT,
}

#: Entries, dtypes, the tolerance (None: four units in the last place of 16 bits), and why.
_TOLERANCES = [
    (
        ["matrix_exp"],
        SINGLE,
        1e-4,
        "eager's own series is less exact than ours, which runs in float64",
    ),
    ([f"{F}conv_transpose3d"], SINGLE, 1e-5, "long sums that cancel, added in another order"),
    (["pca_lowrank"], SINGLE, 1e-3, "an approximation that starts from random numbers"),
    (["addbmm", f"{F}bilinear"], HALF, None, "eager rounds after each partial product"),
    (
        ["addr", "cross", "linalg.cross"],
        HALF,
        None,
        "eager rounds the products before it adds them",
    ),
    (
        [f"{F}conv_transpose{n}d" for n in (1, 2, 3)],
        HALF,
        None,
        "eager adds overlapping windows in 16 bits",
    ),
    (
        [
            "native_batch_norm",
            "_native_batch_norm_legit",
            "_batch_norm_with_update",
            f"{F}batch_norm",
            f"{F}instance_norm",
        ],
        HALF,
        None,
        "eager rounds the mean and the deviation before it normalises",
    ),
    (["native_layer_norm"], HALF, None, "a mean near 0, summed in another order"),
    (
        [f"{F}adaptive_avg_pool3d", f"{F}interpolate.area"],
        HALF,
        None,
        "eager sums the window in 16 bits",
    ),
    (
        [f"{F}interpolate.{mode}" for mode in ("linear", "trilinear", "bicubic")],
        HALF,
        None,
        "eager rounds the weights to 16 bits",
    ),
    (
        [f"{F}interpolate.bilinear", f"{F}interpolate.bicubic", f"{F}upsample_bilinear"],
        ("uint8",),
        1 / 256,
        "eager uses fixed point; torch's tracing turns it into floats",
    ),
    (
        [f"{F}scaled_dot_product_attention"],
        HALF,
        None,
        "eager rounds the attention weights to 16 bits",
    ),
    (
        ["log_softmax", "masked.log_softmax"],
        HALF,
        None,
        "eager rounds the sum of exponentials to 16 bits",
    ),
    (["logit"], HALF, None, "eager rounds the odds before the logarithm"),
    (["logspace"], HALF, None, "torch's decomposition rounds the exponent, and eager does not"),
    ([f"{F}mse_loss"], HALF, None, "eager rounds the difference before it squares"),
    (
        ["index_reduce.mean", "index_reduce.prod", "_unsafe_masked_index_put_accumulate"],
        HALF,
        None,
        "eager accumulates repeated indices in 16 bits",
    ),
]

#: The same, for gradients alone. The results of these entries are held to the usual tolerance.
_GRADIENT_TOLERANCES = [
    (["linalg.eigh"], SINGLE, 1e-4, "it divides by the gaps between eigenvalues"),
    (
        ["native_layer_norm", f"{F}layer_norm"],
        SINGLE,
        1e-4,
        "one that is exactly 0 here is rounding noise in eager",
    ),
    (
        [f"{F}scaled_dot_product_attention"],
        SINGLE,
        1e-4,
        "they cancel to 0, from scores in the hundreds",
    ),
    (["logcumsumexp"], SINGLE, 1e-3, "it exponentiates differences of values in the thousands"),
    (
        [f"{F}grid_sample", "grid_sampler_2d", "grid_sampler_3d"],
        SINGLE,
        1e-4,
        "the grid's scales rounding by the image's size",
    ),
]

_EXCLUSIONS = {
    **dict.fromkeys(
        [("svd_lowrank", dtype) for dtype in ("float32", "float64", "complex64")],
        "a random approximation, whose vectors also have LAPACK's choice of sign",
    ),
    (
        f"{F}soft_margin_loss",
        "float16",
    ): "eager overflows to inf in an intermediate; ours is the finite loss",
    **dict.fromkeys(
        [
            ("module:nn.MultiLabelMarginLoss", "float32"),
            ("module:nn.MultiLabelMarginLoss", "float64"),
            (f"reference:{F}multilabel_margin_loss", "float32"),
            (f"reference:{F}multilabel_margin_loss", "float64"),
        ],
        "for unbatched input, torch's tracing gives shape [1] where eager gives []",
    ),
}

#: Why a case is wrong, by entry and dtype. That excuses nothing: it still fails the run.
_CAUSES = [
    (
        [f"reference:{F}grid_sample"],
        SINGLE,
        "bicubic terms cancel; eager's own kernels, with and without AVX, differ 80 times as much",
    ),
    (
        ["linalg.pinv.hermitian"],
        SINGLE,
        "one element of a gradient, which is nearer to float64's than eager's is",
    ),
    ([f"reference:{F}grid_sample"], HALF, "it runs in eager, which gives NaN for finite images"),
    (["reference:special.i0e"], HALF, "eager's kernel for strided inputs is six times less exact"),
    (
        [
            *(f"reference:{F}{name}" for name in ("interpolate.bilinear", "upsample_bilinear")),
            *("reference:floor_divide", "reference:add"),
            "reference:mvlgamma.mvlgamma_p_3",
        ],
        HALF,
        "eager rounds to 16 bits inside the op",
    ),
]


def cause(name, dtype, detail):
    known = (why for names, dtypes, why in _CAUSES if name in names and dtype in dtypes)
    return _PERMUTED if "output: strides" in detail else next(known, detail[:140])


def tolerance(name, dtype, part):
    for names, dtypes, value, _ in _TOLERANCES + _GRADIENT_TOLERANCES * (part == "gradient"):
        if name in names and dtype in dtypes:
            return value or _HALF_TOLERANCE[dtype]
    return None


def exclusion(name, dtype):
    return _EXCLUSIONS.get((name, dtype))


def listing():
    """Rows of entries, how they are compared, and why."""
    rows = [(UNINITIALISED, "values not compared", "they are uninitialised memory")]
    rows += [([name], how, why) for name, (_, how, why) in CANONICAL.items()]
    rows += [([name], "strides not compared", why) for name, why in OTHER_STRIDES.items()]
    for names, dtypes, value, why in _TOLERANCES:
        amount = f"{value:.2g}" if value else "4 units in the last place"
        rows.append((names, f"{amount} in {' and '.join(dtypes)}", why))
    for names, dtypes, value, why in _GRADIENT_TOLERANCES:
        rows.append((names, f"gradients to {value:.2g} in {' and '.join(dtypes)}", why))
    return rows
