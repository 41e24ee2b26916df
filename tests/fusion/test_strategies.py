from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from modalign import ModalignError
from modalign.encoders import Layout, Tokens, attention
from modalign.fusion import Converter, Perceiver, Pool
from modalign.fusion.perceiver import CrossAttention
from modalign.fusion.regions import average_regions, shrink_grid, stack_regions

DIMS = {"image": 8, "audio": 6}
STRATEGIES = [Converter, partial(Converter, stack=1), Perceiver, partial(Perceiver, anchored=False, grid=3)]
KINDS = [*STRATEGIES, Pool]


def picture(batch=2, grid=(4, 4), leading=1):
    layout = Layout(leading, grid)
    return Tokens.unmasked(torch.randn(batch, layout.count, DIMS["image"]), layout)


def trained(fusion):
    """Some weights begin at zero, and would hide a fault in what comes before them."""
    for parameter in fusion.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return fusion.eval()


def clips(lengths):
    tokens = Tokens.pad([torch.randn(length, DIMS["audio"]) for length in lengths])
    return Tokens(tokens.values.masked_fill(~tokens.mask[..., None], 99.0), tokens.mask)


@pytest.mark.parametrize("kind", STRATEGIES)
@pytest.mark.parametrize("budget", [2, 5, 16, 64])
def test_the_budget_is_met_for_one_modality_or_both(kind, budget):
    fusion = kind(input_dims=DIMS, output_dim=12, num_tokens=budget)
    image, audio = picture(), clips([3, 40])
    for inputs in ({"image": image}, {"audio": audio}, {"audio": audio, "image": image}):
        fused = fusion(inputs)
        assert fused.values.shape == (2, budget, 12)
        assert fused.mask.all()


