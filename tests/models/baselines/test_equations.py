"""Each baseline against its equations, written out without its algebraic shortcuts.

The references take only weights from the model: linear layers and norms, never a `Sequential`.
Otherwise a wrong activation would be on both sides of the comparison.
"""

import math

import numpy as np
import pytest
import scipy.signal
import torch
from torch.nn import functional as f

from pgcidl import create_model
from pgcidl.models.bag import Bag
from pgcidl.models.baselines.layers import NystromLayer
from pgcidl.models.contract import Progress

WIDTH = 64  # so that each of 8 heads has several values


@pytest.fixture(autouse=True)
def _without_graphs():
    with torch.no_grad():
        yield


def built(name, tiles, **options):
    """With no bias left at 0, where a wrong one would not show."""
    model = create_model(name, WIDTH, 3, options=options).double().eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return model, torch.randn(tiles, WIDTH).double()


def same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-7, rtol=1e-6)


def loss_of(model, bag, label):
    return model.loss([Bag(bag)], torch.tensor([label]), Progress(0, 1, 0))


def gated(layer, rows):
    return layer.score(layer.content[0](rows).tanh() * layer.gate[0](rows).sigmoid())


def tanh_scores(layers, rows):
    return layers[2](layers[0](rows).tanh())


def heads(rows):
    return torch.stack(rows.chunk(8, -1))


def joined(by_head):
    return torch.cat(list(by_head), -1)


def attend(queries, keys, values, divisor):
    weights = (heads(queries) @ heads(keys).mT / divisor).softmax(-1)
    return joined(weights @ heads(values)), weights


def square(rows):
    return torch.cat([rows, rows[: math.ceil(math.sqrt(len(rows))) ** 2 - len(rows)]])


def grid_conv(layer, rows):
    side = math.isqrt(len(rows))
    grid = rows.T.reshape(-1, side, side)
    parts = (
        f.conv2d(grid, c.weight, c.bias, padding="same", groups=c.groups) for c in layer.filters
    )
    return (grid + sum(parts)).flatten(1).T


def nystrom(layer, tokens):
    padding = -len(tokens) % 256
    padded = f.pad(layer.norm(tokens), (0, 0, padding, 0))
    q, k, v = map(heads, layer.qkv(padded).chunk(3, 1))
    q = q / 8
    q_marks, k_marks = (t.reshape(8, 256, -1, 64).mean(2) for t in (q, k))
    big_f, g, b = (
        (x @ y.mT).softmax(-1) for x, y in ((q, k_marks), (q_marks, k_marks), (q_marks, k))
    )
    p, eye = g.mT / (g.sum(-1).max() * g.sum(-2).max()), torch.eye(256)
    for _ in range(6):
        t = g @ p
        p = p @ (13 * eye - t @ (15 * eye - t @ (7 * eye - t))) / 4
    near = f.conv2d(v, layer.taps[:, None, :, None], padding=(16, 0), groups=8)
    output = layer.out[0](joined(big_f @ p @ (b @ v) + near))[padding:]
    return tokens + output, (big_f[:, [padding]] @ p @ b).mean(0)[0, padding:]


def transmil_body(body, bag):
    tokens, _ = nystrom(body.first, torch.cat([body.token, square(body.embed[0](bag).relu())]))
    return nystrom(body.second, torch.cat([tokens[:1], grid_conv(body.position, tokens[1:])]))


@pytest.mark.parametrize("count", [1, 256, 301])
def test_nystrom(count):
    layer, tokens = NystromLayer(torch.nn.Identity()).double(), torch.randn(count, 512).double()
    wanted, attention = nystrom(layer, tokens)
    same(layer(tokens), (wanted, attention))
    same(layer(tokens, first_only=True), (wanted[:1], attention))


def test_transmil():
    model, bag = built("transmil", 22)
    tokens, attention = transmil_body(model.body, bag)
    scores = attention[1:23].clone()
    scores[:3] += attention[23:]
    same(model(bag).logits, model.classifier(model.norm(tokens[0])))
    same(model(bag).scores[:, 0], scores.clamp(min=0))


