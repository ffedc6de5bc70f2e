import pytest
import timm
import torch

from usb_simis.frozen.sparse_vit import encode_sparsely, find_background_patches, list_output_blocks
from usb_simis.functional.block_selection import fit_block_projection, is_significantly_better


@pytest.fixture(params=["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def net(request):
    torch.manual_seed(0)
    net = timm.create_model(request.param, img_size=42, depth=6, embed_dim=24, num_heads=2, init_values=1.0)
    for parameter in net.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return net.eval().requires_grad_(False)


def test_background_is_relative_to_the_contrast_and_ignores_one_corner():
    images = torch.full((2, 3, 4, 4), 200.0)
    images[0, 0, 0, 0], images[0, 1, 0, 2], images[0, 2, 2, 1] = 40, 206, 205  # The tolerance is 160 / 32.
    images[1, 0, 2, 2] = 201
    assert find_background_patches(images, 2).tolist() == [[False, False, True, True], [True, True, True, False]]


def test_output_blocks_are_distinct():
    assert (list_output_blocks(12), list_output_blocks(1)) == ([11, 9, 7, 5], [0])


def test_images_without_background_have_timms_class_tokens(net):
    inputs = torch.randn(3, 3, 42, 42)
    outputs = net.forward_intermediates(inputs, [2, 3, 4, 5], True, True, intermediates_only=True)
    expected = torch.cat([prefix_tokens[:, 0] for _, prefix_tokens in reversed(outputs)], dim=1)
    torch.testing.assert_close(encode_sparsely(net, inputs, torch.zeros(3, 9, dtype=torch.bool)), expected)


@pytest.mark.parametrize("is_exporting", [False, True])
def test_merging_identical_tokens_is_exact(net, monkeypatch, is_exporting):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    net.pos_embed.zero_()
    is_background = torch.rand(5, 9) < torch.tensor([0, 0.3, 0.6, 0.9, 1])[:, None]
    mask = is_background.view(5, 1, 3, 3).repeat_interleave(14, 2).repeat_interleave(14, 3)
    inputs = torch.randn(5, 3, 42, 42).masked_fill(mask, 0.7)
    torch.testing.assert_close(encode_sparsely(net, inputs, is_background)[:, :24], net(inputs), atol=1e-4, rtol=0)


def test_background_patches_are_not_computed(net):
    token_counts = []
    net.blocks[0].mlp.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0])))
    encode_sparsely(net, torch.randn(2, 3, 42, 42), torch.arange(9) < torch.tensor([[7], [0]]))
    assert token_counts == [2 * net.num_prefix_tokens + (2 + 1) + 9]


def test_projection_scales_each_block_to_unit_variance():
    tokens = torch.tensor([[2.0, 20], [-2, -20]])
    torch.testing.assert_close(fit_block_projection(tokens, 1), torch.tensor([[1 / 2], [1 / 20]]) / 2**0.5)


def test_only_a_significant_gain_replaces_the_baseline():
    labels, fold_indices = torch.arange(60) % 2, torch.arange(60) // 2 % 5
    separable = torch.eye(2)[labels] + 0.01 * torch.randn(60, 2, generator=torch.Generator().manual_seed(0))
    one_error, three_errors = (torch.cat([separable[:count].flip(1), separable[count:]]) for count in (1, 3))
    assert is_significantly_better(separable, three_errors, labels, fold_indices)
    assert not is_significantly_better(separable, one_error, labels, fold_indices)
    assert not is_significantly_better(three_errors, separable, labels, fold_indices)
