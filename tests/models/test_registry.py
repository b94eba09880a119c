"""What must hold for every model in the registry."""

import doctest
import functools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcidl import PgcidlError, create_model, list_models
from pgcidl.models.bag import Bag
from pgcidl.models.contract import Progress, Task
from pgcidl.models.registry import ALIASES, MODELS, RETIRED, build_model, model_options

WIDTH = 16
# For 768 values a tile and two classes, then three. The baselines' are of the authors' own layers.
PARAMETERS = {
    "pgcidl-v3": (2 * 769, 3 * 769),
    "pgcidl-paper": (64 * 768 + 2 * 769, 64 * 768 + 3 * 769),
    "abmil": (449_759, 450_260),
    "abmil-gated": (513_887, 514_388),
    "clam-sb": (659_719, 661_258),
    "clam-mb": (659_976, 661_772),
    "transmil": (2_541_074, 2_541_587),
    "dtfd-mil": (658_182, 659_208),
    "dsmil": (119_556, 124_166),
    "ibmil-ds": (302_980, 311_430),
    "ilra-mil": (3_425_538, 3_425_795),
    "s4mil": (954_882, 955_395),
    "frmil": (2_373_123, 2_373_892),
    "dgr-mil": (4_078_866, 4_079_379),
    "acmil-mha": (3_558_540, 3_560_850),
    "acmil-ga": (398_737, 401_047),
    "rrt-mil": (2_566_402, 2_566_915),
    "mfc-mil": (17_303_098, 17_303_611),
    "mean": (2 * 769, 3 * 769),
    "max": (2 * 769, 3 * 769),
}
ORDERED = {"transmil", "dtfd-mil", "s4mil", "frmil", "dgr-mil", "rrt-mil", "mfc-mil"}
ADDITIVE = [
    *(n for n in MODELS if n.startswith(("pgcidl", "abmil", "clam"))),
    "acmil-ga",
    "rrt-mil",
    "mean",
    "max",
]
# These have no plain cross-entropy: they use sigmoids, or weigh the classes.
OWN_LOSS = {"dsmil", "ibmil-ds", "dgr-mil", "frmil"}
every_model = pytest.mark.parametrize("name", MODELS)
any_bag = given(seed=st.integers(0, 10**6), tiles=st.integers(1, 120))


@functools.cache
def shared_model(name):
    return create_model(name, WIDTH, 3).eval()


def model_and_bag(name, seed, tiles):
    torch.manual_seed(seed)
    return create_model(name, WIDTH, 3).eval(), 2 * torch.randn(tiles, WIDTH)


def count_of(name, classes, **options):
    with torch.device("meta"):
        return sum(
            p.numel() for p in create_model(name, 768, classes, options=options).parameters()
        )


@every_model
def test_parameter_counts(name):
    assert (count_of(name, 2), count_of(name, 3)) == PARAMETERS[name]


def test_parameter_counts_of_variants():
    assert count_of("mfc-mil", 2, host="abmil") == 15_988_323
    assert count_of("ilra-mil", 2, rank=64) == 3_457_794


@every_model
def test_every_parameter_gets_a_gradient(name):
    # At rank 1 ILRA has a softmax over one key, and up to 64 tiles RRT's regions hold one each.
    model = create_model(name, WIDTH, 2, options={"rank": 2} if name == "ilra-mil" else {})
    bags = [Bag(torch.randn(70, WIDTH)) for _ in range(2)]
    model.loss(bags, torch.tensor([0, 1]), Progress(1, 2, 0.5)).backward()
    gradients = {key: parameter.grad for key, parameter in model.named_parameters()}
    assert all(gradient is not None for gradient in gradients.values())
    # A bias that is added to all of a softmax's inputs cancels, in the sources too.
    assert not [key for key, grad in gradients.items() if not grad.any() and "bias" not in key]