def test_s4_equals_its_recurrence():
    model, bag = built("s4mil", 30)
    layer, inputs = model.state_space, model.embed[2](model.embed[0](bag).relu())
    pole = torch.complex(-layer.log_damping.exp(), layer.frequency)
    decay = (layer.log_step.exp()[:, None] * pole).exp()
    state, rows = torch.zeros_like(pole), []
    for row in inputs:
        state = decay * state + (decay - 1) / pole * row[:, None]
        rows.append(
            2 * (torch.view_as_complex(layer.output) * state).sum(1).real + layer.skip * row
        )
    value, gate = model.mix[1](f.gelu(torch.stack(rows))).chunk(2, 1)
    same(model(bag).logits, model.classifier((value * gate.sigmoid()).amax(0)))


@pytest.mark.parametrize(
    ("long_skip", "tiles", "side"), [("off", 500, 3), ("on", 65, 2), ("off", 64, 1)]
)
def test_rrt(long_skip, tiles, side):
    model, bag = built("rrt-mil", tiles, long_skip=long_skip)
    cells, padding = torch.arange(64 * side**2).view(8 * side, -1), 64 * side**2 - tiles
    regions = [block.flatten() for band in cells.split(side) for block in band.split(side, 1)]

    def self_attention(layer, rows):
        q, k, v = map(heads, layer.qkv(rows).chunk(3, 1))
        scores = q @ k.mT / 8
        if layer.position:
            taps, bias = layer.position.weight[..., None], layer.position.bias
            scores = scores + f.conv2d(scores, taps, bias, padding=(7, 0), groups=8)
        return layer.out[0](joined(scores.softmax(-1) @ v))

    hidden = embedded = model.embed[0](bag).relu()
    padded = f.pad(model.region_norm(hidden), (0, 0, 0, padding))
    update = torch.zeros_like(padded)
    for region in regions:
        update[region] = self_attention(model.within, padded[region])
    hidden = hidden + update[:tiles]
    padded = f.pad(model.cross_norm(hidden), (0, 0, 0, padding))
    scores = [padded[region] @ model.summarise for region in regions]
    summaries = torch.stack(
        [s.softmax(0).T @ padded[r] for s, r in zip(scores, regions, strict=True)]
    )
    answers = torch.stack([self_attention(model.across, summaries[:, j]) for j in range(3)], 1)
    for region, s, answer in zip(regions, scores, answers, strict=True):
        update[region] = s.softmax(1) * (s - s.amin(0)) / (s.amax(0) - s.amin(0) + 1e-8) @ answer
    hidden = model.norm(hidden + update[:tiles] + (embedded if long_skip == "on" else 0))
    attention = tanh_scores(model.attend, hidden)[:, 0].softmax(0)
    same(model(bag).logits, model.classifier(attention @ hidden))


def test_rrt_gives_adam_a_zero_gradient_across_regions_of_one_tile():
    model, bag = built("rrt-mil", 64)
    with torch.enable_grad():
        loss_of(model, bag, 1).backward()
    assert all(weights.grad is not None for weights in model.parameters())
    assert not any(weights.grad.any() for weights in model.across.parameters())


def test_frmil():
    model, bag = built("frmil", 11)
    critical = bag[model.suspect(bag).argmax(0)]
    tokens = torch.cat([model.token, grid_conv(model.position, square((bag - critical).relu()))])
    query = model.query(critical)
    pooled = query + attend(query, model.key(tokens), model.value(tokens), math.sqrt(WIDTH))[0]
    same(model(bag).logits, model.classifier(pooled + model.feed(pooled).relu())[0])


