"""Pruning a ViT before training, and storing its rounded weights as fp16."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import TINY_OVERRIDES, make_dataset, perturb_weights

import dgseg
from dgseg.modelfile.build import build_encoder
from dgseg.models.pruning import prune_vit, select_channels
from dgseg.models.settings import EncoderLayout

CPU = {"device": "cpu", "precision": "fp32"}
OVERRIDES = TINY_OVERRIDES | {"encoder.name": "test_vit2", "encoder.blocks": 4, "encoder.shrink": 1}


@pytest.mark.parametrize(("group_size", "expected"), [(1, [0, 5, 6, 11]), (2, [2, 3, 8, 9])])
def test_select_channels_recovers_sparse_linear_model(group_size, expected):
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(500, 12) + 3, torch.randn(5, 4), torch.randn(5)
    channels, fitted_weight, fitted_bias = select_channels(
        inputs, inputs[:, expected] @ weight.T + bias, 4, group_size
    )
    assert channels.tolist() == expected
    torch.testing.assert_close((fitted_weight, fitted_bias), (weight, bias), atol=0.05, rtol=0)


@torch.no_grad()
def test_prune_vit_removes_redundant_units_without_changing_features():
    """The first head has no output weights, and the MLP's second half duplicates its first."""
    torch.manual_seed(0)
    layout = EncoderLayout(name="test_vit2", blocks=4)
    encoder = perturb_weights(build_encoder(layout)).eval()
    pruned = build_encoder(layout.model_copy(update={"attention_fraction": 0.5, "mlp_fraction": 0.5})).eval()
    for block in encoder.network.blocks:
        block.attn.proj.weight[:, : block.attn.head_dim] = 0
        block.ls1.gamma.add_(0.5), block.ls2.gamma.add_(0.5)
        for first_half, second_half in (block.mlp.fc1.weight.chunk(2), block.mlp.fc1.bias.chunk(2)):
            second_half.copy_(first_half)
    images = torch.randn(40, 3, 96, 96)
    expected = encoder(images[:2])[-1]
    prune_vit(encoder.network, pruned.network, images[2:])
    assert pruned.network.blocks[0].mlp.fc1.out_features == 96
    assert (pruned(images[:2])[-1] - expected).norm() < 0.1 * expected.norm()


def test_pruning_rejects_other_blocks_and_is_ignored_by_cnn():
    with pytest.raises(dgseg.DgsegError, match="cannot be pruned"):
        build_encoder(EncoderLayout(name="eva02_tiny_patch14_224", mlp_fraction=0.5))
    assert build_encoder(EncoderLayout(name="test_resnet", mlp_fraction=0.5)).channels == (32, 48, 192, 96)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_realtime_export_stores_fp16_weights_and_matches_pytorch(exported_student, runtime):
    import onnx

    model, path, image = exported_student
    tensors = [
        tensor for tensor in onnx.load(path).graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16
    ]
    assert len(tensors) == 4 * 4  # four blocks of four linear layers
    probabilities = dgseg.load(path, runtime=runtime, **CPU).probabilities(image)
    np.testing.assert_allclose(probabilities, model.probabilities(image), atol=1e-4)


@pytest.fixture(scope="module")
def exported_student(tmp_path_factory):
    root = tmp_path_factory.mktemp("student")
    source = make_dataset(root / "source")
    dgseg.train("realtime", source, root / "run", steps=2, set=OVERRIDES, **CPU)
    dgseg.export(root / "run", root / "student.onnx", size="64x48")
    return dgseg.load(root / "run", **CPU), root / "student.onnx", source / "images/0.png"


def test_differently_pruned_models_are_not_averaged(source, tmp_path):
    for seed in (0, 1):
        overrides = OVERRIDES | {"seed": seed, "encoder.weights": str(tmp_path / "weights.safetensors")}
        if not seed:
            save_file(
                build_encoder(EncoderLayout(name="test_vit2")).network.state_dict(),
                overrides["encoder.weights"],
            )
        dgseg.Trainer(dgseg.Recipe.named("realtime", overrides), source, **CPU).fit(1).save(
            tmp_path / f"{seed}.safetensors"
        )
    with pytest.raises(dgseg.DgsegError, match="initial weights"):
        dgseg.average([tmp_path / f"{seed}.safetensors" for seed in (0, 1)], tmp_path / "average.safetensors")