@pytest.mark.parametrize("kind", KINDS)
@given(lengths=st.lists(st.integers(1, 30), min_size=2, max_size=4), budget=st.integers(1, 9))
def test_an_item_is_the_same_alone_and_in_a_padded_batch(kind, lengths, budget):
    torch.manual_seed(0)
    fusion = trained(kind(DIMS, 12, budget))
    image, audio = picture(len(lengths)), clips(lengths)
    together = fusion({"image": image, "audio": audio}).values
    for row, clip in enumerate(audio.rows()):
        alone = fusion(
            {
                "audio": Tokens.unmasked(clip[None]),
                "image": Tokens.unmasked(image.values[[row]], image.layout),
            }
        )
        assert_close(alone.values[0], together[row], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_masked_picture_tokens_are_ignored(kind):
    fusion = trained(kind(DIMS, 12, 4))
    image = picture()
    image.mask[0, 11:] = False
    changed = image.with_values(image.values.masked_fill(~image.mask[..., None], 50.0))
    assert_close(fusion({"image": changed}).values, fusion({"image": image}).values)


def test_a_promise_of_no_padding_is_inherited_only_with_the_forward_pass():
    class Masking(Converter):
        def forward(self, inputs):
            values, mask = super().forward(inputs)
            return Tokens(values, mask & (values[..., 0] > 0))

    assert type("Renamed", (Converter,), {}).adds_no_padding and not Masking.adds_no_padding


def test_without_a_budget_no_converter_token_sees_another():
    converter, before = trained(Converter(DIMS, 12)), picture(1)
    after = before.with_values(before.values.clone())
    after.values[0, 3] += 1
    moved = (converter({"image": after}).values != converter({"image": before}).values).any(-1)
    assert moved[0].tolist() == [place == 3 for place in range(17)]


def test_the_grid_is_pooled_by_region_and_keeps_its_class_token():
    image = picture(1)
    pooled = average_regions(image, 5).values[0]
    quarters = image.values[0, 1:].view(2, 2, 2, 2, -1).mean((1, 3)).flatten(0, 1)
    assert_close(pooled, torch.cat([image.values[0, :1], quarters]))


@pytest.mark.parametrize("kind", KINDS)
@given(budget=st.integers(1, 70))
def test_condensing_first_changes_nothing(kind, budget):
    fusion = trained(kind(DIMS, 12, budget))
    for name, tokens in {"image": picture(grid=(9, 12)), "audio": clips([2, 50])}.items():
        condensed = fusion.condense(name, tokens)
        assert_close(fusion({name: condensed}).values, fusion({name: tokens}).values)


def test_folded_cross_attention_equals_the_plain_one_with_its_gradients():
    layer = CrossAttention(DIMS, width=12, heads=3).double()
    latents = torch.randn(2, 4, 12, dtype=torch.double, requires_grad=True)
    inputs = {"image": picture(), "audio": clips([3, 9])}
    inputs = {name: Tokens(values.double(), mask) for name, (values, mask) in inputs.items()}

    def by_head(values):
        return values.unflatten(-1, (3, -1)).transpose(1, 2)

    keys, values = (
        by_head(torch.cat([maps[name](tokens.values) for name, tokens in inputs.items()], 1))
        for maps in (layer.keys, layer.values)
    )
    mask = Tokens.join([Tokens(tokens.mask, tokens.mask) for tokens in inputs.values()]).mask
    mixed, weights = attention(by_head(layer.query(latents)), keys, values, mask[:, None, None])
    plain = layer.output(mixed.transpose(1, 2).flatten(2))
    folded, folded_weights = layer(latents, inputs)
    assert_close((folded, folded_weights), (plain, weights))
    leaves = [latents, *layer.parameters()]
    assert_close(*(torch.autograd.grad(output.square().sum(), leaves) for output in (folded, plain)))


def test_the_perceiver_knows_where_a_token_lies():
    perceiver, image = trained(Perceiver(DIMS, 12, 4, anchored=False)), picture(1)
    flipped = image.with_values(torch.cat([image.values[:, :1], image.values[:, 1:].flip(1)], 1))
    assert not torch.allclose(
        perceiver({"image": image}).values, perceiver({"image": flipped}).values, atol=1e-4
    )


@pytest.mark.parametrize("inputs", [{}, {"video": picture()}, {"audio": picture()}])
def test_tokens_that_do_not_fit_are_named(inputs):
    with pytest.raises(ModalignError, match="takes tokens of the widths"):
        Perceiver(DIMS, 12)(inputs)


def test_a_grid_that_is_not_square_is_pooled_by_its_own_rows_and_columns():
    image = picture(1, grid=(10, 20), leading=5)
    patches = image.values[0, 5:].view(2, 5, 4, 5, -1)
    assert_close(average_regions(image, 9).values[0, 1:], patches.mean((1, 3)).flatten(0, 1))
    smaller = shrink_grid(image, 10)
    assert smaller.layout == Layout(5, (10, 10))
    assert_close(smaller.values[0, 5:], image.values[0, 5:].view(100, 2, -1).mean(1))


def test_stacking_is_pixel_shuffle_and_frame_stacking():
    image, audio = picture(1, leading=0), clips([8])
    shuffled = torch.pixel_unshuffle(image.values.mT.view(1, -1, 4, 4), 2).view(-1, 4, 4)  # [D, part, region]
    assert_close(stack_regions(image, 4, 4).values[0], shuffled.permute(2, 1, 0).flatten(1))
    assert_close(stack_regions(audio, 2, 4).values[0], audio.values[0].view(2, -1))


@pytest.mark.parametrize("stack", [1, 4])
def test_no_converter_token_sees_another_region(stack):
    converter, before = trained(Converter(DIMS, 12, 5, stack=stack)), picture(1)
    after = before.with_values(before.values.clone())
    after.values[0, 1 + 3] += 1  # In the top right quarter.
    moved = (converter({"image": after}).values != converter({"image": before}).values).any(-1)
    assert moved[0].tolist() == [False, False, True, False, False]


def test_the_perceivers_tokens_differ_at_step_zero():
    image = Tokens.unmasked(torch.randn(4, 257, 384), Layout(1, (16, 16)))
    tokens = Perceiver({"image": 384}, 576, 16)({"image": image}).values
    tokens = torch.nn.functional.normalize(tokens, dim=-1)
    assert (tokens @ tokens.mT)[:, ~torch.eye(16, dtype=torch.bool)].abs().max() < 0.5


@pytest.mark.parametrize("anchored", [True, False])
def test_fused_attention_gives_the_perceivers_output(anchored):
    perceiver = trained(Perceiver(DIMS, 10, 4, width=12, anchored=anchored))
    inputs = {"image": picture(), "audio": clips([3, 7])}
    assert_close(perceiver.attend(inputs, fused=True)[0].values, perceiver(inputs).values)