def test_dgr():
    model, bag = built("dgr-mil", 11)
    first, second = model.embed
    tiles, vectors = (second(first(rows).relu()).relu() for rows in (bag, model.global_vectors))
    tiles = model.tile_norm(nystrom(model.tile_layer, tiles)[0])
    queries = model.global_norm(nystrom(model.global_layer, torch.cat([model.token, vectors]))[0])
    pooled, weights = attend(model.query(queries), model.key(tiles), model.value(tiles), 8)
    chances = model.classifier(model.neck[1](model.neck[0](model.out(pooled)[0]))).sigmoid()
    same(model(bag).logits.softmax(0), chances / chances.sum())
    same(model(bag).scores[:, 0], weights[:, 0].mean(0))


def test_acmil_with_heads():
    model, bag = built("acmil-mha", 11)
    hidden = model.embed[0](bag).relu()
    # At 64 values a tile, the model's width is 32, and each head's is 4.
    branches = (
        attend(q.query(q.token[None]), q.key(hidden), hidden, 2)[1] for q in model.questions
    )
    pooled = joined(sum(branches) / 5 @ heads(model.readout.value(hidden)))
    linear, _, norm = model.readout.out
    same(model(bag).logits, model.classifier(norm(linear(pooled)))[0])


@pytest.mark.parametrize("name", ["abmil", "abmil-gated", "clam-sb", "clam-mb", "acmil-ga"])
def test_attention_pooling(name):
    model, bag = built(name, 11)
    hidden = model.embed[0](bag).relu()
    scores = (tanh_scores if name == "abmil" else gated)(model.attend, hidden)
    by_branch = model.classifier(scores.softmax(0).T @ hidden)
    same(model(bag).logits, by_branch.diagonal() if name == "clam-mb" else by_branch.mean(0))
    heatmap = scores if name.startswith("clam") else scores.softmax(0).mean(1, keepdim=True)
    same(model(bag).scores, heatmap.expand(11, 3))


@pytest.mark.parametrize(("name", "pool"), [("mean", np.mean), ("max", np.max)])
def test_plain_pooling(name, pool):
    model, bag = built(name, 11)
    same(model(bag).logits, model.classifier(torch.tensor(pool(bag.numpy(), 0))))


def class_vectors(model, bag, queries):
    critical = model.tile_classifier(bag).argmax(0)
    return [(queries @ queries[tile] / math.sqrt(128)).softmax(0) @ bag for tile in critical]


@pytest.mark.parametrize("prediction", ["bag", "both"])
def test_dsmil(prediction):
    model, bag = built("dsmil", 11, prediction=prediction)
    vectors = class_vectors(model, bag, model.query[2](model.query[0](bag).relu()).tanh())
    of_bag = model.classifier(torch.cat(vectors)).sigmoid()
    of_tile = model.tile_classifier(bag).amax(0).sigmoid()
    chances = of_bag + of_tile if prediction == "both" else of_bag
    same(model(bag).logits.softmax(0), chances / chances.sum())
    right = [(1 - p[0]) * p[1] * (1 - p[2]) for p in (of_bag, of_tile)]
    same(loss_of(model, bag, 1), -(right[0] * right[1]).log() / 6)


def test_ibmil():
    model, bag = built("ibmil-ds", 11)
    keys, parts = model.context_key[1](model.dictionary), []
    for vector in class_vectors(model, bag, model.query(bag)):
        weights = (keys @ model.slide_query(vector) / math.sqrt(128)).softmax(0)
        parts += [vector, weights @ model.dictionary]
    of_tile = model.tile_classifier(bag).amax(0).sigmoid()
    chances = model.classifier(torch.cat(parts)).sigmoid() + of_tile
    same(model(bag).logits.softmax(0), chances / chances.sum())


