"""The face ViTs and the IR networks, against plain functions of a file with the published keys."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, call, refused, run_train, saved
from PIL import Image

import export
from embed import load_model
from models import build_backbone, load_weights

PIXELS = torch.randint(256, (2, 112, 112, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGES = (PIXELS.permute(0, 3, 1, 2) / 255 - 0.5) / 0.5
# Width, depth, heads, patch and the MLP's ratio.
VITS = {
    "face_vit_t": (256, 12, 8, 9, 4),
    "face_vit_s": (512, 12, 8, 9, 4),
    "face_vit_b": (512, 24, 8, 9, 4),
    "face_vit_l": (768, 24, 8, 9, 4),
    "cvlface_vit_b": (512, 24, 16, 8, 3),
}
IR_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 14, 3), 101: (3, 13, 30, 3)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def uninitialised(monkeypatch):
    """Backbones are built without drawing their weights, which the file replaces."""
    for name in ("kaiming_normal_", "kaiming_uniform_", "normal_", "trunc_normal_"):
        monkeypatch.setattr(torch.nn.init, name, lambda tensor, *_, **__: tensor)


def matrix(rows, *others, gain=1.0):
    """Its rows are overlapping windows of one random vector, so that a whole network makes a small file."""
    columns = math.prod(others)
    values = torch.rand(7 * rows + columns).sub_(0.5).mul_(gain * (12 / columns) ** 0.5)
    return values.as_strided((rows, columns), (7, 1)).view(rows, *others)


def norm(name, width, statistics=False, affine=True):
    tensors = {"weight": 0.5 + torch.rand(width), "bias": 0.1 * torch.randn(width)} if affine else {}
    if statistics:  # a small variance shows the eps
        tensors |= {"running_mean": 0.1 * torch.randn(width), "running_var": torch.logspace(statistics, 0, width)}
    return {f"{name}.{key}": tensor for key, tensor in tensors.items()}


def batch_norm(w, name, x, eps=1e-5):
    statistics = w[f"{name}.running_mean"], w[f"{name}.running_var"]
    return F.batch_norm(x, *statistics, w.get(f"{name}.weight"), w.get(f"{name}.bias"), eps=eps)


def vit_file(width, depth, heads, patch, ratio):
    tokens = (112 // patch) ** 2
    w = {"pos_embed": torch.randn(1, tokens, width)}
    if patch == 9:  # CVLface's has none
        w["mask_token"] = torch.randn(1, 1, width)
    w |= {"patch_embed.proj.weight": matrix(width, 3, patch, patch), "patch_embed.proj.bias": torch.randn(width)}
    for n in range(depth):
        matrices = {
            "attn.qkv": matrix(3 * width, width, gain=2),
            "attn.proj": matrix(width, width),
            "mlp.fc1": matrix(ratio * width, width, gain=4),  # so that some pass 6
            "mlp.fc2": matrix(width, ratio * width, gain=0.2),
        }
        w |= norm(f"blocks.{n}.norm1", width) | norm(f"blocks.{n}.norm2", width)
        w |= {f"blocks.{n}.{name}.weight": each for name, each in matrices.items()}
        w |= {f"blocks.{n}.{name}.bias": matrix(len(each)) / 9 for name, each in matrices.items() if "qkv" not in name}
    w |= norm("norm", width) | {"feature.0.weight": matrix(width, tokens * width)} | norm("feature.1", width, -4)
    return w | {"feature.2.weight": matrix(512, width)} | norm("feature.3", 512, -4)


def plain_tokens(w, depth, heads, patch, kept=None):
    def layer(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def layer_norm(name, x):
        return F.layer_norm(x, x.shape[2:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)

    patches = IMAGES.unfold(2, patch, patch).unfold(3, patch, patch)  # [B, 3, rows, columns, patch, patch]
    x = torch.einsum("bcrsyx,wcyx->brsw", patches, w["patch_embed.proj.weight"]).flatten(1, 2)
    x = x + w["patch_embed.proj.bias"] + w["pos_embed"]
    if kept is not None:
        x = torch.stack([tokens[rows] for tokens, rows in zip(x, kept, strict=True)])
    for block in (f"blocks.{n}" for n in range(depth)):
        q, k, v = layer(f"{block}.attn.qkv", layer_norm(f"{block}.norm1", x)).view(*x.shape[:2], 3, heads, -1).unbind(2)
        shares = (torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[3] ** 0.5).softmax(3)
        x = x + layer(f"{block}.attn.proj", torch.einsum("bhij,bjhd->bihd", shares, v).flatten(2))
        x = x + layer(f"{block}.mlp.fc2", layer(f"{block}.mlp.fc1", layer_norm(f"{block}.norm2", x)).clamp(0, 6))
    return layer_norm("norm", x)


def plain_features(w, tokens):
    hidden = batch_norm(w, "feature.1", tokens.flatten(1) @ w["feature.0.weight"].T, 2e-5)
    return batch_norm(w, "feature.3", hidden @ w["feature.2.weight"].T, 2e-5)


def embedded(file, name, **keywords):
    model = load_model(file, backbone=name, gpus="cpu", num_workers=0, **keywords)
    return torch.from_numpy(model.embed([Image.fromarray(each.numpy()) for each in PIXELS]))


def assert_same_embeddings(found, expected):
    expected = F.normalize(expected)
    assert (found - expected).norm() < 1e-3 * (expected[0] - expected[1]).norm()


@pytest.mark.parametrize("name", VITS)
def test_a_face_vit_s_file_gives_the_published_network_s_features(name, tmp_path, uninitialised):
    w, prefix = vit_file(*VITS[name]), "model.net." if "cvlface" in name else ""
    torch.save({prefix + key: value for key, value in w.items()}, file := tmp_path / "model.pt")
    assert_same_embeddings(embedded(file, name), plain_features(w, plain_tokens(w, *VITS[name][1:4])))
    with refused(f"has the layers of another network; pass --backbone {name}$"):
        embedded(file, "tiny", image_size=16, feature_dim=8)


@pytest.mark.parametrize(("name", "count"), {"face_vit_s": 144, "face_vit_b": 129, "face_vit_l": 129}.items())
def test_in_training_b_and_l_keep_129_tokens_and_fill_the_gaps(name, count):
    w, seen = vit_file(32, 2, 8, 9, 4), []
    backbone = build_backbone(name, 512, (112, 112), {"width": 32, "depth": 2, "drop_path_rate": 0})
    load_weights(backbone, w, "model.pt")
    backbone.body.feature.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].view(2, 144, 32)))
    backbone(IMAGES)
    is_kept = (seen[0] != w["mask_token"]).any(2)
    assert is_kept.sum(1).tolist() == [count] * 2
    assert torch.equal(*is_kept) == (count == 144)
    torch.testing.assert_close(seen[0][is_kept], plain_tokens(w, 2, 8, 9, is_kept).flatten(0, 1), atol=1e-3, rtol=0)


def test_a_face_vit_s_drop_path_rises_over_the_blocks_and_its_attention_is_fused():
    backbone = build_backbone("face_vit_t", 8, (18, 18), {"width": 16, "depth": 3})
    x = torch.randn(4000, 1, 16)
    for block, rate in zip(backbone.body.blocks, [0, 0.025, 0.05], strict=True):
        torch.nn.init.zeros_(block.attn.proj.weight)
        trained, whole = block.train()(x) - x, block.eval()(x) - x
        is_dropped = ~trained.any(2)
        assert is_dropped.float().mean() == pytest.approx(rate, abs=0.01)
        torch.testing.assert_close(trained[~is_dropped], whole[~is_dropped] / (1 - rate))
    with torch.profiler.profile() as profile:
        backbone(torch.zeros(2, 3, 18, 18))
    assert any("flash_attention" in event.name for event in profile.events())
    assert backbone.body.feature[0].weight.std().item() == pytest.approx(0.02, rel=0.1)


def ir_blocks(depth):
    """Each one's name, channels in and out, and stride."""
    blocks, inputs = [], 64
    for width, count in zip((64, 128, 256, 512), IR_STAGES[depth], strict=True):
        for index in range(count):
            blocks.append((f"body.{len(blocks)}", inputs, width, 1 if index else 2))
            inputs = width
    return blocks