@every_model
@torch.no_grad()
def test_the_tasks_loss_gets_a_batch_of_the_slides_own_logits(name):
    calls = []

    def shifted(logits, labels):
        calls.append((logits, labels))
        return torch.nn.functional.cross_entropy(logits, labels) + 1

    model = build_model(name, Task(WIDTH, 3, loss=shifted), {}).eval()
    bags, labels = [Bag(torch.randn(9, WIDTH)) for _ in range(2)], torch.tensor([2, 0])
    loss = model.loss(bags, labels, Progress(0, 1, 0))
    model.task = Task(WIDTH, 3)
    rise = float(loss - model.loss(bags, labels, Progress(0, 1, 0)))
    weights = {"clam-sb": 0.7, "clam-mb": 0.7} | dict.fromkeys(OWN_LOSS, 0)
    twice = {"dtfd-mil", "acmil-mha", "acmil-ga"}  # also on their groups' or branches' logits
    assert rise == pytest.approx(2 if name in twice else weights.get(name, 1), abs=1e-5)
    if name not in OWN_LOSS:
        calls = [call for call in calls if name not in twice or len(call[0]) == 1]
        wanted = torch.stack([model(bag.features).logits for bag in bags]), labels
        torch.testing.assert_close(tuple(map(torch.cat, zip(*calls, strict=True))), wanted)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ORDERED])
@settings(max_examples=8)
@any_bag
def test_tile_order_does_not_matter(name, seed, tiles):
    model, bag = model_and_bag(name, seed, tiles)
    order = torch.randperm(tiles)
    plain, shuffled = model(bag), model(bag[order])
    torch.testing.assert_close(shuffled.logits, plain.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(shuffled.scores, plain.scores[order])
    if plain.grouping:
        assert torch.equal(shuffled.grouping.factors, plain.grouping.factors[order])


@pytest.mark.parametrize("name", sorted(ORDERED))
@torch.no_grad()
def test_a_model_that_depends_on_order_reads_the_slide_row_by_row(name):
    model, bag, order = shared_model(name), torch.randn(70, WIDTH), torch.randperm(70)
    cells = torch.cartesian_prod(torch.arange(7), torch.arange(10)).flip(1)
    plain, placed = model(bag), model(bag[order], cells[order])
    assert not torch.equal(model(bag[order]).logits, plain.logits)
    assert torch.equal(placed.logits, plain.logits)
    assert torch.equal(placed.scores, plain.scores[order])
    step = torch.tensor([1]), Progress(0, 1, 0)
    assert model.loss([Bag(bag[order], cells[order])], *step) == model.loss([Bag(bag)], *step)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "frmil"])  # it pairs slides
@torch.no_grad()
def test_a_steps_loss_is_the_mean_over_its_slides(name):
    model, bags = shared_model(name), [Bag(torch.randn(tiles, WIDTH)) for tiles in (4, 19, 1)]
    labels, progress = torch.tensor([2, 0, 1]), Progress(0, 1, 0)
    alone = [
        model.loss([bag], label[None], progress) for bag, label in zip(bags, labels, strict=True)
    ]
    torch.testing.assert_close(model.loss(bags, labels, progress), sum(alone) / 3)
    each = torch.stack([model(bag.features).logits for bag in bags])
    torch.testing.assert_close(model.logits(bags), each)


@pytest.mark.parametrize("name", ADDITIVE)
@settings(max_examples=8)
@any_bag
def test_bias_plus_contributions_is_the_logit(name, seed, tiles):
    model, bag = model_and_bag(name, seed, tiles)
    output = model(bag)
    torch.testing.assert_close(output.bias + output.contributions.sum(0), output.logits)


