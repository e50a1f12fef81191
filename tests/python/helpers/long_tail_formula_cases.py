"""Cases for the formulas of resampling, searching, linear algebra, random numbers and the like.

See formula_cases.py. Where the CPU has no 16-bit kernel, a case stays in float32.
"""

import functools

import torch
from torch.nn import functional as F

from formula_cases import _each, _statistics, _unwatched, aten
from suregrad._core import torch_private

POLYNOMIALS = " ".join(
    [
        *(f"special_{x}chebyshev_polynomial_{kind}" for x in ("", "shifted_") for kind in "tuvw"),
        "special_hermite_polynomial_h special_hermite_polynomial_he",
        "special_laguerre_polynomial_l special_legendre_polynomial_p",
    ]
)
BESSEL = " ".join(
    f"special_{name}{order}"
    for name in ("bessel_j", "bessel_y", "modified_bessel_i", "modified_bessel_k")
    for order in (0, 1)
)


def wide(p):
    return p._replace(dtype=torch.float32) if p.dtype.itemsize == 2 else p


def in_32_bits(cases):
    return {name: lambda p, case=case: case(wide(p)) for name, case in cases.items()}


@_unwatched
def _matrices(p, columns=None):
    return p.normal(3, p.side, columns or p.side) + torch.eye(p.side, columns or p.side) * 12


@_unwatched
def _positive_definite(p):
    return (a := _matrices(p)) @ a.mT / 144


@_unwatched
def _shuffled(p):
    """Its LU factorization must pivot."""
    return _matrices(p)[:, torch.randperm(p.side)]


@_unwatched
def _made(make, *args):
    return list(make(*args))


@_unwatched
def _few_values(p, *shape):
    return (p.ids(24, *shape) - 9).to(p.dtype)


@_unwatched
def _ascending(p):
    return p.normal(p.width).sort().values


@_unwatched
def _complex(p):
    return torch.complex(p.normal(), p.normal())


def _channels(p):
    return p.image().detach(), p.normal(32), p.normal(32), *_statistics(p)


@_unwatched
def _bag_gradient(p, dense):
    """The arguments of either backward operator. Which one is called depends on torch's version."""
    ids, offsets = _bags(p)
    result, *saved = aten._embedding_bag(p.normal(), ids, offsets, False, 1)
    start = [torch.randn_like(result), ids, *([] if dense else [offsets])]
    return [*start, *saved, p.tokens, False, 1, *([] if dense else [False]), None]


@_unwatched
def _pooled(p, dims):
    pool = getattr(F, f"max_pool{dims}d")
    return [*pool(p.normal(2, 4, *[p.side] * dims), 2, return_indices=True), [p.side] * dims]


def _draw(name, *parameters):
    return {name: lambda p: getattr(p.normal(), name + "_")(*parameters)}


