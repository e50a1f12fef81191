"""linear_divergence against float64."""

import math

import pytest
import torch

import oracle
import suregrad
from hard_inputs import HARD_INPUTS, common_offset, confident, spread_1, spread_6
from support import DTYPES, check, random_problem

KINDS = ["kl", "reverse_kl", "jsd"]


def heads(tokens=(3, 14), vocab=701, dtype=torch.float32):
    input, weight, _ = random_problem(tokens, 24, vocab, dtype)
    teacher_input, teacher_weight, _ = random_problem(tokens, 40, vocab, dtype)
    return {
        "input": input,
        "linear_weight": weight,
        "teacher_input": teacher_input,
        "teacher_weight": teacher_weight,
    }


def check_divergence(runner, **arguments):
    return check(runner, suregrad.linear_divergence, oracle.linear_divergence, **arguments)


def loss_scale(dtype, scale=2.0**12):
    return torch.tensor(scale if dtype == torch.float16 else 0.7)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_at_once(main_runner, kind, reduction):
    given, mask = heads(), torch.rand(3, 14) < 0.8
    scale = (torch.rand(3, 14) + 0.5).masked_fill(~mask, math.nan)
    with torch.no_grad():
        given["input"][~mask] = given["teacher_input"][~mask] = math.nan
    check_divergence(
        main_runner,
        **given,
        kind=kind,
        beta=0.2,
        temperature=1.7,
        mask=mask,
        reduction=reduction,
        linear_bias=torch.randn(701, requires_grad=True),
        logit_scale=scale,
        softcap=5.0,
        teacher_bias=torch.randn(701),
        teacher_logit_scale=torch.rand(3, 1) + 0.5,
        teacher_softcap=8.0,
        upstream=torch.randn(3, 14) if reduction == "none" else torch.tensor(-3.0),
    )


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("trained", ["input", "linear_weight", "both"])
@pytest.mark.parametrize("budget", [None, 1 << 20], ids=["kept", "chunks"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_every_schedule(fast_main_runner, dtype, trained, budget, reduction):
    if dtype == torch.float64 and fast_main_runner.backend in ("native", "gpu"):
        with pytest.raises(TypeError, match="float64"):
            fast_main_runner.call(suregrad.linear_divergence, **heads(dtype=dtype))
        return
    given = heads(300, 1900, dtype)
    for name in ("input", "linear_weight"):
        given[name].requires_grad_(trained in (name, "both"))
    options = {"memory_budget": budget, "reduction": reduction, "mask": torch.arange(300) % 7 > 0}
    upstream = torch.rand(300 if reduction == "none" else ()) + 8
    check_divergence(fast_main_runner, **given, **options, upstream=upstream)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("make", HARD_INPUTS)
@pytest.mark.parametrize(
    "kind", ["kl", *(pytest.param(x, marks=pytest.mark.sweep) for x in KINDS[1:])]
)
def test_hard_inputs_meet_the_targets(long_runner, make, dtype, kind):
    """The teacher is the student with other noise, and so is confident of the same tokens."""
    input, weight, _ = make(dtype)
    noise = torch.randn(weight.shape) * (0.04 if make is confident else 1) / len(weight.T) ** 0.5
    teacher = {"teacher_input": input * 0.9, "teacher_weight": (weight + noise).to(dtype)}
    upstream = loss_scale(dtype, 2.0**20 if make is confident else 2.0**12)
    check_divergence(
        long_runner, input=input, linear_weight=weight, **teacher, kind=kind, upstream=upstream
    )


@pytest.mark.parametrize("make", [spread_1, spread_6, common_offset, confident])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gap", [1.4e-3, 0.03])
def test_near_agreement_in_float32(long_runner, make, kind, gap):
    """The teacher has the student's logits from a rotated basis, plus `gap` times noise."""
    input, weight, _ = make(torch.float32)
    input, width = input[:32].detach().requires_grad_(), len(weight.T)
    rotation = torch.linalg.qr(torch.randn(width, width, dtype=torch.float64)).Q
    hidden = torch.cat([input.double() @ rotation, torch.randn(32, 4) / 2], 1)
    rows = torch.cat([weight.double() @ rotation, gap * torch.randn(len(weight), 4)], 1)
    teacher = {"teacher_input": hidden.float(), "teacher_weight": rows.float()}
    loss, _ = check_divergence(long_runner, input=input, linear_weight=weight, **teacher, kind=kind)
    assert 0 < loss < gap**2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 9.0, "teacher_softcap": 9.0}], ids=["", "capped"]
)
@pytest.mark.parametrize("budget", [None, 1 << 20], ids=["kept", "recomputed"])
def test_near_agreement_through_a_scale(main_runner, dtype, options, budget):
    input, weight, _ = random_problem(70, 48, 3000, dtype)
    loss, _ = check_divergence(
        main_runner,
        input=input,
        linear_weight=weight,
        teacher_input=input,
        teacher_weight=weight,
        teacher_logit_scale=1.0007,
        reduction="none",
        memory_budget=budget,
        upstream=loss_scale(dtype, 2.0**16).expand(70),
        **options,
    )
    assert 1e-7 < loss.mean() < 2e-6


@pytest.mark.parametrize("kind", KINDS)
def test_a_student_that_is_its_teacher_has_no_loss_and_no_gradient(main_runner, kind):
    input, weight, _ = random_problem(40, 24, 700)
    loss = main_runner.call(suregrad.linear_divergence, input, weight, input, weight, kind=kind)
    assert abs(loss) < 1e-14
    assert all(x.abs().max() < 1e-14 for x in torch.autograd.grad(loss, (input, weight)))