@every_model
@torch.no_grad()
def test_small_and_large_bags_give_a_finite_score_for_each_tile_and_always_the_same(name):
    model = shared_model(name)
    sizes = [1, 2, 7, 1100]
    if PARAMETERS[name][0] < 100_000:
        sizes.append(400_000)
    for tiles in sizes:
        bag = torch.randn(tiles, WIDTH)
        numbers = torch.arange(tiles)
        cells = torch.stack([numbers % 700, numbers // 700], 1)
        output = model(bag, cells)
        assert (output.logits.shape, output.scores.shape) == ((3,), (tiles, 3))
        assert output.logits.isfinite().all() and output.scores.isfinite().all()
        assert (output.contributions is not None) == (name in ADDITIVE)
        if tiles == 7:
            again = model(bag, cells)
            assert torch.equal(again.logits, output.logits)
            assert torch.equal(again.scores, output.scores)


@every_model
def test_degenerate_bags_give_finite_values_and_gradients(name):
    model = create_model(name, WIDTH, 2)
    few = [torch.randn(tiles, WIDTH) for tiles in (1, 2, 3)]
    for bag in (*few, few[0].repeat(50, 1), torch.zeros(5, WIDTH), 1e4 * torch.randn(20, WIDTH)):
        output = model(bag.requires_grad_())
        model.loss([Bag(bag)], torch.tensor([1]), Progress(0, 1, 0)).backward()
        for tensor in (output.logits, output.scores, bag.grad):
            assert tensor.isfinite().all(), bag
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_model
def test_a_bag_of_the_wrong_shape_or_past_the_limit_is_refused(name):
    model = shared_model(name)
    for shape in [(0, WIDTH), (4, WIDTH + 1), (1, 4, WIDTH)]:
        with pytest.raises(ValueError, match=r"must have shape \(N, 16\)"):
            model(torch.zeros(shape))
    with pytest.raises(PgcidlError, match=f"this model takes {model.traits.max_tiles:,}"):
        model(torch.zeros(1, WIDTH).expand(model.traits.max_tiles + 1, -1))


@pytest.mark.parametrize(
    ("name", "option", "value", "wanted"),
    [
        ("abmil", "hidden", 0, "at least 1"),
        ("rrt-mil", "cross_heads", 0, "at least 1"),
        ("rrt-mil", "cross_heads", 3, "a divisor of 512"),
        ("rrt-mil", "taps", 4, "odd"),
        ("acmil-ga", "masked", 1, "from 0 to below 1"),
        ("frmil", "margin", "inf", "0 or more"),
        ("clam-mb", "subtyping", "yes", "auto, on or off"),
        ("pgcidl", "penalty", -1, "0 or more, or auto"),
        ("pgcidl", "false_alarms", 1, "between 0 and 1"),
    ],
)
def test_an_option_out_of_range_is_refused(name, option, value, wanted):
    with pytest.raises(PgcidlError, match=f"option {option} must be {wanted}"):
        create_model(name, WIDTH, 2, options={option: value})


@every_model
def test_every_default_passes_its_own_rule(name):
    defaults = MODELS[name].Options()
    assert model_options(name, vars(defaults)) == defaults


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.recipe])
def test_a_recipe_names_the_optimiser_that_it_builds(name):
    recipe = MODELS[name].recipe
    optimiser = recipe.optimiser([{"params": [torch.zeros(1)], "lr": recipe.learning_rate}])
    assert type(optimiser).__name__ == recipe.optimiser_name


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("mean", "max")])
def test_a_published_model_has_a_citation(name):
    assert re.search(r"PG-CIDL| \d{4}$", MODELS[name].traits.citation)


@every_model
@torch.no_grad()
def test_the_scores_are_of_the_declared_kind(name):
    model = shared_model(name)
    scores = model(4 * torch.randn(70, WIDTH)).scores
    if not model.traits.scores_are_signed:
        assert scores.min() >= 0
    # The Nyström approximation's attention does not sum to exactly 1.
    is_shared_out = float(scores[:, 0].sum()) == pytest.approx(1, abs=0.8) and scores.min() >= 0
    assert is_shared_out == (model.traits.score_kind == "attention")


@pytest.mark.parametrize("function", [create_model, list_models])
def test_the_docstrings_example_runs(function):
    (example,) = doctest.DocTestFinder().find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_an_alias_builds_its_model_and_an_unknown_name_lists_the_choices():
    assert type(create_model("pgcidl", WIDTH, 2)) is MODELS[ALIASES["pgcidl"]]
    with pytest.raises(PgcidlError, match=", ".join(list_models())):
        create_model("clam", WIDTH, 2)


@pytest.mark.parametrize("name", RETIRED)
def test_a_retired_model_is_not_listed_and_names_its_successor(name):
    assert name not in list_models()
    with pytest.raises(PgcidlError, match=f"{name} can no longer be trained.*Use pgcidl"):
        create_model(name, WIDTH, 2)


def test_auto_leaves_an_option_to_be_chosen():
    assert model_options("pgcidl", {"penalty": "auto"}).penalty is None
    assert model_options("pgcidl", {"penalty": "0.1"}).penalty == 0.1