DIRECT = {
    **_each("fmax fmin nextafter", lambda p: [p.normal(), p.normal()]),
    **_each("frexp angle median nanmedian", lambda p: [p.normal(std=4)]),
    **_each("median.dim nanmedian.dim cummax cummin logcumsumexp", lambda p: [p.normal(), 1]),
    **_each("_logcumsumexp", lambda p: [p.normal(), 1]),
    **_each("cumprod", lambda p: [p.uniform(0.5, 2, p.tokens, 8), 1]),
    **_each("kthvalue", lambda p: [p.normal(), 3]),
    **_each("mode", lambda p: [_few_values(p)]),
    **_each("hardshrink_backward softshrink_backward", lambda p: [p.normal(), p.normal(), 0.5]),
    **_each("allclose", lambda p: [p.normal(), p.normal()]),
    **_each("_unique", lambda p: [_few_values(p, p.vocab), True, True]),
    **_each("_unique2", lambda p: [_few_values(p, p.vocab), False, True, True]),
    **_each("unique_dim", lambda p: [_few_values(p, p.tokens, 2), 0, True, True, True]),
    **_each("unique_consecutive", lambda p: [_few_values(p, p.vocab), True, True]),
    **_each("searchsorted", lambda p: [_ascending(p), p.normal()]),
    **_each("bucketize", lambda p: [p.normal(), _ascending(p)]),
    **_each("isin", lambda p: [p.ids(9), p.ids(9, 3)]),
    **_each("take", lambda p: [p.normal(), p.ids(p.width)]),
    **_each("put", lambda p: [p.normal(), p.ids(p.width, 64), p.normal(64), True]),
    **_each("repeat_interleave.Tensor", lambda p: [p.ids(4, p.tokens)]),
    **_each("masked_scatter_backward", lambda p: [p.normal(), p.mask(), [p.tokens, p.width]]),
    **_each("diagonal_scatter", lambda p: [p.normal(), p.normal(p.width)]),
    **_each("diagonal_backward", lambda p: [p.normal(p.width), [p.tokens, p.width], 0, 0, 1]),
    **_each("embedding_renorm_", lambda p: [p.normal(), p.ids(p.tokens, 9), 1.0, 2.0]),
    **_each("_native_batch_norm_legit", lambda p: [*_channels(p), True, 0.1, 1e-5]),
    **_each("_batch_norm_with_update", lambda p: [*_channels(p), 0.1, 1e-5]),
    **_each("_embedding_bag_forward_only", lambda p: [p.normal(), *_bags(p)]),
    **_each("_embedding_bag_backward", lambda p: _bag_gradient(p, dense=False)),
    **_each("_embedding_bag_dense_backward", lambda p: _bag_gradient(p, dense=True)),
    **_each("max_unpool2d", lambda p: _pooled(p, 2)),
    **_each("max_unpool3d", lambda p: [*_pooled(p, 3), [2] * 3, [0] * 3]),
    **_each("lgamma digamma i0 special_i0e special_i1 special_i1e", lambda p: [p.normal(std=3)]),
    **_each("erfinv", lambda p: [p.uniform(-0.9, 0.9)]),
    **_each("polygamma", lambda p: [2, p.uniform(0.5, 9)]),
    **_each("igamma igammac", lambda p: [p.uniform(1, 30), p.uniform(1, 30)]),
    "scatter.src": lambda p: p.normal().scatter(1, p.normal().argsort(1), p.normal()),
    "scatter.value": lambda p: p.normal().scatter(1, p.ids(p.width, p.tokens, 1), 3.0),
    "scatter.reduce": lambda p: p.normal().scatter(1, p.ids(p.width), p.normal(), reduce="add"),
    "scatter.value_reduce": lambda p: p.normal().scatter(1, p.ids(p.width), 2, reduce="multiply"),
    "nonzero_static": lambda p: torch.nonzero_static(p.mask(), size=p.tokens),
    "sort.stable": lambda p: _few_values(p).sort(stable=True, descending=True),
    **_each("rand_like randn_like", lambda p: [p.normal()]),
    **_each("randint_like", lambda p: [p.normal(), 1, 9]),
    **_each("bernoulli", lambda p: [p.uniform(0.1, 0.9)]),
    **_each("bernoulli_.Tensor normal.Tensor_Tensor", lambda p: [p.normal(), p.uniform(0.1, 0.9)]),
    **_each("normal.Tensor_float", lambda p: [p.normal(), 0.5]),
    **_each("normal.float_Tensor", lambda p: [3.0, p.uniform(1, 2)]),
    **_each("multinomial", lambda p: [wide(p).uniform(0, 1, p.tokens, 16), 8, True]),
    "rand": lambda p: torch.rand(p.tokens, p.width, dtype=p.dtype),
    "randn": lambda p: torch.randn(p.tokens, p.width, dtype=p.dtype),
    "randint": lambda p: torch.randint(1, p.vocab, (p.tokens,)),
    "randperm": lambda p: torch.randperm(p.vocab),
    "normal.float_float": lambda p: torch.normal(1.0, 0.5, (p.tokens, p.width), dtype=p.dtype),
    **_draw("normal", 0.01, 0.02),
    **_draw("uniform", -1, 2),
    **_draw("log_normal", 0, 0.5),
    **_draw("exponential", 2),
    **_draw("geometric", 0.3),
    **_draw("cauchy", 1, 0.5),
    "rrelu_with_noise": lambda p: aten.rrelu_with_noise(p.normal(), p.normal(), 0.1, 0.3, True),
    **in_32_bits(
        {
            **_each(
                f"{BESSEL} special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 "
                "special_spherical_bessel_j0 special_erfcx",
                lambda p: [p.uniform(0.01, 20)],
            ),
            **_each("special_ndtri", lambda p: [p.uniform(0, 1)]),
            **_each("special_zeta", lambda p: [p.uniform(1.1, 9), p.uniform(0.1, 9)]),
            **_each(POLYNOMIALS, lambda p: [p.normal(), p.ids(12).to(p.dtype)]),
            **_each("histogram", lambda p: [p.normal(p.vocab), 9]),
            **_each("complex polar", lambda p: [p.normal(), p.normal()]),
            **_each("_conj_physical conj_physical_", lambda p: [_complex(p)]),
            **_each("_fft_r2c", lambda p: [p.normal(), [0, 1], 1, True]),
            **_each("_fft_c2c", lambda p: [_complex(p), [1], 0, False]),
            **_each("_fft_c2r", lambda p: [_complex(p), [1], 2, 2 * p.width - 2]),
            **_each(
                "linalg_inv_ex linalg_lu_factor_ex linalg_lu _linalg_det _linalg_slogdet "
                "linalg_eig linalg_qr geqrf linalg_polar",
                lambda p: [_shuffled(p) / 12],
            ),
            **_each("linalg_matrix_exp", lambda p: [p.normal(3, p.side, p.side)]),
            **_each("_linalg_svd linalg_pinv.atol_rtol_tensor", lambda p: [_matrices(p, 5)]),
            **_each(
                "linalg_cholesky_ex cholesky_inverse _linalg_eigh linalg_matrix_sqrth",
                lambda p: [_positive_definite(p)],
            ),
            **_each("_linalg_solve_ex", lambda p: [_shuffled(p), _matrices(p, 5)]),
            **_each("cholesky_solve triangular_solve", lambda p: [_matrices(p, 5), _matrices(p)]),
            **_each("lu_unpack", lambda p: _made(torch.linalg.lu_factor, _shuffled(p))),
            **_each(
                "linalg_lu_solve",
                lambda p: [*_made(torch.linalg.lu_factor, _shuffled(p)), _matrices(p, 5)],
            ),
            **_each("linalg_householder_product", lambda p: _made(torch.geqrf, _matrices(p))),
            **_each("ormqr", lambda p: [*_made(torch.geqrf, _matrices(p)), _matrices(p, 5)]),
            "linalg_lstsq": lambda p: torch.linalg.lstsq(
                _matrices(p, 5), _matrices(p, 7), driver="gelsd"
            ),
            "linalg_solve_triangular": lambda p: torch.linalg.solve_triangular(
                _matrices(p), _matrices(p, 5), upper=False
            ),
        }
    ),
}