@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(
    ("kind", "student", "teacher"),
    [("kl", 100, 300), ("reverse_kl", 300, 100), ("jsd", 100, 300), ("jsd", 300, 100)],
)
def test_entries_that_a_bias_masks(main_runner, kind, student, teacher, lowest):
    bias, other = (
        torch.zeros(701).index_fill(0, torch.arange(x), lowest) for x in (student, teacher)
    )
    _, gradients = check_divergence(
        main_runner, **heads(), kind=kind, linear_bias=bias.requires_grad_(), teacher_bias=other
    )
    assert not gradients["linear_bias"][:student].any()


@pytest.mark.parametrize(
    ("kind", "masked"), [("kl", "linear_bias"), ("reverse_kl", "teacher_bias")]
)
def test_an_impossible_entry_that_the_other_allows_is_infinitely_far(main_runner, kind, masked):
    biases = {"linear_bias": torch.zeros(701), "teacher_bias": torch.zeros(701)}
    for name, bias in biases.items():
        bias[5] = -math.inf if name == masked else -200.0
    assert main_runner.call(suregrad.linear_divergence, **heads(), kind=kind, **biases) == math.inf


@pytest.mark.parametrize("beta", [1e-4, 0.999])
def test_a_jsd_near_its_ends(main_runner, beta):
    check_divergence(main_runner, **heads(), kind="jsd", beta=beta)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["input", "teacher_input"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_non_finite_token_shows_in_that_token_alone(main_runner, poison, name, kind):
    given = heads(40)
    with torch.no_grad():
        given[name][3, 5] = poison
    loss = main_runner.call(suregrad.linear_divergence, **given, kind=kind, reduction="none")
    (gradient,) = torch.autograd.grad(loss.sum(), given["input"])
    assert torch.equal(loss.isnan(), torch.arange(40) == 3)
    assert torch.equal(gradient.isnan().any(-1), torch.arange(40) == 3)


def test_autocast_and_a_teacher_of_another_dtype(main_runner):
    check_divergence(main_runner, **heads(), autocast=torch.bfloat16)
    given = heads()
    given.update({x: given[x].bfloat16() for x in ("teacher_input", "teacher_weight")})
    check_divergence(main_runner, **given, divisor=17)


@pytest.mark.parametrize("budget", [None, 1 << 18])
def test_the_teacher_gets_no_gradient_and_backward_can_be_repeated(main_runner, budget):
    given = heads(100)
    loss = main_runner.call(suregrad.linear_divergence, **given, memory_budget=budget)
    loss.backward(retain_graph=True)
    first = given["linear_weight"].grad.clone()
    loss.backward()
    torch.testing.assert_close(given["linear_weight"].grad, 2 * first)
    assert given["teacher_input"].grad is given["teacher_weight"].grad is None


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_mean_over_no_position_is_zero(main_runner, tokens):
    with pytest.warns(suregrad.NoLabelsWarning):
        loss, gradients = check_divergence(
            main_runner, **heads(tokens), mask=torch.zeros(tokens).bool()
        )
    assert loss == 0
    assert not gradients["linear_weight"].any()


def test_strided_operands_and_a_single_position(main_runner):
    given = heads((6, 10))
    given = {
        x: y.transpose(0, 1)[:, ::2] if "input" in x else y.T.contiguous().T
        for x, y in given.items()
    }
    check_divergence(main_runner, **given, kind="jsd")
    check_divergence(main_runner, **heads(()), reduction="none")
    check_divergence(main_runner, **heads((2, 1, 1, 1, 1, 1, 1, 1, 3)), reduction="none")


def test_native_results_depend_on_neither_threads_nor_the_batch(native_runner):
    given, results = heads(150, 5000), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        loss = native_runner.call(suregrad.linear_divergence, **given, kind="jsd", reduction="none")
        results.append([loss, *torch.autograd.grad(loss.sum(), list(given.values())[:2])])
    assert all(map(torch.equal, *results))
    few = {name: x[7:9] if "input" in name else x for name, x in given.items()}
    alone = native_runner.call(suregrad.linear_divergence, **few, kind="jsd", reduction="none")
    assert torch.equal(alone, results[0][0][7:9])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"teacher_weight": torch.ones(700, 40)},
            ValueError,
            "teacher_weight .* 700 .* 701.*slice",
        ),
        ({"teacher_weight": torch.ones(701, 24)}, ValueError, "teacher_input .* teacher_weight"),
        ({"teacher_input": torch.ones(3, 13, 40)}, ValueError, r"teacher_input .*\(3, 14\)"),
        ({"teacher_bias": torch.ones(5)}, ValueError, "teacher_bias has shape"),
        ({"teacher_weight": torch.ones(701, 40).half()}, TypeError, "teacher_weight has dtype"),
        ({"temperature": 0}, ValueError, "temperature is 0, but must be .* above 0"),
        ({"kind": "forward"}, ValueError, "kind is 'forward'"),
        ({"kind": "jsd", "beta": 1.0}, ValueError, 'beta is 1.0.*kind="reverse_kl"'),
        ({"mask": torch.ones(3, 14)}, TypeError, r"mask.bool\(\)"),
        ({"mask": torch.ones(3).bool()}, ValueError, "mask has shape"),
        ({"teacher_softcap": -1}, ValueError, "teacher_softcap is -1"),
        (
            {"teacher_logit_scale": 1 / torch.zeros(3, 1)},
            ValueError,
            r"teacher_logit_scale\[0, 0\]",
        ),
        ({"reduction": "batchmean"}, ValueError, "reduction is"),
        ({"reduction": "sum", "divisor": 3}, ValueError, "divisor"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        suregrad.linear_divergence(**heads() | change)


def test_the_least_budget_runs(fast_main_runner):
    given = heads(3, 700_000)
    least = fast_main_runner.least_budget(**given, function=suregrad.linear_divergence)
    check_divergence(fast_main_runner, **given, memory_budget=least)