@pytest.mark.parametrize("rank", [1, 3])
def test_ilra(rank):
    model, bag = built("ilra-mil", 11, rank=rank)

    def block(layer, queries, context):
        inputs = layer.query(queries), layer.key(context), layer.value(context)
        inner = layer.attention
        projected = map(
            f.linear, inputs, inner.in_proj_weight.chunk(3), inner.in_proj_bias.chunk(3)
        )
        mixed = layer.first_norm(inputs[0] + inner.out_proj(attend(*projected, math.sqrt(32))[0]))
        return layer.second_norm(mixed + layer.feed(mixed).relu())

    def gated_block(layer, queries, context):
        gate = layer.gate(queries)
        return block(layer, queries, context) * gate * gate.sigmoid()

    tiles = bag
    for each in model.rounds:
        tiles = gated_block(each.scatter, tiles, gated_block(each.gather, each.latent, tiles))
    same(model(bag).logits, model.classifier(block(model.pool, model.seed, tiles))[0])
    pool = model.pool
    _, weights = pool.attention(pool.query(model.seed), pool.key(tiles), pool.value(tiles))
    same(model(bag).scores[:, 0], weights[0])


@pytest.mark.parametrize("distil", ["afs", "maxs", "maxmins"])
def test_dtfd(distil):
    model, bag = built("dtfd-mil", 11, distil=distil)

    def tier(layer, rows):
        weighted = gated(layer.attend, rows).softmax(0) * rows
        by_tile = (weighted @ layer.classifier.weight.T).softmax(1)
        return layer.classifier(weighted.sum(0)), weighted.sum(0), by_tile

    hidden, distilled, first_losses = model.embed[0](bag).relu(), [], []
    for rows in torch.randperm(11, generator=torch.Generator().manual_seed(0)).split([3, 3, 3, 2]):
        logits, vector, by_tile = tier(model.first, group := hidden[rows])
        chances = by_tile[:, logits.argmax()]
        top, bottom = group[chances.argmax()], group[chances.argmin()]
        distilled += {"afs": [vector], "maxs": [top], "maxmins": [top, bottom]}[distil]
        first_losses.append(-logits.log_softmax(0)[1])
    logits = tier(model.second, torch.stack(distilled))[0]
    same(model(bag).logits, logits)
    same(model(bag).scores, tier(model.first, hidden)[2].logit() + math.log(2))
    same(loss_of(model, bag, 1), sum(first_losses) / 4 - logits.log_softmax(0)[1])


@pytest.mark.parametrize(("host", "part"), [("transmil", "real"), ("abmil", "imaginary")])
def test_mfc(host, part):
    model, bag = built("mfc-mil", 40, host=host, hilbert=part)

    def frequency(layer, rows):
        analytic = scipy.signal.hilbert(layer.before(rows).numpy())
        return rows + layer.after(torch.tensor((np.real if part == "real" else np.imag)(analytic)))

    def multiscale(layer, rows):
        fine = grid_conv(layer.position, square(layer.norm(rows)))[: len(rows)]
        total = f.max_pool1d(fine.T, 16)
        for linear, dilation, padding in zip(layer.filters, (1, 3, 5), (0, 15, 30), strict=True):
            kernel = linear.weight.view(512, 512, 16)
            total = total + f.conv1d(fine.T, kernel, linear.bias, 16, padding, dilation)
        return fine, layer.out[1](f.gelu(total.T))

    def intervention(vector, memory, rows):
        layer, written = model.intervene, memory.slots + memory.write(rows).softmax(1).T @ rows
        query, keys = (
            layer.query(layer.norm(vector)),
            layer.key(memory.read(rows).softmax(1) @ written),
        )
        value = layer.value((keys @ query / math.sqrt(512)).softmax(0) @ keys)
        return layer.norm(vector) + layer.out(torch.cat([query, value]))

    layers = model.host
    if host == "transmil":
        tokens, _ = layers.body(bag)
        vector, fine = tokens[0], frequency(layers.frequency, tokens[1:])
        coarse = multiscale(layers.multiscale, fine)[1]
    else:
        hidden = layers.embed(bag)
        vector = tanh_scores(layers.attend, hidden)[:, 0].softmax(0) @ hidden
        fine, coarse = map(
            frequency, (layers.fine, layers.coarse), multiscale(layers.multiscale, hidden)
        )
    corrections = map(
        intervention, [vector] * 2, (model.fine_memory, model.coarse_memory), (fine, coarse)
    )
    same(model(bag).logits, model.classifier(model.norm(vector + sum(corrections))))