def _signal(p, dims):
    return p.leaf(2, 4, *[p.side - 1] * dims)


def _interpolate(mode, dims, p, **options):
    p = wide(p) if options.get("antialias") else p
    sizes = [p.side * 2 + 3, p.side // 2, p.side + 1][:dims]
    return F.interpolate(_signal(p, dims), sizes, mode=mode, **options)


def _fractional_max_pool(dims, p):
    pool = getattr(F, f"fractional_max_pool{dims}d")
    return pool(_signal(p, dims), 2, 3, _random_samples=p.uniform(0, 0.9, 2, 4, dims))


def _pad(mode, dims, p):
    return F.pad(_signal(p, dims), [3, 1, 0, 2, 2, -1][: 2 * dims], mode)


def _grid_sample(dims, mode, padding, p):
    """The points keep clear of the pixels' centres, where 16-bit rounding would pick the slope."""
    p = wide(p) if mode == "bicubic" else p  # in 16 bits, the CPU's own weights are up to 0.1 off
    shape, align = (2, *[p.side // 2] * dims, dims), dims == 3
    with torch_private.unobserved():
        pixels = torch.randint(-2, 9, shape) + torch.empty(shape).uniform_(0.2, 0.4)
        grid = ((pixels - 3.5) / (3.5 if align else 4)).to(p.dtype)
    grid.requires_grad_()
    return F.grid_sample(p.leaf(2, 4, *[8] * dims), grid, mode, padding, align_corners=align)


@_unwatched
def _bags(p):
    return p.ids(p.tokens, p.tokens), (
        p.ids(p.tokens, p.tokens // 4) * torch.arange(p.tokens // 4).bool()
    ).sort().values


def _embedding_bag(mode, p):
    factors = p.leaf(p.tokens) if mode == "sum" else None
    ids, offsets = _bags(p)
    return F.embedding_bag(ids, p.leaf(), offsets, mode=mode, per_sample_weights=factors)


def _ctc(p):
    """With unequal lengths, the kernel would leave garbage in a part of its second result."""
    scores, labels = p.leaf(p.length, 4, 16).log_softmax(2), p.ids(15, p.length) + 1
    return F.ctc_loss(scores, labels, [p.length] * 4, [p.length // 4] * 4)


def _segments(how, p):
    lengths = torch.tensor([1, 3] * (p.tokens // 4))
    return torch.segment_reduce(p.leaf(p.tokens, 8), how, lengths=lengths)


def _scatter_reduce(how, p):
    return p.leaf().scatter_reduce(1, p.ids(p.width), p.normal(), how, include_self=how == "prod")


def _index_reduce(p):
    return p.normal().index_reduce(0, p.ids(p.tokens, p.tokens), p.normal(), "mean")


_MODES = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "linear": (1,), "trilinear": (3,)}
_MODES |= {"bilinear": (2,), "bicubic": (2,)}
_SMOOTHED = ["bilinear", "bicubic", *["lanczos"] * hasattr(aten, "_upsample_lanczos2d_aa")]

DIFFERENTIATED = {
    **{
        f"{mode} interpolation, {dims}d": functools.partial(_interpolate, mode, dims)
        for mode, each in _MODES.items()
        for dims in each
    },
    **{
        f"{mode} interpolation, antialiased": functools.partial(
            _interpolate, mode, 2, antialias=True
        )
        for mode in _SMOOTHED
    },
    **{
        f"{mode} padding, {dims}d": functools.partial(_pad, mode, dims)
        for mode in ("reflect", "replicate")
        for dims in (1, 2, 3)
    },
    **{
        "grid_sample, {}d, {}, {}".format(*options): functools.partial(_grid_sample, *options)
        for options in [
            (2, "bilinear", "zeros"),
            (2, "bicubic", "border"),
            (2, "bilinear", "reflection"),
            (2, "nearest", "zeros"),
            (3, "bilinear", "border"),
        ]
    },
    "fractional_max_pool2d": functools.partial(_fractional_max_pool, 2),
    "fractional_max_pool3d": functools.partial(_fractional_max_pool, 3),
    **{f"embedding_bag, {x}": functools.partial(_embedding_bag, x) for x in ("sum", "mean", "max")},
    **{f"segment_reduce, {x}": functools.partial(_segments, x) for x in ("mean", "max", "prod")},
    **{f"scatter_reduce, {x}": functools.partial(_scatter_reduce, x) for x in ("amax", "mean")},
    "index_reduce, mean": _index_reduce,
    "weight norm": lambda p: torch._weight_norm(p.leaf(), p.leaf(p.tokens, 1), 0),
    **in_32_bits(
        {
            "ctc": _ctc,
            **{
                f"cdist, p={x}": lambda p, x=x: torch.cdist(p.leaf(p.length, 16), p.leaf(20, 16), x)
                for x in (0.5, 1, 2, 3, torch.inf)
            },
            "cdist by a product": lambda p: aten._euclidean_dist(p.leaf(), p.leaf(40, p.width)),
            "pdist": lambda p: F.pdist(p.leaf(p.length, p.width)),
            "multi_margin": lambda p: F.multi_margin_loss(p.leaf(), p.ids(p.width, p.tokens)),
            "multilabel_margin": lambda p: F.multilabel_margin_loss(
                p.leaf(p.length, 8), p.ids(9, p.length, 8) - 1
            ),
        }
    ),
}

EITHER_SIGN = {"randn": [0], "randn_like": [0], "_linalg_eigh": [1], "linalg_eig": [1]}
# The bags' sizes and the rows of their maxima mean something in only some modes.
NOT_COMPARED = {"_embedding_bag": [2, 3], "_embedding_bag_forward_only": [2, 3]}
