import numpy as np
import pytest
import torch
from helpers import COLOURS, stripes, write_stripes
from PIL import Image
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

import bayes_transfer as bt
from bayes_transfer.cli import main
from bayes_transfer.data.augment import random_crop
from bayes_transfer.data.mask_sets import open_masks
from bayes_transfer.data.masks import IGNORED, check_masks
from bayes_transfer.methods import posterior, tiles
from bayes_transfer.methods.trainer import ImageTrainer
from bayes_transfer.networks import hardware
from bayes_transfer.networks.backbones import open_backbone
from bayes_transfer.networks.network import Network, Spec
from bayes_transfer.tasks.masks import MASKS, MaskScores
from bayes_transfer.training.chains import Chain, Hyperparameters
from bayes_transfer.training.settings import Recipe
from bayes_transfer.utils.files import data_root


def scene(i):
    return stripes(i)[1]


def palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def read(root, **options):
    images = open_masks(root, "train", **options)
    check_masks(images)
    return images.classes, np.array([*images.classes, *[""] * 255])[images.masks[1].open()]


@pytest.mark.parametrize(
    ("encode", "listing", "ignore", "names"),
    [
        (Image.fromarray, None, None, ["0", "1", "2"]),
        (palette, "sky\nroad\ncar\n", None, ["sky", "road", "car"]),
        (
            lambda m: Image.fromarray(m).convert("RGB"),
            "\ufeffsky\r\nroad\r\nVoid\r\n",
            None,
            ["sky", "road", ""],
        ),
        (
            lambda m: Image.fromarray(m * 100),
            "0 sky\n100,road\n200: car",
            "road",
            ["sky", "", "car"],
        ),
        (lambda m: Image.fromarray(COLOURS[m]), None, None, ["0", "#c80000", "#00c800"]),
        (
            lambda m: Image.fromarray(COLOURS[m]),
            "sky 0 0 0\nroad 200 0 0\nred car 0 200 0",
            [(0, 0, 0)],
            ["", "road", "red car"],
        ),
        (
            lambda m: palette(m) if len(m) % 2 else palette(2 - m, COLOURS[::-1]),
            None,
            None,
            ["0", "#c80000", "#00c800"],
        ),
        (lambda m: Image.fromarray(np.uint8(255) * (m == 1)), None, None, ["0", "255", "0"]),
        (lambda m: Image.fromarray(m == 1), "sky\nroad", None, ["sky", "road", "sky"]),
        (
            lambda m: Image.fromarray(np.where(m == 2, 255, m).astype(np.uint8)),
            None,
            None,
            ["0", "1", ""],
        ),
        (lambda m: Image.fromarray(m.astype(np.uint16) * 300), None, 0, ["", "300", "600"]),
    ],
)
def test_masks_in_every_form(tmp_path, encode, listing, ignore, names):
    write_stripes(tmp_path, encode)
    if listing:
        (tmp_path / "classes.txt").write_bytes(listing.encode())
    classes, found = read(tmp_path, ignore=ignore)
    assert set(classes) == set(names) - {""}
    assert np.array_equal(found, np.array(names)[scene(1)])


def test_bad_masks_are_reported_by_file_before_training(tmp_path):
    write_stripes(tmp_path)
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    Image.fromarray(scene(0)).save(tmp_path / "masks" / "1.png")
    Image.fromarray(scene(2) + 5).save(tmp_path / "masks" / "2.png")
    with pytest.raises(
        ValueError, match="(?s)1.png is 50×40.*2.png has values outside the classes: 5, 6, 7"
    ):
        bt.fit(tmp_path, task="segmentation")
    (tmp_path / "masks" / "3.png").unlink()
    with pytest.raises(FileNotFoundError, match="no mask for 3.jpg"):
        bt.fit(tmp_path, task="segmentation")


def test_cityscapes_label_ids_map_to_the_19_training_classes():
    with pytest.raises(FileNotFoundError, match="account"):
        open_masks("cityscapes", "train")
    ids = np.arange(34, dtype=np.uint8)[None]
    for kind, end in (("leftImg8bit", "leftImg8bit"), ("gtFine", "gtFine_labelIds")):
        folder = data_root() / "cityscapes" / kind / "val" / "ulm"
        folder.mkdir(parents=True)
        Image.fromarray(ids).save(folder / f"ulm_000000_000019_{end}.png")
    images, wanted = open_masks("cityscapes", "test"), np.full(34, IGNORED)
    wanted[[7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]] = range(19)
    assert np.array_equal(images.masks[0].open()[0], wanted)
    assert images.classes[::6] == ("road", "traffic light", "rider", "bicycle")


@pytest.mark.parametrize(
    ("name", "count", "classes"), [("voc", 54, 21), ("pets", 157, 2), ("camvid", 233, 11)]
)
def test_samples(samples, name, count, classes):
    images = open_masks(samples / name if name == "camvid" else name, "test")
    check_masks(images)
    assert (len(images), len(images.classes)) == (count, classes)
    assert any(IGNORED in mask.open() for mask in images.masks[:5])


def test_image_and_mask_are_augmented_together():
    (image, mask), rng = map(torch.from_numpy, stripes(0)), np.random.default_rng(0)
    recipe = Recipe(image_size=48, zoom=2.0, rotate=True)
    batches = [random_crop(image, mask, recipe, rng) for _ in range(50)]
    crops = [(x[0].permute(1, 2, 0).numpy(), y[0].numpy()) for x, y in batches]
    for pixels, classes in crops:
        seen = np.abs(pixels[..., None, :].astype(int) - COLOURS).sum(-1).argmin(-1)
        assert (seen == classes)[classes != IGNORED].mean() > 0.9  # edges are blended
    assert len({(classes == IGNORED).sum() for _, classes in crops}) > 10