def ir_file(depth):
    w = {"input_layer.0.weight": matrix(64, 3, 3, 3), "input_layer.2.weight": torch.rand(64)}
    w |= norm("input_layer.1", 64, -0.5)
    for block, inputs, width, _ in ir_blocks(depth):
        if inputs != width:
            w[f"{block}.shortcut_layer.0.weight"] = matrix(width, inputs, 1, 1)
            w |= norm(f"{block}.shortcut_layer.1", width, -0.5)
        main = f"{block}.res_layer"
        w |= norm(f"{main}.0", inputs, -0.5) | norm(f"{main}.2", width, -0.5) | norm(f"{main}.5", width, -0.5)
        w |= {f"{main}.1.weight": matrix(width, inputs, 3, 3), f"{main}.3.weight": torch.rand(width)}
        w[f"{main}.4.weight"] = matrix(width, width, 3, 3, gain=0.1)
    w |= norm("output_layer.0", 512, -0.5) | {"output_layer.3.weight": matrix(512, 512 * 49)}
    return w | {"output_layer.3.bias": torch.randn(512)} | norm("output_layer.4", 512, -0.5, affine=False)


def plain_ir(w, depth, x):
    def conv(layers, index, x, stride=1):
        kernel = w[f"{layers}.{index}.weight"]
        return batch_norm(w, f"{layers}.{index + 1}", F.conv2d(x, kernel, None, stride, kernel.shape[2] // 2))

    x = F.prelu(conv("input_layer", 0, x), w["input_layer.2.weight"])
    for block, inputs, width, stride in ir_blocks(depth):
        main = f"{block}.res_layer"
        shortcut = x[:, :, ::stride, ::stride] if inputs == width else conv(f"{block}.shortcut_layer", 0, x, stride)
        hidden = F.prelu(conv(main, 1, batch_norm(w, f"{main}.0", x)), w[f"{main}.3.weight"])
        x = shortcut + conv(main, 4, hidden, stride)
    x = F.linear(batch_norm(w, "output_layer.0", x).flatten(1), w["output_layer.3.weight"], w["output_layer.3.bias"])
    return batch_norm(w, "output_layer.4", x)


def as_adaface(w):
    return {"state_dict": {f"model.{key}": value for key, value in w.items()} | {"head.kernel": torch.zeros(512, 9)}}


@pytest.mark.parametrize("depth", [18, 50])
def test_adaface_s_files_take_blue_first(depth, tmp_path, uninitialised):
    torch.save(as_adaface(w := ir_file(depth)), file := tmp_path / "weights")
    assert_same_embeddings(embedded(file, f"adaface_ir{depth}"), plain_ir(w, depth, IMAGES[:, [2, 1, 0]]))


@pytest.mark.parametrize("depth", [34, 101])
def test_cvlface_s_files_take_red_first(depth, tmp_path, uninitialised):
    w, file = ir_file(depth), tmp_path / "weights"
    torch.save({f"model.net.{key}": value for key, value in w.items()}, file)
    assert_same_embeddings(embedded(file, f"cvlface_ir{depth}"), plain_ir(w, depth, IMAGES))


def test_an_ir_file_is_never_read_as_another_network_or_in_other_colours(flags, tmp_path, uninitialised):
    w, file = ir_file(18), tmp_path / "ir18.ckpt"
    torch.save(as_adaface(w), file)
    flags += ["--pretrained", file, "--feature_dim", 512, "--image_size", 112, "--max_steps", 0, "--gpus", "cpu"]
    for name in ("iresnet18", "adaface_ir34"):
        with refused("pass --backbone adaface_ir18$"):
            run_train(*flags, "--backbone", name)
    with refused("for --backbone adaface_ir18, which takes the colours in the other order.*FILE:state_dict.model$"):
        run_train(*flags, "--backbone", "cvlface_ir18")
    with refused("--bgr: AdaFace's backbones put blue first"):
        embedded(file, "adaface_ir18", bgr=True)
    assert_same_embeddings(embedded(f"{file}:state_dict.model", "cvlface_ir18"), plain_ir(w, 18, IMAGES))
    with refused("adaface_ir18 or cvlface_ir18; only AdaFace's takes blue first"):
        embedded(f"{file}:state_dict.model", "iresnet18")
    run_train(*flags, "--backbone", "adaface_ir18")
    assert_identical(saved(tmp_path / "run")["backbone/neck.running_var"], w["output_layer.4.running_var"])
    assert_same_embeddings(embedded(tmp_path / "run", None, mirror=False), plain_ir(w, 18, IMAGES.flip(1)))
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.pt")
    for ours in ("run", "model.pt"):
        with refused("--bgr: AdaFace's backbones put blue first"):
            embedded(tmp_path / ours, None, bgr=True)
    with refused("other order: pass --backbone adaface_ir18"):
        run_train(*flags, "--backbone", "cvlface_ir18", "--pretrained", tmp_path / "run", "--out_dir", tmp_path / "red")
    assert load_weights(build_backbone("adaface_ir18", 512, (112, 112)), w, "a plain dict").untrained == []