def test_streamed_scores_match_scikit_learn_with_absent_classes():
    torch.manual_seed(0)
    logits = torch.randn(5, 30, 20) - torch.tensor([0, 0, 0, 0, 50.0]).view(5, 1, 1)
    probs, mask = logits.softmax(0), np.random.default_rng(0).choice([0, 1, 2, IGNORED], (30, 20))
    scores = MaskScores(5)  # class 3 is only predicted, and class 4 appears nowhere
    for rows in (slice(7), slice(7, None)):
        scores.add(probs[:, rows], mask[rows].astype(np.uint8))
    truth, rows = mask[mask != IGNORED], probs.permute(1, 2, 0)[mask != IGNORED]
    assert scores.iou()[:4] == pytest.approx(
        metrics.jaccard_score(truth, rows.argmax(1), average=None)
    )
    assert scores.iou()[3] == 0 and np.isnan(scores.iou()[4])
    wanted = {
        "miou": metrics.jaccard_score(truth, rows.argmax(1), average="macro"),
        "pixel_accuracy": metrics.accuracy_score(truth, rows.argmax(1)),
        "nll": metrics.log_loss(truth, rows.numpy(), labels=range(5)),
        "ece": multiclass_calibration_error(rows, torch.tensor(truth), 5, 15).item(),
    }
    assert scores.scores() == pytest.approx(wanted, rel=1e-4)


def test_n_counts_images_and_the_loss_is_a_mean_over_labelled_pixels(tmp_path, resnet18):
    data = open_masks(write_stripes(tmp_path), "train")
    recipe, cpu = Recipe(image_size=64, batch_size=2), hardware.choose("cpu")
    problem = ImageTrainer(MASKS, data, open_backbone(resnet18), recipe, cpu, 0)
    chain = Chain(problem, np.arange(3), Hyperparameters(0.01, 1e-4))
    assert [group["num_data"] for group in chain.optimizer.param_groups] == [3, 3]
    (pixels, masks), net = next(chain.batches.load(range(1), cpu.device)), chain.net.eval()
    logs = net(pixels).log_softmax(1).permute(0, 2, 3, 1)[masks != IGNORED]
    wanted = -logs.gather(1, masks[masks != IGNORED].long()[:, None]).mean()
    torch.testing.assert_close(MASKS.loss(net(pixels), masks), wanted)
    assert MASKS.loss(net(pixels), torch.full_like(masks, IGNORED)) == 0


def test_fit_with_a_classification_prior_then_save_load_and_predict(tmp_path, resnet18, photos):
    prior = bt.learn_prior(
        resnet18,
        photos / "held",
        image_size=32,
        batch_size=2,
        burn_in=0,
        cycles=2,
        cycle_steps=2,
        rank=1,
    )
    options = {"image_size": 48, "batch_size": 4, "steps": 40, "chains": 1, "batchnorm": "train"}
    options |= {"lr": 0.02, "head_lr_factor": 5, "zoom": 1.1}  # crops like the whole images
    root = write_stripes(tmp_path / "data", palette)
    model = bt.fit(
        root,
        task="segmentation",
        prior=prior,
        scale=1e-2 / prior.mean_variance,
        inference="sghmc",
        out=tmp_path / "m",
        **options,
    )
    loaded = bt.load(tmp_path / "m")
    assert loaded.evaluate(root) == model.evaluate(root) and model.evaluate(root)["miou"] > 0.8
    found = loaded.predict(root)
    assert (
        [m.shape for m in found.masks]
        == [u.shape for u in found.uncertainty]
        == [scene(i).shape for i in range(4)]
    )
    assert len(model.plot(root, 2).axes) == 9


def test_tiles_join_without_seams(monkeypatch):
    from bayes_transfer.data.named import open_images

    class Local(Network):
        def forward(self, pixels):
            return self.head(pixels / 255)

    net = Local(torch.nn.Identity(), torch.nn.Conv2d(3, 4, 5, padding=2), Spec("local", None))
    averaging = posterior.Posterior([net], hardware.choose("cpu", False))
    image = np.random.default_rng(0).integers(0, 256, (70, 45, 3), dtype=np.uint8)
    monkeypatch.setattr(tiles, "TILE", 16)
    monkeypatch.setattr(tiles, "MARGIN", 2)
    joined = torch.zeros(4, 70, 45)
    for tile, probs in tiles.tile_probs(averaging, open_images(image).pictures):
        joined[:, *tile.place] += probs
    torch.testing.assert_close(joined, net(torch.tensor(image).permute(2, 0, 1)).softmax(0))


def test_the_command_line_writes_masks(resnet18, tmp_path, capsys):
    data, model, out = write_stripes(tmp_path / "data"), tmp_path / "model", tmp_path / "masks"
    quick = {"method": "sgd_init", "image_size": 32, "steps": 4, "batch_size": 2}
    fitted = bt.fit(data, task="segmentation", backbone=resnet18, out=model, **quick)
    assert main(["predict", str(model), str(data)]) == 1 and "need --out" in capsys.readouterr().err
    assert main(["predict", str(model), str(data), "--out", str(out)]) == 0
    assert np.array_equal(Image.open(out / "1.jpg.png"), fitted.predict(data).masks[1])
    assert (out / "classes.txt").read_text().split() == fitted.classes
